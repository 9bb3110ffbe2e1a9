"""Putting the runtime together, and taking it apart."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from deerflow.checkpoint import SqlSaver
from deerflow.config.app_config import AppConfig
from deerflow.config.project import Project
from deerflow.errors import ThreadBusyError, UnavailableError
from deerflow.persistence.assistants import AssistantStore
from deerflow.persistence.database import Database
from deerflow.persistence.ownership import sole_server
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.runtime.assistants import AssistantService
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.gate import Saver
from deerflow.runtime.graphs.factories import GraphCache
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.runs.attempt import Attempt, Workshop
from deerflow.runtime.runs.dispatcher import LocalDispatcher
from deerflow.runtime.runs.launcher import RunLauncher
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.summaries import saver_for
from deerflow.runtime.threads import ThreadService

logger = structlog.get_logger(__name__)

_EXPIRY_BATCH = 1000


@dataclass(slots=True)
class Runtime:
    """Everything that serves one project from one database."""

    config: AppConfig
    project: Project
    graphs: GraphRegistry
    database: Database
    checkpointer: Saver
    store: BaseStore
    thread_store: SqlThreadMetaStore
    assistants: AssistantService
    threads: ThreadService
    runs: RunManager
    launcher: RunLauncher
    dispatcher: LocalDispatcher

    async def drain(self) -> None:
        """Finish or hand back the runs, and then end the streams."""
        await self.dispatcher.drain(self.config.server.drain_seconds)
        self.runs.log.close()

    async def expire_threads(self) -> None:
        for due in await self.thread_store.expired(_EXPIRY_BATCH):
            thread_id, ttl = due["thread_id"], due.get("ttl")
            with suppress(ThreadBusyError):
                async with self.runs.hold(thread_id) as hold:
                    if await self.thread_store.get(thread_id) != due:
                        continue  # it has been used since
                    if ttl and ttl["strategy"] == "keep_latest":
                        await saver_for(self.checkpointer, hold).aprune([thread_id])
                        await self.thread_store.stop_expiry(thread_id, hold)
                    else:
                        await self.threads.erase(hold)


@asynccontextmanager
async def open_runtime(
    config: AppConfig, project: Project, graphs: GraphRegistry
) -> AsyncIterator[Runtime]:
    """Open the database, resume the runs that the last server left, and start the sweepers."""
    async with AsyncExitStack() as stack:
        cache_bytes = config.database.cache_megabytes * 2**20
        database = stack.enter_context(Database(config.database_url, cache_bytes=cache_bytes))
        stack.enter_context(sole_server(database))
        runtime = _assemble(config, project, graphs, database)
        await runtime.assistants.register_graphs()
        await runtime.dispatcher.start()
        stack.push_async_callback(runtime.drain)
        chores = [
            runtime.dispatcher.sweep,
            runtime.runs.store.events.expire,
            runtime.expire_threads,
        ]
        for chore in chores:
            stack.callback(asyncio.create_task(repeat(chore, config.server.sweep_seconds)).cancel)
        yield runtime


async def repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Do `chore` again and again. A failure is logged, and ends nothing."""
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except UnavailableError as error:
            logger.warning("chore has to wait", chore=chore.__qualname__, cause=str(error))
        except Exception:
            logger.exception("chore failed", chore=chore.__qualname__)


def _assemble(
    config: AppConfig, project: Project, graphs: GraphRegistry, database: Database
) -> Runtime:
    mode = config.database.checkpoint_channel_mode
    checkpointer, store = SqlSaver(database), InMemoryStore()
    thread_store, run_store = SqlThreadMetaStore(database), SqlRunStore(database)
    assistants = AssistantService(AssistantStore(database), graphs)
    log = EventLog(run_store.events)
    workshop = Workshop(run_store, log, graphs, checkpointer, store, mode, config.server)
    dispatcher = LocalDispatcher(
        run_store, partial(Attempt, workshop), config.server.max_concurrent_runs
    )
    runs = RunManager(run_store, dispatcher, log)

    async def lookup_assistant(name: str) -> tuple[str, dict[str, Any]]:
        definition = (await assistants.get(name)).definition
        return definition.graph_id, {"config": definition.config}

    return Runtime(
        config=config,
        project=project,
        graphs=graphs,
        database=database,
        checkpointer=checkpointer,
        store=store,
        thread_store=thread_store,
        assistants=assistants,
        threads=ThreadService(
            thread_store,
            checkpointer,
            store,
            mode,
            graphs.factory,
            GraphCache(),
            lambda: runs,
            lookup_assistant,
        ),
        runs=runs,
        launcher=RunLauncher(runs, assistants, graphs, checkpointer, mode),
        dispatcher=dispatcher,
    )
