"""What an attempt does with its graph: build it, stream it, and read the state that it leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any, cast

import structlog
from langgraph.graph import END
from langgraph.store.base import BaseStore
from langgraph.types import StateSnapshot

from deerflow.config.app_config import CheckpointMode
from deerflow.config.server import ServerConfig
from deerflow.errors import CANCELLATIONS, DeerflowError
from deerflow.langgraph_private import server_runtime
from deerflow.persistence.journal import Journal
from deerflow.persistence.retrying import until_stored
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.auth.users import current_user
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.gate import Saver, read_metadata
from deerflow.runtime.checkpoint_state.savers import (
    forget_run,
    return_objects,
    saver_for,
    workspace_for,
)
from deerflow.runtime.checkpoint_state.stored import output_of, stored_output
from deerflow.runtime.checkpoint_state.summary import latest_state, stored_summary, summarize
from deerflow.runtime.context_secrets import real_context
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.events.names import RUN_RESULT
from deerflow.runtime.events.translation import Translator
from deerflow.runtime.graphs.factories import Prebuilt, build_graph
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.model import SUSPECT_AFTER, Ending, Run, error_of
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.runs.usage import usage_of
from deerflow.runtime.usage.ledger import Ledger
from deerflow.runtime.worker.answers import Answering
from deerflow.runtime.worker.context import RunContext, current_attempt, current_sink
from deerflow.runtime.worker.hooks import RunHooks
from deerflow.runtime.worker.inputs import graph_input
from deerflow.runtime.worker.invocation import Start, run_config, stream_graph
from deerflow.runtime.worker.langsmith import langsmith_options
from deerflow.runtime.worker.loops import SharedLoop
from deerflow.runtime.worker.recorder import Recorder
from deerflow.runtime.worker.resuming import is_at_breakpoint
from deerflow.runtime.worker.watchdog import Watchdog

logger = structlog.get_logger(__name__)

#: How long a stopped run waits for a factory, only to read the state that it leaves.
_BUILD_SECONDS = 30


@dataclass(frozen=True, slots=True)
class WorkerServices:
    """What every attempt works with."""

    runs: SqlRunStore
    log: EventLog
    graphs: GraphRegistry
    checkpointer: Saver
    store: BaseStore
    mode: CheckpointMode
    settings: ServerConfig
    loops: SharedLoop
    watchdog: Watchdog
    ledger: Ledger
    hooks: type[RunHooks] = RunHooks


class TooManyAttemptsError(DeerflowError):
    def __init__(self, lost: int) -> None:
        message = f"The server died or lost its database in {lost} of the run's attempts"
        if lost > SUSPECT_AFTER:
            message += (
                f". For the last {lost - SUSPECT_AFTER} it ran apart from the other runs that were "
                "going at the time, so it is likely that this run kills the process: a node may "
                "call os._exit, crash in native code or use up the memory"
            )
        super().__init__(message)


class GraphExecutor:
    """`Attempt` calls `run`, then `materialize` or `conclude`, and at last `finish`."""

    def __init__(self, services: WorkerServices, run: Run, journal: Journal) -> None:
        self._services = services
        self._run = run
        self._journal = journal
        wait = run.options.durability == "sync"
        self._saver = services.loops.saver(saver_for(services.checkpointer, journal, wait=wait))
        self._accessor = CheckpointStateAccessor.without_graph(
            self._saver, mode=services.mode, problem="The run's graph has not been built."
        )
        settings = services.settings
        self._recorder = Recorder(
            self._journal,
            services.log,
            workspace_for(self._saver, self._journal),
            run.run_id,
            settings.resumable_retention_seconds
            if run.options.stream_resumable
            else settings.stream_retention_seconds,
            services.watchdog.duties,
        )
        self._translator = Translator(run)
        self._hooks = services.hooks(run, self._journal)
        self._state: StateSnapshot | None = None
        #: Even the attempt that was only to end the run has died. Its graph is not built again.
        self._is_lethal = run.lost_attempts > settings.max_run_attempts

    async def run(self) -> BaseException | None:
        """Return what the graph has failed with. It sets context variables, so give it a task."""
        self._recorder.begin()
        current_sink.set(self._emit)
        current_attempt.set(RunContext(self._run, self._services.runs, self._saver, self._journal))
        try:
            async with AsyncExitStack() as resources:
                if self._is_lethal:
                    raise TooManyAttemptsError(self._run.lost_attempts)
                if self._run.options.langsmith_tracer or self._run.options.feedback_keys:
                    tracing = langsmith_options(self._run, self._recorder.record)
                    await resources.enter_async_context(tracing)
                await self._bind(resources)
                resuming = await self._prepare()
                if not (resuming and await is_at_breakpoint(self._accessor, self._run)):
                    await self._stream(resuming=resuming)
        except CANCELLATIONS:
            raise
        except BaseException as error:  # noqa: BLE001 - the run's error, even a panic or an exit
            return error
        return None

    def return_objects(self) -> None:
        """Offer the graph's objects to the thread's next run. No node may be running any more."""
        return_objects(self._saver)

    async def materialize(self) -> None:
        """Leave a state that needs no reducer, as the next server's graph may be broken."""
        try:
            await self._accessor.reading(self._run.thread_id).amaterialize(self._run.thread_id)
        except CANCELLATIONS:
            raise
        except BaseException as error:  # noqa: BLE001 - whatever it is, the run has to be handed back
            logger.warning("state of the stopped run is unreadable", cause=error)

    async def conclude(self, ending: Ending, *, was_started: bool) -> None:
        """Undo the run if it is rolled back, and read the state that it leaves."""
        run = self._run
        try:
            if ending.rolled_back:
                await until_stored(lambda: self._saver.adelete_for_runs([run.run_id]))
            await self._check_input(ending)
            if not self._accessor.has_graph:
                if (ending.error and was_started) or self._is_lethal:
                    # The graph could not be built, so the state is as it was.
                    return await self._call_hook(self._hooks.before_commit, ending)
                async with asyncio.timeout(_BUILD_SECONDS), AsyncExitStack() as resources:
                    await self._bind(resources)
            await self._call_hook(self._hooks.on_stop, ending)
            await self._check_input(ending)  # the hook may have stored it
            self._state = await until_stored(
                lambda: conclude(run, ending, self._accessor, self._journal, self._recorder)
            )
        except CANCELLATIONS:
            raise
        except BaseException as error:  # noqa: BLE001 - whatever it is, the run has to end
            logger.warning("state after the run is unreadable", cause=error)
            if ending.status == "success":
                ending.status, ending.error = "error", error_of(error)
        return await self._call_hook(self._hooks.before_commit, ending)

    def finish(self, ending: Ending) -> None:
        """Queue the closing events, and leave them to the transaction that ends the run."""
        self._recorder.close()
        for name, payload in self._translator.finish(ending, self._state):
            self._recorder.record_last(name, payload)

    def _emit(self, type: str, data: Mapping[str, Any]) -> None:
        self._hooks.on_event(data)
        self._recorder.emit(type, data)

    async def _bind(self, resources: AsyncExitStack) -> None:
        run, services = self._run, self._services
        store = services.loops.store(for_user(services.store, current_user.get()))
        if isinstance(factory := services.graphs.factory(run.graph_id), Prebuilt):
            graph = factory.graph
        else:
            context = real_context(run.options, run.caller)
            runtime = server_runtime("threads.create_run", store, context or None)
            building = build_graph(
                factory, run_config(run), services.mode, runtime, run.context_keys
            )
            graph = await resources.enter_async_context(building)
        self._accessor = CheckpointStateAccessor.bind(
            graph,
            self._saver,
            mode=services.mode,
            store=store,
        )

    async def _prepare(self) -> bool:
        """Return whether an earlier attempt has applied the input, so that this one resumes."""
        run = self._run
        if run.attempt == 1:
            return False
        if run.lost_attempts >= self._services.settings.max_run_attempts:
            raise TooManyAttemptsError(run.lost_attempts)
        latest = await read_metadata(self._saver, thread_config(run.thread_id))
        # A new thread gets an `input` that came with a `goto` as an update, ahead of the graph.
        has_both = run.options.input and run.options.command
        is_seed = has_both and latest and latest.get("source") == "update"
        # An answer's fork is stored before the answer is.
        has_answer = run.options.command and run.options.command.resume is not None
        is_seed = is_seed or (has_answer and latest and latest.get("source") == "fork")
        if latest and latest.get("run_id") == run.run_id and not is_seed:
            return True
        # The run has no checkpoint of its own to go on from, so it starts over from a clean slate.
        await forget_run(self._saver, run.run_id)
        return False

    async def _start(self) -> Start:
        run = self._run
        if run.options.command and run.options.command.only_ends:
            given = await graph_input(self._accessor, run)
            await self._accessor.aupdate(run_config(run), None, as_node=END)
            return Start(given) if given.update else Start(None, "")
        return await Answering(self._saver, self._accessor, run, self._services.runs).prepare()

    async def _stream(self, *, resuming: bool) -> None:
        run, options = self._run, self._run.options
        start = Start(None, "") if resuming else await self._start()
        unheard = run.awaited and not options.stream_resumable
        self._hooks.on_start(self._accessor.graph, self._translator)
        events = stream_graph(self._accessor.graph, run, start, self._translator)
        async with aclosing(cast(Any, events)):
            async for name, payload in events:
                if not unheard or self._services.log.is_watched(run.thread_id):
                    await self._recorder.record(name, payload)

    async def _check_input(self, ending: Ending) -> None:
        """A run's first checkpoint only holds the input, which the next run would discard."""
        ending.took_input |= ending.status == "success"
        if not (ending.took_input or ending.rolled_back):
            config = thread_config(self._run.thread_id)
            latest = await until_stored(lambda: read_metadata(self._saver, config)) or {}
            is_own = latest.get("run_id") == self._run.run_id
            ending.took_input = is_own and latest.get("source") != "input"

    async def _call_hook(
        self, call: Callable[[Ending, CheckpointStateAccessor], Awaitable[None]], ending: Ending
    ) -> None:
        try:
            await until_stored(lambda: call(ending, self._accessor))
        except CANCELLATIONS:
            raise
        except BaseException as error:  # noqa: BLE001 - whatever it is, the run has to end
            logger.warning("turn ends as its graph has left it", cause=error)


async def conclude(
    run: Run,
    ending: Ending,
    accessor: CheckpointStateAccessor,
    journal: Journal,
    recorder: Recorder,
) -> StateSnapshot | None:
    """Complete `ending` and queue the run's result. Returns the state, if it had to be read."""
    needs_state = run.usage is not None or run.options.stream_protocol
    if ending.status == "success" and not needs_state:
        ending.summary = await stored_summary(accessor, run.thread_id)
        if ending.summary:
            recorder.add(RUN_RESULT, stored_output(accessor.graph, ending.summary.values or {}))
            return None
    reader = accessor.reading(run.thread_id)
    state = await latest_state(reader, run.thread_id)
    ending.summary = await summarize(reader, state, journal)
    if run.usage is not None:
        run.usage = await usage_of(reader, state, run.run_id)
    if ending.error is None:
        workspace = workspace_for(reader.checkpointer, journal)
        recorder.record_last(RUN_RESULT, output_of(reader.graph, state), workspace)
    return state
