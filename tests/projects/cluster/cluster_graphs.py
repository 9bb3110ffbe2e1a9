"""A graph that tells which processes have run it, and that a test can stop at will."""

import asyncio
import os
import time
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.config import get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages


def visit(folder):
    with Path(folder, "visits").open("a") as visits:
        visits.write(f"{os.getpid()}\n")


def is_open(folder):
    return Path(folder, "open").exists()


def block(folder):
    visit(folder)
    while not is_open(folder):
        time.sleep(0.01)


def merge(old, new):
    """An update whose last message is `{"gate": FOLDER}` stands still, holding its thread."""
    if isinstance(new[-1], dict) and "gate" in new[-1]:
        *new, last = new
        block(last["gate"])
    return add_messages(old, new)


class State(TypedDict):
    messages: Annotated[list, merge]


async def before(state):
    return {"messages": [AIMessage("before")]}


async def pause(state, config):
    settings = config["configurable"]
    if not (folder := settings.get("gate")):
        return {}
    if settings.get("blocks"):
        block(folder)
        return {}
    visit(folder)
    while not is_open(folder):
        get_stream_writer()("tick")
        await asyncio.sleep(0.02)
    return {}


async def after(state):
    return {"messages": [AIMessage("after")]}


work = StateGraph(State).add_sequence([before, pause, after]).add_edge(START, "before").compile()


async def count(state, config):
    """Stream `[process, n]` for as many n as a file `count.N` allows, until the gate opens."""
    settings, said = config["configurable"], 0
    folder, padding = settings["gate"], "x" * settings.get("padding", 0)
    visit(folder)
    while not is_open(folder):
        while said < allowed(folder):
            get_stream_writer()([os.getpid(), said, padding])
            said += 1
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
    return {}


def allowed(folder):
    return max((int(file.suffix[1:]) for file in Path(folder).glob("count.*")), default=0)


counting = StateGraph(State).add_sequence([count, after]).add_edge(START, "count").compile()
