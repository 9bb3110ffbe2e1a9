"""From the JSON of a patch to the value that its place calls for."""

import uuid
from collections import Counter
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict
from pydantic import BaseModel, ValidationError

from deerflow.runtime.checkpoint_state.editing import hints
from deerflow.runtime.checkpoint_state.editing.parts import NATIVE, Parts, rebuilt, validated

_MESSAGE_TYPES = ("human", "ai", "system", "tool", "function", "chat")


def scalar(data: Any, old: Any, hint: Any) -> Any:
    """Return the value for a JSON scalar that takes the place of `old`, which may be None."""
    kind = type(old)
    if data is not None and kind not in NATIVE:
        try:
            return hints.from_json(kind, data, strict=False)
        except ValidationError:
            if hints.bare(hint) is Any:  # nothing allows it another type
                raise
    if kind is float and type(data) is int:  # JavaScript writes 2.0 as 2
        data = float(data) if hints.bare(hint) is not int else data
    if hints.is_a(hints.bare(hint), BaseMessage) and data is not None:
        return _message(data)
    if data is not None and hints.is_typed_dict(hints.bare(hint)):
        raise ValueError("Input should be a mapping of keys to values")
    is_exact = not isinstance(hints.bare(hint), type) or hints.bare(hint) in NATIVE
    return data if hint is Any else hints.from_json(hint, data, strict=is_exact)


def made(parts: Parts, hint: Any) -> Any:
    """Return a value for a place that had none of its shape."""
    kind = hints.bare(hint)
    if hints.is_a(kind, BaseMessage):
        return _message(parts)
    if isinstance(parts, dict) and hints.is_a(kind, BaseModel) and not kind.__pydantic_root_model__:
        return validated(kind, parts)
    if isinstance(parts, dict) and (fields := hints.fields_of(kind)) and parts.keys() - fields:
        raise ValueError(f"{kind.__name__} has no field {min(parts.keys() - fields)!r}")
    if hints.is_typed_dict(kind) and not isinstance(parts, dict):
        raise ValueError("Input should be a mapping of keys to values")
    return parts if hints.is_plain(kind, parts) else hints.from_python(hint, parts)


def fitted(value: Any, hint: Any) -> Any:
    """Check a stored value that has come from another place."""
    if hint is Any:
        return value
    if hints.bare(hint) is BaseMessage:
        return value if isinstance(value, BaseMessage) else _message(value)
    checked = hints.from_python(hint, value)
    return value if checked == value else checked


def _message(data: Any) -> BaseMessage:
    """`convert_to_messages` would put a field such as `usage_metadata` among the extra ones."""
    if isinstance(data, dict) and data.get("type") in _MESSAGE_TYPES:
        (message,) = messages_from_dict([{"type": data["type"], "data": data}])
        if extra := [name for name, value in (message.model_extra or {}).items() if value]:
            raise ValueError(f"{type(message).__name__} has no field {extra[0]!r}")
        (message.model_extra or {}).clear()
    else:
        (message,) = convert_to_messages([data])
    if message.type == "remove":
        raise ValueError("to delete a message, remove it from the list")
    message.id = message.id or str(uuid.uuid4())
    return message


def changed(old: Any, parts: Parts) -> Any:
    """Return `old` with other parts. A message may have become one of another type."""
    if isinstance(old, BaseMessage) and isinstance(parts, dict) and parts.get("type") != old.type:
        return _message(parts)
    return rebuilt(old, parts)


def check_message_ids(before: Parts, after: list[Any]) -> None:
    """The reducer would take two messages with one id for one."""
    old, new = (
        Counter(item.id for item in items if isinstance(item, BaseMessage) and item.id)
        for items in (before, after)
    )
    if repeated := [name for name, count in new.items() if count > max(old[name], 1)]:
        raise ValueError(f"two messages have the id {repeated[0]!r}")


def usual_type(items: Parts) -> Any:
    """Return the type that a new item gets from the others, if JSON cannot tell it."""
    kinds = {BaseMessage if isinstance(item, BaseMessage) else type(item) for item in items}
    if kinds == {float}:
        return float | str | bool | dict | list | None
    return kinds.pop() if len(kinds) == 1 and not kinds & NATIVE else Any
