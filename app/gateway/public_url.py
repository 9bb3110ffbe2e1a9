"""The URL under which a request's caller reaches this server.

Any caller can send a proxy's headers. So the URL is only for the answer to that same request, which
no cache may keep.
"""

import re
from urllib.parse import quote

from starlette.requests import HTTPConnection

from deerflow.errors import InvalidInputError

_HOST = re.compile(r"(?P<name>[\w.-]+|\[[\da-f:.]+\])(?P<port>:\d{1,5})?", re.ASCII)
_LOOPBACK = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|\[::1\]")
_PARAMETER = re.compile(r'(\w+)="?([^";]*)')


def public_url(request: HTTPConnection) -> str:
    """Return the root of the API. It starts with `//` if only the caller knows the scheme."""

    def first(header: str) -> str:
        """Of several proxies, the first is the one that the caller spoke to."""
        return request.headers.get(header, "").partition(",")[0].strip()

    forwarded = dict(_PARAMETER.findall(first("forwarded").lower()))
    host = (forwarded.get("host") or first("x-forwarded-host") or first("host")).lower()
    if not (parts := _HOST.fullmatch(host)):
        raise InvalidInputError(f"Host: expected a name such as agents.example.com, not {host!r}")
    port = first("x-forwarded-port")
    if not parts["port"] and re.fullmatch(r"[0-9]{1,5}", port) and port not in ("80", "443"):
        host += f":{port}"
    scheme = forwarded.get("proto") or first("x-forwarded-proto").lower()
    if scheme not in ("http", "https"):
        # A page on https may use http://localhost. Any other server, it must reach by https.
        scheme = "http" if _LOOPBACK.fullmatch(parts["name"]) else ""
    prefix = quote(first("x-forwarded-prefix").strip("/").encode("latin-1"), safe="/%")
    path = (f"/{prefix}" if prefix else "") + request.scope.get("root_path", "")
    return f"{scheme}://{host}{path}".removeprefix(":")
