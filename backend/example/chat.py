"""A chat whose state follows the server's checkpoint mode."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode
from deerflow.turns.messages import is_prompt

from .model import ScriptedModel

_TITLE_LENGTH = 60


# The state has no type of its own here: LangGraph would take that for the node's input schema.
async def reply(state: Any) -> dict[str, Any]:
    messages = state["messages"]
    update: dict[str, Any] = {"messages": [await ScriptedModel().ainvoke(messages)]}
    if not state.get("title") and (prompt := next(filter(is_prompt, messages), None)):
        update["title"] = prompt.text[:_TITLE_LENGTH]
    return update


def make_graph(config: RunnableConfig) -> StateGraph[Any, Any, Any, Any]:
    schema = get_thread_state_schema(get_checkpoint_mode(config))
    return StateGraph(schema).add_node("reply", reply).add_edge(START, "reply")
