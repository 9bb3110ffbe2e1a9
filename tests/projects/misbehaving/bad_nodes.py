"""Nodes that do as their input says. Each visit leaves a line in the file `visits` of `folder`."""

import asyncio
import operator
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langgraph.config import get_store, get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from langgraph_sdk import get_client
from prometheus_client import Counter

VISITS = Counter("project_visits", "A metric of the project's own.")


class Panic(BaseException):
    """As a panic in a Rust extension is."""


def merge(log, added):
    if "panic in the reducer" in added:
        raise Panic("in the reducer")
    return operator.add(log, added)


class State(TypedDict, total=False):
    do: str
    folder: str
    log: Annotated[list, merge]
    seen: Any


def visit(state, name):
    VISITS.inc()
    with Path(state["folder"], "visits").open("a") as visits:
        visits.write(f"{name}\n")


def is_open(state):
    return Path(state["folder"], "open").exists()


def stand_still(state):
    while not is_open(state):
        time.sleep(0.01)  # the blocking line


async def leave():
    sys.exit("from a task")


async def first(state):
    visit(state, f"first of {state['do']}")


async def second(state):
    visit(state, do := state["do"])
    get_stream_writer()(do)
    match do.split()[0]:
        case "wait":
            while not is_open(state):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        case "block":
            stand_still(state)
        case "crash":
            await asyncio.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            sys.exit(2)
        case "exit-on-a-thread":
            await asyncio.to_thread(sys.exit, 3)
        case "exit-in-a-task":
            await asyncio.gather(leave(), asyncio.sleep(0.01))
        case "interrupt":
            raise KeyboardInterrupt
        case "panic" if do == "panic":
            raise Panic("index out of bounds")
        case "use":
            await get_store().aput(("notes",), "key", {"text": "kept"})
            item = await get_client().store.get_item(["notes"], "key")
            return {"seen": [item["value"], threading.current_thread().name]}
        case "call":
            given = {"do": "nothing", "folder": state["folder"]}
            return {"seen": (await get_client().runs.wait(None, "steps", input=given))["log"]}
    return {"log": [do], "seen": os.getpid()}


steps = StateGraph(State).add_sequence([first, second]).add_edge(START, "first").compile()


def call(state):
    if state["do"] == "many":
        visit(state, "many")
        stand_still(state)


def fan_out(state):
    return [Send("call", state)] * (1000 if state["do"] == "many" else 40)


fan = StateGraph(State).add_node(call).add_conditional_edges(START, fan_out).compile()


def built(config):
    raise Panic("in the factory")
