"""The turn events of all threads, as they happen in any process.

Nothing is written for it: it looks at the threads that it gets notifications about, and now and
then at all that were lately active. It runs only while it has a reader.
"""

import asyncio
import contextvars
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
import structlog

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.tables import thread_keys, threads
from deerflow.persistence.thread_keys import KEY_COLUMNS, ThreadKey
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.deletions import Deletion, deletions_since
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.events.log import EventLog
from deerflow.turns.events import TurnEvent, outside_the_log, turn_event

logger = structlog.get_logger(__name__)

#: How far an event's time may lag behind its commit, as another machine's clock may.
_SLACK = timedelta(seconds=10)
_POLL_SECONDS = 2.0
#: The least time between two looks, however many notifications come.
_PACE_SECONDS = 0.02
_MAX_HINTS = 1000
#: A reader that falls further behind than this is dropped.
_MAX_BUFFERED = 5000

_HEADS = (
    sa.select(*KEY_COLUMNS, *thread_rows.COLUMNS)
    .join(threads, threads.c.thread_key == thread_keys.c.key)
    .where(threads.c.listed == sa.true())
    .order_by(threads.c.updated_at)
)


@dataclass(frozen=True, slots=True)
class News:
    """What has happened to one thread."""

    thread_id: str
    events: list[TurnEvent]
    #: Of a deleted thread only the terms are known.
    metadata: dict[str, Any] | None = None
    terms: frozenset[int] = frozenset()


@dataclass(slots=True)
class _Progress:
    """How far the feed has got. Of a thread that is not here, all up to `floor` is told."""

    floor: datetime
    #: By a thread's id and time of creation: its last event that is told, and when that was.
    cursors: dict[tuple[str, datetime], tuple[int, datetime]] = field(default_factory=dict)
    deletions: set[Deletion] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class FeedReader:
    waiting: list[News] = field(default_factory=list)
    #: Whether it gets no more news.
    is_dropped: bool = False
    arrived: asyncio.Event = field(default_factory=asyncio.Event)

    async def read(self, patience: float | None = None) -> list[News]:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self.arrived.wait()
        self.arrived.clear()
        news, self.waiting = self.waiting, []
        return news


class Feed:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._readers: set[FeedReader] = set()
        self._progress: _Progress | None = None
        self._looking = asyncio.Lock()
        self._hinted: set[str] = set()
        self._stirred = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def join(self) -> FeedReader:
        """Return a reader of all that is committed from now on. It must `leave`."""
        reader = FeedReader()
        async with self._looking:
            await self._look(None)
            self._readers.add(reader)
        if self._task is None:
            loop = asyncio.get_running_loop()
            self._log.on_change = lambda thread_id: loop.call_soon_threadsafe(self._hint, thread_id)
            self._task = loop.create_task(self._run(), context=contextvars.Context())
        return reader

    def leave(self, reader: FeedReader) -> None:
        self._readers.discard(reader)
        if self._task and not self._readers:
            self._task.cancel()
            self._task = self._log.on_change = None

    def _hint(self, thread_id: str) -> None:
        self._hinted.add(thread_id)
        self._stirred.set()

    async def _run(self) -> None:
        poll_at = 0.0  # at once, for what came between the first look and the first notification
        while not self._log.closed:
            self._stirred.clear()
            hinted, self._hinted = self._hinted, set()
            if is_poll := time.monotonic() >= poll_at or len(hinted) > _MAX_HINTS:
                poll_at = time.monotonic() + _POLL_SECONDS
            try:
                async with self._looking:
                    await self._look(None if is_poll else hinted)
            except DatabaseUnavailableError:
                pass  # the next poll makes up for it
            except Exception:
                logger.exception("the events of all threads cannot be read")
                break
            await asyncio.sleep(_PACE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(poll_at - time.monotonic()):
                    await self._stirred.wait()
        for reader in list(self._readers):
            self._drop(reader)

    async def _look(self, hinted: Collection[str] | None) -> None:
        """Publish the news of these threads, or of all. Without readers, only note the heads."""
        known = self._progress if self._readers else None
        floor = now() - _SLACK
        since = known.floor if known else floor

        def work(transaction: Transaction) -> tuple[_Progress, list[News]]:
            deleted = deletions_since(transaction, since)
            heads = _heads(transaction, since, hinted)
            cursors = {(key.thread_id, at): (key.last_seq, now()) for key, at, _ in heads}
            reached = _Progress(since, cursors, set(deleted))
            return reached, list(self._news(transaction, known, deleted, heads)) if known else []

        reached, news = await self._log.store.database.aread(work)
        if hinted is None:
            reached.floor = max(floor, since)
        if known:
            recent = {key: at for key, at in known.cursors.items() if at[1] > reached.floor}
            reached.cursors = recent | reached.cursors
        self._progress = reached
        for reader in list(self._readers) if news else ():
            reader.waiting += news
            reader.arrived.set()
            if len(reader.waiting) > _MAX_BUFFERED:
                self._drop(reader)

    def _news(
        self,
        transaction: Transaction,
        known: _Progress,
        deleted: list[Deletion],
        heads: list[tuple[ThreadKey, datetime, dict[str, Any]]],
    ) -> Iterator[News]:
        for gone in deleted:  # first, as an id may be in use again
            if gone not in known.deletions:
                event = outside_the_log("thread.deleted", gone.deleted_at)
                yield News(gone.thread_id, [event], terms=gone.terms)
        store = self._log.store
        for thread, created_at, metadata in heads:
            cursor, _ = known.cursors.get((thread.thread_id, created_at), (None, None))
            events = []
            if cursor is None and created_at > known.floor:
                cursor, events = 0, [outside_the_log("thread.created", created_at)]
            if cursor is None:
                logged = store.lasting_since(transaction, thread, known.floor)
            else:
                logged = list(store.lasting(transaction, thread, cursor))
            events += filter(None, (turn_event(store, thread.thread_id, each) for each in logged))
            if events:
                yield News(thread.thread_id, events, metadata)

    def _drop(self, reader: FeedReader) -> None:
        reader.is_dropped = True
        reader.arrived.set()
        self.leave(reader)


def _heads(
    transaction: Transaction, since: datetime, hinted: Collection[str] | None
) -> list[tuple[ThreadKey, datetime, dict[str, Any]]]:
    """Runs and edits add events to a thread that is busy, or touch it as they do."""
    query = _HEADS.where(sa.or_(threads.c.updated_at > since, threads.c.status == "busy"))
    if hinted is not None:
        query = _HEADS.where(threads.c.thread_id.in_(hinted))
    heads, width = [], len(KEY_COLUMNS)
    for found in transaction.execute(query).all():
        if "problem" not in (row := thread_rows.from_columns(transaction, found[width:])):
            heads.append((ThreadKey(*found[:width]), row["created_at"], row["metadata"]))
    return heads
