"""Knowing cheaply that an object still is what was stored.

Graphs change objects in place, deep inside. So an object is remembered beside a private copy,
its shadow, and counts as unchanged only while the two are equal. The copy shares the object's
strings, and a list of objects is compared in one call, so this costs far less than encoding.
"""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel

from deerflow.persistence.values.nodes import Node, Ref

_IMMUTABLE = frozenset(
    {str, int, float, bool, bytes, type(None), date, datetime, time, timedelta, Decimal, UUID}
)
_EMPTY: dict[type, Any] = {dict: {}, list: []}
_set = object.__setattr__


class UntrackableError(Exception):
    """The value holds an object whose changes cannot be seen by comparing copies."""


@cache
def _is_plain_model(kind: type) -> bool:
    """Whether instances keep all their state in two dicts that are never replaced."""
    return (
        issubclass(kind, BaseModel)
        and not kind.__private_attributes__
        and not kind.model_config.get("validate_assignment")
        and not kind.__pydantic_root_model__
    )


def _has_own_equality(kind: Any) -> bool:
    return kind.__eq__ is not BaseModel.__eq__


def clone(value: Any) -> Any:
    """Return a deep copy that shares only what is immutable."""
    return _copy(value, None, inner=False)


def freeze(value: Any) -> Any:
    """Like `clone`, for a copy that nobody will change.

    Such copies share their empty dicts and lists. Comparing is bound by memory, and most of a
    message's containers are empty.
    """
    return _copy(value, _EMPTY, inner=False)


def _copy(value: Any, empty: dict[type, Any] | None, *, inner: bool = True) -> Any:
    kind: type = type(value)
    if kind is dict:
        if not value:
            return empty[dict] if empty else {}
        return {k: v if type(v) in _IMMUTABLE else _copy(v, empty) for k, v in value.items()}
    if kind is list:
        if not value:
            return empty[list] if empty else []
        return [v if type(v) in _IMMUTABLE else _copy(v, empty) for v in value]
    if kind in _IMMUTABLE:
        return value
    if kind is tuple:
        return tuple(_copy(v, empty) for v in value)
    # An inner model is compared by its `__eq__`, and a custom one may overlook a field.
    if not _is_plain_model(kind) or (inner and _has_own_equality(kind)):
        raise UntrackableError
    copy: Any = object.__new__(kind)
    _set(copy, "__dict__", _copy(value.__dict__, empty))
    _set(copy, "__pydantic_extra__", _copy(value.__pydantic_extra__, empty))
    _set(copy, "__pydantic_fields_set__", set(value.__pydantic_fields_set__))
    _set(copy, "__pydantic_private__", None)
    return copy


def view(value: Any) -> Any:
    """Return what to compare of `value`: a model's own dicts compare without running Python."""
    kind: type = type(value)
    if _is_plain_model(kind):
        return value.__dict__, value.__pydantic_extra__
    return value


def shadow_of(value: Any) -> Any:
    """Return something that equals `view(value)` for as long as `value` is left alone."""
    try:
        return view(freeze(value))
    except (UntrackableError, RecursionError):
        return _Unequal()


class _Unequal:
    """The shadow of what cannot be tracked."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return False


def same(live: Any, shadow: Any) -> bool:
    try:
        return bool(shadow == live)
    except Exception:  # noqa: BLE001 - an array, or anything else put there, may refuse `==`
        return False


def identical_prefix(left: list[Any], right: list[Any]) -> int:
    """Return how many leading items of the two lists are the same objects."""
    return next(compress(count(), map(is_not, left, right)), min(len(left), len(right)))


class Tracked(NamedTuple):
    """An object, and the reference that it had when `shadow` was taken."""

    item: Any
    live: Any
    shadow: Any
    ref: Ref


@dataclass(frozen=True, slots=True)
class TrackedList:
    """A list of `Tracked`, by column, with the node of the whole. Its lists are never changed."""

    node: Node
    items: list[Any]
    live: list[Any]
    shadows: list[Any]
    refs: list[Ref]

    @classmethod
    def join(
        cls, node: Node, head: "TrackedList | None", keep: int, tail: list[Tracked]
    ) -> "TrackedList":
        """Return the first `keep` items of `head`, followed by `tail`."""
        columns: list[list[Any]] = [[], [], [], []]
        if head is not None:
            columns = [head.items[:keep], head.live[:keep], head.shadows[:keep], head.refs[:keep]]
        for column, added in zip(columns, zip(*tail, strict=True), strict=False):
            column += added
        return cls(node, *columns)

    def unchanged(self, length: int) -> int:
        """Return how many of the first `length` items come before any that was edited."""
        live, shadows = self.live, self.shadows
        if length < len(live):
            live, shadows = live[:length], shadows[:length]
        if same(live, shadows):
            return length
        return next((i for i in range(length) if not same(live[i], shadows[i])), length)
