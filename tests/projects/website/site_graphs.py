import asyncio
from typing import Any, TypedDict

from langgraph.graph import StateGraph
from langgraph_sdk import get_client


class State(TypedDict, total=False):
    answer: Any


def report(state, config):
    given = config["configurable"]
    return {"answer": {k: v for k, v in given.items() if k.startswith(("x-", "thread_id", "auth"))}}


def ask_own_server(state, config):
    """A blocking node, on a loop of its own."""

    async def ask():
        return await get_client().runs.wait(None, "settings", input={})

    return asyncio.run(ask())


settings = StateGraph(State).add_node(report).add_edge("__start__", "report")
delegate = StateGraph(State).add_node(ask_own_server).add_edge("__start__", "ask_own_server")
