"""Threads kept in a LangGraph store, for an application that embeds the router."""

import asyncio
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, cast

from langgraph.store.base import BaseStore

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.persistence.columns import now
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_meta.base import (
    PINNED_KEY,
    NewThread,
    Summary,
    ThreadMetaStore,
    ThreadPage,
    ThreadQuery,
    ThreadRecord,
    Ttl,
)
from deerflow.persistence.values.templates import render

_NAMESPACE = ("threads",)
_PAGE = 1000


class MemoryThreadMetaStore(ThreadMetaStore):
    """Suits one process and a modest number of threads: a search reads them all."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._lock = asyncio.Lock()

    async def get(self, thread_id: str) -> ThreadRecord | None:
        item = await self._item(thread_id)
        return _record(item, ThreadQuery()) if item else None

    async def create(self, thread: NewThread) -> tuple[ThreadRecord, bool]:
        _refuse_ttl(thread.ttl)
        async with self._lock:
            if existing := await self.get(thread.thread_id):
                return existing, False
            item = dict.fromkeys(
                ["created_at", "updated_at", "state_updated_at"], now().isoformat()
            )
            fields = ("thread_id", "metadata", "assistant_id", "graph_id")
            item |= {name: getattr(thread, name) for name in fields} | {"status": "idle"}
            await self._store.aput(_NAMESPACE, thread.thread_id, item, index=False)
            return _record(item, ThreadQuery()), True

    async def update(
        self, thread_id: str, metadata: Mapping[str, Any], *, ttl: Ttl | None = None
    ) -> ThreadRecord | None:
        _refuse_ttl(ttl)
        async with self._lock:
            if not (item := await self._item(thread_id)):
                return None
            item["metadata"] |= metadata
            if metadata.keys() != {PINNED_KEY}:
                item["updated_at"] = now().isoformat()
            await self._store.aput(_NAMESPACE, thread_id, item, index=False)
            return _record(item, ThreadQuery())

    async def summarize(self, thread_id: str, summary: Summary, hold: Journal) -> None:
        async with self._lock:
            if item := await self._item(thread_id):
                item["updated_at"] = item["state_updated_at"] = now().isoformat()
                item["status"], item["uses_delta"] = summary.status, summary.uses_delta
                item["interrupts"] = jsonio.loads(jsonio.dumps(summary.interrupts))
                item["values"] = summary.values and {
                    key: jsonio.loads(render(template, hold.database.serde))
                    for key, template in summary.values.items()
                }
                await self._store.aput(_NAMESPACE, thread_id, item, index=False)

    async def delete(self, thread_id: str, hold: Journal) -> None:
        async with self._lock:
            await self._store.adelete(_NAMESPACE, thread_id)

    async def search(self, query: ThreadQuery) -> ThreadPage:
        def order(item: dict[str, Any]) -> tuple[Any, ...]:
            if query.sort_by == "pinned_first":
                pinned = item["metadata"].get(PINNED_KEY) is True
                return pinned, item["updated_at"], item["thread_id"]
            return item[query.sort_by], item["thread_id"]

        found = sorted(await self._matching(query), key=order, reverse=query.descending)
        end = query.offset + query.limit
        page = [_record(item, query) for item in found[query.offset : end]]
        return ThreadPage(page, len(found) > end, len(found))

    async def count(self, query: ThreadQuery) -> int:
        return len(await self._matching(query))

    async def _item(self, thread_id: str) -> dict[str, Any] | None:
        item = await self._store.aget(_NAMESPACE, thread_id)
        return deepcopy(item.value) if item else None

    async def _matching(self, query: ThreadQuery) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        while page := await self._store.asearch(_NAMESPACE, limit=_PAGE, offset=len(items)):
            items += (item.value for item in page)
        return [
            item
            for item in items
            if query.status in (None, item["status"])
            and (query.ids is None or item["thread_id"] in query.ids)
            and jsonio.contains(item["metadata"], query.metadata)
            and (query.scope is None or query.scope.admits(item["metadata"]))
            and jsonio.contains(_values(item, query) or {}, query.values)
        ]


def _values(item: dict[str, Any], query: ThreadQuery) -> dict[str, Any] | None:
    return item.get("values") if query.delta_values or not item.get("uses_delta") else None


def _record(item: dict[str, Any], query: ThreadQuery) -> ThreadRecord:
    values = _values(item, query)
    wanted = values and {
        key: jsonio.dumps(value)
        for key, value in values.items()
        if query.value_keys == "all" or key in query.value_keys
    }
    return cast(ThreadRecord, item | {"values": wanted})


def _refuse_ttl(ttl: Ttl | None) -> None:
    if ttl:
        raise InvalidInputError("ttl: this store of threads has nothing that would expire them")
