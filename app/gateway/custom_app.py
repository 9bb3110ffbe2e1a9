"""A project's own application, `http.app`, with our routes inside it."""

from collections.abc import Sequence
from typing import Any

import structlog
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Receive, Scope, Send

from deerflow.config.files import validate
from deerflow.config.http import CorsConfig
from deerflow.config.project import Project
from deerflow.errors import ConfigError, describe
from deerflow.runtime.importing import import_object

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
