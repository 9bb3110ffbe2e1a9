"""Telling a thread something without starting a turn."""

from langchain_core.messages import BaseMessage

from deerflow.errors import ConflictError
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.savers import saver_for
from deerflow.runtime.threads import Thread, ThreadService
from deerflow.runtime.worker.context import emitted_event
from deerflow.turns.closing import close_and_add, require_messages


async def add_note(threads: ThreadService, thread: Thread, note: BaseMessage) -> None:
    """Raises `ConflictError` while a turn runs or waits for an answer, which a note would end."""
    config = thread_config(thread.thread_id)
    async with threads.runs().hold(thread.thread_id) as journal:
        thread = await threads.get(thread.thread_id)  # a run may have ended, or a delete won
        accessor = await threads.writer(thread, saver_for(threads.checkpointer, journal))
        require_messages(accessor.graph, thread.graph_name)
        state = await accessor.aget(config)
        if state.interrupts:
            raise ConflictError(
                f"Thread {thread.thread_id} waits for the answer to an interrupt. "
                "Resume it, or start another turn."
            )
        await close_and_add(accessor, config, state, [note], as_node="note")
        await threads.publish(accessor, journal)
        journal.add_event(emitted_event("note.added", {"id": note.id}))
