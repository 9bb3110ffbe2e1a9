"""Graphs that run alike on this server, on Aegra and on `langgraph dev`."""

import operator
from datetime import UTC, datetime, timedelta
from typing import Annotated

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict


def merged(messages, writes):
    for write in writes:
        messages = add_messages(messages, write)
    return messages


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(merged)]


def reply(state, config):
    said = [message.content for message in state["messages"]]
    if said[-1] == "fail":
        raise ValueError("The model is away")
    answers = [interrupt({"question": word}) for word in said[-1].split() if word.endswith("?")]
    tone = config["configurable"].get("tone", "plain")
    return {"messages": [AIMessage(" ".join([f"{tone} reply {len(said)}", *answers]))]}


def replying(schema, node=reply):
    return StateGraph(schema).add_node("reply", node).add_edge(START, "reply").compile()


def greet(state):
    return {"messages": [AIMessage("One moment")]}


def confirm(state):
    return {"messages": [AIMessage(f"confirmed: {interrupt('Sure?')}")]}


chat, delta = replying(MessagesState), replying(DeltaState)
inner = StateGraph(MessagesState).add_sequence([greet, confirm]).add_edge(START, "greet")
nested = replying(MessagesState, inner.compile())


class Work(TypedDict):
    jobs: list[str]
    log: Annotated[list[str], operator.add]


def logging(name):
    return lambda state: {"log": [name]}


def work(job):
    return {"log": [f"{job} {interrupt(job)}" if job.endswith("?") else job]}


def plan(state):
    """A `Send` of a `Command` cannot be had again without running the node."""
    if state["jobs"] == ["direct?"]:
        return Command(goto=Send("work", "direct?"))
    return {"log": ["plan"]}


def hand_out(state):
    return [Send("work", job) for job in state["jobs"] if job != "direct?"]


builder = StateGraph(Work).add_node(plan).add_node(work)
for name in ("early", "beside", "later", "both"):
    builder.add_node(name, logging(name))
builder.add_node("last", logging("last"), defer=True)
builder.add_edge(START, "plan").add_conditional_edges("plan", hand_out, ["work"])
builder.add_edge(START, "early").add_edge("early", "beside").add_edge("beside", "later")
builder.add_edge(["early", "work"], "both").add_edge("early", "last").add_edge("both", END)
parallel = builder.compile()


class Parcel(BaseModel):
    sent: datetime
    label: bytes


class Shipment(BaseModel):
    parcel: Parcel | None = None
    due: datetime | None = None
    notes: dict = {}


def ship(state):
    if state.parcel is None:
        sent = datetime(2025, 1, 1, tzinfo=UTC)
        return {"parcel": Parcel(sent=sent, label=b"ab"), "due": sent}
    return {"due": state.due + timedelta(days=len(state.parcel.label))}


typed = StateGraph(Shipment).add_node(ship).add_edge(START, "ship").compile()
