"""Which web pages may use the server.

CORS only hides the answer from a page. A form, a `text/plain` post and a WebSocket reach the server
regardless, so a request from a page that is not allowed is refused here.
"""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from deerflow.config.http import CorsConfig

from ..responses import json_response
from .loopback import is_direct_and_local

_LOOPBACK = r"https?://(([a-z0-9-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
_STUDIO = r"https://([a-z0-9-]+\.)?smith\.langchain\.com"
_ORIGIN_OF_URL = re.compile(r"[^/]*//[^/?#]*|")

#: The clients need these to find a run again and to page, whatever else a project exposes.
_EXPOSED = (
    "content-location",
    "location",
    "x-pagination-next",
    "x-pagination-total",
    "x-deerflow-degraded",
    "mcp-session-id",
)
#: The clients send these, whatever else a project allows.
_ALLOWED = ("last-event-id", "mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id")


class BrowserGuard:
    def __init__(self, app: ASGIApp, cors: CorsConfig, allowed_hosts: Sequence[str]) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts
        self._is_own_name = lru_cache(64)(self._check_name)
        self._cors = CORSMiddleware(
            app,
            allow_origins=cors.allow_origins or (),
            allow_origin_regex=(
                cors.allow_origin_regex if cors.names_origins else f"{_LOOPBACK}|{_STUDIO}"
            ),
            allow_methods=[method.upper() for method in cors.allow_methods],
            allow_headers=[*cors.allow_headers, *_ALLOWED],
            allow_credentials=cors.allow_credentials,
            expose_headers=list(dict.fromkeys([*_EXPOSED, *cors.expose_headers])),
            max_age=cors.max_age,
        )
        # Not as an argument, which Starlette has only since 0.51. An older one needs the header.
        self._cors.allow_private_network = True
        self._cors.preflight_headers["Access-Control-Allow-Private-Network"] = "true"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if b"origin" not in headers:
            refusal = self._refusal_without_origin(scope, headers, host)
            app = _refuse(scope, refusal) if refusal else self._app
        elif self._cors.is_allowed_origin(origin := headers[b"origin"].decode("latin-1")):
            app = self._cors
        elif self._is_own_origin(origin, host, headers):
            app = self._app
        elif origin == f"http://{host}":
            app = _refuse(scope, _unknown_host(host))
        else:
            app = _refuse(scope, _unknown_origin(origin))
        await app(scope, receive, send)

    def _is_own_origin(self, origin: str, host: str, headers: Mapping[bytes, bytes]) -> bool:
        if origin.startswith("https://"):
            # A proxy showed the browser a certificate for this name, which rules out rebinding.
            return origin == f"https://{host}" or headers.get(b"sec-fetch-site") == b"same-origin"
        return origin == f"http://{host}" and self._is_own_name(host)

    def _refusal_without_origin(
        self, scope: Scope, headers: Mapping[bytes, bytes], host: str
    ) -> str | None:
        """Pages send no `Origin` when they embed a URL, or when they read from their own site."""
        site, purpose = headers.get(b"sec-fetch-site"), headers.get(b"sec-fetch-dest")
        if site == b"cross-site" and (purpose != b"document" or scope.get("method") != "GET"):
            page = _ORIGIN_OF_URL.match(headers.get(b"referer", b"").decode("latin-1"))
            if not self._cors.is_allowed_origin(origin := (page and page[0]) or "null"):
                return _unknown_origin(origin)
        if self._is_own_name(host):
            return None
        # Any site can point its name at this server's address, but only for plain HTTP. There a
        # browser sends no Sec-Fetch headers, and a page cannot take Accept-Language away.
        may_be_rebound = b"accept-language" in headers and b"sec-fetch-mode" not in headers
        return _unknown_host(host) if may_be_rebound or is_direct_and_local(scope) else None

    def _check_name(self, host: str) -> bool:
        """Whether `host` is allowed, or is a name that no outsider's DNS can answer for."""
        name = re.sub(r":\d*$", "", host)
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            patterns = ("*.localhost", "*.internal", *self._allowed_hosts)
            return (
                "." not in name
                or any(fnmatchcase(name, pattern) for pattern in patterns)
                or f"http://{host}" in self._cors.allow_origins
            )
        return True


def _unknown_origin(origin: str) -> str:
    return (
        f"Origin: pages of {origin} may not use this server. "
        "Allow them with http.cors.allow_origins in langgraph.json."
    )


def _unknown_host(host: str) -> str:
    return f"Host: {host} is not a name of this server. Add it to the setting server.allowed_hosts."


def _refuse(scope: Scope, detail: str) -> ASGIApp:
    if scope["type"] == "websocket":
        return WebSocketClose(1008)  # before the handshake, this is a 403
    return json_response({"detail": detail}, 403)
