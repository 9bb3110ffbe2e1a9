"""Runs in the database."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial

import sqlalchemy as sa

from deerflow.errors import (
    ConflictError,
    DamagedDataError,
    KeyUnavailableError,
    NotFoundError,
    ThreadBusyError,
)
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.handlers import RETRY_SECONDS, AnswerPendingError
from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.journal import Journal, Step
from deerflow.persistence.numbering import Reservation
from deerflow.persistence.tables import runs, thread_keys
from deerflow.persistence.thread_keys import (
    KEY_COLUMNS,
    Holder,
    ThreadKey,
    find_thread,
    lock_existing_thread,
    lock_thread,
)
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import NewThread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.encoding import encode_soon
from deerflow.persistence.values.objects import collect_garbage
from deerflow.persistence.values.workspace import Workspace
from deerflow.runtime.auth.users import is_in_process
from deerflow.runtime.model import SUSPECT_AFTER, Admission, Cancel, Ending, Run, RunStatus, Suspect
from deerflow.runtime.runs.store import keyless, rows
from deerflow.runtime.runs.store.holds import Holds, free_threads_with_due_runs
from deerflow.runtime.runs.store.transitions import EndHook, Transitions, UnpauseHook
from deerflow.runtime.runs.store.users import UserLimits, user_key_of

_WITH_THREAD = runs.join(thread_keys, thread_keys.c.key == runs.c.thread_key)
_GET = sa.select(*KEY_COLUMNS, thread_keys.c.reserved_after, runs).select_from(_WITH_THREAD)
_GET = _GET.where(runs.c.run_id == sa.bindparam("run_id"))
_LIVE = sa.select(thread_keys.c.thread_id, runs.c.run_id).select_from(_WITH_THREAD)
_LIVE = _LIVE.where(runs.c.due_at.is_not(None))
#: How soon a run is tried again whose key an encryption handler has yet to give.
_KEY_POLL_SECONDS = 0.1


class SqlRunStore:
    """Every method is one transaction."""

    def __init__(
        self, database: Database, max_queued: int | None = None, users: UserLimits | None = None
    ) -> None:
        self.database = database
        self.events = EventStore(database)
        self.holds = Holds(self.events)
        self.on_end: list[EndHook] = []
        self.on_unpause: list[UnpauseHook] = []
        #: Called, on any thread, when the time to wake some thread for its mail has changed.
        self.on_mail_due: Callable[[], object] = lambda: None
        #: How many runs may wait on one thread.
        self.max_queued = max_queued
        #: None on a server without users.
        self.users = users

    async def admit(
        self, run: Run, new_thread: NewThread | None, *, start: bool, also: Step | None = None
    ) -> Admission:
        """Store `run`. `also` is done in the same transaction, and may refuse it by raising.

        It must leave the thread's row as it is.
        """
        run.user_key = self.user_key(run)
        workspace = Workspace(self.database.spaces[run.thread_id], self.database.serde)
        record = await encode_soon(workspace, lambda encoder: rows.encode(encoder, run))

        def work(transaction: Transaction) -> Admission:
            thread, row = thread_rows.lock(transaction, run.thread_id)
            if also:
                also(transaction, thread)
            changes = self.transitions(transaction, thread)
            run.process = self.holds.coordinator.process
            admission = changes.admit(run, record, row or new_thread, start=start)
            if delay := timedelta(seconds=run.options.after_seconds):
                self.holds.coordinator.hand_over(transaction, run.thread_id, run.created_at + delay)
            elif not thread.holder:  # or else the holder hands the thread over as it leaves
                self.holds.coordinator.hand_over(transaction, run.thread_id)
            return admission

        return await self.database.awrite(work)

    def user_key(self, run: Run) -> int | None:
        """Return whose limits a run that is being made will count against."""
        return user_key_of(run.caller) if self.users and not is_in_process.get() else None

    def whose_turn(self, transaction: Transaction, thread_id: str) -> str:
        """Return the thread to start a run on, when it is `thread_id` that has asked."""
        first = self.users.next_thread(transaction) if self.users else None
        return first or thread_id

    def start_on(
        self, transaction: Transaction, thread: ThreadKey, max_attempts: int
    ) -> Run | Suspect | datetime | None:
        process = self.holds.coordinator.process
        try:
            found = self.transitions(transaction, thread).start_next(process, max_attempts)
        except (KeyUnavailableError, AnswerPendingError) as error:  # others must not wait for it
            if not (is_pending := isinstance(error, AnswerPendingError)):
                keyless.free_thread(self.database, transaction, thread)
            again = now() + timedelta(seconds=_KEY_POLL_SECONDS if is_pending else RETRY_SECONDS)
            if self.users:
                self.users.passed_over[thread.thread_id] = again
            return again
        except DamagedDataError:
            if self.users:
                self.users.passed_over[thread.thread_id] = None
            raise
        if thread.mail_due_at and isinstance(found, datetime) and found <= now():
            self.set_mail_due(transaction, thread, now())  # a cancelled run has ended, unstarted
        return found

    async def start_next(
        self, thread_id: str, max_attempts: int = 0, *, in_turn: bool = False
    ) -> tuple[str, Run | Suspect | datetime | None]:
        """Return the thread that was tried, which `in_turn` may be another, and the outcome."""

        def work(transaction: Transaction) -> tuple[str, Run | Suspect | datetime | None]:
            chosen = self.whose_turn(transaction, thread_id) if in_turn else thread_id
            thread = lock_existing_thread(transaction, chosen)
            return chosen, self.start_on(transaction, thread, max_attempts) if thread else None

        return await self.database.awrite(work)

    def startable_threads(self, transaction: Transaction) -> list[str]:
        """Return free threads with due runs. Of those that users take turns on, one is enough."""
        if not self.users:
            return free_threads_with_due_runs(transaction)
        first = self.users.next_thread(transaction)
        return [*filter(None, [first]), *free_threads_with_due_runs(transaction, SUSPECT_AFTER)]

    async def end(self, run: Run, ending: Ending, hold: Journal) -> bool:
        """Store the rest of the journal and the ending together, and release the thread."""
        return await self._close(hold, lambda changes: changes.end(run, ending))

    async def cancel(
        self, thread_id: str, cancel: Cancel, which: Callable[[Run], bool]
    ) -> list[Run]:
        """Cancel those live runs of the thread that `which` picks, and return them."""

        def work(transaction: Transaction) -> list[Run]:
            if not (thread := lock_existing_thread(transaction, thread_id)):
                return []
            if keyless.lacks_key(self.database, transaction, thread):
                if picked := keyless.cancel(transaction, thread, cancel, which):
                    keyless.free_thread(self.database, transaction, thread)
                    self.holds.coordinator.hand_over(transaction, thread_id)
                return picked
            changes = self.transitions(transaction, thread)
            picked = [run for run in changes.live_runs() if which(run)]
            if picked and thread.mail_due_at:  # a run that has not started ends here
                self.set_mail_due(transaction, thread, now())
            for run in picked:
                changes.cancel(run, cancel)
            return picked

        return await self.database.awrite(work)

    async def stopped_without_key(self, thread_id: str) -> set[str]:
        """Return the cancelled runs that have stopped, and whose endings wait for their key."""

        def work(transaction: Transaction) -> set[str]:
            thread = find_thread(transaction, thread_id)
            if thread and keyless.lacks_key(self.database, transaction, thread):
                return keyless.stopped(transaction, thread)
            return set()

        return await self.database.aread(work)

    async def announce(self, thread_id: str, event: Event) -> None:
        """Add an event to the thread's log, for its readers in any process."""

        def work(transaction: Transaction) -> None:
            if thread := lock_existing_thread(transaction, thread_id):
                self.events.append(transaction, thread, [event])

        await self.database.awrite(work)

    def new_journal(self, run: Run) -> Journal:
        """Return the journal of an attempt that has just been started."""
        is_held = partial(self.holds.coordinator.is_alive, run.process)
        reservation = Reservation(run.thread_key, run.holder, run.attempt_seq, is_held)
        return Journal(self.events, run.thread_id, run.holder, patient=True, numbers=reservation)

    def new_edit(self, thread_id: str) -> Journal:
        return Journal(self.events, thread_id, Holder.for_edit(self.holds.coordinator.process))

    async def acquire(self, edit: Journal) -> bool:
        """Take the thread for an edit. Returns False while another process is editing it."""

        def work(transaction: Transaction) -> bool:
            thread = lock_thread(transaction, edit.thread_id)
            has_run = self.transitions(transaction, thread).has_live_run()
            if has_run and not keyless.is_freed(self.database, transaction, thread):
                raise ThreadBusyError(edit.thread_id)
            if thread.holder and not self.holds.coordinator.has_left(
                transaction, Holder(thread.holder)
            ):
                return False
            thread.set_holder(transaction, edit.holder)
            return True

        return await self.database.awrite(work)

    async def release(self, hold: Journal) -> bool:
        """End an edit. Returns whether a run has been queued meanwhile."""
        return await self._close(hold, Transitions.has_live_run)

    async def get(self, thread_id: str | None, run_id: str) -> tuple[Run, int]:
        """Return a run, and the number of its thread's newest event at that moment."""

        def work(transaction: Transaction) -> tuple[Run, int]:
            row = transaction.execute(_GET, {"run_id": run_id}).first()
            if row is None or thread_id not in (None, row.thread_id):
                raise NotFoundError("Run", run_id)
            thread = ThreadKey(*row[: len(KEY_COLUMNS)])
            newest = self.events.head_of(thread, row.reserved_after).newest
            return rows.decode(self.database, transaction, thread, row._mapping), newest

        return await self.database.aread(work)

    async def find(self, thread_id: str, run_id: str | None) -> Run | None:
        """Return None if the run was rolled back or deleted, or its thread is a copy."""
        try:
            return (await self.get(thread_id, run_id))[0] if run_id else None
        except NotFoundError:
            return None

    async def page(
        self, thread_id: str, *, limit: int | None, offset: int = 0, status: RunStatus | None = None
    ) -> list[Run]:
        """Return a thread's runs, newest first."""

        def work(transaction: Transaction) -> list[Run]:
            if not (thread := find_thread(transaction, thread_id)):
                return []
            query = sa.select(runs).filter_by(thread_key=thread.key)
            query = query.filter_by(status=status) if status else query
            query = query.order_by(runs.c.id.desc()).limit(limit).offset(offset)
            found = transaction.execute(query).mappings().all()
            return [rows.decode(self.database, transaction, thread, row) for row in found]

        return await self.database.aread(work)

    async def queued(self, thread_id: str) -> int:
        def work(transaction: Transaction) -> int:
            thread = find_thread(transaction, thread_id)
            return self.transitions(transaction, thread).queued() if thread else 0

        return await self.database.aread(work)

    async def delete(self, thread_id: str, run_id: str) -> None:
        run, _ = await self.get(thread_id, run_id)
        if run.is_live:
            raise ConflictError(f"Run {run_id} is {run.status}. Cancel it before deleting it.")

        def work(transaction: Transaction) -> None:
            if thread := lock_existing_thread(transaction, thread_id):
                rows.delete(transaction, run)
                collect_garbage(transaction, thread)

        await self.database.awrite(work)

    async def threads_with_runs(self, statuses: Sequence[RunStatus]) -> list[str]:
        query = _LIVE.where(runs.c.status.in_(statuses)).order_by(runs.c.due_at)
        found = await self.database.aread(lambda transaction: transaction.execute(query).all())
        return list(dict.fromkeys(row.thread_id for row in found))

    async def cancelled_runs(self) -> dict[str, Cancel]:
        """Return the running runs that have been asked to stop."""
        query = _LIVE.add_columns(runs.c.cancel).where(runs.c.cancel.is_not(None))
        found = await self.database.aread(lambda transaction: transaction.execute(query).all())
        return {row.run_id: row.cancel for row in found}

    def transitions(self, transaction: Transaction, thread: ThreadKey) -> Transitions:
        return Transitions(
            self.events,
            self.on_end,
            transaction,
            thread,
            self.max_queued,
            self.users,
            self.on_unpause,
        )

    def set_mail_due(self, transaction: Transaction, thread: ThreadKey, due: datetime) -> None:
        thread.set_mail_due(transaction, due)
        transaction.on_commit(self.on_mail_due)

    async def _close(self, hold: Journal, change: Callable[[Transitions], bool]) -> bool:
        def last(transaction: Transaction, thread: ThreadKey) -> bool:
            if thread.mail_due_at:
                self.set_mail_due(transaction, thread, now())
            if has_more := change(self.transitions(transaction, thread)):
                self.holds.coordinator.hand_over(transaction, thread.thread_id)
            return has_more

        return await hold.close(last)
