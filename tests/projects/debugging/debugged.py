"""Graphs that fail, and states whose values JSON cannot tell apart."""

import asyncio
import operator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, NamedTuple, NotRequired, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel, Field, model_validator


class Batch(TypedDict):
    items: list[str]
    done: Annotated[list[str], operator.add]
    note: str
    report: str


#: Each item that a task has begun with, so that a report tells what has run twice.
begun = {}


async def work(task, config):
    seen = begun.setdefault(config["configurable"]["thread_id"], [])
    seen.append(item := task["item"])
    if item.startswith("bad"):
        await asyncio.sleep(0.05)  # the quick ones finish first
        raise ValueError(f"cannot work on {item}")
    if item == "slow" and seen.count(item) == 1:
        await asyncio.Event().wait()
    return {"done": [item.upper()]}


def gather(state, config):
    seen = sorted(begun.get(config["configurable"]["thread_id"], []))
    return {"report": f"{state.get('note', '')}: {' '.join(seen)}"}


fan_out = (
    StateGraph(Batch)
    .add_node("plan", lambda state: {"report": ""})
    .add_node(work)
    .add_node(gather)
    .add_edge(START, "plan")
    .add_conditional_edges(
        "plan", lambda s: [Send("work", {"item": i}) for i in s["items"]], ["work"]
    )
    .add_edge("work", "gather")
    .compile()
)


class Page(TypedDict):
    url: str
    text: str


def line(**nodes):
    builder = StateGraph(Page).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes))).compile()


def download(state):
    if "://" not in state["url"]:
        raise ConnectionError(f"no scheme in {state['url']}")
    return {"text": f"text of {state['url']}"}


fetch = line(resolve=lambda state: {"text": "resolved"}, download=download)
research = line(search=lambda state: {"text": "found"}, fetch=fetch)
nested = line(prepare=lambda state: {}, research=research, publish=lambda state: {})


class Span(BaseModel):
    start: int = Field(ge=0)
    end: int
    at: datetime

    @model_validator(mode="after")
    def _is_ordered(self):
        if self.end < self.start:
            raise ValueError("the end is before the start")
        return self


@dataclass(frozen=True)
class Price:
    amount: Decimal
    rate: float


class Point(NamedTuple):
    x: float
    y: float


class Options(TypedDict):
    depth: int
    since: NotRequired[datetime]


class Typed(TypedDict):
    count: int
    when: datetime
    spans: list[Span]
    options: Options
    bag: dict
    log: Annotated[list, operator.add]
    seen: dict


NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


def fill(state):
    bag = {
        "when": NOON,
        "tags": {"b", "c", "a"},
        "ratio": 1.0,
        "price": Price(Decimal("1.50"), 2.0),
        "point": Point(1.0, 2.0),
        "data": b"\xff\x00",
        "by_number": {1: NOON},
        "dates": [NOON],
        "a/b~": "odd",
    }
    spans = [Span(start=n, end=n + 1, at=NOON) for n in range(2)]
    values = {"count": 1, "when": NOON, "spans": spans, "options": {"depth": 1}}
    return values | {"bag": bag, "log": ["one", "two"]}


def look(state):
    """Tell the types that a node gets."""
    values = {key: value for key, value in state.items() if key not in ("bag", "seen")}
    values |= {f"bag.{key}": value for key, value in state["bag"].items()}
    values["bag.tags"] = type(values["bag.tags"]), sorted(values["bag.tags"])
    return {"seen": {key: repr(value) for key, value in values.items()}}


typed = (
    StateGraph(Typed)
    .add_sequence([fill, look])
    .add_edge(START, "fill")
    .compile(interrupt_before=["look"])
)


class Order(BaseModel):
    quantity: int = Field(gt=0)
    size: str = ""


modelled = (
    StateGraph(Order)
    .add_node("check", lambda order: {})
    .add_node("bulk", lambda order: {"size": "large"})
    .add_edge(START, "check")
    .add_conditional_edges(
        "check", lambda order: "bulk" if order.quantity > 9 else END, ["bulk", END]
    )
    .compile()
)
