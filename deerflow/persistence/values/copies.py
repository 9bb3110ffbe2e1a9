"""Deep copies of decoded values, which take a fraction of the time that decoding does."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

from pydantic import BaseModel

IMMUTABLE = frozenset(
    {str, int, float, bool, bytes, type(None), date, datetime, time, timedelta, Decimal, UUID}
)
_EMPTY: dict[type, Any] = {dict: {}, list: []}
_set = object.__setattr__


class UncopyableError(Exception):
    """The value holds an object that only the serializer can make again."""


@lru_cache(maxsize=1024)
def is_plain_model(kind: type) -> bool:
    """Whether instances keep all their state in two dicts that are never replaced."""
    return (
        issubclass(kind, BaseModel)
        and not kind.__private_attributes__
        and not kind.model_config.get("validate_assignment")
        and not kind.__pydantic_root_model__
    )


def clone(value: Any) -> Any:
    """Return a deep copy that shares only what is immutable."""
    return _copy(value, None)


def freeze(value: Any) -> Any:
    """Like `clone`, for a copy that nobody will change. It shares its empty dicts and lists."""
    return _copy(value, _EMPTY)


def _copy(value: Any, empty: dict[type, Any] | None) -> Any:
    kind: type = type(value)
    if kind is dict:
        if not value:
            return empty[dict] if empty else {}
        return {k: v if type(v) in IMMUTABLE else _copy(v, empty) for k, v in value.items()}
    if kind is list:
        if not value:
            return empty[list] if empty else []
        return [v if type(v) in IMMUTABLE else _copy(v, empty) for v in value]
    if kind in IMMUTABLE:
        return value
    if kind is tuple:
        return tuple(_copy(v, empty) for v in value)
    # Another model's validators may tie its parts together, or to the time of loading.
    if not (is_plain_model(kind) and kind.__module__.startswith("langchain_core.")):
        raise UncopyableError
    copy: Any = object.__new__(kind)
    _set(copy, "__dict__", _copy(value.__dict__, empty))
    _set(copy, "__pydantic_extra__", _copy(value.__pydantic_extra__, empty))
    _set(copy, "__pydantic_fields_set__", set(value.__pydantic_fields_set__))
    _set(copy, "__pydantic_private__", None)
    return copy
