"""A graph whose steps put large and untidy values in its state, and edit them in place.

All that a step does follows from its seed and the state that it is given. So two savers that
give the same states make the graph do the same.
"""

import dataclasses
import enum
import operator
import random
from collections import OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

import numpy as np
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.graph import END, START, StateGraph, add_messages
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from support.twin_graphs import plain


class Role(enum.StrEnum):
    USER = "user"


class Point(NamedTuple):
    x: Any
    y: Any


@dataclasses.dataclass
class Row:
    text: Any
    price: Any


@dataclasses.dataclass(slots=True)
class SlottedRow:
    text: Any
    price: Any


class Note(BaseModel):
    model_config = ConfigDict(extra="allow")
    text: Any
    price: Any = None


class CheckedNote(BaseModel):
    """Assigning to it replaces its `__dict__`."""

    model_config = ConfigDict(validate_assignment=True)
    text: Any
    price: Any = None
    _secret: int = PrivateAttr(0)


class Memory(BaseModel):
    messages: list[AnyMessage]
    scratch: Any = Field(None, exclude=True)


class Counted(AIMessage):
    characters: int = 0

    @model_validator(mode="after")
    def count(self):
        self.characters = len(self.text)
        return self


NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)
#: The values in each group compare equal.
EQUALS = [
    [0, False, 0.0, -0.0, Decimal(0)],
    [1, True, 1.0, Decimal("1.00")],
    [Decimal("2.5"), Decimal("2.50"), 2.5],
    [NOON, NOON.astimezone(timezone(timedelta(hours=9)))],
    ["user", Role.USER],
]
_SCALARS = [*(value for group in EQUALS for value in group), None, 2**63, "é\0👋", b"\0\xff"]
_SCALARS += [date(2025, 1, 2), UUID(int=7), Path("a/b")]


def text(rng):
    size = rng.choices([5, 200, 3000, 40_000], [60, 30, 8, 1])[0]
    return rng.choice(["", "é\n"]) + rng.randbytes(size // 2).hex()


def message(rng):
    content = text(rng)
    if rng.random() < 0.2:
        content = [{"type": "text", "text": content, "extras": {"rank": rng.choice(EQUALS)[0]}}]
    common = {"content": content, "id": str(rng.randrange(40))}
    match rng.randrange(5):
        case 0:
            return Counted(**common)
        case 1:
            return ToolMessage(**common, tool_call_id="1", artifact=value(rng, 1))
        case 2:
            call = {"name": "write", "args": {"text": text(rng), "line": 1}, "id": "1"}
            return AIMessage(**common, tool_calls=[call], response_metadata={"a": 1, "b": 1})
    return HumanMessage(**common)


def value(rng, depth):
    if depth <= 0:
        return text(rng) if rng.random() < 0.3 else rng.choice(_SCALARS)

    def parts(count):
        return [value(rng, depth - 1 if count < 8 else min(depth - 1, 1)) for _ in range(count)]

    count = rng.choices([0, 2, 3, 12, 40, 140], [10, 40, 30, 15, 2, 1 if depth > 1 else 0])[0]
    match rng.randrange(14):
        case 0 | 1 | 2:
            return parts(count)
        case 3 | 4 | 5:
            return {f"k{number}": part for number, part in enumerate(parts(count))}
        case 6:
            return dict(enumerate(parts(count)))
        case 7 | 8 | 9:
            kind = rng.choice([Row, SlottedRow, Note, CheckedNote])
            return kind(text=value(rng, depth - 1), price=value(rng, 0))
        case 10:
            return message(rng)
        case 11:
            said = [HumanMessage(text(rng), id=str(number)) for number in range(count)]
            return Memory(messages=said, scratch=1)
        case 12:
            return rng.choice([tuple, deque, Point._make])(parts(2))
    others = [{1, 2}, bytearray(b"ab"), np.arange(3.0), text(rng).encode(), OrderedDict(a=1, b=1)]
    return rng.choice([*others, defaultdict(list, a=[])])


def large_value(rng):
    if rng.random() < 0.05:  # it takes many milliseconds to store
        return [Row(rng.randbytes(500).hex(), 100) for _ in range(300)]
    nested = value(rng, rng.choice([1, 2, 2, 3]))
    for _ in range(rng.choice([0, 0, 0, 10])):
        nested = {"deeper": nested}
    return nested


def _places(holder, found):
    """Add each (container, key) below `holder`. A message keeps its own fields valid."""
    if isinstance(holder, BaseMessage):
        found.append((holder, "content"))
        for part in holder.content, holder.response_metadata, getattr(holder, "artifact", None):
            if part is not holder.content:
                _places(part, found)
        return found
    if isinstance(holder, Memory):
        return [_places(said, found) for said in holder.messages] and found
    if isinstance(holder, dict | list | deque | tuple):
        keys = [*holder] if isinstance(holder, dict) else range(len(holder))
        parts = [holder[key] for key in keys]
    elif isinstance(holder, Row | SlottedRow | Note | CheckedNote):
        keys, parts = ["text", "price"], [holder.text, holder.price]
    else:
        return found
    for key, part in zip(keys, parts, strict=True):
        if not isinstance(holder, tuple):
            found.append((holder, key))
        _places(part, found)
    return found


def edit_in_place(rng, root):
    places = []
    for part in root if isinstance(root, list) and root and hasattr(root[0], "content") else [root]:
        _places(part, places)
    for holder, key in rng.sample(places, min(len(places), rng.choice([1, 1, 3, 500]))):
        is_container = isinstance(holder, dict | list | deque)
        old = holder[key] if is_container else getattr(holder, key)
        new = _edited(rng, old, may_differ=len(places) < 50 or rng.random() < 0.2)
        if isinstance(holder, BaseMessage) and not isinstance(new, str):
            continue
        operator.setitem(holder, key, new) if is_container else setattr(holder, key, new)


def _edited(rng, old, may_differ):
    if isinstance(old, dict) and old:
        first = next(iter(old))
        if rng.random() < 0.5:
            return dict(reversed(old.items()))
        old[first] = old.pop(first)
    elif isinstance(old, str) and len(old) > 20:
        at = rng.randrange(len(old))
        return old[:at] + "edit" + old[at:] if may_differ else old
    elif isinstance(old, list | deque) and may_differ:
        old.insert(rng.randrange(len(old) + 1), 0)
    elif isinstance(old, set | bytearray) and may_differ:
        old.clear()
    elif type(old) is int and old >= 100 and old < 2**62:
        return old + 10
    elif not isinstance(old, np.ndarray):
        return next((rng.choice(group) for group in EQUALS if old in group), old)
    return old


def state_with(field):
    class State(TypedDict, total=False):
        seeds: list[int]
        item: Any
        log: field(list, operator.add)
        body: field(str, operator.add)
        files: field(dict, operator.or_)
        messages: field(list, add_messages)

    return State


def _change(rng, state):
    channel = rng.choice(["item", "item", "log", "files", "messages", "body"])
    if channel != "body" and state.get(channel) is not None and rng.random() < 0.6:
        edit_in_place(rng, state[channel])
        if rng.random() < 0.15:  # the channel is not written, so the edit is not stored yet
            return {}
        return {channel: {"item": state.get("item"), "files": {}}.get(channel, [])}
    match channel:
        case "item":
            return {"item": large_value(rng)}
        case "log":
            return {"log": [value(rng, 1) for _ in range(rng.choices([1, 12, 70], [5, 5, 1])[0])]}
        case "files":
            return {"files": {rng.choice("abc"): {"content": text(rng), "about": value(rng, 1)}}}
        case "messages":
            return {"messages": [message(rng) for _ in range(rng.choice([1, 2, 14]))]}
    return {"body": text(rng)}


class Player:
    """`seen` is the `repr` of the state that each step was given, by thread."""

    def __init__(self):
        self.seen = defaultdict(list)
        self._failed = set()

    def graph(self, field=plain):
        """A step is a coroutine, a function on a thread, or a coroutine in a subgraph."""

        async def on_loop(state, config):
            return self._step(state, config)

        def on_thread(state, config):
            return self._step(state, config)

        class Inner(TypedDict, total=False):
            seeds: list[int]
            item: Any

        async def edit_item(state):
            edit_in_place(random.Random(state["seeds"][0]), state.get("item"))
            return {"item": state.get("item"), "seeds": state["seeds"][1:]}

        def route(state):
            return nodes[state["seeds"][0] % len(nodes)] if state["seeds"] else END

        nodes = ["on_loop", "on_loop", "on_loop", "on_thread", "nested"]
        builder = StateGraph(state_with(field)).add_node(on_loop).add_node(on_thread)
        nested = StateGraph(Inner).add_node(edit_item).add_edge(START, "edit_item")
        builder.add_node("nested", nested.compile())
        for source in (START, *dict.fromkeys(nodes)):
            builder.add_conditional_edges(source, route)
        return builder.compile()

    def _step(self, state, config):
        thread, (seed, *rest) = config["configurable"]["thread_id"], state["seeds"]
        self.seen[thread].append(repr(state))
        rng = random.Random(seed)
        update = _change(rng, state) | _change(rng, state)
        if rng.random() < 0.1 and (thread, seed) not in self._failed:
            self._failed.add((thread, seed))
            raise TryAgainError
        return update | {"seeds": rest}


class TryAgainError(Exception):
    """A step fails after it has made its edits. The next run takes it again."""
