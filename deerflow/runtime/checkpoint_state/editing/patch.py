"""JSON Patch (RFC 6902) on a graph's values, which keep their types.

An operation opens the values on its path, and no others. When all have been applied, what was
opened is built again from the inside out. So a class validates only the result, and whatever was
not changed is still the very same object.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from deerflow import jsonio
from deerflow.config.files import dotted, explain
from deerflow.config.server import ServerConfig
from deerflow.errors import (
    ConflictError,
    DeerflowError,
    InvalidInputError,
    TooLargeError,
    message_of,
)
from deerflow.runtime.checkpoint_state.editing import hints, values
from deerflow.runtime.checkpoint_state.editing.parts import Parts, json_of, outline, parts_of

Path = tuple[str | int, ...]

_POINTER = r"^(/([^~/]|~[01])*)*$"
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")
_NOTHING: Any = object()


class Operation(BaseModel):
    op: Literal["add", "remove", "replace", "move", "copy", "test"]
    path: str = Field(pattern=_POINTER)
    source: str = Field("", alias="from", pattern=_POINTER)
    value: Any = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.op in ("move", "copy") and "source" not in self.model_fields_set:
            raise ValueError(f"{self.op} needs `from`")
        if self.op in ("add", "replace", "test") and "value" not in self.model_fields_set:
            raise ValueError(f"{self.op} needs a `value`")
        return self


@dataclass(slots=True)
class _Given:
    """JSON from the patch, and the stored value in whose place it stands."""

    data: Any
    old: Any = _NOTHING


@dataclass(slots=True)
class _Moved:
    """A stored value at a place whose type it has yet to be checked against."""

    value: Any


@dataclass(slots=True)
class _Opened:
    old: Any
    parts: Parts
    #: The parts that `old` has.
    before: Parts | None


def patched(
    state: Mapping[str, Any],
    patch: Sequence[Operation],
    types: Mapping[str, Any],
    limits: ServerConfig,
) -> dict[str, Any]:
    """Return `state` after `patch`. `types` has the annotation of each key that there may be."""
    document = _Document(dict(state), limits)
    for number, operation in enumerate(patch):
        try:
            document.apply(operation)
        except DeerflowError as error:
            raise type(error)(f"patch.{number}: {error}") from None
    return document.close(types)


@contextmanager
def refusals_at(path: Path) -> Iterator[None]:
    """Name the place, and the cause, if a class of the graph's refuses a value."""
    try:
        yield
    except DeerflowError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        place = dotted((*path, *first["loc"])) or "state"
        raise InvalidInputError(f"{place}: {explain(first['type'], first['msg'])}") from None
    except Exception as error:  # noqa: BLE001 - a graph's validators may raise anything
        raise InvalidInputError(f"{dotted(path) or 'state'}: {message_of(error)}") from None


class _Document:
    def __init__(self, state: dict[str, Any], limits: ServerConfig) -> None:
        #: The whole is an item too, so that an empty path needs no case of its own.
        self._top: list[Any] = [state]
        self._limits = limits
        self._copied_bytes = 0

    def apply(self, operation: Operation) -> None:
        op, path, source = operation.op, operation.path, operation.source
        if op == "test":
            parts, key = self._find(path)
            if not _is_same(json_of(self._close(parts[key], Any, ())), operation.value):
                raise ConflictError(f"the value at {path!r} is not the one that `test` expects")
        elif op == "remove":
            if not path:
                raise InvalidInputError("the whole state cannot be removed")
            parts, key = self._find(path)
            del parts[key]
        elif op in ("add", "replace"):
            self._put(path, _Given(operation.value), is_new=op == "add")
        elif op == "move" and path.startswith(f"{source}/"):
            raise InvalidInputError(f"{source!r} cannot be moved into itself")
        else:
            parts, key = self._find(source)
            value = self._close(parts[key], Any, ())
            if op == "copy":
                self._count_copy(value)
            elif path:
                del parts[key]
            self._put(path, _Moved(value), is_new=True)

    def close(self, types: Mapping[str, Any]) -> dict[str, Any]:
        top = _open(self._top[0])
        if top is None or not isinstance(top.parts, dict):
            raise InvalidInputError("the state must stay an object")
        if unknown := top.parts.keys() - types.keys():
            known = ", ".join(name for name in types if not name.startswith("__pregel"))
            raise InvalidInputError(f"The state has no key {min(unknown)!r}. It has {known}.")
        return {key: self._close(item, types[key], (key,)) for key, item in top.parts.items()}

    def _find(self, pointer: str, *, is_new: bool = False) -> tuple[Any, Any]:
        """Open the values down to `pointer`. Return the parts that have it, and its key there."""
        parts: Any = self._top
        key: str | int = 0
        tokens = [each.replace("~1", "/").replace("~0", "~") for each in pointer.split("/")[1:]]
        self._check_depth(len(tokens))
        for left, token in zip(reversed(range(len(tokens))), tokens, strict=True):
            opened, may_be_new = _open(parts[key]), is_new and not left
            if opened is None:
                raise InvalidInputError(f"there is nothing at {pointer!r}")
            parts[key], parts = opened, opened.parts
            if isinstance(parts, dict):
                key, exists = token, may_be_new or token in parts
            else:
                key = int(token) if _INDEX.fullmatch(token) else len(parts) + (token != "-")
                exists = key < len(parts) + may_be_new
            if not exists:
                raise InvalidInputError(f"there is nothing at {pointer!r}")
        return parts, key

    def _put(self, pointer: str, item: _Given | _Moved, *, is_new: bool) -> None:
        parts, key = self._find(pointer, is_new=is_new)
        if is_new and pointer and isinstance(parts, list):
            return parts.insert(key, item)
        if isinstance(item, _Given) and (isinstance(parts, list) or key in parts):
            item.old = _stored(parts[key])
        parts[key] = item
        return None

    def _close(self, item: Any, hint: Any, path: Path) -> Any:
        if not isinstance(item, _Given | _Moved | _Opened):
            return item
        self._check_depth(len(path))
        with refusals_at(path):
            if isinstance(item, _Moved):
                return values.fitted(item.value, hint)
            if isinstance(item, _Given):
                if item.old is not _NOTHING and _is_same(json_of(item.old), item.data):
                    return item.old
                if not isinstance(item.data, dict | list):
                    return values.scalar(
                        item.data, None if item.old is _NOTHING else item.old, hint
                    )
            opened = _open(item)
            assert opened is not None
            return self._built(opened, hint, path)

    def _built(self, opened: _Opened, hint: Any, path: Path) -> Any:
        old, before, kind = opened.old, opened.before, hints.bare(hint)
        if old is not _NOTHING and isinstance(before, dict) and not isinstance(old, Mapping):
            kind = type(old)
        parts: Parts
        if isinstance(opened.parts, dict):
            parts = {
                key: self._close(part, hints.part_hint(kind, key), (*path, key))
                for key, part in opened.parts.items()
            }
        else:
            usual = values.usual_type(before or [])
            parts = []
            for index, part in enumerate(opened.parts):
                inner = hints.part_hint(kind, index)
                is_new = isinstance(part, _Given | _Opened) and part.old is _NOTHING
                inner = usual if inner is Any and is_new else inner
                parts.append(self._close(part, inner, (*path, index)))
            values.check_message_ids(before or [], parts)
        if before is not None and _is_unchanged(before, parts):
            return old
        if isinstance(parts, dict) and hints.is_typed_dict(kind):
            hints.check_keys(kind, dict(before or {}).keys(), parts.keys())
        return values.made(parts, hint) if old is _NOTHING else values.changed(old, parts)

    def _count_copy(self, value: Any) -> None:
        """A few copies of copies would be larger than any request."""
        text = jsonio.dumps(outline(value))
        self._copied_bytes += len(text) + self._bytes_per_value * text.count(b",")
        if self._copied_bytes > self._limits.max_body_bytes:
            raise TooLargeError(
                "the patch copies more than a request may have (server.max_body_bytes, "
                "server.max_json_values)"
            )

    @property
    def _bytes_per_value(self) -> int:
        return self._limits.max_body_bytes // self._limits.max_json_values

    def _check_depth(self, depth: int) -> None:
        if depth > (limit := self._limits.max_json_depth):
            raise InvalidInputError(f"it nests deeper than {limit} (server.max_json_depth)")


def _open(item: Any) -> _Opened | None:
    if isinstance(item, _Opened):
        return item
    if isinstance(item, _Moved):
        item = item.value
    if not isinstance(item, _Given):
        parts = parts_of(item)
        return None if parts is None else _Opened(item, parts.copy(), parts)
    data, before = item.data, parts_of(item.old)
    if isinstance(data, dict):
        before = before if isinstance(before, dict) else None
        members = {key: _Given(data[key], (before or {}).get(key, _NOTHING)) for key in data}
        return _Opened(_NOTHING if before is None else item.old, members, before)
    if isinstance(data, list):
        before = before if isinstance(before, list) else None
        return _Opened(_NOTHING if before is None else item.old, _items(data, before or []), before)
    return None


def _items(data: list[Any], before: list[Any]) -> list[Any]:
    """Pair the items of a list that is given whole with the stored: by value, id or position."""
    unused = dict(enumerate(map(json_of, before)))
    items = [_Given(each) for each in data]
    for name in (lambda _, each: jsonio.dumps(each), _id_or_position):
        places: dict[Any, list[int]] = {}
        for index in reversed(unused):
            places.setdefault(name(index, unused[index]), []).append(index)
        for index, item in enumerate(items):
            if item.old is _NOTHING and (found := places.get(name(index, item.data))):
                item.old = before[found[-1]]
                del unused[found.pop()]
    return items


def _id_or_position(index: int, item: Any) -> bytes | int:
    return jsonio.dumps(item["id"]) if isinstance(item, dict) and item.get("id") else index


def _stored(item: Any) -> Any:
    if isinstance(item, _Given | _Opened):
        return item.old
    return item.value if isinstance(item, _Moved) else item


def _is_unchanged(before: Parts, after: Parts) -> bool:
    if isinstance(before, dict) and isinstance(after, dict):
        return before.keys() == after.keys() and all(before[key] is after[key] for key in after)
    return len(before) == len(after) and all(a is b for a, b in zip(before, after, strict=True))


def _is_same(one: Any, other: Any) -> bool:
    """Compare JSON, in which 1 is 1.0, and is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
