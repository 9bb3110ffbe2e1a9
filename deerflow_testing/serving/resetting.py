"""Putting the scratch database back as it was after its first start, for the next test."""

import asyncio
import pickle
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from deerflow.persistence import tables
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assembly import Runtime

#: What deleting the threads leaves, apart from the keys of encryption, which the server caches.
SHARED_TABLES = (
    tables.assistants,
    tables.assistant_versions,
    tables.store_items,
    tables.crons,
    tables.deliveries,
    tables.deletions,
    tables.idempotency_keys,
    tables.usage_calls,
    tables.usage_hours,
    tables.usage_users,
)
#: A run may start others as it is being cancelled.
_ROUNDS = 5

_Rows = dict[str, list[dict[str, Any]]]


class Baseline:
    """What the first start has stored: the graphs' assistants, and whatever a lifespan adds."""

    def __init__(self, runtime: Runtime, file: Path) -> None:
        """`file` keeps it across restarts."""
        self._runtime, self._database = runtime, runtime.database
        if not file.exists():
            file.write_bytes(pickle.dumps(self._database.read(_rows)))
        self._rows: _Rows = pickle.loads(file.read_bytes())

    async def restore(self) -> bool:
        """Return False if only a new server will do."""
        project = self._runtime.project
        if project.checkpointer.path or project.store.path or self._rows[tables.thread_keys.name]:
            return False
        await self._database.awrite(lambda transaction: transaction.execute(tables.crons.delete()))
        for _ in range(_ROUNDS):
            if not (ids := await self._database.aread(_thread_ids)):
                await self._database.awrite(self._put_back)
                self._runtime.crons.changed.set()
                return True
            threads = self._runtime.threads
            await asyncio.gather(*(threads.delete(each, cancel_runs=True) for each in ids))
        return False

    def _put_back(self, transaction: Transaction) -> None:
        for table in SHARED_TABLES:
            transaction.execute(table.delete())
            if rows := self._rows[table.name]:
                transaction.execute(table.insert(), rows)


def _rows(transaction: Transaction) -> _Rows:
    return {
        table.name: [dict(row) for row in transaction.execute(table.select()).mappings()]
        for table in (*SHARED_TABLES, tables.thread_keys)
    }


def _thread_ids(transaction: Transaction) -> list[str]:
    return [*transaction.execute(sa.select(tables.thread_keys.c.thread_id)).scalars()]
