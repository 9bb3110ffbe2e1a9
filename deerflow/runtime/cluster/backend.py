"""What a process needs to work beside others."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from deerflow.config.app_config import AppConfig
from deerflow.config.server import ServerConfig
from deerflow.errors import ConfigError
from deerflow.persistence.connecting import conninfo
from deerflow.persistence.queue import Queue
from deerflow.persistence.urls import parse_url
from deerflow.runtime.cluster.dispatcher import QueueDispatcher
from deerflow.runtime.cluster.lease import BEATS_PER_LEASE, Lease
from deerflow.runtime.cluster.log import SharedEventLog
from deerflow.runtime.cluster.notifications import Notifications, Topic
from deerflow.runtime.model import Run
from deerflow.runtime.periodic import WakeupName, repeating
from deerflow.runtime.runs.dispatcher import Execution
from deerflow.runtime.runs.store.sql import SqlRunStore


class Cluster:
    def __init__(
        self, settings: ServerConfig, store: SqlRunStore, lease: Lease, notifications: Notifications
    ) -> None:
        self.log = SharedEventLog(store.events, notifications, settings.lease_seconds)
        self._settings = settings
        self._store = store
        self._lease = lease
        self._notifications = notifications

    def dispatcher(self, begin: Callable[[Run], Execution], limit: int) -> QueueDispatcher:
        self._dispatcher = QueueDispatcher(
            self._store,
            begin,
            limit,
            self._settings.max_run_attempts,
            self._lease,
            self._notifications,
        )
        return self._dispatcher

    @asynccontextmanager
    async def keeping_up(self) -> AsyncIterator[None]:
        seconds = min(self._settings.lease_seconds / BEATS_PER_LEASE, self._settings.sweep_seconds)
        async with (
            repeating(self._poll, seconds, self._set_by("missed", asyncio.Event())),
            repeating(
                self._dispatcher.check_cancels, None, self._set_by("cancel", asyncio.Event())
            ),
            repeating(self.log.look, None, self.log.has_news),
        ):
            yield

    @asynccontextmanager
    async def sharing(self, wakeups: Mapping[WakeupName, asyncio.Event]) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for task, wakeup in wakeups.items():
                if self._settings.worker:
                    self._set_by(task, wakeup)
                else:
                    await stack.enter_async_context(
                        repeating(partial(self._notify, task), None, wakeup)
                    )
            yield

    async def _poll(self) -> None:
        self.log.poll()
        await self._dispatcher.sweep()

    async def _notify(self, topic: Topic) -> None:
        self._notifications.notify(topic)

    def _set_by(self, topic: Topic, wakeup: asyncio.Event) -> asyncio.Event:
        self._notifications.on(topic, lambda _: wakeup.set())
        return wakeup


@asynccontextmanager
async def join_cluster(config: AppConfig, store: SqlRunStore) -> AsyncIterator[Cluster]:
    database = store.database
    listen_conninfo = _listen_conninfo(config.database.listen_url or config.database_url)
    queue = await database.awrite(Queue.install)
    notifications = Notifications(queue, conninfo(database.url), listen_conninfo)
    lease = store.holds.coordinator = Lease(database, queue, config.server.lease_seconds)
    with lease.kept():
        async with notifications.connected():
            yield Cluster(config.server, store, lease, notifications)


def _listen_conninfo(url: str) -> str:
    try:
        parsed = parse_url(url)
        if parsed.get_backend_name() != "postgresql":
            raise ConfigError("must lead to the same Postgres as database.url")
        return conninfo(parsed)
    except ConfigError as error:
        raise ConfigError(f"database.listen_url: {error}") from None
