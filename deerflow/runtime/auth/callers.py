"""What a run needs of the request that made it, and no client may see."""

from collections.abc import Mapping
from typing import Any, TypedDict

from deerflow.config.http import is_credential
from deerflow.runtime.auth.users import User, stored, user_settings


class Caller(TypedDict, total=False):
    """Kept in a column of its own, until its run ends or its cron is deleted."""

    user: dict[str, Any]
    #: The headers with credentials that the project hands to its graphs.
    headers: dict[str, str]
    #: The request's `X-Request-ID`. Among a run's settings it would make each run's differ.
    request_id: str


class _Secret(str):
    """Stays out of a log or an error message that shows the whole config."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'[credential]'"


def caller_of(
    user: User | None, headers: Mapping[str, str], request_id: str | None = None
) -> Caller | None:
    caller = Caller(user=stored(user)) if user else Caller()
    if request_id:
        caller["request_id"] = request_id
    if secret := {name: value for name, value in headers.items() if is_credential(name)}:
        caller["headers"] = secret
    return caller or None


def harmless(headers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the headers that `caller_of` leaves, which may be stored where clients see them."""
    return {name: value for name, value in headers.items() if not is_credential(name)}


def user_of(caller: Caller | None) -> User | None:
    return User(caller["user"]) if caller and "user" in caller else None


def with_caller(configurable: dict[str, Any], caller: Caller) -> dict[str, Any]:
    configurable = configurable | {k: _Secret(v) for k, v in caller.get("headers", {}).items()}
    if user := user_of(caller):
        return {"user_id": user.identity} | configurable | user_settings(user)
    return configurable
