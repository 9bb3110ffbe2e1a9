"""Following threads that other processes write."""

import asyncio
import time
from collections.abc import Sequence

import sqlalchemy as sa

from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import thread_keys
from deerflow.runtime.cluster.notifications import Notifications
from deerflow.runtime.events.log import EventLog, Subscription

_HEADS = Prepared(
    sa.select(thread_keys.c.thread_id, thread_keys.c.last_seq).where(
        thread_keys.c.thread_id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.Text)))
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
        self._notifications = notifications
        self._watch_seconds = watch_seconds
        #: Until when each thread has an eager reader in another process.
        self._watched: dict[str, float] = {}
        #: The threads to look at, each with whether it is said to be deleted.
        self._noted: dict[str, bool] = {}
        notifications.on("events", lambda thread_id: self._note(thread_id, deleted=False))
        notifications.on("deleted", lambda thread_id: self._note(thread_id, deleted=True))
        notifications.on("watch", self._watch)
        notifications.on("hello", lambda _: self.poll())

    def subscribe(self, thread_id: str) -> Subscription:
        # Soon, and not now: the caller has yet to say whether it is eager.
        asyncio.get_running_loop().call_soon(self._announce_reader, thread_id)
        return super().subscribe(thread_id)

    def is_watched(self, thread_id: str) -> bool:
        return thread_id in self._watched or super().is_watched(thread_id)

    def poll(self) -> None:
        """Make up for lost notifications, in both directions."""
        at = time.monotonic()
        self._watched = {key: until for key, until in self._watched.items() if until > at}
        for thread_id in self._readers:
            self._announce_reader(thread_id)
            self._note(thread_id, deleted=False)

    async def look(self) -> None:
        noted, self._noted = self._noted, {}
        places = [
            (reader, reader.newest, reader.deletions, is_said_deleted and reader.is_placed)
            for thread_id, is_said_deleted in noted.items()
            for reader in self._readers.get(thread_id, ())
        ]
        if not places:
            return
        ids = {"ids": list(noted)}
        heads = dict(await self.store.database.aread(lambda t: t.fetch(_HEADS, ids)))
        for reader, known, deletions, is_said_deleted in places:
            if reader.deletions != deletions:
                continue  # this process has deleted the thread meanwhile
            head = heads.get(reader.thread_id)
            # A log only grows, so one that is shorter belongs to a new thread with the same id.
            if (head or 0) < known or (head is None and is_said_deleted):
                reader.receive(None)
            reader.reach(head or 0)

    async def outlast_followers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(  # noqa: ASYNC110 - once in a process's life
            reader.follows_run for readers in self._readers.values() for reader in readers
        ):
            await asyncio.sleep(0.05)

    def _committed(self, thread_id: str, batch: Sequence[Event] | None) -> None:
        super()._committed(thread_id, batch)
        self._notifications.notify("deleted" if batch is None else "events", thread_id)

    def _announce_reader(self, thread_id: str) -> None:
        if super().is_watched(thread_id):
            self._notifications.notify("watch", thread_id)

    def _watch(self, thread_id: str) -> None:
        self._watched[thread_id] = time.monotonic() + self._watch_seconds

    def _note(self, thread_id: str, *, deleted: bool) -> None:
        if self.on_change:
            self.on_change(thread_id)
        if thread_id in self._readers:
            self._noted[thread_id] = deleted or self._noted.get(thread_id, False)
            self.has_news.set()
