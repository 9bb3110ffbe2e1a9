"""The changes in a run's life, each within a transaction that has locked its thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import NotFoundError, QueueFullError, ThreadBusyError
from deerflow.persistence.columns import now
from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.journal import insert_rows
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import runs, threads
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import NewThread
from deerflow.persistence.thread_meta.rows import ThreadRow
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.objects import collect_garbage
from deerflow.persistence.values.space import Record
from deerflow.runtime.events.names import RUN_ENDED, RUN_SKIPPED, RUN_STARTED
from deerflow.runtime.model import (
    SUSPECT_AFTER,
    Admission,
    Cancel,
    Ending,
    LateRollbackError,
    Run,
    Suspect,
)
from deerflow.runtime.runs.store import keyless, rows
from deerflow.runtime.runs.store.users import UserLimits

#: Called in the transaction that ends a run, to store what must follow from that. It must
#: neither add a run nor change the thread's row.
EndHook = Callable[[Transaction, ThreadKey, Run, Ending], None]
#: Called in the transaction that first starts a run on a thread that was paused.
UnpauseHook = Callable[[Transaction, ThreadKey, Run], None]

#: How long the thread of a stateless run stays, hidden, for clients that have yet to join it.
STATELESS_GRACE = timedelta(seconds=60)
#: How long it stays if it waits for an answer, and its run `keeps_pause`.
PAUSE_GRACE = timedelta(days=7)

_LIVE = sa.select(runs).where(
    runs.c.thread_key == sa.bindparam("thread"), runs.c.due_at.is_not(None)
)
_ANY_LIVE = Prepared(_LIVE.with_only_columns(runs.c.attempt).limit(1))
_others = runs.alias()
#: A run's cancel and model calls, whether its thread has another that is live, and its row.
_AT_END = Prepared(
    sa.select(
        runs.c.cancel,
        runs.c.models,
        sa.exists().where(
            _others.c.thread_key == runs.c.thread_key,
            _others.c.due_at.is_not(None),
            _others.c.id != runs.c.id,
        ),
        *thread_rows.COLUMNS,
    )
    .outerjoin_from(runs, threads, threads.c.thread_key == runs.c.thread_key)
    .where(runs.c.run_id == sa.bindparam("run_id"))
)
_QUEUED = _LIVE.with_only_columns(sa.func.count()).where(runs.c.status == "pending")
_NEXT = _LIVE.order_by(runs.c.attempt.desc(), runs.c.due_at, runs.c.id).limit(1)


class Transitions:
    def __init__(
        self,
        events: EventStore,
        on_end: Sequence[EndHook],
        transaction: Transaction,
        thread: ThreadKey,
        max_queued: int | None = None,
        users: UserLimits | None = None,
        on_unpause: Sequence[UnpauseHook] = (),
    ) -> None:
        self._on_unpause = on_unpause
        self._max_queued = max_queued
        self._users = users
        self._on_end = on_end
        self._events = events
        self._database = events.database
        self._transaction = transaction
        self._thread = thread

    def has_live_run(self) -> bool:
        return bool(self._transaction.fetch(_ANY_LIVE, {"thread": self._thread.key}))

    def queued(self) -> int:
        count = self._transaction.execute(_QUEUED, {"thread": self._thread.key}).scalar_one()
        return int(count)

    def live_runs(self) -> list[Run]:
        found = self._transaction.execute(_LIVE.order_by(runs.c.id), {"thread": self._thread.key})
        return [self._decode(row) for row in found.mappings().all()]

    def admit(
        self, run: Run, record: Record, row: ThreadRow | NewThread | None, *, start: bool
    ) -> Admission:
        """Add `run` to the thread that has this row, or is to be made, and start it if it may."""
        transaction, thread = self._transaction, self._thread
        if row is None:
            raise NotFoundError("Thread", run.thread_id)
        if isinstance(row, NewThread):
            row = thread_rows.insert(transaction, thread, row)
        run.thread_key = thread.key
        after_seq, busy = thread.last_seq, row["status"] == "busy"
        superseded = self._make_way(run) if busy else []
        stamps = {"graph_id": run.graph_id, "assistant_id": run.assistant_id}
        changes = {"status": "busy", "metadata": row["metadata"] | stamps}
        if not busy:
            changes |= stamps | {"settings": run.settings}
        thread_rows.update(transaction, row, changes)

        started = None
        start = start and not (busy or thread.holder or run.options.after_seconds)
        start = start and not (keyless.may_happen(self._database) and self.has_live_run())
        if self._users and run.user_key is not None:
            self._users.lock(transaction, run.user_key)
            running, waiting = self._users.counts(transaction, run.user_key)
            start = start and running < self._users.max_running
            if not start and waiting >= self._users.max_queued:
                raise self._users.queue_is_full()
        if start:
            started = replace(run, status="running", attempt=1, first_seq=thread.last_seq + 1)
            started.started_at = run.created_at
            self._take_thread(started)
            self._unpause(started, row)
        space = self._database.spaces[run.thread_id]
        insert_rows(transaction, thread, space, [rows.to_row(started or run, record)])
        return Admission(after_seq, started, superseded)

    def start_next(self, process: int, max_attempts: int = 0) -> Run | Suspect | datetime | None:
        """Start the thread's next run. If that is not due yet, return when it will be.

        With `max_attempts`, a suspect that has attempts left is returned, and not started.
        """
        if self._thread.holder:
            return None
        found = self._transaction.execute(_NEXT, {"thread": self._thread.key}).mappings().first()
        if found is None or found["due_at"] > now():
            return found["due_at"] if found else None
        deaths = found["attempt"] - (found["handbacks"] or 0)
        if SUSPECT_AFTER <= deaths < max_attempts and not found["cancel"]:
            is_last = deaths + 1 == max_attempts
            return Suspect(
                self._thread.thread_id, found["run_id"], deaths, is_last, found["started_at"]
            )
        # A cancelled run only has to be ended.
        if self._users and (user := found["user_key"]) is not None and not found["cancel"]:
            self._users.lock(self._transaction, user)
            if self._users.counts(self._transaction, user)[0] >= self._users.max_running:
                return None
        # All is decrypted first, so that nothing is written if a key is missing.
        run, row = self._decode(found), thread_rows.get(self._transaction, self._thread.thread_id)
        thread_rows.require_readable(row or {})
        if run.cancel and run.attempt == 0:  # it was cancelled while its key was away
            keyless.require_keys(self._transaction, self._thread)
            self.cancel(run, run.cancel)
            return now()
        run.process = process
        first_seq = run.first_seq or self._thread.last_seq + 1
        changes = {"status": "running", "attempt": run.attempt + 1, "first_seq": first_seq}
        rows.update(self._transaction, run, **changes, started_at=run.started_at or now())
        self._take_thread(run)
        if row:
            used = {"status": "busy", "graph_id": run.graph_id, "assistant_id": run.assistant_id}
            thread_rows.update(self._transaction, row, used | {"settings": run.settings})
            self._unpause(run, row)
        return run

    def cancel(self, run: Run, cancel: Cancel) -> None:
        """End a run that has not started. Any other is marked, for its executor to stop."""
        rows.mark_cancelled(self._transaction, run, cancel)
        if run.attempt == 0:
            self._announce(RUN_SKIPPED, run, {})
            self.end(run, Ending("interrupted", rolled_back=cancel["action"] == "rollback"))

    def end(self, run: Run, ending: Ending) -> bool:
        """Record how an attempt ended. Returns whether the thread, or the user, has more to run."""
        transaction, thread = self._transaction, self._thread
        if ending.status == "pending":
            rows.update(transaction, run, status="pending", handbacks=run.handbacks)
            if keyless.lacks_key(self._database, transaction, thread):
                keyless.free_thread(self._database, transaction, thread)
            return True
        ((cancel, run.models, has_more, *columns),) = transaction.fetch(
            _AT_END, {"run_id": run.run_id}
        )
        if cancel and cancel["action"] == "rollback" and not ending.rolled_back:
            raise LateRollbackError
        if ending.rolled_back and run.survives_rollback:
            ending.status = "error"
            ending.error = {"error": "RolledBack", "message": "The run was rolled back"}
        ending.started_at = run.updated_at if run.attempt else None
        rows.update(transaction, run, status=ending.status, error=ending.error, usage=run.usage)
        if ending.rolled_back and not run.survives_rollback:
            rows.delete(transaction, run)
        outcome: dict[str, Any] = {"status": ending.status}
        if ending.error:
            outcome["error"] = ending.error
        if ending.outcome == "paused":
            outcome["paused"] = True
        if ending.rolled_back:
            outcome["rolled_back"] = True
        self._announce(RUN_ENDED, run, outcome)
        for hook in self._on_end:
            hook(transaction, thread, run, ending)
        if (row := thread_rows.from_columns(transaction, columns))["thread_key"] is not None:
            thread_rows.update(transaction, row, self._after(run, ending, row, busy=has_more))
        if ending.rolled_back:
            collect_garbage(transaction, thread)
        if self._users and run.user_key is not None and not has_more:
            has_more = self._users.counts(transaction, run.user_key)[1]
        return bool(has_more)

    def _after(self, run: Run, ending: Ending, row: ThreadRow, *, busy: bool) -> dict[str, Any]:
        """Return what changes in the thread's row when `run` ends."""
        changes: dict[str, Any] = {"rest_status": row["rest_status"]}
        if ending.summary is not None:
            space = self._database.spaces[run.thread_id]
            changes = thread_rows.summary_changes(
                self._transaction, self._thread, space, ending.summary
            )
        if ending.status in ("error", "timeout") and not (ending.rolled_back or ending.harmless):
            changes |= {"rest_status": "error", "error": ending.error}
        changes["status"] = "busy" if busy else changes["rest_status"]
        if run.stateless:
            waits = changes["rest_status"] == "interrupted" and ending.status != "interrupted"
            grace = PAUSE_GRACE if waits and run.keeps_pause else STATELESS_GRACE
            changes["ttl"] = {"ttl": grace / timedelta(minutes=1), "strategy": "delete"}
        return changes

    def _make_way(self, run: Run) -> list[Run]:
        """Apply the run's multitask strategy, and return the runs that must yet be stopped."""
        strategy = run.options.multitask_strategy
        if strategy == "enqueue":
            if self._max_queued and self.queued() >= self._max_queued:
                raise QueueFullError(run.thread_id, self._max_queued)
            return []
        if strategy == "reject":
            raise ThreadBusyError(run.thread_id)
        earlier = self.live_runs()
        for other in earlier:
            self.cancel(other, {"action": strategy, "reason": f"Superseded by run {run.run_id}"})
        return [other for other in earlier if other.is_live]

    def _take_thread(self, run: Run) -> None:
        self._announce(RUN_STARTED, run, {"attempt": run.attempt})
        run.attempt_seq = self._thread.last_seq
        self._thread.set_holder(self._transaction, run.holder)
        if self._users:
            self._users.note_turn(run.user_key)

    def _unpause(self, run: Run, row: ThreadRow) -> None:
        if row["rest_status"] == "interrupted" and run.attempt == 1:
            for hook in self._on_unpause:
                hook(self._transaction, self._thread, run)

    def _announce(self, name: str, run: Run, data: dict[str, Any]) -> None:
        event = Event(name, [jsonio.dumps(data)], run.run_id)
        self._events.append(self._transaction, self._thread, [event])

    def _decode(self, row: sa.RowMapping) -> Run:
        return rows.decode(self._database, self._transaction, self._thread, row)
