"""Who holds each thread, and taking it from those who are gone."""

import time
from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.events import EventStore
from deerflow.persistence.tables import runs, thread_keys
from deerflow.persistence.thread_keys import (
    KEY_COLUMNS,
    Holder,
    ThreadKey,
    find_thread,
    lock_thread_if_free,
)
from deerflow.persistence.transaction import Transaction

#: After this long, an edit by a process without a lease is taken to have died with it.
_EDIT_SECONDS = 60

_IS_LIVE = runs.c.due_at.is_not(None)
_RUNNING = sa.update(runs).where(_IS_LIVE, runs.c.status == "running")
_HELD = sa.select(thread_keys.c.thread_id, thread_keys.c.holder).where(
    thread_keys.c.holder.is_not(None)
)
_HELD_WITH_RUNS = _HELD.where(thread_keys.c.key.in_(sa.select(runs.c.thread_key).where(_IS_LIVE)))


class Coordinator:
    """The processes that execute runs. This one is a single process, which needs no lease."""

    process = 0

    def hand_over(
        self, transaction: Transaction, thread_id: str, due: datetime | None = None
    ) -> None:
        """Let some process know that the thread has a run to start, now or when it is `due`."""

    def is_alive(self, process: int) -> bool:
        """Whether no other process can have taken this one, under that number, for dead."""
        return True

    def has_left(self, transaction: Transaction, holder: Holder) -> bool:
        return holder.is_edit and time.time() - int(holder.split(":")[1]) > _EDIT_SECONDS


class Holds:
    """Taking a hold is always safe: its owner's next write is refused."""

    def __init__(self, events: EventStore) -> None:
        self._events, self._database = events, events.database
        self.coordinator = Coordinator()

    async def current(
        self, *, everywhere: bool = False, apart_from: Collection[int] = ()
    ) -> dict[str, Holder]:
        """Return the holder of each thread that has a live run or, slowly, of every thread.

        On Postgres, the holds of the processes `apart_from` can be left out.
        """
        query = _HELD if everywhere else _HELD_WITH_RUNS
        if apart_from:
            process = sa.func.split_part(thread_keys.c.holder, "/", 1)
            query = query.where(process.not_in([*map(str, apart_from)]))
        found = await self._database.aread(lambda transaction: transaction.execute(query).all())
        return {thread_id: Holder(holder) for thread_id, holder in found}

    async def take_back(self, thread_id: str, holder: Holder) -> bool:
        """Free a thread, if its holder is gone or ours. Returns False if it is to be retried."""

        def work(transaction: Transaction) -> bool:
            if not (thread := lock_thread_if_free(transaction, thread_id)):
                return not find_thread(transaction, thread_id)
            is_ours = holder.process == self.coordinator.process and not holder.is_edit
            if thread.holder == holder and (
                is_ours or self.coordinator.has_left(transaction, holder)
            ):
                self._free(transaction, thread)
            return True

        return await self._database.awrite(work)

    async def take_all(self) -> None:
        """Take every thread from the server that held it, which must have stopped."""
        held = sa.select(*KEY_COLUMNS).where(thread_keys.c.holder.is_not(None)).with_for_update()

        def work(transaction: Transaction) -> None:
            for row in transaction.execute(held).all():
                self._release(transaction, ThreadKey(*row))
            transaction.execute(_RUNNING.values(status="pending"))

        await self._database.awrite(work)

    def _release(self, transaction: Transaction, thread: ThreadKey) -> None:
        if thread.is_held_by_run:
            self._events.revoke(transaction, thread)
        thread.set_holder(transaction, None)

    def _free(self, transaction: Transaction, thread: ThreadKey) -> None:
        self._release(transaction, thread)
        transaction.execute(_RUNNING.filter_by(thread_key=thread.key).values(status="pending"))
        self.coordinator.hand_over(transaction, thread.thread_id)


def free_threads_with_due_runs(transaction: Transaction, lost_attempts: int = 0) -> list[str]:
    """With `lost_attempts`, only the runs that have lost at least so many count."""
    query = (
        sa.select(thread_keys.c.thread_id)
        .join(runs, runs.c.thread_key == thread_keys.c.key)
        .where(_IS_LIVE, runs.c.due_at <= now(), thread_keys.c.holder.is_(None))
        .where(runs.c.attempt - sa.func.coalesce(runs.c.handbacks, 0) >= lost_attempts)
        .order_by(runs.c.due_at)
    )
    return list(dict.fromkeys(transaction.execute(query).scalars()))
