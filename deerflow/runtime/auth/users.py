"""A user as handlers and graphs see one, and what a run keeps of its caller."""

import dataclasses
from collections.abc import Iterator, KeysView, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypedDict

from pydantic import BaseModel

from deerflow import jsonio
from deerflow.config.http import is_credential

#: In the scope of a call that the project's own code makes to its server: the user, or None.
IN_PROCESS_KEY = "deerflow.in_process"

#: What the keys that name the user start with, in a config.
USER_PREFIX = "langgraph_auth_"

#: What is shown in the place of a credential.
MASK = "[credential]"

_BASICS = ("identity", "display_name", "permissions", "is_authenticated")
#: In `configurable`: the `X-Request-ID` of the request that made the run, or else the run's id.
REQUEST_ID = "langgraph_request_id"


class User:
    """What `authenticate` returned. Its fields can be read as attributes and by key.

    They may hold tokens. So this is no mapping, dataclass or model, which loggers and tracers
    would take apart, and it prints only its identity.
    """

    __slots__ = ("_fields", "original")

    def __init__(self, fields: Mapping[str, Any], original: object = None) -> None:
        self._fields = fields
        #: The object that the fields came from, until the user is stored.
        self.original = original

    @classmethod
    def of(cls, returned: object) -> Self:
        """Take an id, a mapping or an object. Raises `ValueError` if it has no identity."""
        is_object = not isinstance(returned, str | Mapping)
        fields = _fields_of(returned)
        identity, permissions = fields.get("identity"), fields.get("permissions") or ()
        if not isinstance(identity, str) or not identity or "\0" in identity:
            raise ValueError("its `identity` must be a string that is not empty and has no NUL")
        fields["permissions"] = [permissions] if isinstance(permissions, str) else [*permissions]
        fields["display_name"] = fields.get("display_name") or identity
        fields["is_authenticated"] = bool(fields.get("is_authenticated", True))
        return cls(fields, returned if is_object else None)

    @property
    def identity(self) -> str:
        return str(self._fields["identity"])

    @property
    def display_name(self) -> str:
        return str(self._fields["display_name"])

    @property
    def permissions(self) -> list[str]:
        return list(self._fields["permissions"])

    @property
    def is_authenticated(self) -> bool:
        return bool(self._fields["is_authenticated"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._fields:
            return self._fields[name]
        if self.original is None:
            raise AttributeError(f"The user has no field {name!r}")
        return getattr(self.original, name)

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"User({self.identity!r})"

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def values(self) -> list[Any]:
        return list(self._fields.values())

    def items(self) -> list[tuple[str, Any]]:
        return list(self._fields.items())

    def get(self, key: str, default: Any = None) -> Any:
        return self._fields.get(key, default)

    def model_dump(self, *, mode: str = "python", exclude_none: bool = False) -> dict[str, Any]:
        """Return every field. `exclude_none` is how LangSmith asks, and it gets no tokens."""
        if exclude_none:
            return without_secrets(self)
        return stored(self) if mode == "json" else {**self._fields}

    dict = model_dump


#: On whose behalf this request or run works.
current_user: ContextVar[User | None] = ContextVar("current_user", default=None)
#: Whether the project's own code has made this request. No user's limits apply to it, or a run
#: could wait for ever for a run that it has started.
is_in_process: ContextVar[bool] = ContextVar("is_in_process", default=False)


@contextmanager
def acting_as(user: User | None) -> Iterator[None]:
    token = current_user.set(user)
    try:
        yield
    finally:
        current_user.reset(token)


def stored(user: User) -> dict[str, Any]:
    """Return every field, as JSON has it."""
    fields: dict[str, Any] = jsonio.loads(jsonio.dumps(dict(user)))
    return fields


def without_secrets(user: User) -> dict[str, Any]:
    """Return the fields that every user has, which may be kept for good."""
    return {name: user[name] for name in _BASICS}


def user_settings(user: User) -> dict[str, Any]:
    """Return the keys of `configurable` in which LangGraph and graphs look for the user."""
    return {
        "langgraph_auth_user": user,
        "langgraph_auth_user_id": user.identity,
        "langgraph_auth_permissions": user.permissions,
    }


def _fields_of(returned: Any) -> dict[str, Any]:
    if isinstance(returned, str):
        return {"identity": returned}
    if isinstance(returned, Mapping | BaseModel):
        fields = dict(returned)
    elif dataclasses.is_dataclass(returned):
        fields = {each.name: getattr(returned, each.name) for each in dataclasses.fields(returned)}
    elif hasattr(returned, "_asdict"):
        fields = returned._asdict()
    else:
        fields = {k: v for k, v in getattr(returned, "__dict__", {}).items() if k[0] != "_"}
    return fields | {name: getattr(returned, name) for name in _BASICS if hasattr(returned, name)}


class Caller(TypedDict, total=False):
    """Kept in a column of its own, until its run ends or its cron is deleted."""

    user: dict[str, Any]
    #: The headers with credentials that the project hands to its graphs.
    headers: dict[str, str]
    #: The request's `X-Request-ID`. Among a run's settings it would make each run's differ.
    request_id: str
    #: For a run's `context` and its `configurable`, the entries that its options have masked.
    secrets: dict[str, dict[str, Any]]


class Secret(str):
    """Stays out of a log or an error message that shows the whole config."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(MASK)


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
    configurable = configurable | {k: Secret(v) for k, v in caller.get("headers", {}).items()}
    if user := user_of(caller):
        return {"user_id": user.identity} | configurable | user_settings(user)
    return configurable
