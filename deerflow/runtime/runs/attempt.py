"""One attempt at a run: prepare, stream, conclude, end."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any, cast

import structlog
from langgraph.errors import UnknownInterruptError
from langgraph.graph import END
from langgraph.store.base import BaseStore
from langgraph.types import StateSnapshot

from deerflow.checkpoint.held import HeldSaver
from deerflow.config.app_config import CheckpointMode, ServerConfig
from deerflow.errors import (
    DatabaseUnavailableError,
    DeerflowError,
    HoldLostError,
    RunTimeoutError,
    describe,
)
from deerflow.langgraph_private import server_runtime
from deerflow.persistence.columns import now
from deerflow.persistence.journal import Journal
from deerflow.persistence.retrying import until_stored
from deerflow.runtime.auth.callers import user_of
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.auth.users import current_user
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.events.translation import Translator
from deerflow.runtime.gate import Saver, read_metadata
from deerflow.runtime.graphs.factories import build_graph
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.observing.traces import note_ending, run_span
from deerflow.runtime.runs.breakpoints import is_at_breakpoint
from deerflow.runtime.runs.conclusion import conclude
from deerflow.runtime.runs.emitting import current_sink
from deerflow.runtime.runs.inside import Inside, current_attempt
from deerflow.runtime.runs.invocation import run_config, stream_graph
from deerflow.runtime.runs.model import Cancel, Ending, LateRollbackError, Run, error_of
from deerflow.runtime.runs.recorder import Recorder
from deerflow.runtime.runs.refereeing import Referee
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.summaries import saver_for, workspace_for

logger = structlog.get_logger(__name__)

#: How long a cancelled graph may take to stop before its thread is freed regardless.
_STOP_SECONDS = 4
#: How long a stopped run waits for a factory, only to read the state that it leaves.
_BUILD_SECONDS = 30


class TooManyAttemptsError(DeerflowError):
    def __init__(self, lost: int) -> None:
        super().__init__(f"The server died or lost its database in {lost} of the run's attempts")


@dataclass(frozen=True, slots=True)
class Workshop:
    """What every attempt works with."""

    runs: SqlRunStore
    log: EventLog
    graphs: GraphRegistry
    checkpointer: Saver
    store: BaseStore
    mode: CheckpointMode
    settings: ServerConfig
    referee: type[Referee] = Referee


class Attempt:
    def __init__(self, workshop: Workshop, run: Run) -> None:
        self._shop = workshop
        self._run = run
        self._journal = Journal(workshop.runs.events, run.thread_id, run.holder, patient=True)
        wait = run.options.durability == "sync"
        self._saver = saver_for(workshop.checkpointer, self._journal, wait=wait)
        self._accessor = CheckpointStateAccessor.without_graph(
            self._saver, mode=workshop.mode, problem="The run's graph has not been built."
        )
        settings = workshop.settings
        self._recorder = Recorder(
            self._journal,
            workshop.log,
            workspace_for(self._saver, self._journal),
            run.run_id,
            settings.resumable_retention_seconds
            if run.options.stream_resumable
            else settings.stream_retention_seconds,
        )
        self._translator = Translator(run)
        self._referee = workshop.referee(run, self._journal)
        self._state: StateSnapshot | None = None
        self._cancel = run.cancel
        self._stopping = run.cancel is not None
        self._timed_out = False
        #: Even the attempt that was only to end the run has died. Its graph is not built again.
        self._is_lethal = run.lost_attempts > settings.max_run_attempts
        self._over = asyncio.Event()
        self._task: asyncio.Task[BaseException | None] | None = None

    def stop(self, cancel: Cancel | None) -> None:
        self._cancel = cancel or self._cancel
        if self._task and not self._stopping:
            self._task.cancel()
            asyncio.get_running_loop().call_later(_STOP_SECONDS, self._over.set)
        self._stopping = True

    async def execute(self) -> bool:
        run = self._run
        current_user.set(user_of(run.caller))  # not that of the request which woke the thread
        structlog.contextvars.bind_contextvars(thread_id=run.thread_id, run_id=run.run_id)
        with run_span(run):
            return await self._see_through()

    async def _see_through(self) -> bool:
        ending = await self._drive()
        await (self._settle() if ending.status == "pending" else self._conclude(ending))
        self._recorder.close()
        try:
            for name, payload in self._translator.finish(ending, self._state):
                await self._recorder.record_last(name, payload)
            return await self._end(ending)
        except HoldLostError:
            logger.warning("run has lost its thread, so its ending is dropped")
            return False
        except Exception as error:  # something queued cannot be stored, and must not keep the hold
            logger.exception("run's last writes were refused")
            self._journal.discard()
            return await self._end(Ending("error", error_of(error)))

    async def _end(self, ending: Ending) -> bool:
        try:
            more = await until_stored(lambda: self._shop.runs.end(self._run, ending, self._journal))
        except LateRollbackError:
            undone = Ending("interrupted", rolled_back=True)
            await self._conclude(undone)
            return await self._end(undone)
        note_ending(self._run, ending)
        return more

    def _time_out(self) -> None:
        if not self._stopping:
            self._timed_out = True
            self.stop(None)

    async def _drive(self) -> Ending:
        """Run the graph in a task of its own, which is all that `stop` cancels."""
        failure: BaseException | None = asyncio.CancelledError()
        limit = self._shop.settings.max_run_seconds
        left = limit - (now() - (self._run.started_at or now())).total_seconds()
        if left <= 0:
            self._time_out()
        if not self._stopping:
            alarm = asyncio.get_running_loop().call_later(left, self._time_out)
            task = self._task = asyncio.create_task(self._guarded())
            task.add_done_callback(lambda _: self._over.set())
            await self._over.wait()
            alarm.cancel()
            if not task.done():
                logger.warning("a node ignores its cancellation, and can write no more")
            elif not task.cancelled():
                failure = task.result()
        if self._cancel and self._cancel["action"] == "rollback":
            return Ending("interrupted", rolled_back=True)
        if failure is None:
            if isinstance(self._saver, HeldSaver):
                self._saver.return_objects()
            return Ending("success")
        if self._timed_out:
            return Ending("timeout", error_of(RunTimeoutError(limit)))
        if self._stopping and self._cancel:
            return Ending("interrupted")
        if self._stopping:
            self._run.handbacks = (self._run.handbacks or 0) + 1
            return Ending("pending")
        if isinstance(failure, DatabaseUnavailableError | HoldLostError) and (
            self._run.lost_attempts + 1 < self._shop.settings.max_run_attempts
        ):
            logger.warning("run is broken off, to be resumed", cause=str(failure))
            return Ending("pending")
        logger.error("run failed", exc_info=failure)
        return Ending(
            "error", error_of(failure), harmless=isinstance(failure, UnknownInterruptError)
        )

    async def _guarded(self) -> BaseException | None:
        current_sink.set(self._emit)
        current_attempt.set(Inside(self._run, self._shop.runs, self._saver, self._journal))
        try:
            async with AsyncExitStack() as resources:
                if self._is_lethal:
                    raise TooManyAttemptsError(self._run.lost_attempts)
                await self._bind(resources)
                resuming = await self._prepare()
                if not (resuming and await is_at_breakpoint(self._accessor, self._run)):
                    await self._stream(resuming=resuming)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it becomes the run's error
            return error
        return None

    def _emit(self, type: str, data: Mapping[str, Any]) -> None:
        self._referee.emitted(data)
        self._recorder.emit(type, data)

    async def _bind(self, resources: AsyncExitStack) -> None:
        run, shop = self._run, self._shop
        runtime = server_runtime("threads.create_run", shop.store, run.options.context or None)
        building = build_graph(
            shop.graphs.factory(run.graph_id), run_config(run), shop.mode, runtime
        )
        graph = await resources.enter_async_context(building)
        self._accessor = CheckpointStateAccessor.bind(
            graph, self._saver, mode=shop.mode, store=for_user(shop.store, current_user.get())
        )

    async def _prepare(self) -> bool:
        """Return whether an earlier attempt has applied the input, so that this one resumes."""
        run = self._run
        if run.attempt == 1:
            return False
        if run.lost_attempts >= self._shop.settings.max_run_attempts:
            raise TooManyAttemptsError(run.lost_attempts)
        latest = await read_metadata(self._saver, thread_config(run.thread_id))
        if latest and latest.get("run_id") == run.run_id:
            return True
        # The run has no checkpoint of its own to go on from, so it starts over from a clean slate.
        if isinstance(self._saver, HeldSaver):
            await self._saver.adelete_for_runs([run.run_id])
        return False

    async def _stream(self, *, resuming: bool) -> None:
        run, options = self._run, self._run.options
        if options.command and options.command.only_ends and not resuming:
            await self._accessor.aupdate(run_config(run), None, as_node=END)
            resuming = not options.command.update
        unheard = run.awaited and not options.stream_resumable
        self._referee.begin(self._accessor.graph, self._translator)
        events = stream_graph(self._accessor.graph, run, self._translator, resuming=resuming)
        async with aclosing(cast(Any, events)):
            async for name, payload in events:
                if not unheard or self._shop.log.is_watched(run.thread_id):
                    await self._recorder.record(name, payload)

    async def _settle(self) -> None:
        """Leave a state that needs no reducer, as the next server's graph may be broken."""
        try:
            await self._accessor.reading(self._run.thread_id).asettle(self._run.thread_id)
        except Exception as error:  # noqa: BLE001 - whatever it is, the run has to be handed back
            logger.warning("state of the stopped run is unreadable", cause=describe(error))

    async def _check_input(self, ending: Ending) -> None:
        """A run's first checkpoint only holds the input, which the next run would discard."""
        ending.took_input |= ending.status == "success"
        if not (ending.took_input or ending.rolled_back):
            config = thread_config(self._run.thread_id)
            latest = await until_stored(lambda: read_metadata(self._saver, config)) or {}
            is_own = latest.get("run_id") == self._run.run_id
            ending.took_input = is_own and latest.get("source") != "input"

    async def _conclude(self, ending: Ending) -> None:
        """Undo the run if it is rolled back, and read the state that it leaves."""
        run = self._run
        try:
            if ending.rolled_back:
                await until_stored(lambda: self._saver.adelete_for_runs([run.run_id]))
            await self._check_input(ending)
            if not self._accessor.has_graph:
                if (ending.error and self._task) or self._is_lethal:
                    # The graph could not be built, so the state is as it was.
                    return await self._consult(self._referee.judge, ending)
                async with asyncio.timeout(_BUILD_SECONDS), AsyncExitStack() as resources:
                    await self._bind(resources)
            await self._consult(self._referee.wind_up, ending)
            await self._check_input(ending)  # winding up may have stored it
            self._state = await until_stored(
                lambda: conclude(run, ending, self._accessor, self._journal, self._recorder)
            )
        except Exception as error:  # noqa: BLE001 - whatever it is, the run has to end
            logger.warning("state after the run is unreadable", cause=describe(error))
            if ending.status == "success":
                ending.status, ending.error = "error", error_of(error)
        return await self._consult(self._referee.judge, ending)

    async def _consult(
        self, call: Callable[[Ending, CheckpointStateAccessor], Awaitable[None]], ending: Ending
    ) -> None:
        try:
            await until_stored(lambda: call(ending, self._accessor))
        except Exception as error:  # noqa: BLE001 - whatever it is, the run has to end
            logger.warning("turn ends as its graph has left it", cause=describe(error))
