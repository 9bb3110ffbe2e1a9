"""From a message to a stored run, which begins a task or answers one."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from a2a.types import SendMessageRequest
from a2a.utils.errors import UnsupportedOperationError
from starlette.requests import Request

from deerflow.errors import ConflictError, InvalidInputError, NotFoundError
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.idempotency import IdempotencyKey
from deerflow.persistence.tasks import PushTarget, TaskRow
from deerflow.runtime.ids import check_id
from deerflow.turns.interrupts import resume_for
from deerflow.turns.outcomes import outcome_at
from deerflow.turns.prompting import unchanged_since
from deerflow.turns.reading import CHANNEL

from ..assistants import interface_of
from ..auth.rules import access_of, user_of_request
from ..prompts import continuation
from ..run_requests import CreateRun, run_request
from ..services import runtime_of
from . import parts

_CONTENT = {"text", "raw", "url", "data"}


@dataclass(slots=True)
class _Plan:
    """What the run gets."""

    options: dict[str, Any]
    #: The thread's last event, if the options are right only until its next.
    seq: int | None = None


async def send(
    request: Request,
    assistant: Assistant,
    params: SendMessageRequest,
    waiting: TaskRow | None,
    push: PushTarget | None,
    *,
    only_waits: bool,
) -> TaskRow:
    """Return the task as the message has left it, though its run may have ended since."""
    runtime = runtime_of(request)
    message = _checked(await asyncio.to_thread(parts.as_json, params.message), waiting)
    thread_id = waiting.thread_id if waiting else message.get("contextId")
    user, content = user_of_request(request), [message["parts"], message.get("taskId")]
    # Outside a context, two clients may well have picked the same id for their messages.
    scope = ["a2a", user and user.identity, assistant.assistant_id, thread_id or content]
    key = IdempotencyKey.of(message["messageId"], scope, content)
    if task := await _made_with(request, key, waiting):
        if push and push not in task.push:
            await runtime.tasks.add_push(task, push)
        return task
    interface = await interface_of(request, assistant)
    if waiting:
        plan = await _plan_answer(request, waiting, message["parts"])
    elif interface.is_chat:
        added, others = parts.chat_input(message["parts"], interface)
        given, seq = others | {CHANNEL: added}, None
        if thread_id is not None:
            given, seq = await continuation(request, assistant, thread_id, given, queues=True)
        plan = _Plan({"input": given}, seq)
    else:
        plan = _Plan({"input": parts.plain_input(message["parts"], interface)})
    metadata = parts.as_json(params.metadata) | message.get("metadata", {})
    options = plan.options | {
        "assistant_id": assistant.assistant_id,
        "metadata": metadata | {"a2a_message_id": message["messageId"]},
        "stream_mode": "messages-tuple" if interface.is_chat else "custom",
        "stream_subgraphs": interface.is_chat,
        "keep_stopped_turn": True,
        "multitask_strategy": "enqueue" if plan.seq is None else "reject",
        "if_not_exists": "reject" if waiting else "create",
        "on_completion": "keep",
    }
    asked = await run_request(request, thread_id, CreateRun.model_validate(options), with_key=False)
    prepared = await runtime.launcher.prepare(replace(asked, key=key, thread_metadata={}))
    run, modes = prepared.run, [*params.configuration.accepted_output_modes]
    run.awaited, run.task_request = only_waits, {"message": message, "output_modes": modes}
    if plan.seq is not None:
        prepared.check = unchanged_since(plan.seq, prepared.check)
    runtime.tasks.join(prepared, waiting, push)
    try:
        admission = await runtime.launcher.launch(prepared)
    except ConflictError:
        if task := await _made_with(request, key, waiting):  # by the same message, just now
            return task
        raise
    task = await runtime.tasks.get(waiting.task_id if waiting else prepared.run.run_id)
    if admission.is_repeat:
        return task
    return replace(task, state="working" if admission.started or waiting else "submitted")


def _checked(message: dict[str, Any], waiting: TaskRow | None) -> dict[str, Any]:
    if not message.get("messageId"):
        raise InvalidInputError("message.messageId: is required")
    if message.get("role") not in ("ROLE_USER", "ROLE_AGENT"):
        raise InvalidInputError("message.role: is required")
    if not message.get("parts") or any(_CONTENT.isdisjoint(part) for part in message["parts"]):
        raise InvalidInputError("message.parts: must be one or more parts of text, data or a file")
    if context_id := message.get("contextId"):
        try:
            check_id(context_id)
        except ValueError as error:
            raise InvalidInputError(f"message.contextId: {error}") from None
        if waiting and context_id != waiting.thread_id:
            raise InvalidInputError(f"message.contextId: is not that of task {waiting.task_id}")
    return message


async def _made_with(
    request: Request, key: IdempotencyKey, waiting: TaskRow | None
) -> TaskRow | None:
    runtime = runtime_of(request)
    try:
        run_id = await runtime.database.aread(key.run_made)
    except InvalidInputError:
        raise InvalidInputError(
            "message.messageId: has been used for another message. Give each a new id."
        ) from None
    if run_id is None:
        return None
    with suppress(NotFoundError):
        task = await runtime.tasks.get(waiting.task_id if waiting else run_id)
        if access := access_of(request):
            await access.thread(task.thread_id, "read")
        return task
    raise ConflictError("This message has made a task already, which has been deleted")


async def _plan_answer(request: Request, task: TaskRow, given: list[parts.Given]) -> _Plan:
    runtime = runtime_of(request)
    if task.state != "input-required":
        raise UnsupportedOperationError(
            f"Task {task.task_id} is {task.state}, and waits for no answer. To begin another task "
            "in its context, leave out taskId."
        )
    seq = await runtime.events.last_seq(task.thread_id)
    outcome = await outcome_at(runtime.threads, task.thread_id, None)
    if not outcome.is_paused:
        raise ConflictError(
            f"Task {task.task_id} no longer waits for an answer, as its thread's state was changed"
        )
    if not outcome.interrupts:
        return _Plan({}, seq)  # at a breakpoint
    resume = resume_for(outcome.interrupts, parts.answer_in(given))
    return _Plan({"command": {"resume": resume}, "strict_resume": True}, seq)
