"""Storing the events that runs have sent already, in transactions that many runs share."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import islice

import sqlalchemy as sa

from deerflow.persistence.events import EventStore
from deerflow.persistence.numbering import Reservation
from deerflow.persistence.tables import thread_keys
from deerflow.persistence.thread_keys import KEY_COLUMNS, ThreadKey
from deerflow.persistence.transaction import Transaction

#: A row and its index entries cost as much as ten tokens, so each row should have many.
_SECONDS = 1.0
#: Few enough that no thread stays locked for long.
_THREADS_AT_ONCE = 100

_LOCK = (
    sa.select(*KEY_COLUMNS)
    .where(thread_keys.c.thread_id.in_(sa.bindparam("ids", expanding=True)))
    .with_for_update(skip_locked=True)
)


class WriteBehind:
    """It does only the plain case. At any other, the run's own journal is asked to flush."""

    def __init__(self, events: EventStore, is_blocked: Callable[[], bool] = bool) -> None:
        """While the event loop `is_blocked`, no run is told of other processes' events."""
        self._events, self._is_blocked = events, is_blocked
        self._due = 0.0
        self._writing: Future[None] | None = None

    def store_if_due(self) -> None:
        """Call this often, from one thread."""
        if time.monotonic() < self._due or (self._writing and not self._writing.done()):
            return
        self._due = time.monotonic() + _SECONDS
        everyone, reservations = self._is_blocked(), self._events.reservations.copy()
        waiting = (item for item in reservations.items() if everyone or item[1].unstored)
        while part := dict(islice(waiting, _THREADS_AT_ONCE)):
            self._writing = self._events.database.submit(partial(self._store, part))
            self._writing.add_done_callback(partial(_hand_back, part))

    def _store(self, reservations: Mapping[str, Reservation], transaction: Transaction) -> None:
        for row in transaction.execute(_LOCK, {"ids": [*reservations]}).all():
            thread = ThreadKey(*row)
            reservation = reservations[thread.thread_id]
            if (thread.holder, thread.last_seq) == (reservation.holder, reservation.stored):
                self._events.store_sent(transaction, thread, reservation)
                transaction.on_commit(partial(reservation.note_stored, thread.last_seq))
            else:
                transaction.on_commit(reservation.on_demand)


def _hand_back(reservations: Mapping[str, Reservation], write: "Future[None]") -> None:
    for reservation in reservations.values() if write.exception() else ():
        reservation.on_demand()
