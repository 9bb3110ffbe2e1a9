"""The graphs that wrote the stored databases in `persistence/formats`. They must not change."""

import dataclasses
import operator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, AnyMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Overwrite, Send, interrupt
from pydantic import BaseModel


def line(schema, *nodes):
    named = [(getattr(node, "__name__", "inner"), node) for node in nodes]
    return StateGraph(schema).add_sequence(named).add_edge(START, named[0][0]).compile()


def lines(count, word):
    return "".join(f"{word} {number} {number**3}\n" for number in range(count))


class Counted(AIMessage):
    words: int = 0

    def model_post_init(self, _):
        self.words = len(self.text.split())


class Chat(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages] = []


def reply(state):
    last = state.messages[-1].text
    blocks = [{"type": "text", "text": lines(20, last)}]
    asked = interrupt("Go on?") if last == "ask" else len(state.messages)
    return {"messages": [AIMessage(blocks), AIMessage(lines(20, asked))]}


chat = line(Chat, line(Chat, reply))


def extend(log, writes):
    return [*log, *(item for write in writes for item in write)]


class Deltas(TypedDict):
    messages: Annotated[list, add_messages]
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


def note(state):
    return {"log": [lines(9, f"{len(state['log'])}.{n}") for n in range(35)]}


def fan_out(state):
    return [Send("note", {"log": state["log"][:n]}) for n in range(2)]


deltas = (
    StateGraph(Deltas)
    .add_sequence([("first", note), ("second", lambda state: {"log": [len(state["log"])]})])
    .add_node(note)
    .add_edge(START, "first")
    .add_conditional_edges("second", fan_out)
    .compile()
)


@dataclasses.dataclass
class Row:
    text: str
    price: Decimal
    at: datetime


class Objects(TypedDict):
    messages: Annotated[list, add_messages]
    body: Annotated[str, operator.add]
    files: Annotated[dict, operator.or_]
    rows: Any
    latest: Annotated[list, operator.add]


def work(state):
    file = state["files"].get("long", {}).get("content") or lines(2500, "line")
    row = Row(lines(60, len(file)), Decimal("1.50"), datetime(2025, 1, 1, tzinfo=UTC))
    many = {f"file {n}": len(file) * n for n in range(150)}
    return {
        "messages": [Counted(lines(30, "word"))],
        "body": lines(400, len(state["body"])),
        "files": many | {"long": {"content": file.replace("line 9", "edited", 1)}},
        "rows": [*state.get("rows", ()), row, {1: b"\0" * 20_000}],
        "latest": Overwrite([[m.words for m in state["messages"] if isinstance(m, Counted)]]),
    }


objects = line(Objects, work)
