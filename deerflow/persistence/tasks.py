"""The tasks of A2A. Their messages are in their runs, and their answers in checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, TypedDict

import sqlalchemy as sa

from deerflow.errors import KeyUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import thread_cipher
from deerflow.persistence.tables import runs, tasks, threads
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.base import ThreadQuery
from deerflow.persistence.thread_meta.search import Search
from deerflow.persistence.transaction import Transaction

TaskState = Literal["submitted", "working", "input-required", "completed", "failed", "canceled"]

_c = tasks.c
#: `submitted` is not stored: it is a task whose first run still waits.
_STATE = sa.case(
    (sa.and_(_c.run_id == _c.task_id, runs.c.attempt == 0, _c.state == "working"), "submitted"),
    else_=_c.state,
)
_JOINED = tasks.join(threads, threads.c.thread_key == _c.thread_key).outerjoin(
    runs, runs.c.run_id == _c.run_id
)
_SELECT = sa.select(
    _c.task_id,
    threads.c.thread_id,
    _c.assistant_id,
    _STATE,
    _c.updated_at,
    _c.run_ids,
    _c.push,
    runs.c.error,
    runs.c.cancel,
    _c.thread_key,
).select_from(_JOINED)


class PushTarget(TypedDict):
    """Where to tell that a task has paused or ended."""

    id: str
    url: str
    headers: dict[str, str]
    #: The version of A2A in which it was asked for, and is told.
    version: str


@dataclass(slots=True)
class TaskRow:
    task_id: str
    thread_id: str
    assistant_id: str
    state: TaskState
    updated_at: datetime
    run_ids: list[str]
    push: list[PushTarget]
    #: Those of its last run.
    error: dict[str, Any] | None
    cancel: dict[str, Any] | None

    @property
    def run_id(self) -> str:
        return self.run_ids[-1]

    @property
    def is_live(self) -> bool:
        return self.state in ("submitted", "working")

    @property
    def has_ended(self) -> bool:
        return self.state in ("completed", "failed", "canceled")


@dataclass(slots=True)
class TaskQuery:
    assistant_id: str
    #: The threads whose tasks are wanted.
    threads: ThreadQuery
    limit: int
    state: str | None = None
    since: datetime | None = None
    #: The time and the id of the last task of the page before.
    after: tuple[datetime, str] | None = None


def insert(transaction: Transaction, thread: ThreadKey, run_id: str, assistant_id: str) -> None:
    """Add the task that a run begins. It has that run's id."""
    row = {"task_id": run_id, "run_id": run_id, "run_ids": [run_id], "assistant_id": assistant_id}
    push = thread.cipher(transaction).seal(_c.push, [], run_id)
    state = {"state": "working", "updated_at": now(), "push": push}
    transaction.execute(sa.insert(tasks).values(thread_key=thread.key, **row, **state))


def update(transaction: Transaction, task: TaskRow, **changes: Any) -> None:
    changes["updated_at"] = now()
    for name, value in changes.items():
        setattr(task, name, value)
    statement = sa.update(tasks).filter_by(task_id=task.task_id)
    transaction.execute(statement.values(run_id=task.run_id, **changes))


def set_push(
    transaction: Transaction, thread: ThreadKey, task_id: str, targets: list[PushTarget]
) -> None:
    push = thread.cipher(transaction).seal(_c.push, targets, task_id)
    transaction.execute(sa.update(tasks).filter_by(task_id=task_id).values(push=push))


def get(transaction: Transaction, task_id: str) -> TaskRow | None:
    row = transaction.execute(_SELECT.where(_c.task_id == task_id)).first()
    return _opened(transaction, row) if row else None


def open_in(transaction: Transaction, thread: ThreadKey) -> list[TaskRow]:
    """Return the thread's tasks that have not ended."""
    is_open = _c.state.in_(["working", "input-required"])
    found = transaction.execute(_SELECT.where(_c.thread_key == thread.key, is_open))
    return [_opened(transaction, row) for row in found.all()]


def page(
    database: Database, transaction: Transaction, query: TaskQuery
) -> tuple[list[TaskRow], int]:
    """Return one more task than the limit, the last changed first, and how many match in all."""
    matches = _SELECT.where(_c.assistant_id == query.assistant_id)
    matches = matches.where(*Search(database, transaction, query.threads).conditions())
    if query.state:
        matches = matches.where(_STATE.in_([query.state]))
    if query.since:
        matches = matches.where(_c.updated_at >= query.since)
    total = transaction.execute(matches.with_only_columns(sa.func.count())).scalar_one()
    if query.after:
        at, task_id = query.after
        same_time = sa.and_(_c.updated_at == at, _c.task_id < task_id)
        matches = matches.where(sa.or_(_c.updated_at < at, same_time))
    matches = matches.order_by(_c.updated_at.desc(), _c.task_id.desc()).limit(query.limit + 1)
    return [_listed(transaction, row) for row in transaction.execute(matches).all()], int(total)


def _opened(transaction: Transaction, row: Sequence[Any]) -> TaskRow:
    task = TaskRow(*row[:-1])
    cipher = thread_cipher(transaction, row[-1], task.thread_id)
    task.push = cipher.open(_c.push, task.push, task.task_id)
    task.error = cipher.open(runs.c.error, task.error, task.run_id)
    return task


def _listed(transaction: Transaction, row: Sequence[Any]) -> TaskRow:
    """A task whose key is withdrawn hides no other."""
    try:
        return _opened(transaction, row)
    except KeyUnavailableError:
        return replace(TaskRow(*row[:-1]), push=[], error=None)
