"""The filters on metadata that an authorization handler returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.persistence.encryption.ciphers import HIDDEN

_MAX_ALTERNATIVES = 256
#: SQLite limits the length of a pattern.
_LONGEST_PATTERN = 1000


@dataclass(frozen=True, slots=True)
class Condition:
    """The value at `key` equals `value` or, unless `exact`, is a list that has all its items."""

    key: str
    value: Any
    exact: bool

    def holds(self, metadata: Mapping[str, Any]) -> bool:
        if self.key not in metadata or not jsonio.contains(metadata[self.key], self.value):
            return False
        return not self.exact or bool(metadata[self.key] == self.value)

    @property
    def is_flat(self) -> bool:
        """Whether this asks only for scalars, which the index of metadata can decide alone."""
        return bool(self.items) and not any(isinstance(item, dict | list) for item in self.items)

    @property
    def items(self) -> list[Any]:
        return [self.value] if self.exact else list(self.value)


Alternative = tuple[Condition, ...]


@dataclass(frozen=True, slots=True)
class MetadataFilter:
    """Admits metadata that meets every condition of some alternative."""

    alternatives: tuple[Alternative, ...]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Read `$eq`, `$contains`, `$or` and `$and`. Raises `ValueError` for anything else."""
        return cls(tuple(_alternatives(jsonio.loads(jsonio.dumps(given)))))

    def admits(self, metadata: Mapping[str, Any]) -> bool:
        return any(all(c.holds(metadata) for c in each) for each in self.alternatives)

    def sieve(
        self, document: sa.ColumnElement[Any], is_encrypted: bool = False
    ) -> sa.ColumnElement[bool]:
        """Rule out the rows whose JSON lacks a string that this asks for. `admits` must follow."""
        text = sa.type_coerce(document, sa.Text)

        def has(part: bytes) -> sa.ColumnElement[bool]:
            return text.contains(part.decode()[:_LONGEST_PATTERN], autoescape=True)

        def may_hold(condition: Condition) -> sa.ColumnElement[bool]:
            strings = [item for item in condition.items if isinstance(item, str)]
            has_all = sa.and_(sa.true(), *(has(jsonio.dumps(string)) for string in strings))
            is_hidden = has(jsonio.dumps({condition.key: HIDDEN})[1:-1])
            return sa.or_(has_all, is_hidden) if is_encrypted else has_all

        each = [sa.and_(sa.true(), *map(may_hold, conditions)) for conditions in self.alternatives]
        return sa.or_(sa.false(), *each)

    @property
    def exact_keys(self) -> set[str]:
        return {c.key for each in self.alternatives for c in each if c.exact}

    def completed(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Return `metadata` with what this asks for, if there is only one way to satisfy it."""
        result = dict(metadata)
        for condition in self.alternatives[0] if len(self.alternatives) == 1 else ():
            held = result.get(condition.key)
            if condition.exact or not isinstance(held, list):
                result[condition.key] = condition.value
            else:
                result[condition.key] = held + [v for v in condition.value if v not in held]
        return result


def _alternatives(given: Any) -> list[Alternative]:
    if not isinstance(given, dict):
        raise ValueError(f"a filter is a dict, not a {type(given).__name__}")
    factors: list[list[Alternative]] = []
    for key, wanted in given.items():
        if key in ("$or", "$and"):
            if not isinstance(wanted, list):
                raise ValueError(f"{key} takes a list of filters")
            parts = [_alternatives(part) for part in wanted]
            factors += parts if key == "$and" else [[each for part in parts for each in part]]
        elif key.startswith("$"):
            raise ValueError(f"{key} is neither $or nor $and")
        else:
            factors.append([_conditions(key, wanted)])
    found: list[Alternative] = [()]
    for factor in factors:
        found = [left + right for left, right in product(found, factor)]
        if len(found) > _MAX_ALTERNATIVES:
            raise ValueError(f"a filter has at most {_MAX_ALTERNATIVES} alternatives")
    return found


def _conditions(key: str, wanted: Any) -> Alternative:
    if not (isinstance(wanted, dict) and any(name.startswith("$") for name in wanted)):
        wanted = {"$eq": wanted}
    if unknown := wanted.keys() - {"$eq", "$contains"}:
        raise ValueError(f"{min(unknown)} is neither $eq nor $contains")
    return tuple(
        Condition(
            key, value if name == "$eq" or isinstance(value, list) else [value], name == "$eq"
        )
        for name, value in wanted.items()
    )
