"""A stored task, as A2A shows it."""

import asyncio
import uuid
from typing import Any

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from google.protobuf.json_format import ParseDict

from deerflow.errors import ConflictError, DamagedDataError, NotFoundError, UnavailableError
from deerflow.persistence.tasks import TaskRow
from deerflow.runtime.assembly import Runtime
from deerflow.turns.interrupts import question_of
from deerflow.turns.outcomes import Outcome, last_checkpoint, outcome_at

from .parts import data_part, parts_of, text_part

STATES = {
    "submitted": TaskState.TASK_STATE_SUBMITTED,
    "working": TaskState.TASK_STATE_WORKING,
    "input-required": TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "canceled": TaskState.TASK_STATE_CANCELED,
}


async def task_of(
    runtime: Runtime, row: TaskRow, history: int | None = None, *, artifacts: bool = True
) -> Task:
    """`history` is how many of its last messages to show. None is all."""
    task = Task(id=row.task_id, context_id=row.thread_id, status=status_of(row))
    requests = await _requests(runtime, row) if artifacts or history != 0 else []
    shown = requests if history is None else requests[max(len(requests) - history, 0) :]
    outcome = None
    if row.state == "input-required":
        outcome = await outcome_at(runtime.threads, row.thread_id, None)
        _say(task, row, *_question(outcome))
    elif row.state == "completed" and artifacts:
        if at := await last_checkpoint(runtime.threads, row.thread_id, row.run_id):
            outcome = await outcome_at(runtime.threads, row.thread_id, at)
        else:
            _say(task, row, text_part("The answer has been pruned from the thread's history."))
    elif row.state == "failed":
        cause = "{error}: {message}".format(**row.error) if row.error else "The run has failed."
        _say(task, row, text_part(cause))
    elif row.state == "canceled" and row.cancel:
        _say(task, row, text_part(row.cancel["reason"]))
    accepted = requests[-1]["output_modes"] if requests else []

    def add_content() -> None:
        for request in shown:
            message = request["message"] | {"taskId": row.task_id, "contextId": row.thread_id}
            ParseDict(message, task.history.add())
        if outcome and artifacts and (parts := parts_of(outcome, accepted)):
            task.artifacts.append(artifact_of(row, parts))

    await asyncio.to_thread(add_content)  # protobuf takes seconds over a few megabytes of data
    return task


async def listed_task_of(
    runtime: Runtime, row: TaskRow, history: int | None, *, artifacts: bool
) -> Task:
    """A thread that cannot be read says so, and does not hide the others."""
    try:
        return await task_of(runtime, row, history, artifacts=artifacts)
    except (ConflictError, DamagedDataError, NotFoundError, UnavailableError) as error:
        task = Task(id=row.task_id, context_id=row.thread_id, status=status_of(row))
        _say(task, row, text_part(str(error)))
        return task


def status_of(row: TaskRow) -> TaskStatus:
    status = TaskStatus(state=STATES[row.state])
    status.timestamp.FromDatetime(row.updated_at)
    return status


def artifact_of(row: TaskRow, parts: list[Part]) -> Artifact:
    return Artifact(artifact_id=f"{row.task_id}-answer", name="answer", parts=parts)


async def _requests(runtime: Runtime, row: TaskRow) -> list[dict[str, Any]]:
    """A run that was resumed by other means has no request, and a client may delete a run."""
    runs = [await runtime.runs.store.find(row.thread_id, run_id) for run_id in row.run_ids]
    return [run.task_request for run in runs if run and run.task_request]


def _question(outcome: Outcome) -> list[Part]:
    """Words for a person or a model, and the same as data for a program."""
    if not outcome.interrupts:
        nodes = ", ".join(outcome.next)
        return [text_part(f"The graph has stopped before {nodes}. Send any message to go on.")]
    questions = [question_of(interrupt) for interrupt in outcome.interrupts]
    if len(questions) > 1:
        by_id = zip(outcome.interrupts, questions, strict=True)
        questions = [f"{interrupt.id}: {question}" for interrupt, question in by_id]
        questions.append("Answer with a JSON object that has these ids as its keys.")
    return [text_part("\n".join(questions)), data_part({"interrupts": outcome.interrupts})]


def _say(task: Task, row: TaskRow, *parts: Part) -> None:
    message_id = str(uuid.uuid5(uuid.UUID(row.run_id), row.state))
    message = Message(message_id=message_id, role=Role.ROLE_AGENT, parts=parts)
    message.task_id, message.context_id = row.task_id, row.thread_id
    task.status.message.CopyFrom(message)
