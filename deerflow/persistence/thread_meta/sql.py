"""Threads in the database."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.erasure import erase_thread
from deerflow.persistence.events import EventStore
from deerflow.persistence.journal import Journal, Step
from deerflow.persistence.tables import threads
from deerflow.persistence.thread_keys import ThreadKey, lock_existing_thread, lock_thread
from deerflow.persistence.thread_meta import rows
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
from deerflow.persistence.thread_meta.deletions import record_deletion
from deerflow.persistence.thread_meta.search import Search
from deerflow.persistence.thread_meta.terms import reindex
from deerflow.persistence.transaction import Transaction

OnPatch = Callable[[Transaction, ThreadKey, Mapping[str, Any]], object]


class SqlThreadMetaStore(ThreadMetaStore):
    def __init__(
        self,
        database: Database,
        on_create: Callable[[str], object] = lambda _: None,
        on_patch: OnPatch = lambda *_: None,
    ) -> None:
        """`on_create` is told the id of each thread that `create` has made.

        `on_patch` gets the metadata that `update` changes, within its transaction.
        """
        self._database = database
        self.on_create = on_create
        self._on_patch = on_patch

    async def get(self, thread_id: str) -> ThreadRecord | None:
        row = await self._database.alookup(lambda transaction: rows.get(transaction, thread_id))
        return rows.to_record(row) if row else None

    async def create(self, thread: NewThread) -> tuple[ThreadRecord, bool]:
        def work(transaction: Transaction) -> tuple[ThreadRecord, bool]:
            key = lock_thread(transaction, thread.thread_id)
            existing = rows.get(transaction, thread.thread_id)
            return rows.to_record(existing or rows.insert(transaction, key, thread)), not existing

        record, is_new = await self._database.awrite(work)
        if is_new:
            self.on_create(thread.thread_id)
        return record, is_new

    async def update(
        self, thread_id: str, metadata: Mapping[str, Any], *, ttl: Ttl | None = None
    ) -> ThreadRecord | None:
        def work(transaction: Transaction) -> ThreadRecord | None:
            thread = lock_existing_thread(transaction, thread_id)
            if not (thread and (row := rows.get(transaction, thread_id))):
                return None
            changed = {key: new for key, new in metadata.items() if row["metadata"].get(key) != new}
            self._on_patch(transaction, thread, changed)
            changes = {"metadata": {**row["metadata"], **metadata}, "ttl": ttl or row["ttl"]}
            only_pins = metadata.keys() == {PINNED_KEY} and not ttl
            rows.update(transaction, row, changes, touch=not only_pins)
            return rows.to_record(row)

        return await self._database.awrite(work)

    async def summarize(self, thread_id: str, summary: Summary, hold: Journal) -> None:
        def step(transaction: Transaction, thread: ThreadKey) -> None:
            if row := rows.get(transaction, thread_id):
                changes = rows.summary_changes(transaction, thread, hold.space, summary)
                if row["status"] != "busy":  # a run may have been queued during the edit
                    changes["status"] = summary.status
                rows.update(transaction, row, changes)

        await self._do(step, thread_id, hold)

    async def delete(self, thread_id: str, hold: Journal) -> None:
        await self._do(partial(self._erase, hold.events), thread_id, hold)

    async def delete_unreadable(self, thread_id: str, events: EventStore) -> None:
        """Delete a thread whatever its runs, which nobody can read to cancel them."""

        def work(transaction: Transaction) -> None:
            if thread := lock_existing_thread(transaction, thread_id):
                self._erase(events, transaction, thread)

        await self._database.awrite(work)

    async def search(self, query: ThreadQuery) -> ThreadPage:
        return await self._database.aread(lambda t: Search(self._database, t, query).page())

    async def count(self, query: ThreadQuery) -> int:
        return await self._database.aread(lambda t: Search(self._database, t, query).count())

    async def expired(self, limit: int) -> list[ThreadRecord]:
        """Return threads whose time to live is up, and which have no run."""
        query = (
            sa.select(*rows.COLUMNS)
            .where(threads.c.expires_at <= now(), threads.c.status != "busy")
            .order_by(threads.c.expires_at)
            .limit(limit)
        )
        return await self._database.aread(
            lambda t: [rows.to_record(rows.from_columns(t, row)) for row in t.execute(query).all()]
        )

    async def stop_expiry(
        self, thread_id: str, hold: Journal, until: datetime | None = None
    ) -> None:
        """Let the thread be until then, or its next activity starts its time to live again."""

        def step(transaction: Transaction, _: ThreadKey) -> None:
            if row := rows.get(transaction, thread_id):
                rows.update(transaction, row, {"expires_at": until}, touch=False)

        await self._do(step, thread_id, hold)

    def _erase(self, events: EventStore, transaction: Transaction, thread: ThreadKey) -> None:
        if row := rows.get(transaction, thread.thread_id):
            reindex(transaction, thread.key, metadata := rows.indexed_metadata(row), {})
            if row["listed"]:
                record_deletion(transaction, thread.thread_id, metadata)
        erase_thread(self._database, transaction, thread)
        transaction.on_commit(lambda: events.announce(thread.thread_id, None))

    async def _do(self, step: Step, thread_id: str, hold: Journal) -> None:
        """Do `step` in one transaction with the hold's other writes, if they share a database."""
        if hold.database is self._database:
            hold.at_close(step)
        else:
            await self._database.awrite(lambda t: step(t, lock_thread(t, thread_id)))
