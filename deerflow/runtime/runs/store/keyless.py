"""Cancelling the runs of a thread whose key a project's handler does not give.

A run's ending takes the key: its last event, its webhook, its rollback. So such a run is stopped
and marked, and stays in the queue only to be ended once the key is back. Its thread is not busy
meanwhile. That is the one case in which a thread that is not busy has a live run.
"""

from collections.abc import Callable

import sqlalchemy as sa

from deerflow.errors import KeyUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import shared_cipher
from deerflow.persistence.tables import runs, threads
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.model import Cancel, Run
from deerflow.runtime.runs.store import rows

_THREAD = sa.bindparam("thread", type_=sa.BigInteger)
_LIVE = sa.select(runs.c.run_id, runs.c.status, runs.c.attempt, runs.c.cancel, runs.c.due_at).where(
    runs.c.thread_key == _THREAD, runs.c.due_at.is_not(None)
)
_HAS_STOPPED = sa.and_(runs.c.status == "pending", runs.c.cancel.is_not(None))
_FREE = (
    sa.update(threads)
    .where(threads.c.thread_key == _THREAD, threads.c.status == "busy")
    .where(~_LIVE.where(~_HAS_STOPPED).exists())
    .values(status=threads.c.rest_status, updated_at=sa.bindparam("now"))
)


def may_happen(database: Database) -> bool:
    return bool(database.ring and database.ring.keys.has_handlers)


def lacks_key(database: Database, transaction: Transaction, thread: ThreadKey) -> bool:
    try:
        if may_happen(database):
            thread.cipher(transaction)
    except KeyUnavailableError:
        return True
    return False


def require_keys(transaction: Transaction, thread: ThreadKey) -> None:
    """Get those of an ending before it writes. A webhook takes the tenant's newest key."""
    shared_cipher(transaction, thread.cipher(transaction).context_of()).context_of()


def cancel(
    transaction: Transaction, thread: ThreadKey, cancel: Cancel, which: Callable[[Run], bool]
) -> list[Run]:
    """Mark the live runs that `which` picks. They count against no user's limits any more."""
    picked = []
    for row in transaction.execute(_LIVE, {"thread": thread.key}).mappings().all():
        if which(run := rows.outline(thread, row)):
            rows.mark_cancelled(transaction, run, cancel)
            this = sa.update(runs).filter_by(run_id=run.run_id)
            transaction.execute(this.values(user_key=None, due_at=min(row["due_at"], now())))
            picked.append(run)
    return picked


def stopped(transaction: Transaction, thread: ThreadKey) -> set[str]:
    return set(transaction.execute(_LIVE.where(_HAS_STOPPED), {"thread": thread.key}).scalars())


def free_thread(database: Database, transaction: Transaction, thread: ThreadKey) -> None:
    """Give the thread its status at rest, if all its runs are cancelled and have stopped."""
    if may_happen(database):
        transaction.execute(_FREE, {"thread": thread.key, "now": now()})


def is_freed(database: Database, transaction: Transaction, thread: ThreadKey) -> bool:
    """Whether its runs need not keep it from being deleted. With the key they are ended first."""
    row = thread_rows.get(transaction, thread.thread_id) if may_happen(database) else None
    return row is not None and "problem" in row and row["status"] != "busy"
