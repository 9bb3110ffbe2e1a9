"""A state read from its checkpoint alone, for when the graph cannot be built."""

from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Interrupt, PregelTask, StateSnapshot

from deerflow.langgraph_private import DeltaSnapshot
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.gate import cannot_rebuild, unmerged_channels

#: How the channels begin that LangGraph adds to steer a graph.
_STEERING = ("__", "branch:", "join:", "start:")


def raw_snapshot(saved: CheckpointTuple, cause: str) -> StateSnapshot:
    """Return the stored values and pending interrupts. What runs next takes a graph to tell."""
    if unmerged := unmerged_channels(saved.checkpoint, saved.metadata):
        raise cannot_rebuild(saved.config, unmerged, cause)
    stored = {
        channel: value.value if isinstance(value, DeltaSnapshot) else value
        for channel, value in saved.checkpoint["channel_values"].items()
    }
    values = {name: value for name, value in stored.items() if not name.startswith(_STEERING)}
    tasks = tuple(
        PregelTask(task_id, "", (), interrupts=tuple(interrupts))
        for task_id, interrupts in _pending_interrupts(saved).items()
    )
    return StateSnapshot(
        values=stored.get(ROOT_KEY, values),
        next=(),
        config=saved.config,
        metadata=saved.metadata,
        created_at=saved.checkpoint["ts"],
        parent_config=saved.parent_config,
        tasks=tasks,
        interrupts=tuple(interrupt for task in tasks for interrupt in task.interrupts),
    )


def _pending_interrupts(saved: CheckpointTuple) -> dict[str, list[Interrupt[Any]]]:
    writes = saved.pending_writes or []
    finished = {task_id for task_id, channel, _ in writes if channel not in WRITES_IDX_MAP}
    return {
        task_id: list(value) if isinstance(value, list | tuple) else [value]
        for task_id, channel, value in writes
        if channel == INTERRUPT and task_id not in finished
    }
