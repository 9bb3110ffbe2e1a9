"""Reading a state that the graph cannot read: it cannot be built, or a reducer refuses a write.

LangGraph stores a step's writes before the reducers see them, and merges them into the latest state
at each read. So one message without a role would make a thread unreadable until its next run.
"""

from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import PregelTask, StateSnapshot

from deerflow.errors import CANCELLATIONS, DeerflowError
from deerflow.langgraph_private import is_control_channel, unwrapped
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.gate import Saver, cannot_rebuild, unmerged_channels


def raw_snapshot(saved: CheckpointTuple, cause: str) -> StateSnapshot:
    """Return the stored values and pending interrupts. What runs next takes a graph to tell."""
    if unmerged := unmerged_channels(saved.checkpoint, saved.metadata):
        raise cannot_rebuild(saved.config, unmerged, cause)
    stored = {name: unwrapped(value) for name, value in saved.checkpoint["channel_values"].items()}
    values = {name: value for name, value in stored.items() if not is_control_channel(name)}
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
            if not is_control_channel(channel):
                result[channel] = value
    waiting = [
        PregelTask(task_id, "", (), interrupts=interrupts)
        for task_id, interrupts in asked.items()
        if task_id not in results
    ]
    finished = [PregelTask(task_id, "", (), result=result) for task_id, result in results.items()]
    return (*waiting, *finished) if waiting else ()


async def read_state(
    graph: Graph, saver: Saver, config: RunnableConfig, *, subgraphs: bool
) -> StateSnapshot:
    """Like `graph.aget_state`. A refused step adds no values, and its tasks have the error."""
    try:
        return await graph.aget_state(config, subgraphs=subgraphs)
    except (DeerflowError, *CANCELLATIONS):
        raise
    except BaseException as error:  # from the graph's reducers, which may raise anything
        if subgraphs:
            return await _level_by_level(graph, saver, config)
        saved = await saver.aget_tuple(config)
        if not (saved and saved.pending_writes):
            raise
        at = config["configurable"] | saved.config["configurable"]
        state = await graph.aget_state(config | {"configurable": at})  # by id, nothing is merged
        cause = cast(Exception, error)  # it is only shown
        tasks = [t._replace(result=None, error=cause) if t.result else t for t in state.tasks]
        return state._replace(tasks=tuple(tasks))


async def _level_by_level(graph: Graph, saver: Saver, config: RunnableConfig) -> StateSnapshot:
    async def opened(task: PregelTask) -> PregelTask:
        inner = cast(RunnableConfig, task.state)
        return task._replace(state=await read_state(graph, saver, inner, subgraphs=True))

    state = await read_state(graph, saver, config, subgraphs=False)
    return state._replace(tasks=tuple([await opened(t) if t.state else t for t in state.tasks]))
