"""Whose spending a user may see."""

from collections.abc import Mapping
from typing import Any

from deerflow.errors import AuthHandlerError
from deerflow.persistence.metadata_filter import Alternative
from deerflow.runtime.permissions.access import Access
from deerflow.runtime.usage.reports import FIELDS


async def usage_scope(access: Access | None, asked: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return the `scope` of a `UsageQuery`.

    A handler for every resource may refuse, but only one for `usage` shows others' spending.
    """
    if access is None:
        return [{}]
    scope = await access.ask("usage", "read", {**asked, "metadata": {}})
    if not access.authorizer.policy.has_own_handler("usage", "read"):
        return [{"user": access.user.identity}]
    if scope is None:
        return [{}]
    return [each for each in map(_values, scope.alternatives) if each is not None]


def _values(conditions: Alternative) -> dict[str, str] | None:
    """Return None if no call can meet them all."""
    if not all(c.key in FIELDS and c.exact and isinstance(c.value, str) for c in conditions):
        raise AuthHandlerError(
            "The handler for usage.read returned no valid filter: it can only compare "
            f"{', '.join(FIELDS)} with strings"
        )
    values = {condition.key: condition.value for condition in conditions}
    return values if all(condition.holds(values) for condition in conditions) else None
