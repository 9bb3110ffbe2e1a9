"""Threads and their state under `/api/threads`, in the shapes of DeerFlow's gateway."""

import re
import uuid
from typing import Annotated, Any

from fastapi import Request, Response
from langgraph.types import StateSnapshot
from pydantic import AfterValidator, Field, field_validator

from deerflow.errors import NotFoundError
from deerflow.persistence.thread_meta.base import NewThread, ThreadQuery, ThreadRecord
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.summary import status_of
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields

from .. import services
from ..auth.rules import checked_patch, checks_itself, create_own_thread, narrowed, reads_thread
from ..fields import Limit, Offset, without_owner
from ..responses import json_response, read_response
from ..routing import make_router

router = make_router("Gateway threads", "/api/threads")

_FILTER_KEY = re.compile(r"[A-Za-z0-9_-]+")
_NOT_IN_HISTORY = ("source", "writes", "parents", "created_at", "updated_at", "run_durations")
_ALWAYS_IN_HISTORY = ("title", "thread_data")


Metadata = Annotated[dict[str, Any], AfterValidator(without_owner)]


class CreateThread(Fields):
    thread_id: Id | None = None
    assistant_id: Name | None = None
    metadata: Metadata = {}


class PatchThread(Fields):
    metadata: Metadata = {}


class SearchThreads(Fields):
    metadata: dict[str, Any] = {}
    status: Name | None = None
    limit: Limit = Field(100, le=1000)
    offset: Offset = 0

    @field_validator("metadata")
    @classmethod
    def _is_flat(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        for key, value in metadata.items():
            if not _FILTER_KEY.fullmatch(key):
                raise ValueError(f"the key {key!r} may have only letters, digits, _ and -")
            if isinstance(value, dict | list):
                raise ValueError(f"the value of {key} must be a string, number, boolean or null")
        return metadata


class ReplaceState(Fields):
    values: dict[str, Any] = {}
    as_node: Name | None = Field(None, min_length=1)
    checkpoint_id: Name | None = None


class ReadHistory(Fields):
    limit: Limit = Field(10, le=100)
    before: Name | None = Field(None, description="The checkpoint to start with.")
    values: bool = Field(True, description="If false, only the first entry has the messages.")


@router.post("")
@checks_itself
async def create_thread(request: Request, body: CreateThread) -> Response:
    """Make a thread with an empty first checkpoint. A known id returns the stored thread."""
    runtime = getattr(request.app.state, "runtime", None)
    new = NewThread(body.thread_id or str(uuid.uuid4()), body.metadata, body.assistant_id)
    new.ttl = runtime.launcher.default_ttl if runtime else None
    thread = await create_own_thread(request, new, exist_ok=True, first_checkpoint=True)
    return json_response(_thread(thread.record))


@router.post("/search")
@checks_itself
async def search_threads(request: Request, body: SearchThreads) -> Response:
    service = services.thread_service(request)
    query = ThreadQuery(
        metadata=body.metadata,
        status="busy" if body.status == "running" else body.status,
        sort_by="pinned_first",
        limit=body.limit,
        offset=body.offset,
        value_keys=["title"],
        delta_values=service.mode == "delta",
    )
    found, titles = [], services.titles_of(request)
    for record in (await service.threads.search(await narrowed(request, query))).threads:
        title = await titles.in_search(service, record)
        found.append(_thread(record, {"title": title} if title else {}))
    return json_response(found)


@router.get("/{thread_id}")
async def get_thread(request: Request, thread_id: Id) -> Response:
    accessor, thread = await services.read_thread(request, thread_id=thread_id)
    state = await accessor.aget_to_render(thread_config(thread_id))
    payload = _thread(thread.record, await accessor.arender(thread_id, state.values))
    stored = thread.record["status"]
    if state.created_at and stored != "error" and (accessor.has_graph or state.interrupts):
        payload["status"] = status_of(state)
    elif stored == "busy":
        payload["status"] = "idle" if state.created_at is None else "interrupted"
    return read_response(payload, accessor)


@router.patch("/{thread_id}")
@checks_itself
async def patch_thread(request: Request, thread_id: Id, body: PatchThread) -> Response:
    metadata = await checked_patch(request, thread_id, body.metadata)
    thread = await services.thread_service(request).update(thread_id, metadata)
    return json_response(_thread(thread.record))


@router.delete("/{thread_id}")
async def delete_thread(request: Request, thread_id: Name) -> Response:
    service = services.thread_service(request)
    await service.require(thread_id)
    await service.delete(thread_id)
    return json_response({"success": True, "message": f"Deleted thread {thread_id}"})


@router.get("/{thread_id}/state")
async def get_state(request: Request, thread_id: Id) -> Response:
    return await _state_response(request, thread_id, None)


@router.post("/{thread_id}/state")
async def replace_state(request: Request, thread_id: Id, body: ReplaceState) -> Response:
    """Set each given key to the given value, past its reducer. Nothing is scheduled to run."""
    service = services.thread_service(request)
    thread = await service.get(thread_id)
    if body.checkpoint_id == "":
        raise NotFoundError("Checkpoint", '""')
    config = thread_config(thread_id, body.checkpoint_id)
    written = await service.replace_state(config, body.values, body.as_node)
    title = body.values.get("title")
    if title and isinstance(title, str) and "title" in thread.record["metadata"]:
        patch = await checked_patch(request, thread_id, {"title": title})
        await service.update(thread_id, patch)  # or an earlier name would hide it
    return await _state_response(request, thread_id, written["configurable"]["checkpoint_id"])


@router.post("/{thread_id}/history")
@reads_thread
async def get_history(request: Request, thread_id: Id, body: ReadHistory) -> Response:
    service = services.thread_service(request)
    if not (thread := await service.find(thread_id)):
        return json_response([])
    accessor = await service.reader(thread)
    entries: list[dict[str, Any]] = []
    for state in await accessor.ahistory(thread_config(thread_id, body.before), limit=body.limit):
        values = state.values
        if not body.values:
            keys = _ALWAYS_IN_HISTORY if entries else (*_ALWAYS_IN_HISTORY, "messages")
            whole = values if isinstance(values, dict) else {}
            values = {key: whole[key] for key in keys if whole.get(key)}
        entry = await _entry(request, accessor, state, values)
        entry["metadata"] = {k: v for k, v in entry["metadata"].items() if k not in _NOT_IN_HISTORY}
        entries.append(entry)
    return read_response(entries, accessor)


async def _state_response(request: Request, thread_id: str, checkpoint_id: str | None) -> Response:
    accessor, _ = await services.read_thread(request, thread_id=thread_id)
    state = await accessor.aget(thread_config(thread_id, checkpoint_id))
    if state.created_at is None:
        raise NotFoundError("A checkpoint of thread", thread_id)
    payload = await _entry(request, accessor, state, state.values)
    payload["checkpoint"] = {"id": payload["checkpoint_id"], "ts": state.created_at}
    payload["tasks"] = [{"id": task.id, "name": task.name} for task in state.tasks]
    return read_response(payload, accessor)


async def _entry(
    request: Request, accessor: CheckpointStateAccessor, state: StateSnapshot, values: Any
) -> dict[str, Any]:
    at, parent = state.config["configurable"], state.parent_config
    return {
        "checkpoint_id": at["checkpoint_id"],
        "parent_checkpoint_id": parent and parent["configurable"]["checkpoint_id"],
        "metadata": services.secrets_of(request).masked(state.metadata or {}),
        "values": await accessor.arender(at["thread_id"], values),
        "created_at": state.created_at,
        "next": list(state.next),
    }


def _thread(record: ThreadRecord, values: Any = None) -> dict[str, Any]:
    return {
        "thread_id": record["thread_id"],
        "status": "running" if record["status"] == "busy" else record["status"],
        "created_at": record["created_at"],
        "updated_at": record["updated_at"],
        "metadata": record["metadata"],
        "values": {} if values is None else values,
        "interrupts": {},
    }
