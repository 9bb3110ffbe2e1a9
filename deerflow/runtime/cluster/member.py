"""What a process needs to work beside others."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from deerflow.config.app_config import AppConfig
from deerflow.persistence.database import parse_url
from deerflow.persistence.postgres import conninfo
from deerflow.persistence.queue import Queue
from deerflow.runtime.chores import repeating
from deerflow.runtime.cluster.dispatcher import QueueDispatcher
from deerflow.runtime.cluster.lease import BEATS_PER_LEASE, Lease
from deerflow.runtime.cluster.log import SharedEventLog
from deerflow.runtime.cluster.peers import Peers, Topic
from deerflow.runtime.runs.dispatcher import Execution
from deerflow.runtime.runs.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore


@dataclass(slots=True)
class Member:
    log: SharedEventLog
    _store: SqlRunStore
    _lease: Lease
    _peers: Peers
    _poll_seconds: float

    def dispatcher(self, begin: Callable[[Run], Execution], limit: int) -> QueueDispatcher:
        return QueueDispatcher(self._store, begin, limit, self._lease, self._peers)

    @asynccontextmanager
    async def keeping_up(self, dispatcher: QueueDispatcher) -> AsyncIterator[None]:
        """Follow what the other processes do."""
        seconds, missed, cancelled = self._poll_seconds, asyncio.Event(), asyncio.Event()
        self.hear("missed", missed)
        self.hear("cancel", cancelled)

        async def poll() -> None:
            self.log.poll()
            await dispatcher.sweep()

        async with (
            repeating(poll, seconds, missed),
            repeating(dispatcher.check_cancels, None, cancelled),
            repeating(self.log.look, None, self.log.stirred),
        ):
            yield

    def hear(self, topic: Topic, bell: asyncio.Event) -> None:
        """Ring `bell` whenever another process has news on `topic`."""
        self._peers.on(topic, lambda _: bell.set())

    @asynccontextmanager
    async def passing_on(self, topic: Topic, bell: asyncio.Event) -> AsyncIterator[None]:
        """Leave the chore behind `bell` to the other processes."""

        async def tell() -> None:
            self._peers.tell(topic)

        async with repeating(tell, None, bell):
            yield


@asynccontextmanager
async def join_cluster(config: AppConfig, store: SqlRunStore) -> AsyncIterator[Member]:
    database, seconds = store.database, config.server.lease_seconds
    poll_seconds = min(seconds / BEATS_PER_LEASE, config.server.sweep_seconds)
    queue = await database.awrite(Queue.install)
    listen_url = parse_url(config.database.listen_url or config.database_url)
    peers = Peers(queue, conninfo(database.url), conninfo(listen_url))
    lease = store.holds.crew = Lease(database, queue, seconds)
    async with AsyncExitStack() as stack:
        stack.enter_context(lease.kept())
        await stack.enter_async_context(peers.connected())
        yield Member(SharedEventLog(store.events, peers, seconds), store, lease, peers, poll_seconds)
