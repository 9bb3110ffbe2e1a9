"""Following threads that other processes write."""

import asyncio
import time
from collections.abc import Sequence

import sqlalchemy as sa

from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import thread_keys
from deerflow.runtime.cluster.notifications import Notifications
from deerflow.runtime.cluster.relay import Relay
from deerflow.runtime.events.log import EventLog, Subscription

_keys = thread_keys.c
_HEADS = Prepared(
    sa.select(_keys.thread_id, _keys.key, _keys.last_seq, _keys.reserved_after).where(
        _keys.thread_id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.Text)))
    )
)


class SharedEventLog(EventLog):
    """Tells its readers how far the table has got, when a notification comes and at each `poll`."""

    def __init__(
        self, store: EventStore, notifications: Notifications, watch_seconds: float
    ) -> None:
        super().__init__(store)
        #: Set when `look` has something to look at.
        self.has_news = asyncio.Event()
        self._notifications, self._home = notifications, asyncio.get_running_loop()
        self._watch_seconds = watch_seconds
        self._relay = Relay(notifications, self._relayed, is_on=not store.database.ring)
        #: For each thread, the other processes that have an eager reader, and until when.
        self._watched: dict[str, dict[str, float]] = {}
        #: Threads whose readers the others are not told of, since their run executes here.
        self._unannounced: set[str] = set()
        #: The threads to look at, each with whether it is said to be deleted.
        self._noted: dict[str, bool] = {}
        notifications.on("events", lambda thread_id: self._note(thread_id, deleted=False))
        notifications.on("deleted", lambda thread_id: self._note(thread_id, deleted=True))
        notifications.on("reached", self._reached)
        notifications.on("watch", self._watch)
        notifications.on("demand", store.demand)
        notifications.on("hello", lambda _: self._catch_up())
        notifications.on("missed", lambda _: self._catch_up())

    def subscribe(self, thread_id: str) -> Subscription:
        # Soon, and not now: the caller has yet to say whether it is eager.
        asyncio.get_running_loop().call_soon(self._announce_new_reader, thread_id)
        return super().subscribe(thread_id)

    def is_watched(self, thread_id: str) -> bool:
        return thread_id in self._watched or super().is_watched(thread_id)

    def demand(self, thread_id: str) -> None:
        if thread_id not in self.store.reservations:
            self._notifications.notify("demand", thread_id)

    def poll(self) -> None:
        """Make up for lost notifications, in both directions."""
        at = time.monotonic()
        self._watched = {
            thread_id: left
            for thread_id, processes in self._watched.items()
            if (left := {name: until for name, until in processes.items() if until > at})
        }
        held_here = self.store.reservations.copy()
        self._unannounced = set()
        for thread_id, readers in () if self._notifications.alone else self._readers.items():
            if thread_id in held_here and all(reader.follows_run for reader in readers):
                self._unannounced.add(thread_id)
            else:
                self._announce_reader(thread_id)
        # Without another process, nobody else writes to a thread that is held here.
        alone, read = self._notifications.alone, self._readers.keys()
        for thread_id in read - held_here.keys() if alone else read | held_here.keys():
            self._note(thread_id, deleted=False)

    async def look(self) -> None:
        noted, self._noted = self._noted, {}
        places = [
            (reader, reader.thread_key, reader.deletions, is_said_deleted and reader.is_placed)
            for thread_id, is_said_deleted in noted.items()
            for reader in self._readers.get(thread_id, ())
        ]
        if not noted:
            return
        ids = {"ids": list(noted)}
        rows = await self.store.database.aread(lambda transaction: transaction.fetch(_HEADS, ids))
        heads = {row[0]: row for row in rows}
        for thread_id, _, _, reserved_after in rows:
            if reserved_after is not None:
                self.store.demand(thread_id)
        for reader, known_key, deletions, is_said_deleted in places:
            if reader.deletions != deletions:
                continue  # this process has deleted the thread meanwhile
            _, key, last, reserved_after = heads.get(reader.thread_id, (None, None, 0, None))
            if known_key not in (None, key) or (is_said_deleted and key is None):
                reader.receive(None)
            reader.thread_key = reader.thread_key or key
            reader.reach(last if reserved_after is None else reserved_after)

    async def outlast_followers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(  # noqa: ASYNC110 - once in a process's life
            reader.follows_run for readers in self._readers.values() for reader in readers
        ):
            await asyncio.sleep(0.05)

    def _committed(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        super()._committed(thread_id, batch)
        if not batch:
            self._notifications.notify("deleted" if batch is None else "events", thread_id)
            return
        if processes := self._watched.get(thread_id):  # which spares them a read
            self._relay.add(processes, thread_id, batch)
        self._notifications.notify("reached", f"{batch[-1].seq} {thread_id}")

    def _catch_up(self) -> None:
        """A listener, here or in another process, has been away."""
        self.poll()
        for thread_id in self._readers:
            self.demand(thread_id)

    def _reached(self, subject: str) -> None:
        seq, _, thread_id = subject.partition(" ")
        if self.on_change:
            self.on_change(thread_id)
        for reader in self._readers.get(thread_id, ()):
            if reader.thread_key is None:
                self._note(thread_id, deleted=False)
            else:
                reader.hint(int(seq))
        if thread_id in self._unannounced:  # its run has moved to another process
            self._unannounced.remove(thread_id)
            self._announce_new_reader(thread_id)

    def _sent(self, thread_id: str, batch: Sequence[Event]) -> None:
        super()._sent(thread_id, batch)
        processes = self._watched.get(thread_id)
        if processes and not self._relay.add(processes, thread_id, batch):
            self._home.call_soon_threadsafe(self.store.demand, thread_id)

    def _relayed(self, thread_id: str, batch: list[Event]) -> None:
        for reader in self._readers.get(thread_id, ()):
            if not reader.offer(batch) and batch[-1].is_loose:
                self.demand(thread_id)

    def _announce_new_reader(self, thread_id: str) -> None:
        if self._announce_reader(thread_id):
            self.demand(thread_id)  # what was sent before it came is not relayed

    def _announce_reader(self, thread_id: str) -> bool:
        if is_eager := super().is_watched(thread_id):
            self._notifications.notify("watch", f"{self._notifications.name} {thread_id}")
        return is_eager

    def _watch(self, subject: str) -> None:
        process, _, thread_id = subject.partition(" ")
        until = time.monotonic() + self._watch_seconds
        # A new dict, since graphs on other threads read it.
        self._watched[thread_id] = self._watched.get(thread_id, {}) | {process: until}

    def _note(self, thread_id: str, *, deleted: bool) -> None:
        if self.on_change:
            self.on_change(thread_id)
        if thread_id in self._readers or thread_id in self.store.reservations:
            self._noted[thread_id] = deleted or self._noted.get(thread_id, False)
            self.has_news.set()
