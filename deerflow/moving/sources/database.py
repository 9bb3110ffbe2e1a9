"""A database with the tables of LangGraph's stock saver or store, and perhaps of Aegra."""

import json
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from deerflow.errors import NotFoundError
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.maintenance.stock import TABLES, stock_thread_ids
from deerflow.moving.records import (
    BareThread,
    SourceAssistant,
    SourceCron,
    SourceItem,
    SourceThread,
)
from deerflow.moving.report import THREAD, Report
from deerflow.moving.sources import aegra
from deerflow.moving.sources.tables import Tables
from deerflow.persistence import tables as own_tables

#: Where DeerFlow keeps its threads' metadata and owners.
_DEERFLOW_THREADS = "threads_meta"
_BOOKKEEPING = ("checkpoint_migrations", "store_migrations", "vector_migrations", "alembic_version")


class DatabaseSource:
    concurrency = 1

    def __init__(self, database: ReadOnlyDatabase, keys: Sequence[bytes] = ()) -> None:
        """`keys` are tried on what the saver has encrypted."""
        self._database, self._tables = database, Tables(database)
        with database.snapshot() as transaction:
            #: Those that have checkpoints. None without the tables of a stock saver.
            self.stock_ids = stock_thread_ids(transaction)
        self.has_store = self._tables.has("store", "prefix", "key", "value")
        is_aegra = self.stock_ids is not None and aegra.has_tables(self._tables)
        self._aegra = aegra.Aegra(self._tables, keys) if is_aegra else None

    @property
    def has_owners(self) -> bool:
        return self._aegra is not None

    def pass_over(self, thread_ids: Sequence[str]) -> None:
        """Leave out the stock threads that our own tables in the same database have too."""
        if self.stock_ids and thread_ids:
            self.stock_ids = sorted(set(self.stock_ids).difference(thread_ids))

    async def count_threads(self) -> int:
        return self._tables.count("thread") if self._aegra else len(self.stock_ids or ())

    async def threads(self) -> AsyncIterator[SourceThread | BareThread]:
        if self._aegra:
            for thread in self._aegra.threads():
                yield thread
        else:
            for thread_id in self.stock_ids or ():
                yield BareThread(thread_id, self._database)

    async def thread(self, thread_id: str) -> SourceThread | BareThread:
        if self.stock_ids is None:
            raise NotFoundError("Thread", thread_id)
        found = self._aegra.thread(thread_id) if self._aegra else None
        return found or BareThread(thread_id, self._database)

    async def assistants(self) -> AsyncIterator[SourceAssistant]:
        for assistant in self._aegra.assistants() if self._aegra else ():
            yield assistant

    async def crons(self) -> AsyncIterator[SourceCron]:
        for cron in self._aegra.crons() if self._aegra else ():
            yield cron

    async def items(self) -> AsyncIterator[Sequence[SourceItem]]:
        for page in self._tables.pages("store", "prefix", "key") if self.has_store else ():
            vectors = self._vectors([(row["prefix"], row["key"]) for row in page])
            items = [
                SourceItem(
                    tuple(row["prefix"].split(".")),
                    row["key"],
                    _json(row["value"]) if self._database.is_sqlite else row["value"],
                    _moment(row["created_at"]),
                    _moment(row["updated_at"]),
                    has_ttl=True,
                    ttl_minutes=row.get("ttl_minutes"),
                    expires_at=row.get("expires_at") and _moment(row["expires_at"]),
                    vectors=None if vectors is None else vectors[row["prefix"], row["key"]],
                )
                for row in page
            ]
            yield [*map(self._aegra.with_owner, items)] if self._aegra else items

    async def report_rest(self, report: Report) -> None:
        known = {*_BOOKKEEPING, *own_tables.metadata.tables}
        known |= {*TABLES["sqlite"], *TABLES["postgresql"]} if self.stock_ids is not None else set()
        known |= {"store", "store_vectors"} if self.has_store else set()
        if self._aegra:
            known |= {*aegra.TABLES}
            for thread_id in self._aegra.deleted_thread_ids():
                text = "Aegra has deleted it, and kept its checkpoints: to import those, name it"
                report.note(THREAD, thread_id, text)
        if self._tables.has(_DEERFLOW_THREADS) and (rows := self._tables.count(_DEERFLOW_THREADS)):
            reason = "DeerFlow's own tables, with its threads' metadata and runs, cannot be read"
            report.fail("row", _DEERFLOW_THREADS, reason, rows)
        for name in sorted(self._tables.names - known):
            if not name.startswith(("df_", "procrastinate_")):
                report.note("table", name, "it is not one that this command reads")

    def _vectors(self, addresses: list[Any]) -> dict[Any, list[list[float]]] | None:
        if not self._tables.has("store_vectors"):
            return None
        prefix, key = sa.column("prefix", sa.Text), sa.column("key", sa.Text)
        stored: Any = sa.column("embedding")
        query = sa.select(prefix, key, stored if self._database.is_sqlite else stored.cast(sa.Text))
        query = query.select_from(sa.table("store_vectors"))
        found = defaultdict(list)
        with self._database.snapshot() as transaction:
            for row in transaction.execute(query.where(sa.tuple_(prefix, key).in_(addresses))):
                if (vector := row[2]) is not None:
                    is_text = isinstance(vector, str)  # pgvector prints a vector as JSON does
                    found[row[0], row[1]].append(
                        json.loads(vector) if is_text else array("f", vector).tolist()
                    )
        return found


def _json(stored: str | bytes) -> Any:
    try:
        return json.loads(stored)
    except ValueError:
        return None  # which fails that item alone


def _moment(stored: datetime | str) -> datetime:
    """SQLite's `CURRENT_TIMESTAMP` is in UTC, and does not say so."""
    moment = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
