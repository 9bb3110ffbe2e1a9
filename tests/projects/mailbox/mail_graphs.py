"""Graphs that get mail. Files in the server's folder, named after a thread, hold them up."""

import asyncio
import os
from pathlib import Path
from typing import TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode


def is_set(config, name):
    return Path(os.environ["SWITCHES"], f"{config['configurable']['thread_id']}.{name}").exists()


async def pause(config, name):
    while is_set(config, name):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def read(state, config):
    await pause(config, "working")
    text = state["messages"][-1].text
    if text == "fail":
        raise ValueError("told to fail")
    if text == "leave a call open":
        return {"messages": [AIMessage("", tool_calls=[{"id": "1", "name": "f", "args": {}}])]}
    if text == "ask a human":
        interrupt("May I?")
    return {"messages": [AIMessage(f"read by {config['configurable'].get('name', 'a clerk')}")]}


async def make_clerk(config):
    if "run_id" in config["configurable"]:
        await pause(config, "building")
        if is_set(config, "broken"):
            raise ValueError("the clerk is broken")
    elif is_set(config, "looking"):
        Path(os.environ["SWITCHES"], "looked").touch()  # noqa: ASYNC240
        await pause(config, "looking")
    schema = get_thread_state_schema(get_checkpoint_mode(config))
    graph = StateGraph(schema).add_node(read, input_schema=schema).add_edge(START, "read")
    return graph.compile(interrupt_before=["read"] if is_set(config, "careful") else None)


class Count(TypedDict):
    count: int


class Forgetful(TypedDict):
    messages: list


careful = StateGraph(MessagesState).add_node(read).add_edge(START, "read")
careful = careful.compile(interrupt_before=["read"])
plain = StateGraph(Forgetful).add_node("keep", lambda state: state).add_edge(START, "keep")
counter = StateGraph(Count).add_node("add", lambda _: {"count": 1}).add_edge(START, "add")
