"""Graphs that can be built with plain channels or with `DeltaChannel`s that merge alike."""

import asyncio
import operator
from functools import reduce
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite, Send, interrupt


def plain(typ, reducer, every=None):
    return Annotated[typ, reducer]


def delta(typ, reducer, every=1000):
    def fold(value, writes):
        return reduce(reducer, writes, value)

    return Annotated[typ, DeltaChannel(fold, snapshot_frequency=every)]


def state_of(field):
    class State(TypedDict, total=False):
        messages: field(list, add_messages, 5)
        log: field(list, operator.add, 3)
        files: field(dict, lambda left, right: left | right)
        plan: str

    return State


def chain(state, *nodes):
    builder, previous = StateGraph(state), START
    for name, node in zip("abcdef", nodes, strict=False):
        builder.add_node(name, node).add_edge(previous, name)
        previous = name
    return builder


PLANS = {
    "chat": ["reply"],
    "ask": ["ask"],
    "fan": ["note", "ask", Send("worker", 0), Send("worker", 1)],
    "parallel": ["note", "reset", Send("worker", 0)],
    "nested": ["nested"],
    "memory": ["memory"],
    "hidden": ["hidden"],
    "trim": ["trim"],
    "clear": ["clear"],
    "reset": ["reset"],
    "fail": ["fail"],
}

#: By the `hang` of a run's config: set once the run has reached its last node, where it stays.
hanging = {}


def workflow(field):
    """One graph with a route for each plan. Like a model's, its output differs in each run."""
    state = state_of(field)

    def word(config):
        return config["configurable"]["word"]

    async def note(_, config):
        return {"log": [f"note {word(config)}"], "files": {word(config): "text"}}

    async def ask(_, config):
        return {"log": [interrupt("sure?")], "messages": ("ai", f"thanks {word(config)}")}

    async def worker(number, config):
        return {"log": [number], "messages": [{"role": "ai", "content": word(config)}]}

    async def reply(_, config):
        if key := config["configurable"].get("hang"):
            hanging[key].set()
            await asyncio.Event().wait()
        return {"messages": [AIMessage(word(config))]}

    async def trim(values):
        return {"messages": [RemoveMessage(message.id) for message in values["messages"][:1]]}

    async def clear(_):
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), "cleared"]}

    async def reset(_, config):
        return {"log": Overwrite([word(config)])}

    async def fail(_):
        raise ValueError("as planned")

    remembering = chain(state, note).compile(checkpointer=True)

    async def memory(_):
        return {"files": {"memory": (await remembering.ainvoke({"log": ["call"]}))["log"]}}

    # Neither LangGraph nor the server finds this one, so it runs with its channels as declared.
    box = SimpleNamespace(graphs={"hidden": chain(state, note, ask_plainly, note).compile()})

    async def hidden(_):
        return {"log": (await box.graphs["hidden"].ainvoke({"log": ["call"]}))["log"]}

    async def route(values):
        return PLANS[values.get("plan", "chat")]

    builder = StateGraph(state).add_node("begin", note).add_edge(START, "begin")
    builder.add_node(reply).add_conditional_edges("begin", route)
    builder.add_node("nested", chain(state, note, ask).compile()).add_edge("nested", "reply")
    for node in (note, ask, worker, trim, clear, reset, fail, memory, hidden):
        builder.add_node(node).add_edge(node.__name__, "reply")
    return builder.compile()


async def ask_plainly(_):
    return {"log": [interrupt("sure?")]}


def transcript_channel():
    reason = "TranscriptChannel needs LangGraph 1.3.2"
    return pytest.importorskip("langgraph.channels.transcript", reason=reason).TranscriptChannel
