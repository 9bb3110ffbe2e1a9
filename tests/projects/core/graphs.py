"""Graphs whose state follows the server's mode. None of them waits on a clock."""

import asyncio
import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode


def line_of(config, **nodes):
    builder = StateGraph(get_thread_state_schema(get_checkpoint_mode(config), 3))
    return builder.add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def says(text):
    async def node(state):
        return {"messages": [AIMessage(text)]}

    return node


async def reply(state):
    text = state["messages"][-1].text
    if text == "fail":
        raise ValueError("asked to fail")
    usage = {"input_tokens": len(state["messages"]), "output_tokens": 2}
    usage["total_tokens"] = sum(usage.values())
    answer = AIMessage(f"echo {text}", usage_metadata=usage)
    return {"messages": [answer], "title": state.get("title") or text}


def chat(config):
    return line_of(config, reply=reply)


def fragile_factory(config):
    if os.environ.get("CORE_BROKEN"):
        raise RuntimeError("the model is not configured")
    return chat(config)


def enter(latch):
    with Path(latch, "entered").open("a") as visits:
        visits.write(".")


async def pause(state, config):
    """Wait for the file `open` in the folder that the run names as its `latch`."""
    if latch := config["configurable"].get("latch"):
        enter(latch)
        while not await asyncio.to_thread(Path(latch, "open").exists):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return {}


def steps(config):
    return line_of(config, before=says("before"), pause=pause, after=says("after"))


async def ask(state):
    return {"messages": [AIMessage(f"answer {interrupt('go on?')}")]}


def approval(config):
    return line_of(config, ask=ask, pause=pause, act=says("done"))


def nested(config):
    return line_of(config, child=approval(config).compile())


class Count(TypedDict):
    total: Annotated[int, operator.add]
    note: object


@dataclass
class Step:
    step: int = 1


def add(state: Count, runtime: Runtime[Step]):
    return {"total": runtime.context.step}


counter = StateGraph(Count, Step).add_node(add).add_edge(START, "add").compile()


class Handle:
    pass


@dataclass
class Box:
    inside: object


async def spoil(state):
    """Put something that cannot be stored where the last message says."""
    match state["messages"][-1].text:
        case "message":
            return {"messages": [AIMessage("x", additional_kwargs={"handle": Handle()})]}
        case "dict":
            return {"thread_data": {"files": [1, {"handle": Handle()}]}}
        case "dataclass":
            return {"thread_data": {"box": Box((1, Handle()))}}
        case "interrupt":
            interrupt({"handle": Handle()})
    return {"messages": [AIMessage("fine")]}


def spoiler(config):
    return line_of(config, spoil=spoil)
