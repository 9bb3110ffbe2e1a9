"""Sharing runs among processes."""

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta

import structlog

from deerflow.errors import UnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.queue import Job
from deerflow.persistence.thread_keys import find_thread, lock_thread_if_free
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.cluster.lease import Lease
from deerflow.runtime.cluster.notifications import Notifications
from deerflow.runtime.model import Cancel, Run, Suspect
from deerflow.runtime.runs.dispatcher import Execution, LocalDispatcher
from deerflow.runtime.runs.store.sql import SqlRunStore

logger = structlog.get_logger(__name__)

#: How long a job steps back when another transaction has its thread locked.
_STEP_BACK = timedelta(milliseconds=50)
_CLOCK_SKEW = timedelta(seconds=2)


class QueueDispatcher(LocalDispatcher):
    """A run that can start where it is admitted does. Every other goes through the queue.

    With a `limit` of 0 the process executes nothing.
    """

    def __init__(
        self,
        store: SqlRunStore,
        begin: Callable[[Run], Execution],
        limit: int,
        max_attempts: int,
        lease: Lease,
        notifications: Notifications,
    ) -> None:
        super().__init__(store, begin, limit, max_attempts)
        self._lease = lease
        self._notifications = notifications
        self._may_have_jobs = False
        self._is_taking = False
        self._timer: asyncio.TimerHandle | None = None
        #: The processes that had a lease when every thread was last searched for dead ones' holds.
        self._members: set[int] | None = None
        notifications.on("jobs", self.wake)

    async def start(self) -> None:
        self.wake("")

    async def sweep(self) -> None:
        """Take threads from the dead, and make up for lost notifications."""
        heard = self._notifications.heard
        members = await self._lease.members()
        if heard == self._notifications.heard:
            self._notifications.alone = members == {self._lease.process}
        self.wake("")
        await self.check_cancels()
        # Nothing but its thread's row leads to the hold of an edit.
        search_all = self._members is None or not self._members <= members
        held = await self.check_holds(everywhere=search_all, others=members - {self._lease.process})
        results = [
            await self._store.holds.take_back(thread_id, holder)
            for thread_id, holder in held.items()
            if holder.process not in members
        ]
        if all(results):
            self._members = members
        await self._requeue_forgotten()

    def wake(self, thread_id: str) -> None:
        self._may_have_jobs = True
        self._fill()

    def abort(self, run_id: str, cancel: Cancel) -> None:
        super().abort(run_id, cancel)
        self._notifications.notify("cancel")

    def _start_waiting(self) -> None:
        if self._open and self._room > 0 and self._may_have_jobs and not self._is_taking:
            self._may_have_jobs, self._is_taking = False, True
            self._room -= 1
            self._spawn(self._take_job())

    async def _take_job(self) -> None:
        taken: list[Job] = []

        def work(transaction: Transaction) -> tuple[Run | Suspect | None, float | None]:
            found, jobs = self._claim(transaction, taken), self._lease.queue.within(transaction)
            return found, 0 if taken and jobs.has_due_job() else jobs.seconds_to_next_job()

        try:
            found, seconds = await self._store.database.awrite(work)
        except UnavailableError as error:
            logger.warning("queue has to wait", cause=str(error))
            return
        except Exception:
            for job in taken:  # or it would stay first in line, and keep every other waiting
                await self._drop(job)
            raise
        finally:
            self._is_taking = False
        if seconds == 0:
            self.wake("")
        elif seconds is not None:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(seconds + 0.001, self.wake, "")
        self._fill()  # for a job that has been announced meanwhile
        if isinstance(found, Run):
            await self._execute(found)
        elif isinstance(found, Suspect):
            self._suspects.add(found)

    def _claim(self, transaction: Transaction, taken: list[Job]) -> Run | Suspect | None:
        """Start the run of the first job that is due."""
        jobs = self._lease.queue.within(transaction)
        if (job := jobs.take(self._lease.process)) is None:
            return None
        taken.append(job)
        asking = str(job.task_kwargs["thread_id"])
        thread_id = self._store.whose_turn(transaction, asking)
        if not (thread := lock_thread_if_free(transaction, thread_id)):
            if find_thread(transaction, asking):
                jobs.add(asking, now() + _STEP_BACK)
            return None
        if thread_id != asking:  # it is another user's turn
            jobs.add(asking)
        found = self._store.start_on(transaction, thread, self._max_attempts)
        if not isinstance(found, datetime):
            return found
        if job.scheduled_at and job.scheduled_at >= found:  # our clock is behind the database's
            jobs.add(thread_id, job.scheduled_at + (found - now()))
        elif found - now() < _CLOCK_SKEW:  # or perhaps behind that of the run's maker
            jobs.add(thread_id, found)
        return None

    async def _drop(self, job: Job) -> None:
        await self._store.database.awrite(lambda t: self._lease.queue.within(t).remove(job))
        self._may_have_jobs = True

    async def _requeue_forgotten(self) -> None:
        """Add jobs for due runs that have none, as after a restore without the queue's schema."""

        def forgotten(transaction: Transaction) -> list[str]:
            waiting = self._store.startable_threads(transaction)
            is_served = waiting and self._lease.queue.within(transaction).has_due_job()
            return [] if is_served else waiting

        def add(transaction: Transaction) -> None:
            jobs = self._lease.queue.within(transaction)
            for thread_id in threads:
                jobs.add(thread_id)

        if threads := await self._store.database.aread(forgotten):
            await self._store.database.awrite(add)
