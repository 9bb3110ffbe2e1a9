"""Putting the runtime together, and taking it apart."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from langgraph.store.base import BaseStore

from deerflow.config.app_config import AppConfig
from deerflow.config.project import Project
from deerflow.config.server import ServerConfig
from deerflow.errors import MissingExtraError
from deerflow.persistence.assistants import Assistant, AssistantStore
from deerflow.persistence.database import Database
from deerflow.persistence.idempotency import expire_keys
from deerflow.persistence.ownership import sole_server
from deerflow.persistence.thread_meta.base import Ttl
from deerflow.persistence.thread_meta.deletions import expire_deletions
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.persistence.write_behind import WriteBehind
from deerflow.runtime.assistants import AssistantService
from deerflow.runtime.auth.policy import Policy, load_policy
from deerflow.runtime.auth.store import ScopedStore
from deerflow.runtime.auth.users import current_user
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.checkpoint_state.savers import open_checkpointer
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.crons import CronService
from deerflow.runtime.encryption import load_keys, require_encrypted_storage
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.expiry import expire_threads
from deerflow.runtime.graphs.factories import GraphCache
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.model import Run, run_payload
from deerflow.runtime.monitoring import Health, Metrics, StreamLimit
from deerflow.runtime.periodic import WakeupName, interval, repeating
from deerflow.runtime.permissions.access import Authorizer
from deerflow.runtime.runs.dispatcher import Execution, LocalDispatcher
from deerflow.runtime.runs.following import Follower
from deerflow.runtime.runs.launcher import RunLauncher
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.runs.store.users import UserLimits
from deerflow.runtime.store import open_store
from deerflow.runtime.tasks import TaskService
from deerflow.runtime.threads import ThreadService, tell_of_title
from deerflow.runtime.usage.ledger import Ledger
from deerflow.runtime.usage.pricing import Prices
from deerflow.runtime.webhooks.service import Webhooks, open_webhooks
from deerflow.runtime.worker.attempt import Attempt
from deerflow.runtime.worker.executor import WorkerServices
from deerflow.runtime.worker.hooks import RunHooks
from deerflow.runtime.worker.loops import IsolatedLoops, SharedLoop
from deerflow.runtime.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from deerflow.runtime.cluster.backend import Cluster


class SingleProcess:
    """The backend on SQLite. `Cluster` has the same methods, for processes that share Postgres."""

    def __init__(self, settings: ServerConfig, store: SqlRunStore) -> None:
        self.log = EventLog(store.events)
        self._store = store
        self._settings = settings

    def dispatcher(self, begin: Callable[[Run], Execution], limit: int) -> LocalDispatcher:
        """Make the process's one dispatcher."""
        self._dispatcher = LocalDispatcher(
            self._store, begin, limit, self._settings.max_run_attempts
        )
        return self._dispatcher

    def keeping_up(self) -> AbstractAsyncContextManager[None]:
        """Look after what failures, and other processes, leave to the dispatcher and the log."""
        return repeating(self._dispatcher.sweep, self._settings.sweep_seconds)

    def sharing(
        self, wakeups: Mapping[WakeupName, asyncio.Event]
    ) -> AbstractAsyncContextManager[None]:
        """Carry the wakeups of periodic tasks to the workers, from processes that only answer."""
        return nullcontext()


Backend: TypeAlias = "SingleProcess | Cluster"


@asynccontextmanager
async def open_backend(config: AppConfig, store: SqlRunStore) -> AsyncIterator[Backend]:
    if store.database.is_sqlite:
        with sole_server(store.database):
            yield SingleProcess(config.server, store)
        return
    try:
        from deerflow.runtime.cluster.backend import join_cluster
    except ImportError as error:
        raise MissingExtraError("Postgres", "postgres", error) from None
    async with join_cluster(config, store) as backend:
        yield backend


class Runtime:
    """Everything that serves one project from one database."""

    def __init__(
        self,
        config: AppConfig,
        project: Project,
        graphs: GraphRegistry,
        backend: Backend,
        run_store: SqlRunStore,
        checkpointer: Saver,
        store: BaseStore,
        webhooks: Webhooks,
        secrets: ContextSecrets,
        ledger: Ledger,
        hooks: type[RunHooks],
    ) -> None:
        self.config, self.project, self.graphs = config, project, graphs
        self.checkpointer, self.webhooks, self.secrets = checkpointer, webhooks, secrets
        self.database, self.events = run_store.database, run_store.events
        self.ledger = ledger
        server, mode = config.server, config.database.checkpoint_channel_mode
        self.thread_store = SqlThreadMetaStore(
            self.database,
            lambda new: self.events.announce(new, []),
            partial(tell_of_title, self.events),
        )
        policy = load_policy(project)
        #: None for a project without `auth`.
        self.authorizer = Authorizer(policy, self.thread_store, checkpointer) if policy else None
        self.store, graph_store = _scoped_stores(project, policy, store)
        self.assistants = AssistantService(AssistantStore(self.database), graphs, secrets)

        self.loops = IsolatedLoops() if server.isolated_loops else SharedLoop()
        self.watchdog = Watchdog(is_isolated=server.isolated_loops)
        self.watchdog.duties.add(WriteBehind(self.events, self.watchdog.is_blocked).store_if_due)
        services = WorkerServices(
            run_store,
            backend.log,
            graphs,
            checkpointer,
            graph_store,
            mode,
            server,
            self.loops,
            self.watchdog,
            ledger,
            hooks,
        )
        limit = server.max_concurrent_runs if server.worker else 0
        self.dispatcher: LocalDispatcher = backend.dispatcher(partial(Attempt, services), limit)
        self.runs = RunManager(run_store, self.dispatcher, backend.log)
        ttl = project.checkpointer.ttl
        self.launcher = RunLauncher(
            self.runs,
            self.assistants,
            self.thread_store,
            graphs,
            checkpointer,
            mode,
            Ttl(ttl=ttl.default_ttl, strategy=ttl.strategy) if ttl.default_ttl else None,
            self.authorizer,
            secrets,
        )
        self.threads = ThreadService(
            self.thread_store,
            checkpointer,
            graph_store,
            mode,
            graphs.factory,
            GraphCache(),
            lambda: self.runs,
            self._lookup_assistant,
            secrets,
            ledger,
        )
        self.crons = CronService(self.database, self.launcher)
        self.tasks = TaskService(self.runs, webhooks.wake)

        self.streams = StreamLimit(server.max_open_streams, server.max_open_streams_per_user)
        self.health = Health(self.database)
        self.metrics = Metrics(run_store, self.health, self.streams, is_shared=server.processes > 1)
        ledger.on_call = self.metrics.count_tokens
        self.watchdog.on_block = self.metrics.count_block
        #: One that is set in a process that only answers is set in the workers.
        self.wakeups: dict[WakeupName, asyncio.Event] = {
            "crons": self.crons.changed,
            "webhooks": webhooks.changed,
        }

    def run_payload(self, run: Run) -> dict[str, Any]:
        return run_payload(run, self.secrets, self.ledger.prices)

    async def output(self, follower: Follower) -> bytes:
        """Return the JSON of what a run has returned or, if that is not kept, of its thread's."""
        if follower.result:
            return self.events.json(follower.result)
        return await self.threads.output(follower.run.thread_id)

    async def drain(self) -> None:
        """Finish or hand back the runs, and then end the streams."""
        self.health.draining = True
        seconds = self.config.server.drain_seconds
        await asyncio.gather(
            self.dispatcher.drain(seconds), self.runs.log.outlast_followers(seconds)
        )
        self.runs.log.close()

    async def _lookup_assistant(self, name: str) -> Assistant:
        assistant = await self.assistants.get(name)
        if self.authorizer and (access := self.authorizer.access(current_user.get())):
            await access.use_assistant(assistant)  # any client can name one in a thread's metadata
        return assistant


#: A layer above this one. It is called before any run starts, and entered once runs may.
Layer = Callable[[Runtime], AbstractAsyncContextManager[object]]


@asynccontextmanager
async def open_runtime(
    config: AppConfig,
    project: Project,
    graphs: GraphRegistry,
    *layers: Layer,
    hooks: type[RunHooks] = RunHooks,
) -> AsyncIterator[Runtime]:
    """Open the database, resume the runs that the last server left, and start periodic tasks."""
    async with AsyncExitStack() as stack:
        enter, sweep = stack.enter_async_context, config.server.sweep_seconds
        require_encrypted_storage(config, project, keys := load_keys(config, project))
        database = Database(
            config.database_url,
            serde=project.checkpointer.build_serde(),
            cache_bytes=config.database.cache_megabytes * 2**20,
            prepared_statements=config.database.prepared_statements,
            stall_seconds=config.server.lease_seconds,
            keys=keys,
        )
        stack.enter_context(database)
        users = _user_limits(config.server, database) if project.auth else None
        run_store = SqlRunStore(database, config.server.max_queued_runs, users)
        backend = await enter(open_backend(config, run_store))
        checkpointer = await enter(open_checkpointer(project, database))
        store = await enter(open_store(project, database, sweep))
        secrets = ContextSecrets(config.server.context_secrets)
        ledger = Ledger(database, Prices(config.usage))
        await enter(ledger.retrying())
        webhooks = await enter(open_webhooks(project, run_store, secrets, ledger.prices))
        if config.server.worker:
            await enter(webhooks.sending(sweep))
        runtime = Runtime(
            config,
            project,
            graphs,
            backend,
            run_store,
            checkpointer,
            store,
            webhooks,
            secrets,
            ledger,
            hooks,
        )
        stack.callback(runtime.loops.close)
        stack.enter_context(runtime.watchdog.watching())
        if config.server.processes > 1:
            await enter(repeating(runtime.metrics.share, 1))
        await runtime.assistants.register_graphs()
        above = [layer(runtime) for layer in layers]
        await runtime.dispatcher.start()
        await enter(backend.keeping_up())
        stack.push_async_callback(runtime.drain)
        await enter(backend.sharing(runtime.wakeups))
        for layer in above:
            await enter(layer)
        await enter(repeating(partial(asyncio.to_thread, database.spaces.expire), 60))
        if config.server.worker:
            await enter(runtime.crons.scheduling(sweep))
            await enter(repeating(run_store.events.expire, sweep))
            await enter(repeating(ledger.sum_up, 60))
            await enter(repeating(partial(expire_keys, database), 3600))
            await enter(repeating(partial(expire_deletions, database), 600))
            ttl = project.checkpointer.ttl
            expire = partial(expire_threads, runtime.threads, runtime.thread_store, ttl.sweep_limit)
            await enter(repeating(expire, interval(ttl.sweep_interval_minutes, sweep)))
        database.compile_queries()
        yield runtime


def _user_limits(server: ServerConfig, database: Database) -> UserLimits:
    running = server.max_concurrent_runs_per_user or math.ceil(server.max_concurrent_runs / 2)
    return UserLimits(running, server.max_queued_runs_per_user, needs_locks=not database.is_sqlite)


def _scoped_stores(
    project: Project, policy: Policy | None, store: BaseStore
) -> tuple[BaseStore, BaseStore]:
    """Return the store for requests, and the one for graphs."""
    if policy is None or project.auth is None:
        return store, store
    for_graphs = ScopedStore(store, policy, in_graph=True)
    return ScopedStore(store, policy, in_graph=False), (
        for_graphs if project.auth.scope_graph_store else store
    )
