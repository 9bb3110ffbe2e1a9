"""Taking a graph's values apart as JSON shows them, and putting them together again."""

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import BaseModel, RootModel

from deerflow import jsonio

#: The members of an object, by their names in JSON, or the items of an array.
Parts = dict[str, Any] | list[Any]

NATIVE = frozenset({type(None), bool, int, float, str, list, dict})


def parts_of(value: Any) -> Parts | None:
    """Return a new dict or list, or None for a value that can only be replaced whole."""
    match value:
        case str() | int() | float() | None | RootModel():
            return None
        case Mapping():
            return {_name(key): item for key, item in value.items()}
        case BaseModel():
            return dict(iter(value))
        case tuple() if hasattr(value, "_asdict"):
            return dict(value._asdict())
        case list() | tuple() | deque():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=jsonio.dumps)  # their own order differs between processes
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def json_of(value: Any) -> Any:
    """Return the JSON that the paths of a patch refer to."""
    return jsonio.loads(jsonio.dumps(outline(value)))


def outline(value: Any) -> Any:
    """Like `json_of`, with each value that has no parts left for `jsonio.dumps`."""
    match parts := parts_of(value):
        case dict():
            return {name: outline(part) for name, part in parts.items()}
        case list():
            return [*map(outline, parts)]
    return value


def rebuilt(old: Any, parts: Parts) -> Any:
    """Return a value of the type of `old`, which stays as it is. Its class may refuse `parts`."""
    if isinstance(parts, list):
        return deque(parts, old.maxlen) if isinstance(old, deque) else type(old)(parts)
    if isinstance(old, BaseModel):
        return _model(old, parts)
    if isinstance(old, Mapping):
        keys = {_name(key): key for key in old}
        kind = int if {*map(type, old)} == {int} else str
        new = copy.copy(old) if isinstance(old, dict) else {}
        new.clear()
        new.update({keys[name] if name in keys else kind(name): parts[name] for name in parts})
        return new
    if isinstance(old, tuple):
        return type(old)(**parts)
    derived = {field.name for field in dataclasses.fields(old) if not field.init}
    made = type(old)(**{name: part for name, part in parts.items() if name not in derived})
    for name in derived & parts.keys():
        object.__setattr__(made, name, parts[name])
    return made


def validated(kind: type[BaseModel], parts: Mapping[str, Any]) -> BaseModel:
    """Like `model_validate`, for fields by their names. A model would drop an unknown one."""
    fields = kind.model_fields
    if kind.model_config.get("extra") != "allow" and (unknown := parts.keys() - fields.keys()):
        raise ValueError(f"{kind.__name__} has no field {min(unknown)!r}")
    aliases = {name: field.validation_alias for name, field in fields.items()}
    return kind.model_validate(
        {a if isinstance(a := aliases.get(name), str) else name: parts[name] for name in parts}
    )


def _model(old: BaseModel, parts: dict[str, Any]) -> BaseModel:
    """Validators see all fields, and only what they make of the changed ones is kept."""
    before, kind = dict(iter(old)), type(old)
    if isinstance(old, BaseMessage) and (unknown := parts.keys() - before.keys()):
        raise ValueError(f"{kind.__name__} has no field {min(unknown)!r}")
    new = validated(kind, parts)
    same = {name: part for name, part in parts.items() if name in before and part is before[name]}
    return new.model_copy(update=same)


def _name(key: Any) -> str:
    return key if type(key) is str else next(iter(jsonio.loads(jsonio.dumps({key: None}))))
