"""Which values a search's `filter` picks, and which namespaces a listing's conditions do."""

import operator
from collections.abc import Callable
from typing import Any

from langgraph.store.base import MatchCondition

from deerflow.errors import InvalidInputError

Test = Callable[[Any], bool]

_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
#: Fields that documents have at their top, and that no query language takes for operators there.
_DOCUMENT_FIELDS = frozenset({"$schema", "$id", "$ref", "$type"})


def compile_filter(fields: dict[str, Any]) -> Test:
    """Return the test of a JSON object against `fields`. A missing field counts as null."""
    for name in fields:
        if name.startswith("$") and name not in _DOCUMENT_FIELDS:
            raise InvalidInputError(
                f"filter: {name!r} is not supported here. A filter names fields, which must all "
                f"match, and a field may have the operators $eq, $ne, {', '.join(_ORDERS)}"
            )
    tests = {name: _compile(wanted) for name, wanted in fields.items()}
    return lambda value: (
        isinstance(value, dict) and all(test(value.get(name)) for name, test in tests.items())
    )


def meets(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    size = len(condition.path)
    if size > len(namespace):
        return False
    start = 0 if condition.match_type == "prefix" else len(namespace) - size
    pairs = zip(condition.path, namespace[start:], strict=False)
    return all(wanted in ("*", label) for wanted, label in pairs)


def _compile(wanted: Any) -> Test:
    if isinstance(wanted, list) and _has_operator(wanted):
        each = [_compile(item) for item in wanted]
        return lambda value: (
            isinstance(value, list)
            and len(value) == len(each)
            and all(test(item) for test, item in zip(each, value, strict=True))
        )
    if not isinstance(wanted, dict):
        return _operator("$eq", wanted)
    if not any(name.startswith("$") for name in wanted):
        return compile_filter(wanted)
    tests = [_operator(name, operand) for name, operand in wanted.items()]
    return lambda value: all(test(value) for test in tests)


def _has_operator(wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return any(
            (name.startswith("$") and name not in _DOCUMENT_FIELDS) or _has_operator(inner)
            for name, inner in wanted.items()
        )
    return isinstance(wanted, list) and any(map(_has_operator, wanted))


def _operator(name: str, operand: Any) -> Test:
    if name in ("$eq", "$ne"):
        return lambda value: _equal(value, operand) == (name == "$eq")
    if name not in _ORDERS:
        raise InvalidInputError(
            f"filter: {name!r} is not one of the operators $eq, $ne, {', '.join(_ORDERS)}"
        )
    if type(operand) not in (int, float, str):
        raise InvalidInputError(f"filter: {name} takes a number or a string")
    holds, bound = _ORDERS[name], _number(operand)

    def test(value: Any) -> bool:
        if bound is not None and (number := _number(value)) is not None:
            return bool(holds(number, bound))
        return isinstance(value, str) and isinstance(operand, str) and holds(value, operand)

    return test


def _equal(value: Any, operand: Any) -> bool:
    return bool(value == operand) and isinstance(value, bool) == isinstance(operand, bool)


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return None
    return value if type(value) in (int, float) else None
