"""Graphs for the tests of the store, crons, webhooks and the key `checkpointer`."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langgraph.graph import StateGraph


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    seen: Any


@dataclass
class Allowed:
    x: int


@dataclass
class Unlisted:
    x: int


def chain(*nodes):
    return StateGraph(State).add_sequence(nodes).set_entry_point(nodes[0].__name__).compile()


async def answer(state, config):
    if state["log"][-1:] == ["fail"]:
        raise ValueError("boom")
    if state["log"][-1:] == ["hang"]:
        await asyncio.Event().wait()
    settings = config["configurable"]
    return {"log": ["done"], "seen": {k: settings[k] for k in ("cron_id", "tone") if k in settings}}


def write_sync(state, *, store):
    store.put(("graph", state["log"][0]), "sync", {"text": "aaa"})
    return {"log": [item.key for item in store.search(("graph", state["log"][0]), query="a")]}


async def write_async(state, *, store):
    await store.aput(("graph", state["log"][0]), "async", {"text": "bbb"})
    found = await store.asearch(("graph", state["log"][0]), query="a")
    return {"seen": [item.key for item in found]}


def keep_objects(state):
    if "seen" in state:
        return {"log": [type(value).__name__ for value in state["seen"]]}
    return {"seen": [Allowed(1), Unlisted(2)]}


echo = chain(answer)
remember = chain(write_sync, write_async)
typed = chain(keep_objects)
