"""A state read from its checkpoint alone, for when the graph cannot be built."""

from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import PregelTask, StateSnapshot

from deerflow.langgraph_private import unwrapped
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.gate import cannot_rebuild, unmerged_channels

#: How the channels begin that LangGraph adds to steer a graph.
_STEERING = ("__", "branch:", "join:", "start:")


def raw_snapshot(saved: CheckpointTuple, cause: str) -> StateSnapshot:
    """Return the stored values and pending interrupts. What runs next takes a graph to tell."""
    if unmerged := unmerged_channels(saved.checkpoint, saved.metadata):
        raise cannot_rebuild(saved.config, unmerged, cause)
    stored = {name: unwrapped(value) for name, value in saved.checkpoint["channel_values"].items()}
    values = {name: value for name, value in stored.items() if not name.startswith(_STEERING)}
    tasks = _paused_tasks(saved)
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


def _paused_tasks(saved: CheckpointTuple) -> tuple[PregelTask, ...]:
    """Return the tasks that wait for an answer, and the results of those that ran beside them.

    It would take the reducers to merge those results into the values.
    """
    results: dict[str, dict[str, Any]] = {}
    asked = {}
    for task_id, channel, value in saved.pending_writes or ():
        if channel == INTERRUPT:
            asked[task_id] = tuple(value) if isinstance(value, list | tuple) else (value,)
        elif channel not in WRITES_IDX_MAP:
            result = results.setdefault(task_id, {})
            if not channel.startswith(_STEERING):
                result[channel] = value
    waiting = [
        PregelTask(task_id, "", (), interrupts=interrupts)
        for task_id, interrupts in asked.items()
        if task_id not in results
    ]
    finished = [PregelTask(task_id, "", (), result=result) for task_id, result in results.items()]
    return (*waiting, *finished) if waiting else ()
