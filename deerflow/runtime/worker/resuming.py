"""Checks before a run goes on: of a breakpoint that was reached, and of an answer that is stale."""

from collections.abc import Sequence

from deerflow.langgraph_private import UnknownInterruptError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.model import Run

AMBIGUOUS = "Several interrupts are waiting, so the resume must name them by their ids"


async def is_at_breakpoint(accessor: CheckpointStateAccessor, run: Run) -> bool:
    """Whether an earlier attempt had reached a breakpoint when the server stopped.

    LangGraph takes a resume for a person's consent to go on, which nobody has given.
    """
    graph, reader = accessor.graph, accessor.reading(run.thread_id)
    before = run.options.interrupt_before or graph.interrupt_before_nodes
    after = run.options.interrupt_after or graph.interrupt_after_nodes
    if not (before or after):
        return False
    state = await reader.aget(thread_config(run.thread_id))
    if (state.metadata or {}).get("source") != "loop":
        return False
    ran = (await reader.aget(state.parent_config)).next if after and state.parent_config else ()
    return _any_of(state.next, before) or _any_of(ran, after)


def _any_of(nodes: Sequence[str], breakpoints: str | Sequence[str]) -> bool:
    own = [node for node in nodes if not node.startswith("__")]
    return bool(own) if breakpoints == "*" else any(node in breakpoints for node in own)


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
        raise UnknownInterruptError(AMBIGUOUS, reason="ambiguous")
