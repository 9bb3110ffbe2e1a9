"""From a graph's value to nodes."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any, TypeVar

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Overwrite, Send

from deerflow.errors import UnserializableError
from deerflow.langgraph_private import DeltaSnapshot
from deerflow.persistence.values import classes, tracking
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.flat import flat_node, may_be_flat
from deerflow.persistence.values.nodes import Kind, Node, Ref
from deerflow.persistence.values.packing import SHARED_TEXT, serialized_node
from deerflow.persistence.values.ropes import leaf_node, sequence, text_node
from deerflow.persistence.values.tracking import NEVER_CHANGES, Placement, Tracked, TrackedList
from deerflow.persistence.values.workspace import SHORT_LIST, Workspace

T = TypeVar("T")

#: Below this depth a value is left to the serializer as a whole.
MAX_DEPTH = 8
#: How long `encode_soon` may keep the event loop before it moves to a thread.
_LOOP_SECONDS = 0.004
_LOOP_ITEMS = 10_000
_LOOP_CHARACTERS = 500_000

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
        self._classes: set[Placement] = set()
        self._is_state = True

    def encode(self, value: Any, name: str, *, is_state: bool = True) -> Ref:
        """Return the reference of `value`, which belongs to the channel or key `name`.

        What is only shown, and never loaded by a graph, is not `is_state`.
        """
        self._classes, self._is_state = set(), is_state
        try:
            if not self.splits:
                return leaf_node(self._space, *classes.serialize(self._serde, value), name)
            ref = self._ref(value, name, 0)
        except classes.UNSERIALIZABLE as error:
            path, culprit = classes.unserializable_part(self._serde, value, name)
            raise UnserializableError(
                f"The value at {path}, of type {type(culprit).__name__}, cannot be stored: {error}"
            ) from error
        if self._classes and is_state:
            classes.check_classes(self._classes, value, name, lambda: build(ref, self._serde))
        return ref

    def _ref(self, value: Any, name: Hashable, depth: int) -> Ref:
        kind = type(value)
        if kind is str:
            return _storable(value) if len(value) < SHARED_TEXT else self._track(value, name, 0).ref
        if kind in _SCALARS or (kind is int and value in _INTEGERS):
            return value  # type: ignore[no-any-return]
        if depth < MAX_DEPTH and (node := self._container(value, name, depth + 1)):
            return node
        return self._track(value, name, depth).ref

    def _track(self, value: Any, name: Hashable, depth: int) -> Tracked:
        """Encode one object, unless it was met before and has not changed since."""
        known = self.workspace.find(value)
        if known is not None and known.watch.holds():
            return known
        if classes.is_numpy_number(value):
            return Tracked(value, NEVER_CHANGES, classes.python_number(value))
        is_text = type(value) is str
        self._check_clock(is_long=is_text and len(value) > _LOOP_CHARACTERS)
        watch = tracking.watch(value, self._classes)  # first, so that a racing edit is seen
        size = len(value) if is_text else 0
        if is_text:
            node = text_node(self._space, text := _storable(value), name)
            if node.parts[0] == Kind.LONG_TEXT and self._is_state:
                self.workspace.long_texts[name] = node, text
        elif depth < MAX_DEPTH and (container := self._container(value, name, depth + 1)):
            node = container
        else:
            # Within a list or a dict, the serializer takes a bytearray for bytes.
            plain = bytes(value) if depth and type(value) is bytearray else value
            if depth >= MAX_DEPTH:  # it limits nesting, and must count the levels above too
                classes.serialize(self._serde, reduce(lambda x, _: [x], range(depth), value))
            kind, data = classes.serialize(self._serde, plain)
            node, size = serialized_node(self._space, kind, data, name), len(data)
        tracked = Tracked(value, watch, node)
        if self._may_remember():
            self.workspace.remember(tracked, size)
        return tracked

    def _container(self, value: Any, name: Hashable, depth: int) -> Node | None:
        """Return the node of `value`, if its parts can be encoded without the serializer."""
        kind, make = type(value), self._space.make
        if may_be_flat(value):
            self._check_clock(is_long=len(value) > _LOOP_ITEMS)
            if flat := flat_node(self.workspace, value, name):
                return flat
        if kind is list:
            return self._list(value, name, depth)
        if kind is dict and all(type(key) is str for key in value):
            refs: list[Ref] = []
            for key, item in list(value.items()):
                refs += _storable(key), self._ref(item, (name, key), depth)
            return sequence(self._space, Kind.DICT, refs, name)
        if kind is DeltaSnapshot:
            return make([Kind.SNAPSHOT, self._ref(value.value, name, depth)])
        if kind is Overwrite:
            return make([Kind.OVERWRITE, self._ref(value.value, name, depth)])
        if kind is Send and getattr(value, "timeout", None) is None:
            return make([Kind.SEND, value.node, self._ref(value.arg, name, depth)])
        return None

    def _list(self, value: list[Any], name: Hashable, depth: int) -> Node:
        if value and type(value[0]) is float and {*map(type, value)} == {float}:
            self._check_clock(is_long=len(value) > _LOOP_ITEMS)
            return sequence(self._space, Kind.LIST, value.copy(), name)  # as an embedding is
        known = self.workspace.list_starting_with(value[0]) if value else None
        keep = 0
        if known is not None:
            keep = self.workspace.unchanged(known, tracking.identical_prefix(value, known.items))
        if known and keep == len(value) == len(known.items):
            return known.node
        added = value[keep:]
        if len(added) > SHORT_LIST:
            self._check_clock(is_long=len(added) > _LOOP_ITEMS)
            self.workspace.index_lists()
        tail = [self._item(item, depth) for item in added]
        refs = (known.refs[:keep] if known else []) + [tracked.ref for tracked in tail]
        node = sequence(self._space, Kind.LIST, refs, name, known.node if known else None, keep)
        if len(refs) > SHORT_LIST and self._may_remember():
            self.workspace.remember_list(TrackedList.join(node, known, keep, tail))
        return node

    def _item(self, item: Any, depth: int) -> Tracked:
        kind = type(item)
        if kind in _SCALARS or kind is int or kind is str:
            return Tracked(item, NEVER_CHANGES, self._ref(item, None, depth))
        return self._track(item, None, depth)

    def _may_remember(self) -> bool:
        """An object that a stream shows first must still have its class checked as state."""
        return self._is_state or not (self._classes and classes.unchecked(self._classes))

    def _check_clock(self, *, is_long: bool) -> None:
        if time.perf_counter() > self._deadline or (is_long and self._deadline < math.inf):
            raise _OutOfTimeError


async def encode_soon(workspace: Workspace, work: Callable[[Encoder], T]) -> T:
    """Run `work` at once, or on a thread if it is long.

    It is only for values that no running graph has: a node could edit those in the meantime.
    """
    try:
        return work(Encoder(workspace, time.perf_counter() + _LOOP_SECONDS))
    except _OutOfTimeError:
        return await asyncio.to_thread(work, Encoder(workspace))


def _storable(text: str) -> str:
    """Replace lone surrogates, as LangGraph's serializer does."""
    return text if text.isascii() else text.encode(errors="replace").decode()
