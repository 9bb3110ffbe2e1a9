"""From a graph's value to nodes."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Overwrite, Send
from pydantic import BaseModel

from deerflow.errors import UnserializableError
from deerflow.langgraph_private import DeltaSnapshot
from deerflow.persistence.values import tracking
from deerflow.persistence.values.nodes import Kind, Node, Ref, prefix_length, segments
from deerflow.persistence.values.space import Space
from deerflow.persistence.values.tracking import Tracked, TrackedList
from deerflow.persistence.values.workspace import SHORT_LIST, Workspace

T = TypeVar("T")

#: A string of at least this many characters is a node, and so is stored once.
LONG_TEXT = 96
#: Below this depth a value is left to the serializer as a whole.
MAX_DEPTH = 8
#: How long encoding may keep the event loop before it moves to a thread.
_LOOP_SECONDS = 0.004
_LOOP_ITEMS = 10_000

_SCALARS = frozenset({type(None), bool, float})
_INTEGERS = range(-(2**63), 2**64)


class _OutOfTimeError(Exception):
    pass


class Encoder:
    """Encodes values. Its work grows with what is new in them, not with their size."""

    def __init__(self, workspace: Workspace, deadline: float = math.inf) -> None:
        self.workspace = workspace
        self._space = workspace.space
        self._serde = workspace.serde
        self._deadline = deadline
        #: Another serializer may encrypt, or keep what splitting would lose. It gets whole values.
        self.splits = isinstance(self._serde, JsonPlusSerializer)

    def encode(self, value: Any, name: str) -> Ref:
        """Return the reference of `value`, which belongs to the channel or key `name`."""
        try:
            return self._ref(value, name, 0) if self.splits else self._leaf(value, None)
        except (TypeError, ValueError, RecursionError) as error:
            path, culprit = self._locate(value, name, 0)
            raise UnserializableError(
                f"The value at {path}, of type {type(culprit).__name__}, cannot be stored: {error}"
            ) from error

    def _ref(self, value: Any, name: Hashable, depth: int) -> Ref:
        kind = type(value)
        if kind is str:
            return _storable(value) if len(value) < LONG_TEXT else self._track(value, name, 0).ref
        if kind in _SCALARS or (kind is int and value in _INTEGERS):
            return value  # type: ignore[no-any-return]
        if kind in (list, dict, DeltaSnapshot, Overwrite, Send):
            return self._split(value, name, depth)
        return self._track(value, name, depth).ref

    def _track(self, value: Any, name: Hashable, depth: int) -> Tracked:
        """Encode one object, unless it was met before and has not changed since."""
        known = self.workspace.find(value)
        if known is not None and tracking.same(known.live, known.shadow):
            return known
        if time.perf_counter() > self._deadline:
            raise _OutOfTimeError
        shadow = tracking.shadow_of(value)  # first, so that a racing edit shows as a change
        tracked = Tracked(value, tracking.view(value), shadow, self._split(value, name, depth))
        self.workspace.remember(tracked)
        return tracked

    def _split(self, value: Any, name: Hashable, depth: int) -> Node:
        kind, make, inner = type(value), self._space.make, depth + 1
        if kind is str:
            return make([Kind.TEXT, _storable(value)], name)
        if depth >= MAX_DEPTH:
            return self._leaf(value, name)
        if kind is list:
            return self._list(value, name, inner)
        if kind is dict and all(type(key) is str for key in value):
            refs: list[Ref] = []
            for key, item in list(value.items()):
                refs += _storable(key), self._ref(item, key, inner)
            return sequence(self._space, Kind.DICT, refs, name)
        if kind is DeltaSnapshot:
            return make([Kind.SNAPSHOT, self._ref(value.value, name, inner)])
        if kind is Overwrite:
            return make([Kind.OVERWRITE, self._ref(value.value, name, inner)])
        if kind is Send and getattr(value, "timeout", None) is None:
            return make([Kind.SEND, value.node, self._ref(value.arg, name, inner)])
        if isinstance(value, BaseMessage) and _has_long_content(value):
            # The same text arrives as a dict in the run's input, and is shared with that.
            shell = self._serde.dumps_typed(value.model_copy(update={"content": ""}))
            return make([Kind.MESSAGE, *shell, self._ref(value.content, None, inner)])
        return self._leaf(value, name)

    def _leaf(self, value: Any, name: Hashable) -> Node:
        kind, data = self._serde.dumps_typed(value)
        return self._space.make([Kind.LEAF, kind, bytes(data)], name)

    def _list(self, value: list[Any], name: Hashable, depth: int) -> Node:
        known = self.workspace.list_starting_with(value[0]) if value else None
        keep = 0
        if known is not None:
            keep = self.workspace.unchanged(known, tracking.identical_prefix(value, known.items))
        if known and keep == len(value) == len(known.items):
            return known.node
        added = value[keep:]
        if len(added) > _LOOP_ITEMS and self._deadline < math.inf:
            raise _OutOfTimeError  # scalars never look at the clock
        if len(added) > SHORT_LIST:
            self.workspace.index_lists()
        tail = [self._item(item, depth) for item in added]
        refs = (known.refs[:keep] if known else []) + [tracked.ref for tracked in tail]
        node = sequence(self._space, Kind.LIST, refs, name, known.node if known else None, keep)
        if len(refs) > SHORT_LIST:
            self.workspace.remember_list(TrackedList.join(node, known, keep, tail))
        return node

    def _item(self, item: Any, depth: int) -> Tracked:
        kind = type(item)
        if kind in _SCALARS or kind is int or kind is str:
            return Tracked(item, None, None, self._ref(item, None, depth))
        return self._track(item, None, depth)

    def _locate(self, value: Any, path: str, depth: int) -> tuple[str, Any]:
        """Return the path of the innermost part of `value` that cannot be serialized."""
        for step, part in _parts(value) if depth < 32 else ():
            try:
                self._serde.dumps_typed(part)
            except (TypeError, ValueError, RecursionError):
                return self._locate(part, path + step, depth + 1)
        return path, value


def sequence(
    space: Space,
    kind: int,
    refs: list[Ref],
    name: Hashable = None,
    earlier: Node | None = None,
    shared: int = 0,
) -> Node:
    """Return the LIST or DICT of `refs`, whose first `shared` items are those of `earlier`."""
    width = 2 if kind == Kind.DICT else 1
    if not prefix_length(len(refs) // width):
        return space.make([kind, len(refs) // width, None, refs], name and (name, 0))
    ready = {s.parts[1]: s for s in segments(earlier) if s.parts[1] <= shared} if shared else {}
    ends = [len(refs) // width]
    while ends[-1] and ends[-1] not in ready:
        ends.append(prefix_length(ends[-1]))
    start = ends.pop()
    for end in reversed(ends):
        parts = [kind, end, ready.get(start), refs[start * width : end * width]]
        ready[end], start = space.make(parts, name and (name, start)), end
    return ready[start]


async def encode_soon(workspace: Workspace, work: Callable[[Encoder], T]) -> T:
    """Run `work` at once, before the graph's next step can change anything, unless it is long."""
    try:
        return work(Encoder(workspace, time.perf_counter() + _LOOP_SECONDS))
    except _OutOfTimeError:
        return await asyncio.to_thread(work, Encoder(workspace))


def _storable(text: str) -> str:
    """Replace lone surrogates, as LangGraph's serializer does."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _has_long_content(message: BaseMessage) -> bool:
    content = message.content
    return len(content) >= LONG_TEXT if isinstance(content, str) else type(content) is list


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    match value:
        case DeltaSnapshot() | Overwrite():
            return [("", value.value)]
        case Send():
            return [(".arg", value.arg)]
        case dict():
            return [(f"[{key!r}]", item) for key, item in value.items()]
        case list() | tuple():
            return [(f"[{index}]", item) for index, item in enumerate(value)]
        case BaseModel():
            return [(f".{key}", item) for key, item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    return []
