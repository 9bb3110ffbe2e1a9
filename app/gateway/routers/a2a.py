"""A2A: each assistant is an agent, a context is a thread, and a task is a run."""

from fastapi import Request, Response

from deerflow.errors import InvalidInputError
from deerflow.persistence.deliveries import Push
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.ids import Name

from ..assistants import runnable_assistant
from ..auth.rules import checks_itself
from ..extras import load_extra
from ..responses import json_response
from ..routing import make_router
from ..services import runtime_of

router = make_router("A2A")

_ANY_OBJECT = {"content": {"application/json": {"schema": {"type": "object"}}}}


@router.post("/a2a/{assistant_id}", openapi_extra={"requestBody": _ANY_OBJECT})
@checks_itself
async def call_agent(request: Request, assistant_id: Name) -> Response:
    """Answer a JSON-RPC request of A2A 1.0 or 0.3."""
    await load_extra("a2a.endpoint", "A2A", "a2a")
    from ..a2a.endpoint import answer

    return await answer(request, await runnable_assistant(request, assistant_id))


@router.get("/a2a/{assistant_id}")
@router.get("/a2a/{assistant_id}/.well-known/agent-card.json")
@checks_itself
async def get_card(request: Request, assistant_id: Name) -> Response:
    await load_extra("a2a.card", "A2A", "a2a")
    from ..a2a.card import card_of

    card = await card_of(request, await runnable_assistant(request, assistant_id), assistant_id)
    # Its URLs are made from the request's headers, so no cache may give it to another caller.
    return json_response(card, headers={"Cache-Control": "no-store"})


@router.get("/.well-known/agent-card.json")
@checks_itself
async def find_card(request: Request, assistant_id: Name | None = None) -> Response:
    """Without `assistant_id` it is the card of the project's default graph."""
    graphs = runtime_of(request).graphs
    if not (name := assistant_id or graphs.default_id):
        raise InvalidInputError(
            "assistant_id: is required, as the project has several graphs: " + ", ".join(graphs.ids)
        )
    return await get_card(request, name)


async def render_push(runtime: Runtime, push: Push) -> bytes:
    await load_extra("a2a.push", "A push notification", "a2a")
    from ..a2a.push import body_of

    return await body_of(runtime, push)
