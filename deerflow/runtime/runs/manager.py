"""Who may write to a thread: one run at a time, or one edit."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from deerflow.errors import ConflictError, DatabaseUnavailableError, HoldLostError
from deerflow.persistence.journal import Journal, Step
from deerflow.persistence.retrying import until_stored
from deerflow.persistence.thread_meta.base import NewThread
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.events.names import RUN_ENDED, THREAD_DELETED
from deerflow.runtime.model import Admission, Cancel, Run, RunStatus
from deerflow.runtime.runs.dispatcher import Dispatcher
from deerflow.runtime.runs.store import keyless
from deerflow.runtime.runs.store.sql import SqlRunStore

T = TypeVar("T")

#: How long an edit waits for one in another process. That outlasts the lease of a dead one.
_EDIT_PATIENCE_SECONDS = 30
#: No event tells that a run has stopped without its key, so whoever waits for it looks this often.
_KEYLESS_POLL_SECONDS = 0.1


class RunManager:
    """Without a dispatcher it still gives holds, and the runs that it admits stay pending."""

    def __init__(
        self, store: SqlRunStore, dispatcher: Dispatcher | None = None, log: EventLog | None = None
    ) -> None:
        self.store = store
        self.log = log or EventLog(store.events)
        self._dispatcher = dispatcher
        self._edits: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._background: set[asyncio.Future[Any]] = set()

    async def submit(
        self, run: Run, new_thread: NewThread | None = None, *, also: Step | None = None
    ) -> Admission:
        """Store `run` and see that it is executed, even if the caller goes away meanwhile."""
        return await asyncio.shield(self._detach(self._submit(run, new_thread, also)))

    async def cancel(
        self,
        thread_id: str,
        cancel: Cancel,
        *,
        run_ids: Collection[str] | None = None,
        statuses: Collection[RunStatus] = ("pending", "running"),
        wait: bool = False,
    ) -> list[Run]:
        """Cancel live runs of the thread, and return those that there were."""

        def which(run: Run) -> bool:
            return run.status in statuses and (run_ids is None or run.run_id in run_ids)

        with self.log.subscribe(thread_id) as subscription:
            newest = await self.store.events.last_seq(thread_id) if wait else 0
            subscription.seek(newest, newest)
            cancelled = await self.store.cancel(thread_id, cancel, which)
            self._abort(cancelled)
            stopping = {run.run_id for run in cancelled if run.is_live}
            if self._dispatcher and any(run.status == "pending" for run in cancelled):
                self._dispatcher.wake(thread_id)
            patience = _KEYLESS_POLL_SECONDS if keyless.may_happen(self.store.database) else None
            while wait and stopping and (events := await subscription.read(patience)) is not None:
                if any(event.name == THREAD_DELETED for event in events):
                    break
                stopping -= {event.run_id for event in events if event.name == RUN_ENDED}
                if patience and not events:
                    stopping -= await self.store.stopped_without_key(thread_id)
        return cancelled

    def cancel_soon(self, run: Run, cancel: Cancel) -> None:
        self._detach(self.cancel(run.thread_id, cancel, run_ids=[run.run_id]))

    @asynccontextmanager
    async def hold(self, thread_id: str) -> AsyncIterator[Journal]:
        """Be the thread's one writer. Raises `ThreadBusyError` if it has a live run.

        What is put in the journal is stored at the end of the block, all or nothing.
        """
        async with self._edits.setdefault(thread_id, asyncio.Lock()):
            journal = await self._acquire(thread_id)
            try:
                yield journal
                await self._release(journal)
            except BaseException:
                await asyncio.wait([self._detach(self._abandon(journal))], timeout=1)
                raise

    async def _acquire(self, thread_id: str) -> Journal:
        journal = self.store.new_edit(thread_id)
        pause, deadline = 0.005, time.monotonic() + _EDIT_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            acquiring = self._detach(self.store.acquire(journal))
            try:
                if await asyncio.shield(acquiring):
                    return journal
            except (asyncio.CancelledError, DatabaseUnavailableError):
                self._detach(self._abandon(journal, acquiring))  # it may commit all the same
                raise
            await asyncio.sleep(pause := min(2 * pause, 0.2))
        raise ConflictError(f"Thread {thread_id} is being changed by another process. Try again.")

    async def _abandon(self, journal: Journal, *after: Awaitable[bool]) -> None:
        await asyncio.gather(*after, return_exceptions=True)
        journal.discard()
        with suppress(HoldLostError):
            await until_stored(lambda: self._release(journal))

    async def _release(self, journal: Journal) -> None:
        if await self.store.release(journal) and self._dispatcher:
            self._dispatcher.wake(journal.thread_id)

    async def _submit(self, run: Run, new_thread: NewThread | None, also: Step | None) -> Admission:
        dispatcher, started = self._dispatcher, None
        reserved = dispatcher is not None and dispatcher.reserve()
        try:
            admission = await self.store.admit(run, new_thread, start=reserved, also=also)
            started = admission.started
        finally:
            if dispatcher:
                dispatcher.dispatch(reserved, started)
        self._abort(admission.superseded)
        if dispatcher and not started:
            dispatcher.wake(run.thread_id)
        return admission

    def _abort(self, runs: list[Run]) -> None:
        for run in runs:
            if self._dispatcher and run.is_live and run.cancel:
                self._dispatcher.abort(run.run_id, run.cancel)

    def _detach(self, work: Awaitable[T]) -> "asyncio.Future[T]":
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task
