"""Knowing cheaply that an object still is what was stored.

Graphs change objects in place, deep inside, and an edit may compare equal: a dict in another
order, a time in another zone, `False` for `0`. So nothing is compared with `==`. An object counts
as unchanged only while each container in it holds the very same objects, in the same order.
"""

import dataclasses
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import tzinfo
from enum import Enum
from functools import lru_cache
from itertools import chain, compress, count
from operator import is_, is_not
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, NamedTuple

from pydantic import BaseModel

from deerflow.persistence.values.copies import IMMUTABLE, is_plain_model
from deerflow.persistence.values.nodes import Node, Ref

#: The items of a list are checked this many at a time, with no Python code run for each.
_BLOCK = 64
_OTHER_DICTS = (defaultdict, OrderedDict, Counter)
_PLAIN = frozenset({dict, list, tuple, set, frozenset, deque})
_NOTHING: tuple[Any, ...] = ()
_new = tuple.__new__  # a named tuple's own constructor is Python code
_MODEL_STATE = ("__dict__", "__pydantic_extra__", "__pydantic_private__")

#: A class, after that of the nearest object around it, if there is one.
Placement = tuple[type | None, type]
#: The fields of a `Watch`, as they are gathered.
_Found = tuple[list[Any], list[Any], list[int], list[Any]]


class Watch(NamedTuple):
    """The containers in a value, and what they held at one time."""

    empty: Sequence[Any] = ()
    #: The others, as live views: lists and sets, and the keys and the values of dicts.
    views: Sequence[Any] = ()
    lengths: tuple[int, ...] = ()
    contents: Sequence[Any] = ()

    def holds(self) -> bool:
        """Whether nothing has changed."""
        empty, views, lengths, contents = self
        try:
            return (
                not any(empty)
                and tuple(map(len, views)) == lengths
                and all(map(is_, chain.from_iterable(views), contents))
            )
        except (RuntimeError, AttributeError):  # a node on another thread is editing it
            return False


NEVER_CHANGES = Watch()
MAY_HAVE_CHANGED = Watch(empty=(True,))


def watch(value: Any, classes: set[Placement] | None = None) -> Watch:
    """Begin to watch `value`. The classes in it that are not plain data are added to `classes`."""
    if type(value) in IMMUTABLE:
        return NEVER_CHANGES
    found: _Found = [], [], [], []
    try:
        _visit((value,), None, found, classes)
    except (RuntimeError, AttributeError):  # it contains itself, or lacks a field
        return MAY_HAVE_CHANGED
    empty, views, lengths, contents = found
    return _new(Watch, (tuple(empty), tuple(views), tuple(lengths), tuple(contents)))


def _visit(
    parts: Iterable[Any], owner: type | None, found: _Found, classes: set[Placement] | None
) -> None:
    """Add the containers in `parts` to `found`. It runs for each message that is decoded."""
    empty, views, lengths, contents = found
    for part in parts:
        kind: type = type(part)
        if kind in IMMUTABLE:
            continue
        inner, added = owner, _NOTHING
        if kind is dict or kind is list:
            if not part:
                empty.append(part)
                continue
            added = (part, part.values()) if kind is dict else (part,)
        elif is_plain_model(kind):
            inner, added = kind, (part.__dict__.values(),)
            if extra := part.__pydantic_extra__:
                added += extra, extra.values()
            elif extra is not None:
                empty.append(extra)
        elif kind in _OTHER_DICTS:
            added = part, part.values()
        elif kind is set or kind is deque:
            added = (part,)
        elif isinstance(part, tuple | frozenset):
            _visit(part, owner, found, classes)
        elif (names := _attributes_of(kind)) is not None:
            inner, added = kind, (_Attributes(part, names),)
        elif not isinstance(part, Enum | PurePath | tzinfo | re.Pattern):
            empty += MAY_HAVE_CHANGED.empty
        if classes is not None and kind not in _PLAIN:
            classes.add((owner, kind))
        for view in added:
            held = tuple(view)
            views.append(view)
            lengths.append(len(held))
            contents += held
            _visit(held, inner, found, classes)


@lru_cache(maxsize=1024)
def _attributes_of(kind: type) -> tuple[str, ...] | None:
    """Return the attributes that hold all the state of an instance, if that is known."""
    if issubclass(kind, BaseModel):
        return _MODEL_STATE
    if dataclasses.is_dataclass(kind):
        # Not only its fields: the next run must not find any other attribute edited.
        members = (member for base in kind.__mro__ for member in vars(base).values())
        slots = [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]
        return (*slots, "__dict__") if kind.__dictoffset__ else (*slots,)
    return None


class _Attributes:
    """A live view of some attributes of an object."""

    __slots__ = ("_names", "_owner")

    def __init__(self, owner: object, names: tuple[str, ...]) -> None:
        self._owner, self._names = owner, names

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return map(self._owner.__getattribute__, self._names)


def identical_prefix(left: list[Any], right: list[Any]) -> int:
    """Return how many leading items of the two lists are the same objects."""
    return next(compress(count(), map(is_not, left, right)), min(len(left), len(right)))


class Tracked(NamedTuple):
    """An object, and the reference that it had when `watch` began."""

    item: Any
    watch: Watch
    ref: Ref


@dataclasses.dataclass(frozen=True, slots=True)
class TrackedList:
    """A list of `Tracked`, by column, with the node of the whole. Its lists are never changed."""

    node: Node
    items: list[Any]
    watches: list[Watch]
    refs: list[Ref]
    #: One watch for each `_BLOCK` items, and one for the rest.
    blocks: list[Watch]

    @classmethod
    def join(
        cls, node: Node, head: "TrackedList | None", keep: int, tail: list[Tracked]
    ) -> "TrackedList":
        """Return the first `keep` items of `head`, followed by `tail`."""
        columns: list[list[Any]] = [[], [], [], []]
        if head is not None:
            blocks = head.blocks[: keep // _BLOCK]
            columns = [head.items[:keep], head.watches[:keep], head.refs[:keep], blocks]
        for column, added in zip(columns, zip(*tail, strict=True), strict=False):
            column += added
        _, watches, _, blocks = columns
        for start in range(len(blocks) * _BLOCK, len(watches), _BLOCK):
            parts = zip(*watches[start : start + _BLOCK], strict=True)
            blocks.append(Watch._make(tuple(chain.from_iterable(part)) for part in parts))
        return cls(node, *columns)

    def unchanged(self, length: int) -> int:
        """Return how many of the first `length` items come before any that was edited."""
        for start, block in zip(range(0, length, _BLOCK), self.blocks, strict=False):
            if not block.holds():
                for index in range(start, min(start + _BLOCK, length)):
                    if not self.watches[index].holds():
                        return index
        return length
