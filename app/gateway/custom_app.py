"""A project's own application, `http.app`: our routes inside it, and authentication of its own."""

from collections.abc import Sequence
from typing import Any

import structlog
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import ASGIApp, Receive, Scope, Send

from deerflow.config.files import validate
from deerflow.config.http import CorsConfig, HttpConfig
from deerflow.config.project import Project
from deerflow.errors import ConfigError, DeerflowError, describe
from deerflow.runtime.auth.users import acting_as
from deerflow.runtime.importing import import_object

from .auth.key_context import with_key_context
from .auth.middleware import Guard, first_match, guard_of, refuse, user_in
from .auth.rules import Rule, rule_of

logger = structlog.get_logger(__name__)

#: A project's routes come before ours, except for these.
_RESERVED = ("/ok", "/openapi.json", "/docs", "/docs/assets/{name}")


def load_custom_app(project: Project) -> Starlette | None:
    """Import `http.app`. Its middleware may be all that guards the API, so it must load."""
    if (path := project.http.app) is None:
        return None
    try:
        custom = import_object(project, path)
    except (Exception, SystemExit) as error:
        if not isinstance(error, ImportError):
            logger.exception("http.app failed to import", path=path)
        raise ConfigError(f"{project.file}: http.app: {describe(error)}") from None
    if not isinstance(custom, Starlette):
        raise ConfigError(
            f"{project.file}: http.app: expected a Starlette or FastAPI application, "
            f"not a {type(custom).__name__}"
        )
    return custom


def embed(api: FastAPI, custom: Starlette) -> None:
    """Serve `api` from within `custom`, whose middleware then sees every request."""
    reserved = [route for route in api.routes if getattr(route, "path", None) in _RESERVED]
    custom.router.routes.insert(0, Handover(api, reserved))
    custom.router.routes.append(Handover(api, api.routes))
    api.state.custom_app = custom


def cors_of(custom: Starlette) -> CorsConfig | None:
    """Return the settings of the application's own `CORSMiddleware`, if it has one."""
    for middleware in custom.user_middleware:
        kind: object = middleware.cls
        if kind is CORSMiddleware:
            given = {"allow_origins": [], **middleware.kwargs}
            if isinstance(given["allow_origins"], str):
                given["allow_origins"] = given["allow_origins"].split(",")
            return validate(CorsConfig, given, lambda _: "the CORSMiddleware of http.app")
    return None


class Handover(BaseRoute):
    """Hands a request that one of `routes` matches to `api`, with its own state and handlers."""

    def __init__(self, api: FastAPI, routes: Sequence[BaseRoute]) -> None:
        self._api, self._routes = api, routes

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        best = Match.NONE
        for route in self._routes:
            match, _ = route.matches(scope)
            if match is Match.FULL:
                return match, {}
            if match is Match.PARTIAL:
                best = match
        return best, {}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._api(dict(scope), receive, send)

    def url_path_for(self, name: str, /, **path_params: Any) -> Any:
        raise NoMatchFound(name, path_params)


def guard_custom_app(api: FastAPI, custom: Starlette, http: HttpConfig) -> None:
    """The API guards itself, after the project's middleware. This adds what `http` asks for."""
    own_routes, is_first = http.enable_custom_route_auth, http.middleware_order == "auth_first"
    outer = Middleware(_SignIn, api, custom, ours=is_first, theirs=is_first and own_routes)
    custom.user_middleware.insert(0, outer)
    if own_routes:  # also with `auth_first`, as a middleware may have rewritten the path
        custom.user_middleware.append(Middleware(_SignIn, api, custom, ours=False, theirs=True))
    custom.user_middleware.append(Middleware(_ForTenant, api, custom))


class _ForTenant:
    """What a project's route stores is encrypted for the tenant of its request."""

    def __init__(self, app: ASGIApp, api: FastAPI, custom: Starlette) -> None:
        self._app, self._api, self._custom = app, api, custom

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app if scope["type"] == "lifespan" else with_key_context(self._app, self._api)
        if app is not self._app:
            route, _ = first_match(self._custom.router.routes, scope) or (None, {})
            app = (
                self._app if isinstance(route, Handover) else app
            )  # the API has a layer of its own
        await app(scope, receive, send)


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
