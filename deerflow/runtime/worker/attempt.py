"""One attempt at a run: starting and stopping it, and deciding and storing how it has ended."""

import asyncio
from contextlib import closing

import structlog

from deerflow.errors import (
    DatabaseUnavailableError,
    HoldLostError,
    KeyUnavailableError,
    RunTimeoutError,
)
from deerflow.langgraph_private import UnknownInterruptError
from deerflow.persistence.columns import now
from deerflow.persistence.encryption.keys import Context, current_context
from deerflow.persistence.retrying import until_stored
from deerflow.persistence.thread_keys import require_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.usage import Spender
from deerflow.runtime.auth.users import current_user, user_of
from deerflow.runtime.model import Cancel, Ending, LateRollbackError, Run, error_of
from deerflow.runtime.tracing import note_ending, run_span
from deerflow.runtime.usage.ledger import Account
from deerflow.runtime.usage.meter import current_meter
from deerflow.runtime.worker.executor import GraphExecutor, WorkerServices
from deerflow.runtime.worker.loops import GraphTask

logger = structlog.get_logger(__name__)

#: How long a cancelled graph may take to stop before its thread is freed regardless.
_STOP_SECONDS = 4


class Attempt:
    def __init__(self, services: WorkerServices, run: Run) -> None:
        self._services = services
        self._run = run
        self._journal = services.runs.new_journal(run)
        self._executor = GraphExecutor(services, run, self._journal)
        user = user_of(run.caller)
        ids = run.thread_id, run.assistant_id, run.graph_id
        spender = Spender(*ids, user.identity if user else None, run.run_id)
        self._account = Account(services.ledger, spender, self._journal)
        self._cancel = run.cancel
        self._stopping = run.cancel is not None
        self._timed_out = False
        self._over = asyncio.Event()
        self._task: GraphTask | None = None

    def stop(self, cancel: Cancel | None) -> None:
        self._cancel = cancel or self._cancel
        if self._task and not self._stopping:
            self._task.cancel()
            asyncio.get_running_loop().call_later(_STOP_SECONDS, self._over.set)
        self._stopping = True

    async def execute(self) -> bool:
        run = self._run
        current_user.set(user_of(run.caller))  # not that of the request which woke the thread
        current_context.set(self._key_context)  # what its graph stores is its thread's tenant's
        current_meter.set(self._account.meter)
        structlog.contextvars.bind_contextvars(thread_id=run.thread_id, run_id=run.run_id)
        with run_span(run), self._journal.sending(), closing(self._account):
            return await self._see_through()

    async def _see_through(self) -> bool:
        ending = await self._drive()
        await (
            self._executor.materialize() if ending.status == "pending" else self._conclude(ending)
        )
        try:
            self._executor.finish(ending)
            return await self._end(ending)
        except HoldLostError:
            logger.warning("run has lost its thread, so its ending is dropped")
            return False
        except KeyUnavailableError as error:  # if that comes back, it goes on from what is stored
            logger.warning("run has to wait for its key", cause=str(error))
            self._journal.discard()
            self._run.handbacks = (self._run.handbacks or 0) + (ending.status != "pending")
            return await self._end(Ending("pending"))
        except Exception as error:  # something queued cannot be stored, and must not keep the hold
            logger.exception("run's last writes were refused")
            self._journal.discard()
            return await self._end(Ending("error", error_of(error)))

    async def _conclude(self, ending: Ending) -> None:
        await self._executor.conclude(ending, was_started=self._task is not None)

    async def _end(self, ending: Ending) -> bool:
        self._account.meter.write_off()
        try:
            more = await until_stored(
                lambda: self._services.runs.end(self._run, ending, self._journal)
            )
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
        limit = self._services.settings.max_run_seconds
        left = limit - (now() - (self._run.started_at or now())).total_seconds()
        if left <= 0:
            self._time_out()
        if not self._stopping:
            alarm = asyncio.get_running_loop().call_later(left, self._time_out)
            task = self._task = GraphTask(self._services.loops, self._executor.run, self._over.set)
            await self._over.wait()
            alarm.cancel()
            if not task.is_done:
                logger.warning("a node ignores its cancellation, and can write no more")
            failure = task.failure()
        return self._ending_after(failure)

    def _ending_after(self, failure: BaseException | None) -> Ending:
        if self._cancel and self._cancel["action"] == "rollback":
            return Ending("interrupted", rolled_back=True)
        if failure is None:
            self._executor.return_objects()
            return Ending("success")
        if self._timed_out:
            return Ending(
                "timeout", error_of(RunTimeoutError(self._services.settings.max_run_seconds))
            )
        if self._stopping and self._cancel:
            return Ending("interrupted")
        if self._stopping or self._has_lost_key(failure):
            self._run.handbacks = (self._run.handbacks or 0) + 1
            return Ending("pending")
        if isinstance(failure, DatabaseUnavailableError | HoldLostError) and (
            self._run.lost_attempts + 1 < self._services.settings.max_run_attempts
        ):
            logger.warning("run is broken off, to be resumed", cause=str(failure))
            return Ending("pending")
        logger.error("run failed", exc_info=failure)
        return Ending(
            "error", error_of(failure), harmless=isinstance(failure, UnknownInterruptError)
        )

    def _has_lost_key(self, failure: BaseException) -> bool:
        """Whether it is the thread's own key, and not that of something which a node has read."""
        return isinstance(failure, KeyUnavailableError) and self._journal.is_broken

    def _key_context(self, transaction: Transaction) -> Context:
        return require_thread(transaction, self._run.thread_id).cipher(transaction).context_of()
