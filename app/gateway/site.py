"""What the server listens with: the API or a project's application, and the layers around it."""

import os

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from deerflow.config.agent_server import cors_with_variables
from deerflow.config.http import CorsConfig, HttpConfig
from deerflow.config.server import ServerConfig

from .custom_app import cors_of, embed, guard_custom_app
from .middleware.browser import BrowserGuard
from .middleware.compression import Compression
from .responses import json_response
from .routers import operations


def create_site(
    api: FastAPI, custom: Starlette | None, http: HttpConfig, server: ServerConfig
) -> ASGIApp:
    if custom:
        embed(api, custom)
        guard_custom_app(api, custom, http)
    site: ASGIApp = custom or api
    if http.mount_prefix:
        site = _Prefixed(site, http.mount_prefix, api)
    hosts = [server.host.lower(), *server.allowed_hosts]
    return BrowserGuard(Compression(site), _cors(http.cors, custom), hosts)


def _cors(given: CorsConfig, custom: Starlette | None) -> CorsConfig:
    """Take the origins from the first place that names any."""
    cors = cors_with_variables(given, os.environ)
    return cors if cors.names_origins or custom is None else cors_of(custom) or cors


class _Prefixed:
    """Serves `app` under `prefix`. Probes find their routes at the root too."""

    def __init__(self, app: ASGIApp, prefix: str, api: ASGIApp) -> None:
        self._app, self._prefix, self._api = app, prefix, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, prefix = scope["path"], self._prefix
        app: ASGIApp
        if path.startswith(f"{prefix}/"):
            app, scope = self._app, {**scope, "root_path": prefix}
        elif scope["type"] == "websocket":
            app = WebSocketClose()
        elif path in operations.PATHS:
            app = self._api
        elif path == prefix:
            app = RedirectResponse(f"{prefix.rpartition('/')[2]}/")
        else:
            app = json_response({"detail": f"Not Found: every route is under {prefix}"}, 404)
        await app(scope, receive, send)
