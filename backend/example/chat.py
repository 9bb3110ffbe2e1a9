"""A chat whose state follows the server's checkpoint mode."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode

from .model import ScriptedModel

_TITLE_LENGTH = 60


# The state has no type of its own here: LangGraph would take that for the node's input schema.
async def reply(state: Any) -> dict[str, Any]:
    messages = state["messages"]
    update: dict[str, Any] = {"messages": [await ScriptedModel().ainvoke(messages)]}
    if messages and not state.get("title"):
        update["title"] = messages[0].text[:_TITLE_LENGTH]
    return update


def make_graph(config: RunnableConfig) -> StateGraph[Any, Any, Any, Any]:
    schema = get_thread_state_schema(get_checkpoint_mode(config))
    return StateGraph(schema).add_node("reply", reply).add_edge(START, "reply")
