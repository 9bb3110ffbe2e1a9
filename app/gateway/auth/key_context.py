"""The layer that says for which tenant a request's writes are encrypted.

Only a server whose project has encryption handlers has it.
"""

import base64
from functools import partial
from typing import Any, NoReturn

import structlog
from fastapi import FastAPI
from starlette.authentication import UnauthenticatedUser
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from deerflow import jsonio
from deerflow.errors import InvalidInputError, KeyUnavailableError, describe
from deerflow.langgraph_private import encryption_context
from deerflow.persistence.encryption.keys import INHERITED_KEY, ContextSource, key_context
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.policy import refusal_of

from .middleware import refuse, user_in

logger = structlog.get_logger(__name__)

_HEADER = "X-Encryption-Context"


def install_key_context(api: FastAPI, runtime: Runtime) -> None:
    """It goes inside the guard, which finds the user."""
    if (ring := runtime.database.ring) and ring.keys.has_handlers:
        api.user_middleware.append(Middleware(_KeyContext, ring.keys.handlers.context))


def with_key_context(app: ASGIApp, api: FastAPI) -> ASGIApp:
    """Return `app`, which is not part of `api`, inside the layer if `api` has that."""
    runtime: Runtime | None = getattr(api.state, "runtime", None)
    if runtime and (ring := runtime.database.ring) and ring.keys.has_handlers:
        return _KeyContext(app, ring.keys.handlers.context)
    return app


class _KeyContext:
    def __init__(self, app: ASGIApp, handler: Any) -> None:
        self._app, self._handler = app, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            context = await self._context_of(scope)
        except InvalidInputError as error:
            return await refuse(error, scope, receive, send)
        with key_context(context):
            return await self._app(scope, receive, send)

    async def _context_of(self, scope: Scope) -> ContextSource:
        headers = Headers(scope=scope)
        inherited: ContextSource | None = scope.get(INHERITED_KEY)
        if inherited is not None and _HEADER not in headers and "authorization" not in headers:
            return inherited
        given = _parsed(headers[_HEADER]) if headers.get(_HEADER) else {}
        if self._handler is None:
            return given
        try:
            user = user_in(scope) or UnauthenticatedUser()
            found = await self._handler(user, encryption_context(given))
            if not isinstance(found, dict):
                raise TypeError(f"it must return a dict, not {type(found).__name__}")
            context: dict[str, Any] = jsonio.loads(jsonio.dumps(found))
            return context
        except Exception as error:  # noqa: BLE001 - a request that makes nothing needs no context
            return partial(_fail, error)


def _parsed(header: str) -> dict[str, Any]:
    try:
        if isinstance(given := jsonio.loads(base64.b64decode(header, validate=True)), dict):
            return given
    except ValueError:
        pass
    raise InvalidInputError(f"{_HEADER}: expected a JSON object, encoded as base64")


def _fail(error: Exception, _: object) -> NoReturn:
    if refusal := refusal_of(error):
        raise refusal
    logger.error("encryption context handler failed", cause=describe(error))
    raise KeyUnavailableError(
        "There is no key to encrypt this with: the project's encryption context handler raised "
        f"{type(error).__name__}"
    )
