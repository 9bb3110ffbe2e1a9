"""Reading a state whose last step has written something that a reducer refuses.

LangGraph stores a step's writes before the reducers see them, and merges them into the latest state
at each read. So one message without a role would make a thread unreadable until its next run.
"""

from typing import cast

from langchain_core.runnables import RunnableConfig
from langgraph.types import PregelTask, StateSnapshot

from deerflow.errors import DeerflowError
from deerflow.runtime.channels import Graph
from deerflow.runtime.gate import Saver


async def read_state(
    graph: Graph, saver: Saver, config: RunnableConfig, *, subgraphs: bool
) -> StateSnapshot:
    """Like `graph.aget_state`. A refused step adds no values, and its tasks have the error."""
    try:
        return await graph.aget_state(config, subgraphs=subgraphs)
    except DeerflowError:
        raise
    except Exception as error:  # from the graph's reducers, which may raise anything
        if subgraphs:
            return await _level_by_level(graph, saver, config)
        saved = await saver.aget_tuple(config)
        if not (saved and saved.pending_writes):
            raise
        at = config["configurable"] | saved.config["configurable"]
        state = await graph.aget_state(
            config | {"configurable": at}
        )  # by its id: nothing is merged
        tasks = [t._replace(result=None, error=error) if t.result else t for t in state.tasks]
        return state._replace(tasks=tuple(tasks))


async def _level_by_level(graph: Graph, saver: Saver, config: RunnableConfig) -> StateSnapshot:
    async def opened(task: PregelTask) -> PregelTask:
        inner = cast(RunnableConfig, task.state)
        return task._replace(state=await read_state(graph, saver, inner, subgraphs=True))

    state = await read_state(graph, saver, config, subgraphs=False)
    return state._replace(tasks=tuple([await opened(t) if t.state else t for t in state.tasks]))
