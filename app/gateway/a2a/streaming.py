"""Following a task through its thread's log."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from a2a.types import Part, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent

from deerflow import jsonio
from deerflow.errors import UnavailableError
from deerflow.persistence.events import Event
from deerflow.persistence.tasks import TaskRow
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.events.names import RUN_STARTED
from deerflow.runtime.runs.following import Follower

from .parts import text_part
from .views import artifact_of, status_of, task_of

Update = Task | TaskStatusUpdateEvent | TaskArtifactUpdateEvent

#: How often a task that waits for input is looked at. Cancelling it adds no event to the log.
_PAUSED_SECONDS = 2


async def at_rest(runtime: Runtime, task: TaskRow, resources: ExitStack) -> TaskRow:
    """Return the task once it has paused or ended, or as it is when the server stops."""
    while task.is_live:
        follower = await _follow(runtime, task, resources, streams=False)
        async for _ in follower.batches():
            pass
        task = await runtime.tasks.get(task.task_id)
        if not follower.ended:
            break
    return task


async def updates(runtime: Runtime, task: TaskRow, resources: ExitStack) -> AsyncIterator[Update]:
    """Yield what happens to a task from now on, until it next pauses or ends."""
    status_update = partial(TaskStatusUpdateEvent, task_id=task.task_id, context_id=task.thread_id)
    reply, shown = _Reply(task), task.state
    if not task.is_live:
        task = await _changed(runtime, task, resources)
    while task.is_live:
        follower = await _follow(runtime, task, resources, streams=True)
        async for batch in follower.batches():
            if shown != "working" and any(event.name == RUN_STARTED for event in batch):
                shown = "working"
                yield status_update(status=status_of(replace(task, state=shown)))
            for event in batch:
                reply.add(runtime, event)
            for chunk in reply.news():
                yield chunk
        if not follower.ended:
            raise _stopping(task)
        task = await runtime.tasks.get(task.task_id)
    whole = await task_of(runtime, task, 0)
    if whole.artifacts:
        yield reply.last([*whole.artifacts[0].parts])
    elif reply.has_begun:  # A2A has no other way to take back what has not become an answer
        yield reply.last([text_part("")])
    yield status_update(status=whole.status)


async def _follow(
    runtime: Runtime, task: TaskRow, resources: ExitStack, *, streams: bool
) -> Follower:
    follower = await Follower.join(runtime.runs, task.thread_id, task.run_id, streams=streams)
    resources.callback(follower.close)
    return follower


async def _changed(runtime: Runtime, task: TaskRow, resources: ExitStack) -> TaskRow:
    with resources.enter_context(runtime.runs.log.subscribe(task.thread_id)) as subscription:
        subscription.eager = False
        newest = await runtime.events.last_seq(task.thread_id)
        subscription.seek(newest, newest)
        while (now := await runtime.tasks.get(task.task_id)).updated_at == task.updated_at:
            if await subscription.read(_PAUSED_SECONDS) is None:
                raise _stopping(task)
    return now


def _stopping(task: TaskRow) -> UnavailableError:
    return UnavailableError(
        f"The server is stopping. Task {task.task_id} goes on: subscribe again."
    )


class _Reply:
    """The task's one artifact. It shows one message at a time, and the next replaces it."""

    def __init__(self, task: TaskRow) -> None:
        self._task = task
        self._pieces: dict[str | None, list[str]] = {}
        #: The message that is shown, the task that writes it, and whether it is complete.
        self._current: tuple[str | None, str] | None = None
        self._is_complete = False
        #: How many of its pieces the client has. None if it has another message, or nothing.
        self._sent: int | None = None
        #: Whether the client has the artifact at all.
        self.has_begun = False

    def add(self, runtime: Runtime, event: Event) -> None:
        mode, *namespace = event.name.split("|")
        if event.name == RUN_STARTED:  # another attempt says it all again
            self._pieces, self._current, self._sent = {}, None, None
        elif mode == "messages":
            message, metadata = jsonio.loads(runtime.events.json(event))
            is_in_tool = metadata.get("langgraph_node") == "tools" or any(
                part.startswith("tools:") for part in namespace
            )
            if message.get("type") == "AIMessageChunk" and not is_in_tool:
                self._add_token(message, metadata.get("langgraph_checkpoint_ns", ""))

    def news(self) -> Iterator[TaskArtifactUpdateEvent]:
        pieces = self._pieces[self._current[0]] if self._current else []
        if text := "".join(pieces[self._sent or 0 :]):
            yield self._chunk([text_part(text)], append=self._sent is not None)
            self._sent, self.has_begun = len(pieces), True

    def last(self, parts: list[Part]) -> TaskArtifactUpdateEvent:
        """Return the chunk after which the client has `parts`."""
        shown = "".join(self._pieces[self._current[0]]) if self._current and self._sent else ""
        if shown and parts[0].text.startswith(shown):
            rest = [Part(text=parts[0].text[len(shown) :]), *parts[1:]]
            return self._chunk(rest, append=True, last=True)
        return self._chunk(parts, append=False, last=True)

    def _add_token(self, chunk: dict[str, Any], writer: str) -> None:
        message_id, current = chunk.get("id"), self._current
        if text := _text_of(chunk.get("content")):
            self._pieces.setdefault(message_id, []).append(text)
            if current is None or (
                current[0] != message_id and (self._is_complete or current[1] == writer)
            ):
                self._current, self._is_complete, self._sent = (message_id, writer), False, None
        if chunk.get("chunk_position") == "last" and self._current:
            self._is_complete |= self._current[1] == writer

    def _chunk(
        self, parts: list[Part], *, append: bool, last: bool = False
    ) -> TaskArtifactUpdateEvent:
        return TaskArtifactUpdateEvent(
            task_id=self._task.task_id,
            context_id=self._task.thread_id,
            artifact=artifact_of(self._task, parts),
            append=append,
            last_chunk=last,
        )


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return str(content or "")
    return "".join(
        block if isinstance(block, str) else block.get("text", "")
        for block in content
        if isinstance(block, str) or block.get("type") == "text"
    )
