"""The layer that authenticates each request, and applies its route's rule.

It stands before the router, so it covers routes of every kind, and those that are yet to come.
A server without authentication does not have it.
"""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import structlog
from fastapi import FastAPI
from starlette.authentication import AuthCredentials
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deerflow.config.app_config import get_app_config
from deerflow.errors import (
    DeerflowError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    TooLargeError,
    UnauthenticatedError,
)
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.auth.users import IN_PROCESS_KEY, User, acting_as
from deerflow.runtime.ids import check_id
from deerflow.runtime.permissions.access import Access, Authorizer

from ..errors import error_response, status_of
from .credentials import Authenticator, ProjectHandler, authenticator_of
from .rules import ACCESS_KEY, UNTIL_REFUSED_KEY, Rule, flat_routes, rule_of

logger = structlog.get_logger(__name__)

_USER_KEY = "deerflow.user"


class Guard:
    def __init__(self, api: FastAPI, authenticate: Authenticator, authorizer: Authorizer | None):
        self._routes = list(flat_routes(api.routes))
        self._authenticate = authenticate
        self._authorizer = authorizer

    def find(self, scope: Scope) -> tuple[Any, dict[str, Any]]:
        """Return the endpoint that the router will pick, if any, and its path's parameters."""
        for path in dict.fromkeys([scope["path"], scope["path"].rstrip("/")]):
            if found := first_match(self._routes, {**scope, "path": path}):
                return found[1].get("endpoint"), found[1].get("path_params", {})
        return None, {}

    async def sign_in(self, scope: Scope, receive: Receive, params: dict[str, Any]) -> Receive:
        """Put the user in `scope`, unless a layer further out has. Returns what gives the body."""
        if _USER_KEY in scope:
            return receive
        body = _Rewindable(receive if scope["type"] == "http" else _no_body)
        request = Request(
            {"method": "GET", **scope, "type": "http", "path_params": params}, body.read
        )
        if IN_PROCESS_KEY in scope and "authorization" not in request.headers:
            user: User | None = scope[IN_PROCESS_KEY]
        else:
            user = await self._authenticate(request)
            if user and isinstance(handler := self._authenticate, ProjectHandler):
                asked = request.scope, body.read_so_far()
                scope[UNTIL_REFUSED_KEY] = partial(_until_refused, handler, user, *asked)
        scope[_USER_KEY] = user
        if user:
            scope["user"], scope["auth"] = user, AuthCredentials(user.permissions)
        return body.rewound() if scope["type"] == "http" else receive

    async def sign_in_again(self, socket: HTTPConnection) -> None:
        """Refuse a WebSocket's further commands once its credentials have run out."""
        scope = {key: value for key, value in socket.scope.items() if key != _USER_KEY}
        await self.sign_in(scope, _no_body, socket.path_params)
        socket.scope[ACCESS_KEY] = self._access(scope)

    async def admit(self, scope: Scope, receive: Receive) -> Receive:
        endpoint, params = self.find(scope)
        if (rule := rule_of(endpoint)) is Rule.PUBLIC:
            return receive
        receive = await self.sign_in(scope, receive, params)
        access = scope[ACCESS_KEY] = self._access(scope)
        if access and endpoint:
            try:
                await _apply(rule, access, scope, params)
            except NotFoundError:
                _require_valid(params["thread_id"])
                raise
        return receive

    def _access(self, scope: Scope) -> Access | None:
        return self._authorizer.access(scope[_USER_KEY]) if self._authorizer else None


def install_guard(api: FastAPI, runtime: Runtime, authenticate: Authenticator | None) -> None:
    if authenticate := authenticate or authenticator_of(runtime):
        api.state.guard = Guard(api, authenticate, runtime.authorizer)
        # Innermost, so that a refusal is logged and counted like any other answer.
        api.user_middleware.append(Middleware(_Guarded, api.state.guard))


def guard_of(api: FastAPI) -> Guard | None:
    return getattr(api.state, "guard", None)


def user_in(scope: Scope) -> User | None:
    return scope.get(_USER_KEY)


def first_match(routes: Iterable[Any], scope: Scope) -> tuple[Any, Scope] | None:
    for route in routes:
        match, child = route.matches(scope)
        if match is Match.FULL:
            return route, child
    return None


async def refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer with the error. A WebSocket gets the same response instead of its handshake."""
    if isinstance(error, ClientDisconnect):
        return
    if status_of(error) >= 500:
        logger.error("request failed", path=scope["path"], cause=error)
    response = error_response(error)
    if scope["type"] == "websocket":  # some versions of uvicorn would send the length twice
        del response.headers["content-length"]
    await response(scope, receive, send)


class _Guarded:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            receive = await self._guard.admit(scope, receive)
        except (DeerflowError, ClientDisconnect) as error:
            return await refuse(error, scope, receive, send)
        with acting_as(user_in(scope)):
            return await self._app(scope, receive, send)


async def _until_refused(
    handler: ProjectHandler, user: User, scope: Scope, body: Sequence[Message]
) -> DeerflowError:
    """Ask the project about a stream's request again and again, and return the first refusal."""
    while True:
        await asyncio.sleep(handler.recheck_seconds)
        request = Request(scope, _Rewindable(_no_body, body).rewound())
        try:
            if (await handler(request, handler.recheck_seconds)).identity != user.identity:
                return UnauthenticatedError("The credentials are now those of another user")
        except DeerflowError as error:
            if status_of(error) in (401, 403):  # and not an outage of whatever the handler asks
                return error


async def _apply(rule: Rule | None, access: Access, scope: Scope, params: dict[str, Any]) -> None:
    if rule in (Rule.SIGNED_IN, Rule.CHECKS_ITSELF):
        return
    if "thread_id" not in params:
        raise ForbiddenError("This route does not say who may call it, so nobody may")
    thread_id, method = params["thread_id"], scope.get("method", "GET")
    run = {"run_id": as_uuid(params["run_id"])} if "run_id" in params else {}
    if rule or method in ("GET", "HEAD"):
        await access.thread(thread_id, "read", may_be_new=rule is Rule.AWAITS_THREAD, **run)
    elif method == "DELETE":
        await access.thread(thread_id, "delete", may_be_new=False, **run)
    else:
        await access.thread(thread_id, "update", metadata={})


def _require_valid(thread_id: str) -> None:
    """Give the answer that the route would, as no thread can have a malformed id."""
    try:
        check_id(thread_id)
    except ValueError as error:
        raise InvalidInputError(f"thread_id: {error}") from None


class _Rewindable:
    """Lets `authenticate` read a body, within the limit, that the route will read again."""

    def __init__(self, receive: Receive, messages: Iterable[Message] = ()) -> None:
        self._receive = receive
        self._messages = deque(messages)
        self._size = 0

    async def read(self) -> Message:
        message, limit = await self._receive(), get_app_config().server.max_body_bytes
        self._size += len(message.get("body", b""))
        if self._size > limit:
            raise TooLargeError(f"The body is larger than the limit of {limit:,} bytes")
        self._messages.append(message)
        return message

    def read_so_far(self) -> list[Message]:
        return [*self._messages]

    def rewound(self) -> Receive:
        async def receive() -> Message:
            return self._messages.popleft() if self._messages else await self._receive()

        return receive if self._messages else self._receive


async def _no_body() -> Message:
    return {"type": "http.request", "body": b""}
