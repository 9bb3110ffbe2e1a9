"""The tasks of A2A. A task is a run, with the runs that resume it, whoever starts those.

Its state changes in the transactions that start and end them.
"""

from collections.abc import Callable
from typing import TypeVar

from deerflow.errors import ConflictError, NotFoundError, TooLargeError
from deerflow.persistence import tasks as rows
from deerflow.persistence.deliveries import add_push
from deerflow.persistence.tasks import PushTarget, TaskQuery, TaskRow, TaskState
from deerflow.persistence.thread_keys import ThreadKey, lock_required_thread
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.model import Cancel, Ending, Run
from deerflow.runtime.runs.launcher import PreparedRun
from deerflow.runtime.runs.manager import RunManager

T = TypeVar("T")

MAX_PUSH_TARGETS = 10
_STATES: dict[str, TaskState] = {
    "success": "completed",
    "paused": "input-required",
    "cancelled": "canceled",
    "rolled_back": "canceled",
}


class TaskService:
    def __init__(self, runs: RunManager, on_delivery: Callable[[], object]) -> None:
        """`on_delivery` is called, on any thread, when a push notification has been stored."""
        self._runs, self._database = runs, runs.store.database
        self._on_delivery = on_delivery
        runs.store.on_unpause.append(self._on_unpause)
        runs.store.on_end.append(self._on_end)

    async def get(self, task_id: str) -> TaskRow:
        is_possible = task_id.isprintable()
        if is_possible and (task := await self._database.aread(lambda t: rows.get(t, task_id))):
            return task
        raise NotFoundError("Task", task_id)

    async def page(self, query: TaskQuery) -> tuple[list[TaskRow], int]:
        return await self._database.aread(lambda t: rows.page(self._database, t, query))

    def join(self, prepared: PreparedRun, waiting: TaskRow | None, push: PushTarget | None) -> None:
        """Have a run, as it is stored, begin a task or go on with one that is `waiting`."""
        run, earlier, key = prepared.run, prepared.check, prepared.key

        def check(transaction: Transaction, thread: ThreadKey) -> None:
            if earlier:
                earlier(transaction, thread)
            if key and key.run_made(transaction):
                return  # the launcher finds that run
            if waiting is None:
                rows.insert(transaction, thread, run.run_id, run.assistant_id)
            elif (task := rows.get(transaction, waiting.task_id)) and _is_as(task, waiting):
                rows.update(transaction, task, state="working", run_ids=[*task.run_ids, run.run_id])
            else:
                raise ConflictError(
                    f"Task {waiting.task_id} has just got another answer, or was cancelled. "
                    "Get the task, and send this answer again if it still asks for it."
                )
            if push:
                task_id = waiting.task_id if waiting else run.run_id
                stored = _stored(transaction, task_id) if waiting else None
                rows.set_push(
                    transaction, thread, task_id, _with(stored.push if stored else [], push)
                )

        prepared.check = check

    async def cancel(self, task: TaskRow, reason: str) -> TaskRow:
        """Return the task once it has ended, which it may have done by itself."""

        def drop_question(transaction: Transaction, thread: ThreadKey, task: TaskRow) -> TaskRow:
            if task.state == "input-required":
                self._come_to_rest(transaction, thread, task, "canceled")
            return task

        cancel = Cancel(action="interrupt", reason=reason)
        while (task := await self._change(task, drop_question)).is_live:
            await self._runs.cancel(task.thread_id, cancel, run_ids=[task.run_id], wait=True)
            if self._runs.log.closed:
                return await self.get(task.task_id)
        return task

    async def add_push(self, task: TaskRow, target: PushTarget) -> None:
        """A task that has come to rest before it is asked tells of that at once."""

        def change(transaction: Transaction, thread: ThreadKey, task: TaskRow) -> None:
            rows.set_push(transaction, thread, task.task_id, _with(task.push, target))
            if not task.is_live:
                self._notify(transaction, thread, task, [target])

        await self._change(task, change)

    async def remove_push(self, task: TaskRow, target_id: str) -> None:
        def change(transaction: Transaction, thread: ThreadKey, task: TaskRow) -> None:
            others = [target for target in task.push if target["id"] != target_id]
            rows.set_push(transaction, thread, task.task_id, others)

        await self._change(task, change)

    async def _change(
        self, task: TaskRow, change: Callable[[Transaction, ThreadKey, TaskRow], T]
    ) -> T:
        def work(transaction: Transaction) -> T:
            thread = lock_required_thread(transaction, task.thread_id)
            return change(transaction, thread, _stored(transaction, task.task_id))

        return await self._database.awrite(work)

    def _on_unpause(self, transaction: Transaction, thread: ThreadKey, run: Run) -> None:
        for task in rows.open_in(transaction, thread):
            if task.state != "input-required":
                continue
            if _goes_on(run):
                rows.update(transaction, task, state="working", run_ids=[*task.run_ids, run.run_id])
            else:  # LangGraph drops the question when it is given a new input
                self._come_to_rest(transaction, thread, task, "canceled")

    def _on_end(self, transaction: Transaction, thread: ThreadKey, run: Run, end: Ending) -> None:
        if not (run.task_request or _goes_on(run)):
            return
        still_waits = end.harmless and end.summary and end.summary.status == "interrupted"
        state = "input-required" if still_waits else _STATES.get(end.outcome, "failed")
        for task in rows.open_in(transaction, thread):
            if task.run_id == run.run_id:
                self._come_to_rest(transaction, thread, task, state)

    def _come_to_rest(
        self, transaction: Transaction, thread: ThreadKey, task: TaskRow, state: TaskState
    ) -> None:
        rows.update(transaction, task, state=state)
        self._notify(transaction, thread, task, task.push)

    def _notify(
        self, transaction: Transaction, thread: ThreadKey, task: TaskRow, targets: list[PushTarget]
    ) -> None:
        for target in targets:
            add_push(transaction, thread, task.task_id, task.run_id, target)
            transaction.on_commit(self._on_delivery)


def _goes_on(run: Run) -> bool:
    return run.options.command is not None or run.options.input is None


def _is_as(task: TaskRow, before: TaskRow) -> bool:
    return (task.state, task.run_ids) == (before.state, before.run_ids)


def _stored(transaction: Transaction, task_id: str) -> TaskRow:
    if task := rows.get(transaction, task_id):
        return task
    raise NotFoundError("Task", task_id)


def _with(targets: list[PushTarget], new: PushTarget) -> list[PushTarget]:
    others = [target for target in targets if target["id"] != new["id"]]
    if len(others) >= MAX_PUSH_TARGETS:
        raise TooLargeError(f"A task takes at most {MAX_PUSH_TARGETS} push notification configs")
    return [*others, new]
