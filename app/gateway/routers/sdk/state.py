"""A thread's state and history."""

from typing import Annotated, Any

from fastapi import Query, Request, Response
from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot, StateUpdate
from pydantic import AfterValidator

from deerflow.config.app_config import get_app_config
from deerflow.errors import InvalidInputError
from deerflow.pacing import Pacer
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.events.payloads import checkpoint_address, state_payload
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import CheckpointAddress, Fields

from ... import services
from ...auth.rules import checked_patch, checks_itself, reads_thread
from ...fields import Limit
from ...responses import json_response, read_response
from ...routing import make_router

router = make_router("Thread state", "/threads/{thread_id}")

#: A long history is read in parts, so that few of its states are in memory as objects.
_STATES_AT_ONCE = 100
_FIELDS = (
    "values",
    "next",
    "tasks",
    "checkpoint",
    "metadata",
    "created_at",
    "parent_checkpoint",
    "interrupts",
)


def _check_field(name: str) -> str:
    if name not in _FIELDS and not name.startswith("values."):
        raise ValueError(f"must be values.<key> or one of {', '.join(_FIELDS)}, not {name!r}")
    return name


Select = list[Annotated[str, AfterValidator(_check_field)]]


class AtCheckpoint(Fields):
    checkpoint: CheckpointAddress = CheckpointAddress()
    checkpoint_id: Name | None = None

    def config(self, thread_id: str) -> RunnableConfig:
        named = {"checkpoint_id": self.checkpoint_id} if self.checkpoint_id else {}
        return {"configurable": self.checkpoint.configurable() | named | {"thread_id": thread_id}}


class ReadState(AtCheckpoint):
    subgraphs: bool = False
    select: Select = []


class UpdateState(AtCheckpoint):
    values: Any = None
    as_node: str | None = None


class PatchState(Fields):
    metadata: dict[str, Any] = {}


class ReadHistory(AtCheckpoint):
    limit: Limit = 1
    before: CheckpointAddress = CheckpointAddress()
    metadata: dict[str, Any] = {}
    select: Select = []


@router.get("/state")
async def get_latest_state(
    request: Request,
    thread_id: Id,
    subgraphs: bool = False,
    checkpoint_ns: Name = "",
    select: Annotated[Select | None, Query()] = None,
) -> Response:
    at = CheckpointAddress(checkpoint_ns=checkpoint_ns)
    body = ReadState(checkpoint=at, subgraphs=subgraphs, select=select or [])
    return await get_state(request, thread_id, body)


@router.get("/state/{checkpoint_id}")
async def get_state_by_id(
    request: Request,
    thread_id: Id,
    checkpoint_id: Name,
    subgraphs: bool = False,
    select: Annotated[Select | None, Query()] = None,
) -> Response:
    body = ReadState(checkpoint_id=checkpoint_id, subgraphs=subgraphs, select=select or [])
    return await get_state(request, thread_id, body)


@router.post("/state/checkpoint")
@reads_thread
async def get_state(request: Request, thread_id: Id, body: ReadState) -> Response:
    accessor, _ = await services.read_thread(request, thread_id=thread_id)
    state = await accessor.aget_to_render(body.config(thread_id), subgraphs=body.subgraphs)
    return read_response(await render_state(request, accessor, state, body.select), accessor)


@router.post("/state")
async def update_state(request: Request, thread_id: Id, body: UpdateState) -> Response:
    """Write values through the graph's reducers, as if `as_node` had returned them."""
    threads, update = services.thread_service(request), StateUpdate(body.values, body.as_node)
    at = checkpoint_address(await threads.update_state(body.config(thread_id), [update])) or {}
    return json_response(
        {"checkpoint": at, "configurable": at, "checkpoint_id": at["checkpoint_id"]}
    )


@router.patch("/state", status_code=204)
@checks_itself
async def patch_state(request: Request, thread_id: Id, body: PatchState) -> Response:
    """Merge keys into the thread's metadata, as the JavaScript client's `patchState` asks."""
    metadata = await checked_patch(request, thread_id, body.metadata)
    await services.thread_service(request).update(thread_id, metadata)
    return Response(status_code=204)


@router.get("/history")
async def get_recent_history(
    request: Request,
    thread_id: Id,
    limit: Limit = 1,
    before: Name | None = None,
    select: Annotated[Select | None, Query()] = None,
) -> Response:
    behind = CheckpointAddress(checkpoint_id=before)
    body = ReadHistory(limit=limit, before=behind, select=select or [])
    return await get_history(request, thread_id, body)


@router.post("/history")
@reads_thread
async def get_history(request: Request, thread_id: Id, body: ReadHistory) -> Response:
    """Return states, newest first. `before` is exclusive."""
    accessor, _ = await services.read_thread(request, thread_id=thread_id)
    config = body.config(thread_id)
    at = config["configurable"]
    at["checkpoint_ns"] = at["checkpoint_ns"] or body.before.checkpoint_ns
    entries: list[dict[str, Any]] = []
    before, max_bytes = body.before.checkpoint_id, get_app_config().server.max_page_bytes
    while wanted := min(body.limit - len(entries), _STATES_AT_ONCE):
        states = await accessor.ahistory(config, limit=wanted, before=before, filter=body.metadata)
        pacer = Pacer()
        for state in states:
            entries.append(await render_state(request, accessor, state, body.select))
            await pacer.pause()
            if accessor.rendered_bytes > max_bytes and len(entries) > 1:
                raise InvalidInputError(
                    f"limit: these states are larger than {max_bytes:,} bytes together "
                    f"(server.max_page_bytes). Ask for {len(entries) - 1:,} at a time, "
                    "or use `select`."
                )
        if len(states) < wanted:
            break
        before = states[-1].config["configurable"]["checkpoint_id"]
    return read_response(entries, accessor)


async def render_state(
    request: Request, accessor: CheckpointStateAccessor, state: StateSnapshot, select: list[str]
) -> dict[str, Any]:
    payload = state_payload(state, services.secrets_of(request))
    if select:
        keys = [name.removeprefix("values.") for name in select if name not in _FIELDS]
        payload = {name: payload[name] for name in select if name in _FIELDS}
        if keys and "values" not in payload:
            whole = state.values if isinstance(state.values, dict) else {}
            payload["values"] = {key: whole[key] for key in keys if key in whole}
    if "values" in payload:
        thread_id = state.config["configurable"]["thread_id"]
        payload["values"] = await accessor.arender(thread_id, payload["values"])
    return payload
