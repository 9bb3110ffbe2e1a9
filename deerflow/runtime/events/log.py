"""Following a thread's log. Live and replay are the same read, from a cursor."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from operator import attrgetter
from typing import Self

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.numbering import UNUSED
from deerflow.runtime.events.names import GAP, RUN_ENDED, THREAD_DELETED

#: A reader that falls further behind than this goes back to the table.
_MAX_BUFFERED = 2000
_MAX_BUFFERED_BYTES = 4 * 2**20
_OUTAGE_PAUSE_SECONDS = 0.25
_SEQ = attrgetter("seq")


class EventLog:
    """Passes events to the readers in this process, once they are sent or committed."""

    def __init__(self, store: EventStore) -> None:
        self.store = store
        self._readers: dict[str, set[Subscription]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = 0
        self.closed = False
        #: Is told, on any thread, of threads that may be new, gone or have new lasting events.
        self.on_change: Callable[[str], object] | None = None
        store.listeners.append(self._committed)
        store.send = self._sent

    def subscribe(self, thread_id: str) -> "Subscription":
        """Start listening. Then `seek`, so that nothing falls between the two."""
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        subscription = Subscription(self, thread_id)
        self._readers.setdefault(thread_id, set()).add(subscription)
        return subscription

    def unsubscribe(self, subscription: "Subscription") -> None:
        readers = self._readers.get(subscription.thread_id, set())
        readers.discard(subscription)
        if not readers:
            self._readers.pop(subscription.thread_id, None)

    def is_watched(self, thread_id: str) -> bool:
        """Whether some reader wants each event as soon as it can be had. Any thread may ask."""
        return any(reader.eager for reader in [*self._readers.get(thread_id, ())])

    def demand(self, thread_id: str) -> None:
        """Ask a holder in another process to store what it has sent."""

    async def outlast_followers(self, seconds: float) -> None:
        """Wait up to `seconds` for the clients of runs that other processes execute."""

    def close(self) -> None:
        """End every subscription, once it has read what is committed."""
        self.closed = True
        if self.on_change:
            self.on_change("")
        for thread_id in self._readers:
            self._deliver(thread_id, [])

    def _committed(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        if (tell := self.on_change) and (not batch or any(e.keep is None for e in batch)):
            tell(thread_id)
        self._pass_on(thread_id, batch)

    def _sent(self, thread_id: str, batch: Sequence[Event]) -> None:
        if threading.get_ident() == self._loop_thread:
            self._deliver(thread_id, batch)
        else:
            self._pass_on(thread_id, batch)

    def _pass_on(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        if thread_id in self._readers and self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._deliver, thread_id, batch)

    def _deliver(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        for reader in self._readers.get(thread_id, ()):
            reader.receive(batch)


class Subscription:
    """One reader's place in a thread's log. It never slows the writer, and holds little."""

    def __init__(self, log: EventLog, thread_id: str) -> None:
        self.thread_id = thread_id
        #: Tells the thread from earlier and later ones of the same id. None until it is known.
        self.thread_key: int | None = None
        #: The number of the last event that was read.
        self.cursor = 0
        #: False for a reader that only waits for a run to end.
        self.eager = True
        #: Whether it ends with one run.
        self.follows_run = False
        #: Whether `seek` has been called.
        self.is_placed = False
        #: How often the thread has been deleted under this reader.
        self.deletions = 0
        self._log = log
        self._newest = 0
        #: The client's last event, while that lies ahead of `cursor`.
        self._claimed = 0
        self._is_claim_sure = False
        #: The last event that was offered.
        self._offered = 0
        #: How far another process has said that the table reaches.
        self._hinted = 0
        self._buffer: list[Event] = []
        self._buffered_bytes = 0
        self._deleted = False
        #: The newest event of a thread that was made again under this id.
        self._newest_again = 0
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._log.unsubscribe(self)

    @property
    def newest(self) -> int:
        """The number of the last event that this process is known to be able to read."""
        return self._newest_again if self._deleted else self._newest

    @property
    def is_current(self) -> bool:
        """Whether every such event has been read."""
        return self.cursor >= self._newest

    def seek(self, after: int, newest: int) -> None:
        """Read on from `after`, in a log that is known to reach `newest`.

        A client may have more than that, from a process that has yet to store it.
        """
        self.cursor, self._newest = min(after, newest), max(self._newest, newest)
        self._claimed = after if after > newest else 0
        self.is_placed = True

    def reach(self, newest: int) -> None:
        """Take note that the table has events up to `newest`."""
        if self._deleted:
            self._newest_again = max(self._newest_again, newest)
        elif newest > self._newest:
            self._newest = newest
            self._wake()

    def hint(self, newest: int) -> None:
        """Like `reach`, for news that may be late, and so be of a thread that has been deleted."""
        self._hinted = max(self._hinted, newest)
        self._wake()

    def receive(self, batch: Sequence[Event] | None) -> None:
        if batch is None:
            self._deleted, self._newest_again, self.thread_key = True, 0, None
            self._offered = 0
            self.deletions += 1
        elif batch and self._deleted:
            self._newest_again = batch[-1].seq
        elif batch and self.thread_key in (None, batch[-1].thread_key):
            self._newest, self.thread_key = max(self._newest, batch[-1].seq), batch[-1].thread_key
            self._add(batch)
        self._wake()

    def offer(self, batch: Sequence[Event]) -> bool:
        """Take events that the table may not have yet. Returns False if it lacks earlier ones."""
        if self._deleted or batch[0].thread_key != self.thread_key:
            return self.thread_key is not None
        is_next = batch[0].previous <= max(self.cursor, self._newest, self._hinted, self._offered)
        self._offered = batch[-1].seq
        self._add(batch)
        self._wake()
        return is_next

    async def batches(self, patience: float | None = None) -> AsyncIterator[list[Event]]:
        """Yield what `read` returns, until the server stops."""
        while (events := await self.read(patience)) is not None:
            yield events

    async def read(self, patience: float | None = None) -> list[Event] | None:
        """Return the next events; none if `patience` seconds pass; None if the server stops."""
        events = self._from_buffer()
        if not (events or self._is_behind() or self._deleted or self._log.closed):
            self._arrival = arrival = self._loop.create_future()
            if patience is None:
                await arrival
            else:
                await asyncio.wait([arrival], timeout=patience)
            events = self._from_buffer()
        if self._is_behind() and not (events or self._deleted):
            try:
                events = await self._from_table()
            except DatabaseUnavailableError:  # the stream stays open, and goes on afterwards
                await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)
        if events:
            return self._unclaimed(events) if self._claimed else events
        if self._deleted:  # a thread made again under this id starts a new log
            self.cursor, self._newest, self._claimed = 0, self._newest_again, 0
            self._buffer, self._deleted, self.thread_key = [], False, None
            return [Event(THREAD_DELETED, [b"null"])]
        return None if self._log.closed else []

    def _add(self, batch: Sequence[Event]) -> None:
        if len(self._buffer) > _MAX_BUFFERED or self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self._buffer, self._buffered_bytes = [], 0
        for event in batch:
            self._buffer.append(event)
            self._buffered_bytes += event.size

    def _is_behind(self) -> bool:
        if 0 < self._hinted <= self.cursor and not self._deleted:
            self._newest, self._hinted = max(self._newest, self._hinted), 0
        return self.cursor < self._newest or self.cursor < self._hinted

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _from_buffer(self) -> list[Event]:
        if not (buffer := self._buffer):
            return []
        if len(buffer) > 1:
            buffer.sort(key=_SEQ)  # what is sent overtakes what a commit has just passed on
        events: list[Event] = []
        self._buffer, self._buffered_bytes = [], 0
        for event in buffer:
            if event.previous > self.cursor:
                self._buffer.append(event)
                self._buffered_bytes += event.size
            elif event.seq > self.cursor:
                events.append(event)
                self.cursor = event.seq
        return events

    async def _from_table(self) -> list[Event]:
        known, hinted = self._newest, self._hinted
        stored, newest = await self._log.store.read(self.thread_id, self.cursor, self.thread_key)
        if hinted == self._hinted:
            self._hinted = 0
        if hinted and not self._deleted:
            self._newest = max(self._newest, newest)
        events: list[Event] = []
        for event in stored:
            if event.previous > self.cursor:
                events.append(Event(GAP, [b"null"], seq=event.previous))
            events.append(event)
            self.cursor = event.seq
        if not stored and self.cursor < max(newest, known):
            self.cursor = max(newest, known)
            events.append(Event(GAP, [b"null"], seq=self.cursor))
        return events

    def _unclaimed(self, events: list[Event]) -> list[Event]:
        """Leave out what the client says that it has. It cannot have an end that is new."""
        for index, event in enumerate(events):
            # Past that, a run's end is stored before the claim, or lies beyond it.
            self._is_claim_sure |= event.name == UNUSED
            if event.seq > self._claimed or (event.name == RUN_ENDED and not self._is_claim_sure):
                is_wrong, self._claimed = event.seq <= self._claimed, 0
                gap = [Event(GAP, [b"null"], seq=event.previous)] if is_wrong else []
                return gap + events[index:]
        return []
