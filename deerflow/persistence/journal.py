"""The writes of a thread's one writer, queued in order and committed in batches."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from deerflow.errors import DatabaseUnavailableError, HoldLostError
from deerflow.persistence.database import settled
from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.numbering import Reservation
from deerflow.persistence.retrying import until_stored
from deerflow.persistence.statements import Prepared
from deerflow.persistence.thread_keys import ThreadKey, lock_existing_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import objects
from deerflow.persistence.values.space import Record, Space

T = TypeVar("T")

_MAX_BACKLOG = 2000
_MAX_BACKLOG_BYTES = 32 * 2**20
#: Of events that are sent and not stored. They become one row, which a reader has to load whole.
_MAX_SENT_BYTES = 2**20
#: How long a writer that cannot wait for a flush stands still for one.
_YIELD_SECONDS = 0.05

#: Something to do in a transaction that has locked the thread.
Step = Callable[[Transaction, ThreadKey], Any]


@dataclass(slots=True)
class Row:
    """A row for a table that has the columns `thread_key` and `record`, and then `columns`."""

    statement: Prepared
    columns: dict[str, Any]
    record: Record


def insert_rows(transaction: Transaction, thread: ThreadKey, space: Space, rows: list[Row]) -> None:
    """Store the rows with the objects that they refer to, in one statement for each table."""
    objects.store(transaction, thread, space, (node for row in rows for node in row.record.nodes))
    by_statement: dict[Prepared, list[dict[str, Any]]] = {}
    for row in rows:
        values = {**row.columns, "thread_key": thread.key, "record": row.record.data()}
        values = thread.cipher(transaction).seal_row(row.statement.table, values)
        by_statement.setdefault(row.statement, []).append(values)
    for statement, parameters in by_statement.items():
        transaction.run(statement, *parameters)


@dataclass(slots=True)
class _Batch:
    rows: list[Row] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    made: int = 0
    #: Whether someone has asked for it, and whether it is written even if it is empty.
    is_demanded: bool = False
    is_needed: bool = False
    #: The number of the thread's newest event, once the batch is stored.
    newest: int = 0


class Journal:
    """Lets a run go on while its checkpoints and events are being stored.

    Batches commit one at a time and in order, each only if `holder` still holds the thread. A
    batch that fails stays queued, so nothing later is ever stored without it.
    """

    def __init__(
        self,
        events: EventStore,
        thread_id: str,
        holder: str,
        *,
        patient: bool = False,
        numbers: Reservation | None = None,
    ) -> None:
        """If it is `patient`, `aflush` waits for a database that is away.

        With `numbers`, loose events go to readers at once, and are stored later.
        """
        self.numbers = numbers
        self._patient = patient
        self.events = events
        self.database = events.database
        self.thread_id = thread_id
        self.holder = holder
        self.space = self.database.spaces[thread_id]
        #: Called, on any thread, when a row or a step is queued. The owner decides when to flush.
        self.on_row: Callable[[], None] = lambda: None
        self._failure: BaseException | None = None
        #: What `space.made` was when the last batch that is stored was taken.
        self._made = self.space.made
        self._lock = threading.Lock()
        self._queued = _Batch()
        self._closing: list[Step] = []
        self._busy = False
        self._rows_wanted = False
        self._next: Future[None] | None = None
        self._is_demanded = False
        #: Another writer may have come before this journal could be told of it.
        self._has_looked = numbers is None

    @property
    def is_behind(self) -> bool:
        """Whether the writer should wait for a flush: the last one failed, or much is queued."""
        queued, numbers = self._queued, self.numbers
        if numbers and (
            len(numbers.unstored) > _MAX_BACKLOG or numbers.unstored_bytes > _MAX_SENT_BYTES
        ):
            return True
        return bool(self._failure) or len(queued.rows) + len(queued.events) > _MAX_BACKLOG

    @property
    def is_broken(self) -> bool:
        """Whether the last flush failed with an error that `aflush` would not wait out."""
        failure = self._failure
        return bool(failure) and not (
            self._patient and isinstance(failure, DatabaseUnavailableError)
        )

    @property
    def has_events(self) -> bool:
        return bool(self._queued.events)

    @property
    def has_rows(self) -> bool:
        return bool(self._queued.rows)

    @property
    def needs_flush(self) -> bool:
        is_queued = self.has_events or self.has_rows or bool(self._queued.steps)
        return is_queued or self._is_demanded or not self._has_looked

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Let readers and other writers find the events that are sent and not stored."""
        assert self.numbers
        reservations = self.events.reservations
        reservations[self.thread_id] = self.numbers
        try:
            yield
        finally:
            if reservations.get(self.thread_id) is self.numbers:  # and not the next attempt's
                del reservations[self.thread_id]

    def add_row(self, row: Row) -> None:
        with self._lock:
            self._queued.rows.append(row)
        self.on_row()

    def add_step(self, step: Step) -> None:
        """Have `step` done in the next batch's transaction."""
        with self._lock:
            self._queued.steps.append(step)
        self.on_row()

    def add_event(self, event: Event) -> None:
        with self._lock:
            self._queued.events.append(event)

    def send_event(self, event: Event) -> bool:
        """Send a loose event now if no other is ahead of it, or else queue it and return False."""
        with self._lock:
            numbers, queued = self.numbers, self._queued.events
            if queued or not (event.is_loose and numbers and numbers.number(event)):
                queued.append(event)
                return False
            self.events.send(self.thread_id, [event])
            return True

    def demand(self) -> None:
        """Send nothing more until the next flush, which stores what was sent."""
        with self._lock:
            self._is_demanded = True
            if self.numbers:
                self.numbers.close()

    def at_close(self, step: Step) -> None:
        """Have `step` done in the transaction that releases the hold."""
        self._closing.append(step)

    def discard(self) -> None:
        """Drop what has not been stored yet."""
        with self._lock:
            self._queued, self._closing = _Batch(), []
            if self.numbers:
                self.numbers.discard()

    def flush(self, *, rows: bool = True) -> "Future[None]":
        """Start storing what is queued. Without `rows`, loose events may leave the rows behind."""
        with self._lock:
            self._rows_wanted |= rows
            if self._next is None:
                self._next = Future()
            future, start, self._busy = self._next, not self._busy, True
        if start:
            self._start()
        return future

    def let_catch_up(self) -> None:
        """If much is queued, block for a moment. A busy event loop starves the writer's thread."""
        if self.space.made - self._made > _MAX_BACKLOG_BYTES and not self._failure:
            wait([self.flush()], _YIELD_SECONDS)

    async def aflush(self) -> None:
        await (
            until_stored(lambda: settled(self.flush())) if self._patient else settled(self.flush())
        )

    async def apply(self, step: Step) -> None:
        """Store what is queued, and then do `step` while still holding the thread."""
        await self.aflush()
        await self.database.awrite(lambda t: step(t, self._lock_thread(t)))

    async def close(self, last: Callable[[Transaction, ThreadKey], T]) -> T:
        """Store the rest, release the hold and do `last`, all or nothing. It may be retried."""
        if self._busy:
            await self.aflush()
        self.demand()
        with self._lock:
            batch, self._queued = self._queued, _Batch()

        def work(transaction: Transaction) -> T:
            thread = self._store(transaction, batch)
            thread.set_holder(transaction, None)
            for step in self._closing:
                step(transaction, thread)
            return last(transaction, thread)

        try:
            return await self.database.awrite(work)
        except Exception:
            self._requeue(batch)
            raise

    def _start(self) -> None:
        batch, waiting = _Batch(), list[Future[None]]()

        def take() -> None:
            # As late as possible, so that the batch has all that was queued until now.
            with self._lock:
                if not waiting and self._next is not None:
                    queued = self._queued
                    batch.events, queued.events = queued.events, []
                    batch.steps, queued.steps = queued.steps, []
                    if self._rows_wanted or not all(event.is_loose for event in batch.events):
                        batch.rows, queued.rows = queued.rows, []
                        batch.made = self.space.made
                    if numbers := self.numbers:
                        batch.is_needed = bool(numbers.unstored) or not self._has_looked
                        batch.is_demanded, self._is_demanded = self._is_demanded, False
                        self._has_looked = True
                        if batch.events:
                            numbers.close()
                    waiting.append(self._next)
                    self._next, self._rows_wanted = None, False

        def work(transaction: Transaction) -> None:
            take()
            if batch.rows or batch.events or batch.steps or batch.is_demanded or batch.is_needed:
                self._store(transaction, batch)

        def done(write: "Future[None]") -> None:
            take()  # the write may have failed before `work` ran
            failure = self._failure = write.exception()
            if failure:
                self._requeue(batch)
            else:
                self._made = max(self._made, batch.made)
                self._go_on_sending(batch.newest)
            with self._lock:
                again = self._busy = self._next is not None
            if failure:
                waiting[0].set_exception(failure)
            else:
                waiting[0].set_result(None)
            if again:
                self._start()

        self.database.submit(work).add_done_callback(done)

    def _lock_thread(self, transaction: Transaction) -> ThreadKey:
        thread = lock_existing_thread(transaction, self.thread_id)
        if thread is None or thread.holder != self.holder:
            raise HoldLostError(self.thread_id)
        return thread

    def _store(self, transaction: Transaction, batch: _Batch) -> ThreadKey:
        thread = self._lock_thread(transaction)
        insert_rows(transaction, thread, self.space, batch.rows)
        for step in batch.steps:
            step(transaction, thread)
        if self.numbers:
            self.events.store_sent(transaction, thread, self.numbers)
        if batch.events:
            self.events.append_as_holder(transaction, thread, batch.events)
        elif batch.is_demanded:  # by a reader in another process, perhaps
            transaction.on_commit(lambda: self.events.announce(self.thread_id, []))
        batch.newest = thread.last_seq
        return thread

    def _go_on_sending(self, newest: int) -> None:
        """Send the loose events that have waited for the batch that is now stored."""
        if not (numbers := self.numbers):
            return
        with self._lock:
            numbers.note_stored(newest)
            numbers.is_open = not self._is_demanded
            queued = self._queued.events
            if sent := [*takewhile(lambda event: event.is_loose and numbers.number(event), queued)]:
                del queued[: len(sent)]
                self.events.send(self.thread_id, sent)

    def _requeue(self, batch: _Batch) -> None:
        self.demand()
        with self._lock:
            self._queued.rows[:0] = batch.rows
            self._queued.events[:0] = batch.events
            self._queued.steps[:0] = batch.steps
