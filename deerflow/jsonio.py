"""JSON as clients see it: the one place that turns graph values into bytes, and back."""

import base64
import dataclasses
import json
import re
import sys
from collections import deque
from collections.abc import Mapping
from datetime import timedelta, tzinfo
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any

import orjson
from langgraph.types import Interrupt, Send
from pydantic import AnyUrl, BaseModel

from deerflow.errors import InvalidInputError

#: JSON that is already rendered. `dumps` copies it to its output as it is.
Rendered = orjson.Fragment

# orjson's own support of numpy would import it, which takes 60 ms and 15 MB.
_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
INTEGERS = range(-(2**63), 2**64)


def dumps(value: Any) -> bytes:
    """Render `value`. What has no JSON form becomes `null`."""
    try:
        return orjson.dumps(value, default=_plain, option=_OPTIONS)
    except orjson.JSONEncodeError:
        return orjson.dumps(_mend(value), option=_OPTIONS)


def loads(data: bytes | str) -> Any:
    """Parse JSON. Half of a surrogate pair, as a cut emoji leaves it, becomes U+FFFD."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        try:
            if "surrogate" not in error.msg:
                raise
            return orjson.loads(_mend(json.dumps(json.loads(data), ensure_ascii=False)))
        except (ValueError, RecursionError):
            raise InvalidInputError(f"Invalid JSON: {error}") from None


def contains(document: Any, part: Any) -> bool:
    """Whether `document` contains `part`, by the rules of Postgres's `@>`."""
    if isinstance(part, dict):
        return isinstance(document, dict) and all(
            key in document and contains(document[key], value) for key, value in part.items()
        )
    if isinstance(part, list):
        return isinstance(document, list) and all(
            any(contains(item, wanted) for item in document) for wanted in part
        )
    return bool(document == part) and isinstance(document, bool) == isinstance(part, bool)


def _plain(value: Any) -> Any:
    """Return one level of `value` in types that JSON has."""
    match value:
        case BaseModel():
            return value.model_dump()
        case Interrupt():
            schema = getattr(value, "response_schema", None)  # not in every LangGraph
            return {"id": value.id, "value": value.value} | (
                {"response_schema": schema} if schema else {}
            )
        case Send():
            return {"node": value.node, "input": value.arg}
        case BaseException():
            return {"error": type(value).__name__, "message": str(value)}
        case Mapping():
            return dict(value)
        case tuple() if hasattr(value, "_asdict"):
            return value._asdict()
        case tuple() | set() | frozenset() | deque():
            return list(value)
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case timedelta():
            return value.total_seconds()
        case Decimal() | PurePath() | tzinfo() | AnyUrl():
            return str(value)
        case IPv4Address() | IPv6Address() | IPv4Network() | IPv6Network():
            return str(value)
        case re.Pattern():
            return value.pattern
        case _ if hasattr(type(value), "tolist"):  # numpy's arrays and numbers
            return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _mend_key(key: Any) -> Any:
    return dumps(key).decode() if type(key) is int else _mend(str(key))


def _mend(value: Any) -> Any:
    """Copy `value` without what orjson refuses: lone surrogates, long integers and odd keys."""
    match value:
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case int() if not isinstance(value, bool) and int(value) not in INTEGERS:
            # Past the range of floats most parsers refuse a number, so it is null, like infinity.
            return Rendered(str(value)) if abs(value) <= sys.float_info.max else None
        case dict():
            return {_mend_key(key): _mend(item) for key, item in value.items()}
        case list():
            return [_mend(item) for item in value]
    try:
        orjson.dumps(value, option=_OPTIONS)
    except orjson.JSONEncodeError:
        return _mend(_plain(value))
    return value
