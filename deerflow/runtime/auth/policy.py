"""A project's `langgraph_sdk.Auth`: loading it, and asking its `on` handlers."""

import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

import structlog
from langgraph_sdk import Auth

from deerflow.config.project import Project
from deerflow.errors import (
    AuthHandlerError,
    ConfigError,
    DeerflowError,
    ForbiddenError,
    RefusedByHandlerError,
    describe,
)
from deerflow.langgraph_private import auth_handlers
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.runtime.auth.users import User, acting_as
from deerflow.runtime.importing import add_import_paths, import_object

logger = structlog.get_logger(__name__)

_USUAL = ("create", "read", "update", "delete", "search")
_ACTIONS = {
    "threads": (*_USUAL, "create_run"),
    "assistants": _USUAL,
    "crons": _USUAL,
    "store": ("put", "get", "search", "delete", "list_namespaces"),
}
#: It needs no handler, since a user then sees only their own.
_USAGE = ("usage", "read")


class Policy:
    def __init__(self, auth: Auth) -> None:
        authenticate, self._handlers = auth_handlers(auth)
        if authenticate is None:
            raise ValueError("it has no @auth.authenticate handler, so every route would be open")
        self.authenticate: Callable[..., Any] = authenticate

    async def ask(
        self, user: User, resource: str, action: str, value: dict[str, Any]
    ) -> MetadataFilter | None:
        """Call the most specific handler, which may change `value`, and return its filter."""
        if (handler := self._handler(resource, action)) is None:
            return None
        seen = user.original if isinstance(user.original, Auth.types.StudioUser) else user
        context = cast(Any, Auth.types.AuthContext)(user.permissions, seen, resource, action)
        name = f"The handler for {resource}.{action}"
        try:
            # Or a handler that looks something up with `get_client()` would call itself.
            with acting_as(None):
                result = await handler(ctx=context, value=value)
        except AssertionError as error:
            raise ForbiddenError(str(error) or "Forbidden") from None
        except Exception as error:  # noqa: BLE001 - whatever it is, the request is refused
            raise refusal_of(error) or AuthHandlerError(report(name, error)) from None
        if result is None or result is True:
            return None
        if result is False:
            raise ForbiddenError(f"Forbidden: you may not do {resource}.{action}")
        try:
            if not isinstance(result, Mapping):
                raise ValueError(f"expected None, a bool or a dict, not a {type(result).__name__}")
            return MetadataFilter.parse(result) if result else None
        except ValueError as error:
            raise AuthHandlerError(f"{name} returned no valid filter: {error}") from None

    def has_own_handler(self, resource: str, action: str) -> bool:
        return (resource, action) in self._handlers or (resource, "*") in self._handlers

    def warnings(self) -> Iterator[str]:
        every = [(resource, action) for resource in _ACTIONS for action in _ACTIONS[resource]]
        if unguarded := [".".join(pair) for pair in every if self._handler(*pair) is None]:
            which = "anything" if len(unguarded) == len(every) else ", ".join(unguarded)
            yield f"auth has no handler for {which}, so every user may do that to everyone's data"
        for key in self._handlers:
            if not any(key in _precedence(*pair) for pair in (*every, _USAGE)):
                yield f"auth has a handler for {'.'.join(key)}, which is never asked"

    def _handler(self, resource: str, action: str) -> Callable[..., Any] | None:
        keys = _precedence(resource, action)
        return next((self._handlers[key] for key in keys if key in self._handlers), None)


def load_policy(project: Project) -> Policy | None:
    """Import `auth.path`. Unlike a graph it must load, or nothing is served."""
    if project.auth is None:
        return None
    add_import_paths(project)
    try:
        auth = import_object(project, project.auth.path)
        if not isinstance(auth, Auth):
            raise TypeError(f"expected a langgraph_sdk.Auth, not a {type(auth).__name__}")
        return Policy(auth)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{project.file}: auth.path: {describe(error)}") from error


def refusal_of(error: Any) -> DeerflowError | None:
    """Translate an `HTTPException`, be it the SDK's or Starlette's."""
    if not any(kind.__name__ == "HTTPException" for kind in type(error).__mro__):
        return None
    if not hasattr(error, "status_code"):  # `http.client` has a class of that name too
        return None
    return RefusedByHandlerError(str(error.detail), error.status_code, error.headers or {})


def report(name: str, error: Exception) -> str:
    """Log where a handler failed, but not the message, which may quote a token."""
    summary = f"{name} raised {type(error).__name__}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    logger.warning(summary, file=place.filename, line=place.lineno)
    return summary


def as_uuid(name: str | None) -> uuid.UUID | str | None:
    """Handlers expect a `UUID`. An id that is none, or is spelt otherwise, stays a string."""
    with suppress(ValueError):
        if name and str(parsed := uuid.UUID(name)) == name:
            return parsed
    return name


def _precedence(resource: str, action: str) -> tuple[tuple[str, str], ...]:
    return (resource, action), (resource, "*"), ("*", action), ("*", "*")
