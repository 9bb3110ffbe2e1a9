"""From the body and the headers of a request to a `RunRequest`, for both families of routes."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import BeforeValidator, ConfigDict, field_validator, model_validator
from starlette.requests import HTTPConnection, Request

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.persistence.idempotency import IdempotencyKey
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.checkpoint_state import savers
from deerflow.runtime.ids import Name
from deerflow.runtime.model import Cancel, CancelAction, Run
from deerflow.runtime.options import CheckpointAddress, RunOptions, as_list
from deerflow.runtime.runs.launcher import RunRequest

from .auth.rules import access_of, user_of_request
from .fields import thread_path, without_owner
from .middleware.request_log import request_id_of
from .services import runtime_of

_MAX_KEY_LENGTH = 255
_GatewayStreamMode = Literal[
    "values", "messages-tuple", "updates", "debug", "tasks", "checkpoints", "custom"
]
_ONLY_AT_THE_ROOT = (
    "webhook",
    "after_seconds",
    "on_completion",
    "stream_resumable",
    "feedback_keys",
)


class CreateRun(RunOptions):
    assistant_id: Name
    checkpoint_id: Name | None = None
    checkpoint_during: bool | None = None
    if_not_exists: Literal["create", "reject"] = "reject"
    on_completion: Literal["delete", "keep"] = "delete"
    on_disconnect: Literal["cancel", "continue"] = "continue"

    @model_validator(mode="after")
    def _from_older_fields(self) -> Self:
        if self.checkpoint_id:
            at = self.checkpoint or CheckpointAddress()
            self.checkpoint = at.model_copy(update={"checkpoint_id": self.checkpoint_id})
        if self.checkpoint and not (self.checkpoint.checkpoint_id or self.checkpoint.checkpoint_ns):
            self.checkpoint = None
        if self.checkpoint_during is False and "durability" not in self.model_fields_set:
            self.durability = "exit"
        return self


class StartRun(CreateRun):
    """The body under `/api/threads`, which is the SDK's, narrowed. An unknown key is refused."""

    model_config = ConfigDict(extra="forbid")

    assistant_id: Name = ""
    multitask_strategy: Literal["reject", "interrupt", "rollback"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "cancel"
    stream_mode: Annotated[list[_GatewayStreamMode], BeforeValidator(as_list)] = ["values"]  # type: ignore[assignment]

    @field_validator(*_ONLY_AT_THE_ROOT, mode="before")
    @classmethod
    def _is_unset(cls, value: Any) -> Any:
        if value:
            raise ValueError("is not taken under /api/threads; use /threads/{thread_id}/runs")
        return value

    @field_validator("if_not_exists")
    @classmethod
    def _is_create(cls, value: str) -> str:
        if value != "create":
            raise ValueError("must be 'create' or left out")
        return value


async def run_request(
    request: HTTPConnection, thread_id: str | None, body: CreateRun, *, with_key: bool = True
) -> RunRequest:
    await runtime_of(request).webhooks.check(body.webhook)
    return RunRequest(
        thread_id,
        body.assistant_id,
        body,
        user=user_of_request(request),
        create_thread=body.if_not_exists == "create",
        keep_thread=body.on_completion == "keep",
        from_headers=settings_from_headers(request) | trace_from_headers(request),
        request_id=request_id_of(request.scope),
        key=await key_of(request, thread_id) if with_key else None,
    )


async def gateway_run_request(request: Request, thread_id: str, body: StartRun) -> RunRequest:
    access = access_of(request)
    if not body.assistant_id:
        if access:
            await access.thread(thread_id, "read", may_be_new=True)
        body.assistant_id = await assistant_of(runtime_of(request), thread_id)
    metadata = None if access else without_owner(body.metadata)  # or auth says whose it is
    asked = await run_request(request, thread_id, body)
    return replace(asked, thread_metadata=metadata, is_accounted=True)


async def key_of(request: HTTPConnection, thread_id: str | None) -> IdempotencyKey | None:
    """A key belongs to one caller and one thread, so nobody can tell which others have used."""
    given = request.headers.get("idempotency-key")
    # A WebSocket's headers are not those of each command that it carries.
    if given is None or not isinstance(request, Request):
        return None
    key = given.removeprefix('"').removesuffix('"')  # the IETF's draft puts it in quotes
    if not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise InvalidInputError(f"Idempotency-Key: must have 1 to {_MAX_KEY_LENGTH} characters")
    user = user_of_request(request)
    # A hash would confirm the guess of a secret, and a retry may come with a renewed token.
    body = runtime_of(request).secrets.masked_fields(await request.json())
    return IdempotencyKey.of(key, [user and user.identity, thread_id], body)


def settings_from_headers(request: HTTPConnection) -> dict[str, str]:
    rules = runtime_of(request).project.http.configurable_headers
    if not rules.includes:
        return {}
    headers = request.headers
    return {name: ", ".join(headers.getlist(name)) for name in headers if rules.admits(name)}


def trace_from_headers(request: HTTPConnection) -> dict[str, Any]:
    """Return the caller's LangSmith trace, under the keys that a factory needs to continue it."""
    if not (parent := request.headers.get("langsmith-trace")):
        return {}
    trace: dict[str, Any] = {"langsmith-trace": parent}
    for item in ",".join(request.headers.getlist("baggage")).split(","):
        name, _, value = item.strip().partition("=")
        if name == "langsmith-project":
            trace[name] = unquote(value)
        elif name == "langsmith-tags":
            trace[name] = unquote(value).split(",")
        elif name == "langsmith-metadata":
            with suppress(InvalidInputError):  # a proxy may cut baggage short, and the run is sound
                trace[name] = jsonio.loads(unquote(value))
    return trace


def by_client(request: Request, action: CancelAction) -> Cancel:
    if action == "rollback":
        savers.require(runtime_of(request).checkpointer, action)
    return Cancel(action=action, reason="Cancelled by a client")


async def assistant_of(runtime: Runtime, thread_id: str) -> str:
    """Return the assistant for a run that names none: its thread's, or else the project's."""
    thread = await runtime.threads.find(thread_id)
    if name := (thread and thread.assistant_name) or runtime.graphs.default_id:
        return name
    raise InvalidInputError(
        "assistant_id: is required, as the thread has none and the project has several graphs: "
        + ", ".join(runtime.graphs.ids)
    )


def gateway_run_headers(run: Run) -> dict[str, str]:
    return {"Content-Location": f"{thread_path(run.thread_id, '/api')}/runs/{run.run_id}"}
