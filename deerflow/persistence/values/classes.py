"""Objects that the serializer cannot store, or does not give back as what they were."""

import copy
import dataclasses
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ormsgpack
import structlog
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite, Send
from pydantic import BaseModel

from deerflow.langgraph_private import DeltaSnapshot
from deerflow.persistence.values.tracking import Placement

logger = structlog.get_logger(__name__)

UNSERIALIZABLE = (TypeError, ValueError, RecursionError)
_MAX_DEPTH = 32
_NUMPY_NUMBER = re.compile(r"bool_?|u?(int(\d+|c)|longlong)|float\d+|longdouble")

# By name, since a factory may define its classes again for each run.
_checked: set[tuple[str | None, str]] = set()
_warned_of: set[str] = set()


def serialize(serde: SerializerProtocol, value: Any) -> tuple[str, bytes]:
    """Like `dumps_typed`, but a numpy scalar is taken for the Python number that it stands for."""
    try:
        kind, data = serde.dumps_typed(value)
    except TypeError:
        if "numpy" not in sys.modules:
            raise
        kind, data = serde.dumps_typed(_with_python_numbers(value))
    return kind, bytes(data)


def is_numpy_number(value: Any) -> bool:
    """It does without the module, which another thread may be halfway through importing."""
    kind = type(value)
    return kind.__module__ == "numpy" and bool(_NUMPY_NUMBER.fullmatch(kind.__name__))


def python_number(value: Any) -> Any:
    return float(value) if value.dtype.kind == "f" else value.item()


def _with_python_numbers(value: Any) -> Any:
    convert = _with_python_numbers
    match value:
        case _ if is_numpy_number(value):
            return python_number(value)
        case tuple() if hasattr(value, "_make"):
            return value._make(map(convert, value))
        case dict():
            return {convert(key): convert(item) for key, item in value.items()}
        case list():
            return [*map(convert, value)]
        case tuple():
            return (*map(convert, value),)
        case set() | frozenset() | deque():
            return type(value)(map(convert, value))
        case BaseModel():
            return value.model_copy(update={key: convert(item) for key, item in value})
    if attributes := _attributes(value):
        value = copy.copy(value)
        for name, item in attributes.items():
            object.__setattr__(value, name, convert(item))
    return value


def unserializable_part(serde: SerializerProtocol, value: Any, path: str) -> tuple[str, Any]:
    """Return the innermost part of `value` that cannot be serialized, after its path."""

    def fails(part: Any) -> bool:
        try:
            serialize(serde, part)
        except UNSERIALIZABLE:
            return True
        return False

    for _ in range(_MAX_DEPTH):
        if not (found := next(((s, p) for s, p in _parts(value) if fails(p)), None)):
            break
        path, value = path + found[0], found[1]
    return path, value


def unchecked(placements: Iterable[Placement]) -> set[tuple[str | None, str]]:
    """Return the placements of classes that this process has not tried to load yet."""
    return {
        (_name(owner) if owner else None, _name(kind))
        for owner, kind in placements
        if owner or not is_stock(kind)
    } - _checked


def check_classes(
    placements: Iterable[Placement], value: Any, channel: str, load: Callable[[], Any]
) -> None:
    """Warn, once for each class, of the objects in `value` that `load` returns as plain dicts."""
    if not (new := unchecked(placements)):
        return
    _checked.update(new)
    for path, kind in _turned_into_dicts(value, load(), channel, 0):
        if (name := _name(kind)) not in _warned_of:
            _warned_of.add(name)
            logger.warning(
                "object will be loaded as a plain dict",
                type=name,
                channel=channel,
                path=path,
                cause="LangGraph's serializer cannot rebuild it. A later run gets only its data.",
            )


def _turned_into_dicts(
    value: Any, loaded: Any, path: str, depth: int
) -> Iterator[tuple[str, type]]:
    if type(loaded) is dict and type(value) not in (dict, ormsgpack.Ext):
        yield path, type(value)
    if depth < _MAX_DEPTH:
        counterparts = dict(_parts(loaded))
        for step, part in _parts(value):
            if step in counterparts:
                yield from _turned_into_dicts(part, counterparts[step], path + step, depth + 1)


def is_stock(kind: type) -> bool:
    """Whether it is LangChain's or LangGraph's own, and so loads as it was stored."""
    return kind is ormsgpack.Ext or kind.__module__.startswith(("langchain_core.m", "langgraph."))


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) in (DeltaSnapshot, Overwrite):
        return [("", value.value)]
    match value:
        case dict():
            return [(f"[{key!r}]", item) for key, item in value.items()]
        case list() | tuple() | deque() | set() | frozenset():
            return [(f"[{index}]", item) for index, item in enumerate(value)]
        case BaseModel():
            return [(f".{key}", item) for key, item in value]
    return [(f".{name}", item) for name, item in _attributes(value).items()]


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, Send):
        return {"arg": value.arg}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {}
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
