"""Graphs that every supported version of LangGraph can run."""

import asyncio
import sys
from contextlib import aclosing
from typing import Any, TypedDict

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send, interrupt
from langgraph_sdk import get_client

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode


def only(schema, node):
    return StateGraph(schema).add_node("only", node).add_edge(START, "only").compile()


def ask(question):
    return {"messages": [AIMessage(f"{question} {interrupt(question)}", id=question)]}


def ask_twice(_):
    return {"messages": [AIMessage(f"twice {interrupt('first?')} {interrupt('second?')}")]}


def questions(config):
    """Asks in a `Send`, in a subgraph and twice in one node, all in the same step."""
    graph = StateGraph(get_thread_state_schema(get_checkpoint_mode(config)))
    graph.add_node("begin", lambda _: {"messages": [AIMessage("begun")]}).add_edge(START, "begin")
    graph.add_node(ask).add_node(ask_twice)
    graph.add_node("inner", only(MessagesState, lambda _: ask("nested?")))
    return graph.add_conditional_edges(
        "begin", lambda _: [Send("ask", "sent?"), "inner", "ask_twice"]
    )


@tool
def shout(text: str) -> str:
    """Return the text in capitals."""
    get_stream_writer()("shouting")
    if text == "boom":
        raise ValueError("the tool broke")
    return text.upper()


tools = only(MessagesState, only(MessagesState, ToolNode([shout])))


class Box(TypedDict, total=False):
    how: str
    seen: Any


async def wait_for_ever(_):
    get_stream_writer()("early")
    await asyncio.Event().wait()


async def hear_and_leave():
    """The other run never ends, so this returns only if its stream is live."""
    client = get_client()
    thread_id = (await client.threads.create())["thread_id"]
    parts = client.runs.stream(
        thread_id, "waiting", input={"how": ""}, stream_mode="custom", on_disconnect="cancel"
    )
    async with aclosing(parts):
        async for part in parts:
            if part.event == "custom":
                return {"heard": part.data, "thread_id": thread_id}
    return None


async def listen(state):
    if state["how"] == "on another loop":
        seen = await asyncio.to_thread(asyncio.run, hear_and_leave())
    else:
        seen = await hear_and_leave()
    loaded = [m for name, m in sys.modules.items() if name.startswith("langgraph_api")]
    return {"seen": seen | {"imported": [m.__name__ for m in loaded if m.__spec__]}}


waiting = only(Box, wait_for_ever)
listening = only(Box, listen)

nested = only(Box, lambda _: {"seen": interrupt("nested?")})


def override(state, config):
    return nested.invoke(state, config | {"configurable": config["configurable"] | {"account": 1}})


overriding = only(Box, override)
