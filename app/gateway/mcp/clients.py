"""What a request says about its client.

A client with a handshake names its capabilities only once. So they are a part of its session's id,
which it sends with every request, and the server remembers nothing.
"""

import secrets
from dataclasses import dataclass
from typing import Any, Self

from mcp.types import DEFAULT_NEGOTIATED_VERSION
from starlette.requests import Request

from deerflow.runtime.runs.store.aliases import Alias

from ..auth.rules import user_of_request
from ..sse import EVENT_STREAM
from .library import Json, has_handshake

SESSION_HEADER = "mcp-session-id"
_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
_WITH_FORMS = ".forms"
#: Clients of earlier revisions do not come back to a stream, and fail on an event without data.
_RESUMES_SINCE = "2025-11-25"


@dataclass(frozen=True, slots=True)
class Client:
    user: str | None
    version: str
    session: str | None
    #: Whether it reads an event stream, and not only JSON.
    streams: bool
    #: Whether it can show a form to its user.
    elicits: bool

    @classmethod
    def of(cls, request: Request, meta: Json | None = None) -> Self:
        headers, user = request.headers, user_of_request(request)
        version = headers.get("mcp-protocol-version", DEFAULT_NEGOTIATED_VERSION)
        streams = EVENT_STREAM in headers.get("accept", "").lower()
        if has_handshake(version):
            session = headers.get(SESSION_HEADER) or None
            elicits = streams and (session or "").endswith(_WITH_FORMS)
        else:
            session, elicits = None, _has_forms((meta or {}).get(_CAPABILITIES_KEY))
        return cls(user.identity if user else None, version, session, streams, elicits)

    @property
    def resumes(self) -> bool:
        """Whether it comes back with `Last-Event-ID` when a stream breaks."""
        return self.streams and self.session is not None and self.version >= _RESUMES_SINCE

    def alias(self, request_id: str | int) -> Alias | None:
        """Without a session, a request's id is not the client's alone."""
        return Alias.of("mcp", self.user, self.session, request_id) if self.session else None


def new_session(capabilities: Any) -> str:
    return secrets.token_hex(16) + (_WITH_FORMS if _has_forms(capabilities) else "")


def _has_forms(capabilities: Any) -> bool:
    match capabilities:
        case {"elicitation": dict(modes)}:
            return "form" in modes or "url" not in modes
    return False
