"""Threads as the console lists and opens them, at a cost that their messages have no part in."""

from contextlib import suppress
from dataclasses import dataclass, replace

from deerflow.errors import (
    CheckpointModeMismatchError,
    DamagedDataError,
    DeerflowError,
    GraphUnavailableError,
)
from deerflow.maintenance.changes import stored_bytes
from deerflow.maintenance.inspection import Document
from deerflow.pacing import Pacer
from deerflow.persistence.thread_keys import find_thread
from deerflow.persistence.thread_meta.base import ThreadQuery, ThreadRecord
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.threads import Thread
from deerflow.turns.reading import CHANNEL
from deerflow.turns.titles import TITLE_KEY, Titles

#: No index holds titles, so one request looks at no more threads than this.
MAX_SCANNED = 1000
_SCAN_PAGE = 200


def graph_choices(graphs: GraphRegistry) -> list[Document]:
    """Return the graphs for a new thread, those first that can run as the server is set up."""

    def is_ready(graph_id: str) -> bool:
        with suppress(DeerflowError):
            graphs.require_runnable(graph_id)
            return True
        return False

    choices = [{"graph_id": graph_id, "ready": is_ready(graph_id)} for graph_id in graphs.ids]
    return sorted(choices, key=lambda choice: not choice["ready"])


@dataclass(frozen=True, slots=True)
class Catalogue:
    runtime: Runtime
    titles: Titles

    async def search(self, query: ThreadQuery, text: str) -> tuple[list[Document], int | None]:
        """Return those whose title or id has each word of `text`, and the offset to go on from."""
        words, wanted, offset = text.casefold().split(), query.limit, query.offset
        found: list[Document] = []
        has_more, pacer = True, Pacer()
        while has_more and len(found) < wanted and offset < query.offset + MAX_SCANNED:
            part = replace(query, offset=offset, limit=_SCAN_PAGE if words else wanted)
            page = await self.runtime.threads.threads.search(self._with_title(part))
            has_more = page.has_more
            for record in page.threads:
                if len(found) == wanted:
                    has_more = True
                    break
                row, offset = await self._row(record), offset + 1
                if all(word in f"{row['title']} {row['thread_id']}".casefold() for word in words):
                    found.append(row)
                await pacer.pause()
        return await self._with_sizes(found), offset if has_more else None

    async def overview(self, thread_id: str) -> Document:
        """Describe one thread, and what keeps it from being read or run, without failing on it."""
        thread = await self.runtime.threads.get(thread_id)
        query = self._with_title(ThreadQuery(ids=[thread_id], interrupts=True))
        record = next(
            iter((await self.runtime.threads.threads.search(query)).threads), thread.record
        )
        (row,) = await self._with_sizes([await self._row(record)])
        asked = (record.get("interrupts") or {}).values()
        return row | {
            "graph_id": thread.graph_name,
            "assistant_id": record["assistant_id"],
            "settings": self.runtime.secrets.masked_fields(record.get("settings", {})),
            "error": record.get("error"),
            "interrupts": [each for of_task in asked for each in of_task],
            "run_id": await self._live_run(thread_id) if record["status"] == "busy" else None,
            **await self._condition(Thread(record, thread.has_row)),
        }

    async def _condition(self, thread: Thread) -> Document:
        facts: Document = {"conflict": None, "degraded": None, "has_messages": None, "next": []}
        reader, config = await self.runtime.threads.reader(thread), thread_config(thread.thread_id)
        try:
            await reader.agate(config)
        except CheckpointModeMismatchError as error:
            return facts | {"conflict": str(error), "mode": "delta"}
        except DamagedDataError:
            return facts  # each view says what it cannot read, and the thread can be deleted
        if thread.graph_name is None:
            return facts
        if not reader.has_graph:
            return facts | {"degraded": reader.problem}
        facts["has_messages"] = CHANNEL in reader.graph.channels
        if thread.record["status"] in ("interrupted", "error") or not thread.has_row:
            with suppress(GraphUnavailableError, DamagedDataError):
                facts["next"] = list((await reader.aget(config)).next)
        return facts

    async def _live_run(self, thread_id: str) -> str | None:
        for status in ("running", "pending"):
            page = self.runtime.runs.store.page(thread_id, limit=1, offset=0, status=status)
            if runs := await page:
                return runs[0].run_id
        return None

    async def _row(self, record: ThreadRecord) -> Document:
        return {
            "thread_id": record["thread_id"],
            "title": str(await self.titles.in_search(self.runtime.threads, record)),
            "status": record["status"],
            "mode": "delta" if record.get("uses_delta") else "full",
            "updated_at": record["updated_at"],
        }

    def _with_title(self, query: ThreadQuery) -> ThreadQuery:
        return replace(
            query, value_keys=[TITLE_KEY], delta_values=self.runtime.threads.mode == "delta"
        )

    async def _with_sizes(self, rows: list[Document]) -> list[Document]:
        def size(transaction: Transaction, thread_id: str) -> int:
            thread = find_thread(transaction, thread_id)
            return stored_bytes(transaction, thread) if thread else 0

        return await self.runtime.database.aread(
            lambda transaction: [r | {"bytes": size(transaction, r["thread_id"])} for r in rows]
        )
