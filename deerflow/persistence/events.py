"""Each thread's log of events. An event gets its number in the transaction that stores it."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import groupby, islice

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import events, runs
from deerflow.persistence.thread_keys import ThreadKey, find_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import ids, objects
from deerflow.persistence.values.space import Record
from deerflow.persistence.values.templates import Template, render

_ROWS_PER_READ = 32
_INSERT = Prepared(sa.insert(events))
_READ = Prepared(
    sa.select(events.c.seq, events.c.record)
    .where(events.c.thread_key == sa.bindparam("thread"), events.c.seq > sa.bindparam("after"))
    .order_by(events.c.seq)
    .limit(_ROWS_PER_READ)
)
_LASTING = (
    sa.select(events.c.seq, events.c.record)
    .where(events.c.thread_key == sa.bindparam("thread"), events.c.expires_at.is_(None))
    .limit(_ROWS_PER_READ)
)
_LASTING_AFTER = Prepared(
    _LASTING.where(events.c.seq > sa.bindparam("after")).order_by(events.c.seq)
)
_LASTING_BEFORE = Prepared(
    _LASTING.where(events.c.seq < sa.bindparam("before")).order_by(events.c.seq.desc())
)
_OF_A_LIVE_RUN = sa.exists().where(
    runs.c.thread_key == events.c.thread_key,
    runs.c.due_at.is_not(None),
    runs.c.first_seq <= events.c.seq,
)
_EXPIRE = sa.delete(events).where(events.c.expires_at < sa.bindparam("now"), ~_OF_A_LIVE_RUN)


@dataclass(slots=True)
class Event:
    name: str
    data: Template
    run_id: str | None = None
    #: For how many seconds the event is kept. None keeps it as long as its thread.
    keep: float | None = None
    #: Milliseconds since 1970.
    time: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
    seq: int = 0
    #: Whether it says nothing of the state, and so may be stored ahead of earlier checkpoints.
    is_loose: bool = False


#: Told of a thread's events once they are committed; of None, once the thread is deleted.
Listener = Callable[[str, Sequence[Event] | None], None]


class EventStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.listeners: list[Listener] = []

    def append(self, transaction: Transaction, thread: ThreadKey, batch: Sequence[Event]) -> None:
        """Number and store `batch` in the log of a locked thread."""
        if batch[0].seq and not (batch := self._not_yet_stored(transaction, thread, batch)):
            return
        for seq, event in enumerate(batch, thread.last_seq + 1):
            event.seq = seq
        rows, space = [], self.database.spaces[thread.thread_id]
        for (run_id, keep), group in groupby(batch, lambda event: (event.run_id, event.keep)):
            alike = list(group)
            entries = [[event.name, event.time, event.data] for event in alike]
            record = Record([ids.short(run_id), entries])
            objects.store(transaction, thread, space, record.nodes)
            rows.append(
                {
                    "thread_key": thread.key,
                    "seq": alike[-1].seq,
                    "expires_at": None if keep is None else now() + timedelta(seconds=keep),
                    "record": record.data(),
                }
            )
        transaction.run(_INSERT, *rows)
        thread.set_last_seq(transaction, batch[-1].seq)
        transaction.on_commit(lambda: self.announce(thread.thread_id, batch))

    def announce(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        for listener in self.listeners:
            listener(thread_id, batch)

    async def read(self, thread_id: str, after: int) -> tuple[list[Event], int]:
        """Return the next events that are still kept, and the number of the thread's newest."""

        def work(transaction: Transaction) -> tuple[list[Event], int]:
            if not (thread := find_thread(transaction, thread_id)):
                return [], 0
            return self._after(transaction, thread, after), thread.last_seq

        return await self.database.aread(work)

    async def read_lasting(self, thread_id: str, after: int, limit: int) -> tuple[list[Event], int]:
        """Like `read`, for the events that never expire."""

        def work(transaction: Transaction) -> tuple[list[Event], int]:
            if not (thread := find_thread(transaction, thread_id)):
                return [], 0
            return list(islice(self.lasting(transaction, thread, after), limit)), thread.last_seq

        return await self.database.aread(work)

    def lasting(self, transaction: Transaction, thread: ThreadKey, after: int) -> Iterator[Event]:
        while after < thread.last_seq and (
            found := self._after(transaction, thread, after, _LASTING_AFTER)
        ):
            yield from found
            after = found[-1].seq

    def lasting_since(
        self, transaction: Transaction, thread: ThreadKey, since: datetime
    ) -> list[Event]:
        """Return the newest events that never expire, back to the first that is no newer."""
        found: list[Event] = []
        at = {"thread": thread.key, "before": thread.last_seq + 1}
        while rows := transaction.fetch(_LASTING_BEFORE, at):
            for row in rows:
                for event in reversed(self._opened(transaction, thread, *row)):
                    if event.time <= since.timestamp() * 1000:
                        return found[::-1]
                    found.append(event)
            at["before"] = rows[-1][0]
        return found[::-1]

    async def last_seq(self, thread_id: str) -> int:
        thread = await self.database.alookup(
            lambda transaction: find_thread(transaction, thread_id)
        )
        return thread.last_seq if thread else 0

    async def expire(self) -> None:
        """Delete the events whose time is up, apart from those of a run that is still going."""
        await self.database.awrite(lambda transaction: transaction.execute(_EXPIRE, {"now": now()}))

    def json(self, event: Event) -> bytes:
        return render(event.data, self.database.serde)

    def _after(
        self, transaction: Transaction, thread: ThreadKey, after: int, query: Prepared = _READ
    ) -> list[Event]:
        rows = transaction.fetch(query, {"thread": thread.key, "after": after})
        return [e for row in rows for e in self._opened(transaction, thread, *row) if e.seq > after]

    def _opened(
        self, transaction: Transaction, thread: ThreadKey, last: int, data: bytes
    ) -> list[Event]:
        space = self.database.spaces[thread.thread_id]
        run_id, entries = objects.open_record(transaction, thread, space, data)
        return [
            Event(name, template, run_id, time=at, seq=seq)
            for seq, (name, at, template) in enumerate(entries, last - len(entries) + 1)
        ]

    def _not_yet_stored(
        self, transaction: Transaction, thread: ThreadKey, batch: Sequence[Event]
    ) -> list[Event]:
        """Sift a batch that is tried again. A COMMIT whose answer was lost may have stored it."""
        stored = {
            (event.seq, event.run_id, event.name, event.time)
            for event in self._after(transaction, thread, batch[0].seq - 1)
        }
        return [e for e in batch if (e.seq, e.run_id, e.name, e.time) not in stored]
