"""`strict_resume` for a LangGraph that lacks it: an answer must be to a question that is open."""

from deerflow.langgraph_private import UnknownInterruptError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.runs.model import Run


async def check_resume(accessor: CheckpointStateAccessor, run: Run) -> None:
    """Raise, before anything is written, unless the run's `resume` fits the open interrupts."""
    command, at = run.options.command, run.options.checkpoint
    if command is None or command.resume is None:
        return
    state = await accessor.reading(run.thread_id).aget(thread_config(run.thread_id))
    if at and at.checkpoint_id not in (None, state.config["configurable"].get("checkpoint_id")):
        return  # a replay from an older checkpoint asks its questions anew
    waiting = {interrupt.id for interrupt in state.interrupts}
    if command.resume == {}:
        raise UnknownInterruptError("The resume map names no interrupt", reason="empty_map")
    if unknown := sorted(set(command.answered_ids) - waiting):
        message = f"Interrupt {unknown[0]} is unknown, or is answered"
        raise UnknownInterruptError(message, reason="not_pending")
    if not command.answered_ids and len(waiting) > 1:
        message = "Several interrupts are waiting, so the resume must name them by their ids"
        raise UnknownInterruptError(message, reason="ambiguous")
