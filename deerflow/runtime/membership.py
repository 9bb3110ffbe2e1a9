"""Whether a process has its database to itself, or shares it with others."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Literal, Protocol

from deerflow.config.app_config import AppConfig
from deerflow.errors import MissingExtraError
from deerflow.persistence.ownership import sole_server
from deerflow.runtime.chores import repeating
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.runs.dispatcher import Execution, LocalDispatcher
from deerflow.runtime.runs.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore

#: The chores that a process which only answers may give to the workers.
BellName = Literal["crons", "webhooks", "mail"]


class Membership(Protocol):
    @property
    def log(self) -> EventLog: ...

    def dispatcher(self, begin: Callable[[Run], Execution], limit: int) -> LocalDispatcher:
        """Make the process's one dispatcher."""

    def keeping_up(self) -> AbstractAsyncContextManager[None]:
        """Look after what failures, and other processes, leave to the dispatcher and the log."""

    def sharing(self, bells: Mapping[BellName, asyncio.Event]) -> AbstractAsyncContextManager[None]:
        """Carry the bell of each chore from the processes that only answer to the workers."""


class _Alone:
    def __init__(self, store: SqlRunStore, sweep_seconds: float) -> None:
        self.log = EventLog(store.events)
        self._store = store
        self._sweep_seconds = sweep_seconds

    def dispatcher(self, begin: Callable[[Run], Execution], limit: int) -> LocalDispatcher:
        self._dispatcher = LocalDispatcher(self._store, begin, limit)
        return self._dispatcher

    def keeping_up(self) -> AbstractAsyncContextManager[None]:
        return repeating(self._dispatcher.sweep, self._sweep_seconds)

    def sharing(self, bells: Mapping[BellName, asyncio.Event]) -> AbstractAsyncContextManager[None]:
        return nullcontext()


@asynccontextmanager
async def join(config: AppConfig, store: SqlRunStore) -> AsyncIterator[Membership]:
    if store.database.is_sqlite:
        with sole_server(store.database):
            yield _Alone(store, config.server.sweep_seconds)
        return
    try:
        from deerflow.runtime.cluster.member import join_cluster
    except ImportError as error:
        raise MissingExtraError("Postgres", "postgres", error) from None
    async with join_cluster(config, store) as member:
        yield member
