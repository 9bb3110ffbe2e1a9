"""One graph in several forms. A turn's text says what it does: ask, wait, forget or answer."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Overwrite, Send, interrupt

from deerflow.runtime.checkpoint_mode import get_checkpoint_mode


@dataclass
class Receipt:
    total: int


def fold_messages(state, writes):
    for write in writes:
        state = add_messages(state, write)
    return state


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Plain(TypedDict):
    messages: Annotated[list, add_messages]
    log: Annotated[list, lambda state, write: state + write]
    receipt: Receipt


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(fold_messages, snapshot_frequency=7)]
    log: Annotated[list, DeltaChannel(extend)]
    receipt: Receipt


def agent(state):
    text, number = state["messages"][-1].content, len(state["messages"])
    while text.startswith("wait ") and not Path(text[5:]).exists():
        time.sleep(0.02)
    return {
        "messages": [AIMessage(f"You said {text}. " * 12, id=f"reply-{number}")],
        "log": Overwrite([]) if text == "forget" else ["agent"],
        "receipt": Receipt(number),
    }


def route(state):
    if state["messages"][-2].content == "ask":
        return "review"
    return ["left", "right", *(Send("worker", {"number": number}) for number in range(4))]


def build(schema, *, hide=False):
    inner = StateGraph(schema)
    inner.add_node("draft", lambda state: {"log": ["draft"]})
    inner.add_node("approve", lambda state: {"log": [f"approved: {interrupt('Approve?')}"]})
    inner.add_edge(START, "draft").add_edge("draft", "approve")
    subgraphs = {"review": inner.compile()}

    def review(state):
        return {"log": subgraphs["review"].invoke({"log": ["hidden"]})["log"]}

    builder = StateGraph(schema)
    builder.add_node("agent", agent, input_schema=schema)
    builder.add_node("review", review if hide else subgraphs["review"])
    builder.add_node("left", lambda state: {"log": ["left"]})
    builder.add_node("right", lambda state: {"log": ["right"]})
    builder.add_node("worker", lambda state: {"log": [f"worker {state['number']}"]})
    builder.add_edge(START, "agent")
    builder.add_conditional_edges("agent", route, ["review", "left", "right", "worker"])
    return builder


plain = build(Plain).compile()
delta = build(Delta).compile()
hidden = build(Delta, hide=True).compile()


class Backwards(TypedDict):
    log: Annotated[list, DeltaChannel(lambda state, writes: extend(state, writes)[::-1])]


def one_node(schema, node):
    return StateGraph(schema).add_node("only", node).add_edge(START, "only").compile()


stranger = one_node(Backwards, lambda state: {})
interview = one_node(Plain, lambda state: {"log": [interrupt(number) for number in range(3)]})


def factory(config):
    return build(Delta if get_checkpoint_mode(config) == "delta" else Plain).compile()
