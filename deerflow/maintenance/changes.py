"""Changing one thread beside a running server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import sqlalchemy as sa

from deerflow.errors import ThreadBusyError
from deerflow.maintenance.history import History
from deerflow.persistence import tables
from deerflow.persistence.database import Database, Work
from deerflow.persistence.thread_keys import ThreadKey, find_thread, lock_thread, require_thread
from deerflow.persistence.transaction import Transaction

T = TypeVar("T")

#: Something that differs whenever a thread's checkpoints do. None for a thread with no data.
Stamp = tuple[Any, ...] | None


@dataclass(slots=True)
class Outcome:
    """What a job did to one thread, or in a dry run would have done."""

    changed: bool
    checkpoints: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    #: What the user should know, such as why nothing was changed.
    note: str = ""


class _DryRunError(Exception):
    pass


def require_idle(transaction: Transaction, thread: ThreadKey) -> None:
    runs = tables.runs.c
    live = sa.select(runs.id).where(runs.thread_key == thread.key, runs.due_at.is_not(None))
    if thread.holder or transaction.execute(live.limit(1)).first():
        raise ThreadBusyError(thread.thread_id)


def stamp_of(transaction: Transaction, thread: ThreadKey | None) -> Stamp:
    """Return the stamp of a thread, which must not be running."""
    if thread is None:
        return None
    require_idle(transaction, thread)
    counts = [
        transaction.execute(
            sa.select(sa.func.count()).where(table.c.thread_key == thread.key)
        ).scalar()
        for table in (tables.checkpoints, tables.writes)
    ]
    return thread.key, thread.epoch, thread.last_seq, *counts


def load_idle(history: History, transaction: Transaction) -> tuple[Stamp, int]:
    """Fill `history` from a thread that is not running. Returns its stamp and its size."""
    thread = require_thread(transaction, history.thread_id)
    stamp = stamp_of(transaction, thread)
    history.load(transaction, thread)
    return stamp, stored_bytes(transaction, thread)


async def commit(
    database: Database,
    thread_id: str,
    stamp: Stamp,
    change: Callable[[Transaction, ThreadKey], None],
    *,
    dry_run: bool,
) -> None:
    """Do `change` to the locked thread, unless that has been used since it had `stamp`."""

    def work(transaction: Transaction) -> None:
        is_new = find_thread(transaction, thread_id) is None
        thread = lock_thread(transaction, thread_id)
        current = stamp_of(transaction, thread)
        if (None if is_new and current and not any(current[2:]) else current) != stamp:
            raise ThreadBusyError(thread_id)
        change(transaction, thread)
        transaction.on_commit(lambda: database.spaces.discard(thread_id))

    await write_or_rehearse(database, work, dry_run=dry_run)


async def write_or_rehearse(database: Database, work: Work[T], *, dry_run: bool) -> T:
    """A dry run does the work too, and rolls it back."""

    def rehearse(transaction: Transaction) -> T:
        raise _DryRunError(work(transaction))

    try:
        return await database.awrite(rehearse if dry_run else work)
    except _DryRunError as rolled_back:
        return cast(T, rolled_back.args[0])


def stored_bytes(transaction: Transaction, thread: ThreadKey) -> int:
    """Return the size of a thread's objects and records, without the database's own overhead."""
    return sum(
        transaction.execute(
            sa.select(sa.func.sum(sa.func.length(column))).where(
                column.table.c.thread_key == thread.key
            )
        ).scalar()
        or 0
        for column in (tables.objects.c.data, *tables.RECORD_COLUMNS)
    )


def thread_ids(transaction: Transaction) -> list[str]:
    """Return the id of every thread that has any data, oldest first."""
    keys = tables.thread_keys.c
    return list(transaction.execute(sa.select(keys.thread_id).order_by(keys.key)).scalars())
