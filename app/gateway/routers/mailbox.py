"""Mail between threads. Users grant routes and capabilities, and a capability does the rest."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response, Security
from fastapi.security import APIKeyHeader
from pydantic import AfterValidator, ConfigDict, Field, StrictBool

from deerflow.errors import DeerflowError, InvalidInputError, NotFoundError
from deerflow.mailbox import capabilities
from deerflow.mailbox.granting import require_may_run
from deerflow.mailbox.limits import MAX_BODY_CHARACTERS, MAX_INBOX_PAGE
from deerflow.mailbox.mail import Letter
from deerflow.mailbox.routes import Route
from deerflow.mailbox.sending import Outgoing
from deerflow.mailbox.service import Mailbox
from deerflow.runtime.ids import Id
from deerflow.runtime.options import Fields

from ..auth.rules import access_of, checks_itself, is_allowed, public, user_of_request
from ..errors import error_response
from ..fields import Limit
from ..responses import json_response
from ..routing import GatewayRoute, make_router
from ..services import runtime_of

_HEADER = "X-Mailbox-Capability"
_INBOX_PAGE = 50
_THREAD_KEY = "deerflow.mailbox_thread"


class _CapabilityRoute(GatewayRoute):
    """Checks the capability before the body is read."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Any:
            database, token = runtime_of(request).database, request.headers.get(_HEADER, "")
            try:
                request.scope[_THREAD_KEY] = await capabilities.thread_of(database, token)
            except DeerflowError as error:
                return error_response(error)
            return await handler(request)

        return handle


router = make_router("Mailbox", "/api")
#: Its dependency only puts the header in the OpenAPI document.
holder_router = APIRouter(
    prefix="/api/mailbox",
    tags=["Mailbox"],
    route_class=_CapabilityRoute,
    dependencies=[
        Security(APIKeyHeader(name=_HEADER, scheme_name="MailboxCapability", auto_error=False))
    ],
)


def _one_line(label: str) -> str:
    if not label.strip() or not label.isprintable():
        raise ValueError("must be one line of text")
    return label


Label = Annotated[str, Field(max_length=120), AfterValidator(_one_line)]


class _Known(Fields):
    """A mistyped key is refused, or a token would last longer than its maker thinks."""

    model_config = ConfigDict(extra="forbid")


class Pair(_Known):
    thread_ids: list[Id] = Field(min_length=2, max_length=2)
    labels: list[Label | None] = Field(
        [None, None], min_length=2, max_length=2, description="What each is called by the other."
    )


class Lifetime(_Known):
    ttl_seconds: float | None = Field(None, gt=0, strict=True)


class Message(_Known):
    body: str = Field(description=f"Up to {MAX_BODY_CHARACTERS:,} characters, kept exactly.")
    idempotency_key: str
    reply_to_message_id: Id | None = None
    expects_reply: StrictBool = False


@router.post("/mailbox/pairs")
@checks_itself
async def pair(body: Pair, request: Request) -> Response:
    """Open a route each way between two threads. A route that is open keeps its id."""
    for thread_id in body.thread_ids:
        await _may_run(request, thread_id)
    made = await _mailbox(request).pair(body.thread_ids, body.labels, user_of_request(request))
    return _routes(made)


@router.delete("/mailbox/routes/{route_id}", status_code=204)
@checks_itself
async def revoke_route(route_id: Id, request: Request) -> Response:
    """Close one direction, and cancel what waits on it. Whoever may run either thread can."""
    route = await _mailbox(request).route(route_id)
    for thread_id in (route.source_id, route.target_id):
        if await is_allowed(_may_run(request, thread_id)):
            await _mailbox(request).revoke(route)
            return Response(status_code=204)
    raise NotFoundError("Route", route_id)


@router.get("/threads/{thread_id}/mailbox/routes")
async def routes_of_thread(thread_id: Id, request: Request) -> Response:
    """List the routes that leave a thread, and those that lead to it."""
    await runtime_of(request).threads.require(thread_id)
    return _routes(await _mailbox(request).routes_of(thread_id, both_ways=True))


@router.post("/threads/{thread_id}/mailbox/capability")
@checks_itself
async def issue_capability(thread_id: Id, body: Lifetime, request: Request) -> Response:
    """Make a token for the thread's routes and inbox. It is shown only this once."""
    await _may_run(request, thread_id)
    runtime = runtime_of(request)
    longest = runtime.config.mailbox.capability_seconds
    if (seconds := body.ttl_seconds or longest) > longest:
        raise InvalidInputError(
            f"ttl_seconds: must be at most {longest:,.0f} (mailbox.capability_seconds)"
        )
    capability = await capabilities.issue(runtime.database, thread_id, seconds)
    return json_response(asdict(capability), headers={"Cache-Control": "no-store"})


@router.delete("/threads/{thread_id}/mailbox/capability", status_code=204)
@checks_itself
async def revoke_capability(
    thread_id: Id, request: Request, capability_id: Id | None = None
) -> Response:
    """Revoke one of the thread's capabilities, or without `capability_id` all of them."""
    await _may_run(request, thread_id)
    await capabilities.revoke(runtime_of(request).database, thread_id, capability_id)
    return Response(status_code=204)


@holder_router.get("/routes")
@public
async def own_routes(request: Request) -> Response:
    """List the routes on which the capability's thread can send."""
    return _routes(await _mailbox(request).routes_of(request.scope[_THREAD_KEY]))


@holder_router.post("/routes/{route_id}/messages")
@public
async def send(route_id: Id, body: Message, request: Request) -> Response:
    """Store a message. The answer does not wait for its delivery."""
    return await _send(request, body, route_id)


@holder_router.post("/replies")
@public
async def reply(body: Message, request: Request) -> Response:
    """Answer `reply_to_message_id`, or else the message that last woke the thread."""
    return await _send(request, body, None)


@holder_router.post("/messages/{message_id}/cancel")
@public
async def cancel(message_id: Id, request: Request) -> Response:
    """Take back a message that has not been delivered."""
    receipt = await _mailbox(request).cancel(request.scope[_THREAD_KEY], message_id)
    return json_response(receipt.plain())


@holder_router.get("/inbox")
@public
async def inbox(
    request: Request,
    state: Literal["pending", "delivered"] | None = None,
    limit: Annotated[Limit | None, Query(description=f"Default: {_INBOX_PAGE}.")] = None,
    before: Annotated[int | None, Query(ge=0, lt=2**63, description="A message's `seq`.")] = None,
) -> Response:
    """Return the newest messages to the thread, oldest first. Reading delivers nothing."""
    if (limit := limit or _INBOX_PAGE) > MAX_INBOX_PAGE:
        raise InvalidInputError(f"limit: must be at most {MAX_INBOX_PAGE}")
    found = await _mailbox(request).inbox(
        request.scope[_THREAD_KEY], [state] if state else ["pending", "delivered"], limit, before
    )
    return json_response({"messages": [*map(_shown, found.letters)], "pending": found.pending})


router.routes += holder_router.routes


def _mailbox(request: Request) -> Mailbox:
    runtime = runtime_of(request)
    return Mailbox(runtime.runs.store, runtime.config.mailbox)


async def _may_run(request: Request, thread_id: str) -> None:
    await require_may_run(runtime_of(request), access_of(request), thread_id)


async def _send(request: Request, body: Message, route_id: str | None) -> Response:
    outgoing = Outgoing(
        body.body, body.idempotency_key, route_id, body.reply_to_message_id, body.expects_reply
    )
    receipt = await _mailbox(request).send(request.scope[_THREAD_KEY], outgoing)
    return json_response(receipt.plain())


def _routes(routes: list[Route]) -> Response:
    return json_response({"routes": [route.plain() for route in routes]})


def _shown(letter: Letter) -> dict[str, Any]:
    more = {name: getattr(letter.mail, name) for name in ("seq", "state", "created_at", "run_id")}
    return letter.mail.heading() | more | {"source_label": letter.label, "body": letter.body}
