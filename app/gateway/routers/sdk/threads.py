"""Threads."""

import uuid
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import Header, Request, Response
from langgraph.types import StateUpdate
from pydantic import Field, field_validator

from deerflow import jsonio
from deerflow.config.app_config import get_app_config
from deerflow.errors import NotFoundError, ThreadBusyError
from deerflow.persistence.thread_meta.base import (
    ROOT_KEY,
    NewThread,
    SortKey,
    ThreadQuery,
    ThreadRecord,
    ThreadStatus,
)
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.summary import interrupts_of
from deerflow.runtime.ids import Id
from deerflow.runtime.options import Fields, RunCommand

from ... import extraction, services
from ...auth.rules import (
    access_of,
    checked_patch,
    checks_itself,
    create_own_thread,
    is_allowed,
    narrowed,
    reads_thread,
)
from ...fields import Ids, Limit, Modes, Offset, SortOrder, TtlBody, listed, selected
from ...responses import json_response, page_response, read_response
from ...routing import make_router

router = make_router("Threads", "/threads")

ThreadField = Literal[
    "thread_id",
    "created_at",
    "updated_at",
    "state_updated_at",
    "metadata",
    "config",
    "context",
    "status",
    "values",
    "interrupts",
    "usage",
]


class Update(Fields):
    values: Any = None
    command: RunCommand | None = None
    as_node: str

    def build(self) -> StateUpdate:
        given: Any = self.command.build() if self.command else self.values
        return StateUpdate(given, self.as_node)


class Superstep(Fields):
    updates: list[Update] = Field(min_length=1)


class CreateThread(Fields):
    thread_id: Id | None = None
    metadata: dict[str, Any] = {}
    if_exists: Literal["raise", "do_nothing"] = "raise"
    supersteps: list[Superstep] = []
    ttl: TtlBody | None = None


class PatchThread(Fields):
    metadata: dict[str, Any] = {}
    ttl: TtlBody | None = None


class CountThreads(Fields):
    metadata: dict[str, Any] = {}
    values: dict[str, Any] = {}
    status: ThreadStatus | None = None
    ids: Ids | None = None

    def query(self, request: Request) -> ThreadQuery:
        delta_values = request.app.state.checkpoint_channel_mode == "delta"
        return ThreadQuery(
            self.metadata, self.values, self.ids, self.status, delta_values=delta_values
        )


class SearchThreads(CountThreads):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: SortKey = "created_at"
    sort_order: SortOrder = "desc"
    select: list[ThreadField] | None = None
    extract: dict[str, str] = Field({}, max_length=10)

    @field_validator("extract")
    @classmethod
    def _are_paths(cls, extract: dict[str, str]) -> dict[str, str]:
        for path in extract.values():
            extraction.check_path(path)
        return extract


class PruneThreads(Fields):
    thread_ids: Ids
    strategy: Literal["delete", "keep_latest"] = "delete"


@router.post("")
@checks_itself
async def create_thread(request: Request, body: CreateThread) -> Response:
    ttl = body.ttl.plain() if body.ttl else services.runtime_of(request).launcher.default_ttl
    new = NewThread(body.thread_id or str(uuid.uuid4()), body.metadata, ttl=ttl)
    steps = [[update.build() for update in step.updates] for step in body.supersteps]
    exist_ok = body.if_exists == "do_nothing"
    thread = await create_own_thread(request, new, exist_ok=exist_ok, supersteps=steps)
    if steps or exist_ok:
        return await _with_stored_values(request, thread.record)
    return json_response(_thread(thread.record))


@router.post("/search")
@checks_itself
async def search_threads(request: Request, body: SearchThreads) -> Response:
    paths = {alias: extraction.steps_of(path) for alias, path in body.extract.items()}
    query = body.query(request)
    query.sort_by, query.descending = body.sort_by, body.sort_order == "desc"
    query.limit, query.offset = body.limit, body.offset
    query.max_bytes = get_app_config().server.max_page_bytes
    query.value_keys = extraction.value_keys(body.select, paths.values())
    wanted = [*(body.select or ["interrupts"]), *(path[0] for path in paths.values())]
    query.interrupts = "interrupts" in wanted
    page = await services.thread_service(request).threads.search(await narrowed(request, query))
    found, secrets = [], services.secrets_of(request)
    ids = [record["thread_id"] for record in page.threads]
    usage = (
        await services.runtime_of(request).ledger.of_threads(ids)
        if "usage" in (body.select or ())
        else {}
    )
    for record in page.threads:
        if secrets and "settings" in record:
            record["settings"] = secrets.masked_fields(record["settings"])
        thread = _thread(record)
        if body.select:
            thread |= {"context": {}, **record.get("settings", {})}
            thread["usage"] = usage.get(record["thread_id"])
        extracted = {alias: extraction.extract(record, path) for alias, path in paths.items()}
        found.append(selected(thread, body.select) | ({"extracted": extracted} if paths else {}))
    return page_response(found, body.offset, more=page.has_more, total=page.total)


@router.post("/count")
@checks_itself
async def count_threads(request: Request, body: CountThreads) -> Response:
    query = await narrowed(request, body.query(request))
    return json_response(await services.thread_service(request).threads.count(query))


@router.post("/prune")
@checks_itself
async def prune_threads(request: Request, body: PruneThreads) -> Response:
    """Threads that are unknown, another's, or with `keep_latest` busy are passed over."""
    service, access, count = services.thread_service(request), access_of(request), 0
    for thread_id in dict.fromkeys(body.thread_ids):
        if access and not await is_allowed(access.thread(thread_id, "delete")):
            continue
        with suppress(NotFoundError, ThreadBusyError):
            await service.require(thread_id)
            await service.prune(thread_id, body.strategy)
            count += 1
    return json_response({"pruned_count": count})


@router.get("/{thread_id}")
async def get_thread(request: Request, thread_id: Id, include: Modes = None) -> Response:
    included = listed("include", include, ("ttl", "usage"))
    accessor, thread = await services.read_thread(request, thread_id=thread_id)
    state = await accessor.aget_to_render(thread_config(thread_id))
    payload = _thread(thread.record) | {"interrupts": interrupts_of(state)}
    if state.created_at:
        payload["values"] = await accessor.arender(thread_id, state.values)
    if "usage" in included:
        ledger = services.runtime_of(request).ledger
        payload["usage"] = (await ledger.of_threads([thread_id]))[thread_id]
    if "ttl" in included:
        ttl, expires_at = thread.record.get("ttl"), thread.record.get("expires_at")
        payload["ttl"] = ttl and {**ttl, "ttl_minutes": ttl["ttl"], "expires_at": expires_at}
    return read_response(payload, accessor)


@router.patch("/{thread_id}")
@checks_itself
async def patch_thread(
    request: Request, thread_id: Id, body: PatchThread, prefer: Annotated[str, Header()] = ""
) -> Response:
    ttl = body.ttl.plain() if body.ttl else None
    metadata = await checked_patch(request, thread_id, body.metadata)
    thread = await services.thread_service(request).update(thread_id, metadata, ttl=ttl)
    if "return=minimal" in prefer:
        return Response(status_code=204)
    return await _with_stored_values(request, thread.record)


@router.delete("/{thread_id}", status_code=204)
async def delete_thread(request: Request, thread_id: Id) -> Response:
    """Delete a thread with its runs and checkpoints. Its live runs are cancelled first."""
    service = services.thread_service(request)
    await service.require(thread_id)
    await service.delete(thread_id, cancel_runs=True)
    return Response(status_code=204)


@router.post("/{thread_id}/copy")
@reads_thread
async def copy_thread(request: Request, thread_id: Id) -> Response:
    service = services.thread_service(request)
    access = access_of(request)
    copy = await service.copy(await service.get(thread_id), access.new_thread if access else None)
    return await _with_stored_values(request, copy.record)


async def _with_stored_values(request: Request, record: ThreadRecord) -> Response:
    """Answer with the values that search shows, which takes no graph and meets no gate."""
    query = CountThreads(ids=[record["thread_id"]]).query(request)
    query.value_keys = "all"
    found = (await services.thread_service(request).threads.search(query)).threads
    if found:
        record["values"], record["interrupts"] = found[0]["values"], found[0]["interrupts"]
    return json_response(_thread(record))


def _thread(record: ThreadRecord) -> dict[str, Any]:
    stored = record.get("values")
    values = {key: jsonio.Rendered(data) for key, data in (stored or {}).items()}
    return {
        "thread_id": record["thread_id"],
        "created_at": record["created_at"],
        "updated_at": record["updated_at"],
        "state_updated_at": record.get("state_updated_at", record["updated_at"]),
        "metadata": record["metadata"],
        "status": record["status"],
        "error": record.get("error"),
        "config": {},
        "values": None if stored is None else values.get(ROOT_KEY, values),
        "interrupts": record.get("interrupts") or {},
    }
