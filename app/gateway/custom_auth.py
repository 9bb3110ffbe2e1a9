"""Authentication within a project's own application: of its routes, and before its middleware."""

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from app.gateway.access import Rule, rule_of
from app.gateway.custom_app import Handover
from app.gateway.guard import Guard, first_match, guard_of, refuse, user_in
from deerflow.config.http import HttpConfig
from deerflow.errors import DeerflowError
from deerflow.runtime.auth.users import acting_as


def guard_custom_app(api: FastAPI, custom: Starlette, http: HttpConfig) -> None:
    """The API guards itself, after the project's middleware. This adds what `http` asks for."""
    own_routes, is_first = http.enable_custom_route_auth, http.middleware_order == "auth_first"
    outer = Middleware(_SignIn, api, custom, ours=is_first, theirs=is_first and own_routes)
    custom.user_middleware.insert(0, outer)
    if own_routes:  # also with `auth_first`, as a middleware may have rewritten the path
        custom.user_middleware.append(Middleware(_SignIn, api, custom, ours=False, theirs=True))


class _SignIn:
    """Authenticates the requests for `ours`, the API's closed routes, and for `theirs`."""

    def __init__(
        self, app: ASGIApp, api: FastAPI, custom: Starlette, *, ours: bool, theirs: bool
    ) -> None:
        self._app, self._api, self._custom = app, api, custom
        self._ours, self._theirs = ours, theirs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (guard := guard_of(self._api)):
            return await self._app(scope, receive, send)
        try:
            if self._ours or self._theirs:
                receive = await self._sign_in(guard, scope, receive)
        except (DeerflowError, ClientDisconnect) as error:
            return await refuse(error, scope, receive, send)
        # Even if that is nobody: a connection's context may outlast the request that set it.
        with acting_as(user_in(scope)):
            return await self._app(scope, receive, send)

    async def _sign_in(self, guard: Guard, scope: Scope, receive: Receive) -> Receive:
        route, child = first_match(self._custom.router.routes, scope) or (None, {})
        if isinstance(route, Handover):
            endpoint, params = guard.find(scope)
            is_closed = self._ours and rule_of(endpoint) is not Rule.PUBLIC
        else:
            is_closed, params = self._theirs, child.get("path_params", {})
        return await guard.sign_in(scope, receive, params) if is_closed else receive
