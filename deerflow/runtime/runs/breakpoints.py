"""Not running past a breakpoint when a run is resumed."""

from collections.abc import Sequence

from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.runs.model import Run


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
