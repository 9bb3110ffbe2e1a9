"""What a run has left behind. It is read from a checkpoint, and so outlasts the run's events."""

from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.types import Interrupt

from deerflow.checkpoint import SqlSaver, rows
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.stored import output_of
from deerflow.runtime.threads import Thread, ThreadService
from deerflow.turns.messages import is_prompt
from deerflow.turns.reading import as_message, items_in


@dataclass(frozen=True, slots=True)
class Outcome:
    #: What `invoke` would have returned, without the interrupts.
    values: Any
    #: The last thing that the graph has said since the last prompt.
    reply: AIMessage | None
    interrupts: tuple[Interrupt, ...]
    #: The nodes that have yet to run.
    next: tuple[str, ...]

    @property
    def text(self) -> str:
        return str(self.reply.text) if self.reply else ""

    @property
    def is_paused(self) -> bool:
        """Whether it waits, for an answer or at a breakpoint. A failed run looks the same."""
        return bool(self.interrupts or self.next)


async def outcome_of(threads: ThreadService, thread_id: str, run_id: str) -> Outcome:
    """Read what a run that has just ended has left, though the thread's next run may have begun."""
    return await outcome_at(threads, thread_id, await last_checkpoint(threads, thread_id, run_id))


async def last_checkpoint(threads: ThreadService, thread_id: str, run_id: str) -> str | None:
    """Return the id of the checkpoint at which a run has ended, unless that has been pruned."""
    saver = threads.checkpointer
    if isinstance(saver, SqlSaver):
        return await saver.database.aread(lambda t: rows.last_of_run(t, thread_id, run_id))
    own = saver.alist(thread_config(thread_id), filter={"run_id": run_id}, limit=1)
    return next(iter([saved.checkpoint["id"] async for saved in own]), None)


async def outcome_at(threads: ThreadService, thread_id: str, checkpoint_id: str | None) -> Outcome:
    """Read a checkpoint, by default the latest. Raises `NotFoundError` if it has been pruned."""
    accessor = await reader_of(threads, thread_id)
    # Only the latest state leaves out the interrupts that have been answered.
    state = await accessor.aget(thread_config(thread_id))
    if checkpoint_id not in (None, state.config["configurable"].get("checkpoint_id")):
        state = await accessor.aget(thread_config(thread_id, checkpoint_id))
    graph = accessor.graph if accessor.has_graph else None
    values = output_of(graph, state._replace(interrupts=()))
    return Outcome(values, reply_in(state.values), state.interrupts, state.next)


async def reader_of(threads: ThreadService, thread_id: str) -> CheckpointStateAccessor:
    """It reads a stateless run's hidden thread too, which no route shows."""
    record = await threads.threads.get(thread_id)
    return await threads.reader(Thread(record) if record else await threads.get(thread_id))


def reply_in(values: Any) -> AIMessage | None:
    for message in map(as_message, reversed(items_in(values))):
        if is_prompt(message):
            break
        if isinstance(message, AIMessage) and any(
            block["type"] in ("image", "audio", "video", "file") or block.get("text")
            for block in message.content_blocks
        ):
            return message
    return None
