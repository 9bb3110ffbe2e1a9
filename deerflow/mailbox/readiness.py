"""Whether a thread may be woken, and if not, when to look again."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.persistence.columns import now
from deerflow.persistence.tables import runs, threads
from deerflow.persistence.thread_keys import Holder, ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.runs.store.sql import SqlRunStore

_LONGEST_SECONDS = 3600
#: An edit that dies with its process releases nothing.
_EDIT_SECONDS = 5


def when_released() -> datetime:
    """Return a time that is only a fallback: the end of a run or an edit brings it forward."""
    return now() + timedelta(seconds=_LONGEST_SECONDS)


def after_failures(failures: int) -> datetime:
    return now() + timedelta(seconds=min(2**failures, _LONGEST_SECONDS))


def blocked_until(
    store: SqlRunStore, transaction: Transaction, thread: ThreadKey
) -> datetime | None:
    """Return None if the thread has no run, is not being edited and waits for no human."""
    query = sa.select(threads.c.status, threads.c.summary).filter_by(thread_key=thread.key)
    status, summary = transaction.execute(query).first() or ("busy", None)
    if status == "busy":
        return when_released()
    if thread.holder and not store.holds.coordinator.has_left(transaction, Holder(thread.holder)):
        return now() + timedelta(seconds=_EDIT_SECONDS)
    if status == "idle":
        return None
    space = store.database.spaces[thread.thread_id]
    summary = thread.cipher(transaction).open(threads.c.summary, summary)
    has_question = summary and jsonio.loads(space.open(summary)[0][1])
    is_at_breakpoint = status == "interrupted" and not _was_stopped(transaction, thread)
    return when_released() if has_question or is_at_breakpoint else None


def _was_stopped(transaction: Transaction, thread: ThreadKey) -> bool:
    """A cancelled run leaves its thread `interrupted` too, and nobody owes that an answer."""
    started = sa.select(runs.c.status).where(runs.c.thread_key == thread.key, runs.c.attempt > 0)
    last = started.order_by(runs.c.updated_at.desc()).limit(1)
    return transaction.execute(last).scalar() == "interrupted"
