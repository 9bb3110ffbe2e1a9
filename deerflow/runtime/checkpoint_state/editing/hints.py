"""What a state's annotations say of the values at each place in it."""

import dataclasses
from collections import abc, deque
from contextlib import suppress
from types import UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from langchain_core.messages import BaseMessage
from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter

from deerflow import jsonio

_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_DICTS = (dict, abc.Mapping, abc.MutableMapping)


def bare(hint: Any) -> Any:
    """Return `hint` without annotations and `None`. A union of messages is `BaseMessage`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Annotated, Required, NotRequired):
        return bare(arguments[0])
    if origin in (Union, UnionType):
        kinds = [bare(each) for each in arguments if each is not type(None)]
        if len(kinds) == 1:
            return kinds[0]
        return BaseMessage if all(is_a(kind, BaseMessage) for kind in kinds) else hint
    return Any if hint is object else hint


def is_a(hint: Any, kind: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, kind)


def is_typed_dict(hint: Any) -> bool:
    return is_a(hint, dict) and hasattr(hint, "__required_keys__")


def is_plain(hint: Any, parts: dict[str, Any] | list[Any]) -> bool:
    """Whether a plain dict or list of fitting parts is all that a bare `hint` asks for."""
    kind = get_origin(hint) or hint
    if isinstance(parts, list):
        return kind in (Any, *_LISTS)
    has_text_keys = get_args(hint)[:1] in ((), (str,), (Any,))
    return kind is Any or is_typed_dict(kind) or (kind in _DICTS and has_text_keys)


def fields_of(kind: Any) -> dict[str, Any]:
    """Return the annotations of a model, a dataclass, a `TypedDict` or a named tuple."""
    if is_a(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind) or is_typed_dict(kind) or is_a(kind, tuple):
        with suppress(NameError):  # it names a class that only a type checker imports
            return get_type_hints(kind, include_extras=True)
    return {}


def part_hint(hint: Any, key: str | int) -> Any:
    """Return what a bare `hint` says of a member or an item."""
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if isinstance(key, str):
        return arguments[-1] if kind in _DICTS and arguments else fields_of(kind).get(key, Any)
    if kind is tuple and ... not in arguments:
        return arguments[key] if key < len(arguments) else Any
    return arguments[0] if kind in (*_LISTS, tuple, set, frozenset, deque) and arguments else Any


def check_keys(hint: Any, before: abc.Set[str], after: abc.Set[str]) -> None:
    """Refuse the keys that a `TypedDict` would gain or lose against its declaration."""
    if unknown := after - before - hint.__annotations__.keys():
        raise ValueError(f"{hint.__name__} has no key {min(unknown)!r}")
    # Where annotations are strings, Python counts the keys that are `NotRequired` too.
    optional = {name for name, each in fields_of(hint).items() if get_origin(each) is NotRequired}
    required = hint.__required_keys__ - optional
    if missing := (required & (before or required)) - after:
        raise ValueError(f"{hint.__name__} needs the key {min(missing)!r}")


def from_json(hint: Any, data: Any, *, strict: bool) -> Any:
    """Return the value of `hint` that a scalar stands for. `strict` takes no "5" for a number."""
    adapter = _adapter(hint)
    return adapter.validate_json(jsonio.dumps(data), strict=strict) if adapter else data


def from_python(hint: Any, value: Any) -> Any:
    adapter = _adapter(hint)
    return adapter.validate_python(value) if adapter else value


def _adapter(hint: Any) -> TypeAdapter[Any] | None:
    """Return None where pydantic cannot check the type."""
    while get_origin(hint) in (Required, NotRequired):
        (hint,) = get_args(hint)
    # Bytes are shown in Base64. A class that has a config of its own takes no other.
    for config in (ConfigDict(val_json_bytes="base64", arbitrary_types_allowed=True), None):
        with suppress(PydanticUserError):
            return TypeAdapter(hint, config=config)
    return None
