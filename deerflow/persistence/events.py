"""Each thread's log of events.

An event gets its number in the transaction that stores it, or earlier from a `Reservation`.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby, islice
from typing import NamedTuple

import sqlalchemy as sa

from deerflow.errors import DamagedDataError, KeyUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import PLAIN
from deerflow.persistence.numbering import RESERVED, UNUSED, Event, Reservation
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import events, runs, thread_keys
from deerflow.persistence.thread_keys import KEY_COLUMNS, ThreadKey, find_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import ids, objects
from deerflow.persistence.values.space import Record
from deerflow.persistence.values.templates import render

__all__ = ["Event", "EventStore", "Head", "Listener"]

_ROWS_PER_READ = 32
_BYTES_PER_READ = 2**20
#: Longer than any stream is replayed. Afterwards its numbers look like those of expired events.
_UNUSED_SECONDS = 30 * 86400
_THREAD = Prepared(
    sa.select(*KEY_COLUMNS, thread_keys.c.reserved_after).where(
        thread_keys.c.thread_id == sa.bindparam("this")
    )
)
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


#: Told of a thread's events once they are committed; of None, once the thread is deleted.
Listener = Callable[[str, Sequence[Event] | None], None]


class Head(NamedTuple):
    """How far a thread's log reaches."""

    #: The number of the last event that this process can read in order.
    newest: int = 0
    #: No client can have a higher one. It may have one that another process has yet to store.
    highest: int = 0
    thread_key: int | None = None


class EventStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.listeners: list[Listener] = []
        #: Told, on any thread, of a thread's events that are to be sent before they are stored.
        self.send: Callable[[str, Sequence[Event]], None] = lambda thread_id, batch: None
        #: Those of the attempts in this process, by their threads.
        self.reservations: dict[str, Reservation] = {}

    def append(self, transaction: Transaction, thread: ThreadKey, batch: Sequence[Event]) -> None:
        """Number and store `batch` in the log of a locked thread, whoever holds it."""
        if not thread.is_held_by_run:
            return self.append_as_holder(transaction, thread, batch)
        if _reserved_after(transaction, thread) is None:
            thread.set_reserved_after(transaction, thread.last_seq)
            thread.last_seq += RESERVED
        self._number_and_insert(transaction, thread, batch)
        # Streams get them once the holder has stored what it sent before.
        transaction.on_commit(lambda: self.demand(thread.thread_id))
        return transaction.on_commit(lambda: self.announce(thread.thread_id, []))

    def append_as_holder(
        self, transaction: Transaction, thread: ThreadKey, batch: Sequence[Event]
    ) -> None:
        """A holder with a reservation must have closed it, and called `store_sent`."""
        new = self._not_yet_stored(transaction, thread, batch) if batch[0].seq else batch
        if new:
            self._number_and_insert(transaction, thread, new)
        transaction.on_commit(lambda: self.announce(thread.thread_id, batch))

    def store_sent(
        self, transaction: Transaction, thread: ThreadKey, reservation: Reservation
    ) -> None:
        """Store what the holder has sent. If others have written since, it gives up the rest."""
        is_as_known = thread.last_seq == reservation.stored
        after = None if is_as_known else _reserved_after(transaction, thread)
        if after is not None:
            reservation.close()
        sent, last = reservation.sent_after(thread.last_seq if after is None else after)
        self._insert(transaction, thread, sent)
        if after is not None:
            self._leave_unused(transaction, thread, max(last, after), after + RESERVED)
        elif last > thread.last_seq:
            thread.set_last_seq(transaction, last)

    def revoke(self, transaction: Transaction, thread: ThreadKey) -> None:
        """Pass over all numbers of a run that loses its hold, since it may have sent any."""
        after = _reserved_after(transaction, thread)
        after = thread.last_seq if after is None else after
        try:
            self._leave_unused(transaction, thread, after, after + RESERVED)
        except (KeyUnavailableError, DamagedDataError):  # they look like those of expired events
            thread.set_reserved_after(transaction, None)
            thread.set_last_seq(transaction, max(thread.last_seq, after + RESERVED))

    def demand(self, thread_id: str) -> None:
        """Have the thread's holder, if it is in this process, store now what it has sent."""
        if reservation := self.reservations.get(thread_id):
            reservation.on_demand()

    def announce(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        for listener in self.listeners:
            listener(thread_id, batch)

    async def read(
        self, thread_id: str, after: int, thread_key: int | None = None
    ) -> tuple[list[Event], int]:
        """Return the next events that are still kept, and the number of the thread's newest.

        With `thread_key`, a later thread of the same id counts as missing.
        """
        reservation = self.reservations.get(thread_id)
        # Before the table is read, so that no event passes from here to there unseen.
        sent = reservation.sent_after(after)[0] if reservation else []

        def work(transaction: Transaction) -> tuple[list[Event], int]:
            rows = transaction.fetch(_THREAD, {"this": thread_id})
            if not rows or thread_key not in (None, rows[0][0]):
                return [], 0
            *key, reserved_after = rows[0]
            thread = ThreadKey(*key)
            stored = thread.last_seq if reserved_after is None else reserved_after
            own = reservation is not None and reservation.holder == thread.holder
            tail = [event for event in sent if event.seq > stored] if own else []
            found = self._some_after(transaction, thread, after) if after < stored else []
            found = [event for event in found if event.seq <= stored]
            return found or tail, tail[-1].seq if tail else stored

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
        return (await self.head(thread_id)).newest

    async def head(self, thread_id: str) -> Head:
        rows = await self.database.alookup(lambda t: t.fetch(_THREAD, {"this": thread_id}))
        return self.head_of(ThreadKey(*rows[0][:-1]), rows[0][-1]) if rows else Head()

    def head_of(self, thread: ThreadKey, reserved_after: int | None) -> Head:
        newest = thread.last_seq if reserved_after is None else reserved_after
        if not thread.is_held_by_run:
            return Head(newest, newest, thread.key)
        reservation = self.reservations.get(thread.thread_id)
        if reservation and reservation.holder == thread.holder:
            sent = reservation.last
            return Head(max(newest, sent), max(thread.last_seq, sent), thread.key)
        return Head(newest, max(thread.last_seq, newest + RESERVED), thread.key)

    async def expire(self) -> None:
        """Delete the events whose time is up, apart from those of a run that is still going."""
        await self.database.awrite(lambda transaction: transaction.execute(_EXPIRE, {"now": now()}))

    def json(self, event: Event) -> bytes:
        return render(event.data, self.database.serde)

    def _number_and_insert(
        self, transaction: Transaction, thread: ThreadKey, batch: Sequence[Event]
    ) -> None:
        for seq, event in enumerate(batch, thread.last_seq + 1):
            event.seq, event.thread_key = seq, thread.key
        self._insert(transaction, thread, batch)
        thread.set_last_seq(transaction, batch[-1].seq)

    def _insert(self, transaction: Transaction, thread: ThreadKey, batch: Sequence[Event]) -> None:
        rows, space = [], self.database.spaces[thread.thread_id]
        cipher = thread.cipher(transaction) if batch else PLAIN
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
                    "record": cipher.seal(events.c.record, record.data(), alike[-1].seq),
                }
            )
        transaction.run(_INSERT, *rows)

    def _leave_unused(
        self, transaction: Transaction, thread: ThreadKey, used: int, through: int
    ) -> None:
        """End a reservation, and so let streams go on to the events that lie beyond it."""
        batch = [Event(UNUSED, [b"%d" % used], keep=_UNUSED_SECONDS, seq=through)]
        batch[0].thread_key = thread.key
        self._insert(transaction, thread, batch)
        thread.set_reserved_after(transaction, None)
        thread.set_last_seq(transaction, max(thread.last_seq, through))
        while batch[-1].seq < thread.last_seq and (
            beyond := self._after(transaction, thread, batch[-1].seq)
        ):
            batch += beyond
        transaction.on_commit(lambda: self.announce(thread.thread_id, batch))

    def _after(
        self, transaction: Transaction, thread: ThreadKey, after: int, query: Prepared = _READ
    ) -> list[Event]:
        rows = transaction.fetch(query, {"thread": thread.key, "after": after})
        return [e for row in rows for e in self._opened(transaction, thread, *row) if e.seq > after]

    def _some_after(self, transaction: Transaction, thread: ThreadKey, after: int) -> list[Event]:
        """Like `_after`, within the bytes that a slow reader may hold."""
        found: list[Event] = []
        size = 0
        for row in transaction.fetch(_READ, {"thread": thread.key, "after": after}):
            opened = [e for e in self._opened(transaction, thread, *row) if e.seq > after]
            found += opened
            if (size := size + sum(event.size for event in opened)) > _BYTES_PER_READ:
                break
        return found

    def _opened(
        self, transaction: Transaction, thread: ThreadKey, last: int, data: bytes
    ) -> list[Event]:
        space = self.database.spaces[thread.thread_id]
        data = thread.cipher(transaction).open(events.c.record, data, last)
        run_id, entries = objects.open_record(transaction, thread, space, data)
        return [
            Event(name, template, run_id, time=at, seq=seq, thread_key=thread.key)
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


def _reserved_after(transaction: Transaction, thread: ThreadKey) -> int | None:
    found: int | None = transaction.fetch(_THREAD, {"this": thread.thread_id})[0][-1]
    return found
