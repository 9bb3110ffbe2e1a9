"""Threads as the console lists and opens them, at a cost that their messages have no part in."""

from contextlib import suppress
from dataclasses import dataclass, replace

from deerflow.console.questions import asked_again
from deerflow.console.search import rank_of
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


async def graph_choices(graphs: GraphRegistry) -> list[Document]:
    """Return the graphs for a new thread, those first that can run as the server is set up."""

    async def is_ready(graph_id: str) -> bool:
        with suppress(DeerflowError):
            await graphs.require_runnable(graph_id)
            return True
        return False

    choices = [{"graph_id": graph_id, "ready": await is_ready(graph_id)} for graph_id in graphs.ids]
    return sorted(choices, key=lambda choice: not choice["ready"])


@dataclass(frozen=True, slots=True)
class Catalogue:
    runtime: Runtime
    titles: Titles

    async def search(self, query: ThreadQuery, text: str) -> tuple[list[Document], int | None]:
        """Return a page of the threads that match `text`, and the offset to go on from.

        Each `MAX_SCANNED` threads are ranked among themselves, and their matches take the first
        of their offsets.
        """
        if not text.strip():
            found, has_more = await self._rows(query)
            return await self._with_sizes(found), query.offset + len(found) if has_more else None
        skipped = query.offset % MAX_SCANNED
        start = query.offset - skipped
        found, has_more = await self._matches(replace(query, offset=start), text)
        offset = start + MAX_SCANNED if has_more else None
        if skipped + query.limit < len(found):
            offset = query.offset + query.limit
        return await self._with_sizes(found[skipped : skipped + query.limit]), offset

    async def _matches(self, query: ThreadQuery, text: str) -> tuple[list[Document], bool]:
        found: list[Document] = []
        for offset in range(query.offset, query.offset + MAX_SCANNED, _SCAN_PAGE):
            rows, has_more = await self._rows(replace(query, offset=offset, limit=_SCAN_PAGE))
            for row in rows:
                if (rank := rank_of(text, row["title"], row["thread_id"])) is not None:
                    found.append(row | {"rank": rank})
            if not has_more:
                break
        return sorted(found, key=lambda row: row["rank"]), has_more

    async def _rows(self, query: ThreadQuery) -> tuple[list[Document], bool]:
        page = await self.runtime.threads.threads.search(self._with_title(query))
        rows, pacer = [], Pacer()
        for record in page.threads:
            rows.append(await self._row(record))
            await pacer.pause()
        return rows, page.has_more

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
            "broke_off": await self._broke_off(thread_id),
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
                state = await reader.aget(config)
                facts["next"] = list(state.next)
                facts |= await asked_again(reader, state, self.runtime.runs.store)
        return facts

    async def _broke_off(self, thread_id: str) -> str | None:
        """Say whether the last run has `failed` or was `stopped`."""
        for run in await self.runtime.runs.store.page(thread_id, limit=1):
            if run.error:
                return "failed"
            if run.status == "interrupted" and run.cancel:
                return "stopped"
        return None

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
