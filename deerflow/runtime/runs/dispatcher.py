"""Getting runs executed."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from datetime import datetime
from typing import Any, Protocol

import structlog

from deerflow.errors import UnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.thread_keys import Holder
from deerflow.runtime.model import Cancel, Run, Suspect
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.runs.suspects import Suspects

logger = structlog.get_logger(__name__)


class Execution(Protocol):
    async def execute(self) -> bool:
        """See the attempt to its end. Returns whether the thread has more to run."""

    def stop(self, cancel: Cancel | None) -> None:
        """Stop the graph: as `cancel` asks, or else to hand the run back."""


class Dispatcher(Protocol):
    def reserve(self) -> bool:
        """Claim room to execute a run at once. `dispatch` must follow."""

    def dispatch(self, reserved: bool, started: Run | None) -> None:
        """Execute the run that was started in the reserved room, or give the room back."""

    def wake(self, thread_id: str) -> None:
        """See that the thread's next run starts when it is due."""

    def abort(self, run_id: str, cancel: Cancel) -> None:
        """Stop a run that the store has marked as cancelled."""


class LocalDispatcher:
    """Executes runs as tasks of this process. It is told of every change, and polls for none."""

    def __init__(
        self, store: SqlRunStore, begin: Callable[[Run], Execution], limit: int, max_attempts: int
    ) -> None:
        self._max_attempts = max_attempts
        self._suspects = Suspects(self._start_suspect)
        #: Suspects that may start as soon as there is room, each with the future of its end.
        self._on_trial: deque[tuple[str, asyncio.Future[None]]] = deque()
        self._store = store
        self._begin = begin
        self._room = limit
        self._open = True
        self._waiting: dict[str, None] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._executions: dict[str, tuple[Run, Execution]] = {}
        #: Holds in this process's name that the last sweep found no execution for.
        self._strays: set[tuple[str, Holder]] = set()
        #: Cancels that overtook the start of their run.
        self._early_cancels: dict[str, Cancel] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Take over the runs that the last server left."""
        await self._store.holds.take_all()
        for thread_id in await self._store.threads_with_runs(["pending"]):
            self.wake(thread_id)

    async def sweep(self) -> None:
        """Catch up on what a failure of the database has left undone."""
        await self.check_holds()
        for thread_id in await self._store.database.aread(self._store.startable_threads):
            self.wake(thread_id)
        await self.check_cancels()

    async def check_cancels(self) -> None:
        cancelled = await self._store.cancelled_runs()
        self._early_cancels.clear()
        for run_id, cancel in cancelled.items():
            self._stop(run_id, cancel)

    async def check_holds(
        self, *, everywhere: bool = False, others: Collection[int] = ()
    ) -> dict[str, Holder]:
        """Stop executions without a hold, and free holds without an execution.

        Returns all holds but those of the `others`, which are processes that are alive.
        """
        holds, going = self._store.holds, list(self._executions.values())
        held = await holds.current(everywhere=everywhere, apart_from=others)
        for run, execution in going:
            if held.get(run.thread_id) != run.holder:
                execution.stop(None)
        # A connection that breaks in a COMMIT can leave a run started, and nobody told of it.
        executed = {run.holder for run, _ in (*going, *self._executions.values())}
        strays = {
            (thread_id, holder)
            for thread_id, holder in held.items()
            if holder not in executed
            and holder.process == holds.coordinator.process
            and not holder.is_edit
        }
        confirmed, self._strays = strays & self._strays, strays
        for thread_id, holder in confirmed:
            await holds.take_back(thread_id, holder)
        return held

    async def drain(self, seconds: float) -> None:
        """Start nothing more, wait for the runs, and hand back those that take too long."""
        self._open = False
        self._suspects.close()
        for timer in self._timers.values():
            timer.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        for _, execution in self._executions.values():
            execution.stop(None)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    def reserve(self) -> bool:
        if reserved := self._open and self._room > 0 and not self._waiting:
            self._room -= 1
        return reserved

    def dispatch(self, reserved: bool, started: Run | None) -> None:
        if started is not None:
            self._spawn(self._execute(started))
        elif reserved:
            self._give_back()

    def wake(self, thread_id: str) -> None:
        self._waiting[thread_id] = None
        self._fill()

    def abort(self, run_id: str, cancel: Cancel) -> None:
        self._stop(run_id, cancel)

    def _stop(self, run_id: str, cancel: Cancel) -> None:
        if going := self._executions.get(run_id):
            going[1].stop(cancel)
        else:
            self._early_cancels[run_id] = cancel
            self._suspects.start_now(run_id)

    def _start_suspect(self, thread_id: str) -> "asyncio.Future[None]":
        self._on_trial.append((thread_id, ended := asyncio.get_running_loop().create_future()))
        self._fill()
        return ended

    def _fill(self) -> None:
        while self._open and self._room > 0 and self._on_trial:
            self._room -= 1
            self._spawn(self._try_suspect(*self._on_trial.popleft()))
        self._start_waiting()

    def _start_waiting(self) -> None:
        while self._open and self._room > 0 and self._waiting:
            thread_id = next(iter(self._waiting))
            del self._waiting[thread_id]
            self._room -= 1
            self._spawn(self._start_next(thread_id))

    def _give_back(self) -> None:
        self._room += 1
        self._fill()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._give_back()
            if not task.cancelled() and (error := task.exception()):
                logger.error("run could not be dispatched", exc_info=error)

        # In a context of its own, so that a run inherits nothing from the request that made it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(done)

    async def _try_suspect(self, thread_id: str, ended: "asyncio.Future[None]") -> None:
        try:
            await self._start_next(thread_id, is_trial=True)
        finally:
            ended.set_result(None)

    async def _start_next(self, thread_id: str, *, is_trial: bool = False) -> None:
        try:
            tried, found = await self._store.start_next(
                thread_id, 0 if is_trial else self._max_attempts, in_turn=not is_trial
            )
        except UnavailableError as error:
            logger.warning("run has to wait", thread_id=thread_id, cause=str(error))
            return
        if tried != thread_id:  # it was another user's turn
            self.wake(thread_id)
        if isinstance(found, datetime):
            self._wake_at(tried, found)
        elif isinstance(found, Suspect):
            self._suspects.add(found)
        elif found is not None:
            await self._execute(found)

    async def _execute(self, run: Run) -> None:
        if earlier := self._executions.get(run.run_id):  # an attempt that has lost its hold
            earlier[1].stop(None)
        if run.lost_attempts >= self._max_attempts:
            self._suspects.note_culprit()
        execution = self._begin(run)
        going = self._executions[run.run_id] = run, execution
        if cancel := self._early_cancels.pop(run.run_id, None):
            execution.stop(cancel)
        try:
            if await execution.execute():
                self.wake(run.thread_id)
        finally:
            if self._executions.get(run.run_id) is going:
                del self._executions[run.run_id]

    def _wake_at(self, thread_id: str, due: datetime) -> None:
        def ring() -> None:
            del self._timers[thread_id]
            self.wake(thread_id)

        if earlier := self._timers.get(thread_id):
            earlier.cancel()
        delay = (due - now()).total_seconds() + 0.001
        self._timers[thread_id] = asyncio.get_running_loop().call_later(delay, ring)
