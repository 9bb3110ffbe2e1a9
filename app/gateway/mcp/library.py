"""The `mcp` library's transport, and all that differs between its major versions.

It checks every message, and answers those that take no time. A tool call that it has accepted is
answered by `streaming.py`: the library's own streams keep their state in memory, and know neither
of a drain nor of credentials that run out.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from deerflow import __version__, jsonio

Json = dict[str, Any]
Handler = Callable[[], Awaitable[Any]]

_IS_1X = hasattr(Server, "list_tools")
_IDENTITY = {"name": "deerflow-threads", "version": __version__}
#: The library gets JSON and answers with JSON, and has no sessions.
_OWN_HEADERS = (b"accept", b"content-length", b"content-type", b"mcp-session-id")
_AS_JSON = [(b"accept", b"application/json, text/event-stream")]
_AS_JSON += [(b"content-type", b"application/json")]


def has_handshake(version: str) -> bool:
    """Whether a revision of the protocol, which the library has accepted, begins with one."""
    return _IS_1X or version in types.version.HANDSHAKE_PROTOCOL_VERSIONS


def call_result(result: Json, version: str) -> Json:
    """Return the result of a `tools/call`, checked, in the form of a revision of the protocol."""
    if "content" in result:  # below, a malformed one would pass for a request for input
        checked = types.CallToolResult.model_validate(result)
        if _IS_1X:
            return checked.model_dump(mode="json", by_alias=True, exclude_none=True)
    if not has_handshake(version):
        stamp = {types.SERVER_INFO_META_KEY: _IDENTITY}
        result = {"resultType": "complete", "_meta": stamp} | result
    return types.methods.serialize_server_result("tools/call", version, result)


async def exchange(
    request: Request, message: Any, *, list_tools: Handler, call_tool: Handler
) -> Response:
    """Return the library's answer to one message. A handler may return `ErrorData`."""
    headers = [pair for pair in request.scope["headers"] if pair[0] not in _OWN_HEADERS]
    unread: list[Message] = [{"type": "http.request", "body": jsonio.dumps(message)}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    async def send(part: Message) -> None:
        sent.append(part)

    server = _server(list_tools, call_tool)
    manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
    async with manager.run():
        scope = {**request.scope, "headers": [*headers, *_AS_JSON]}
        await manager.handle_request(scope, receive, send)
    body = b"".join(part.get("body", b"") for part in sent)
    return Response(body, sent[0]["status"], media_type="application/json" if body else None)


def _server(list_tools: Handler, call_tool: Handler) -> Server[Any]:
    if not _IS_1X:
        return Server(
            _IDENTITY["name"],
            version=__version__,
            on_list_tools=lambda *_: list_tools(),
            on_call_tool=lambda *_: call_tool(),
        )
    server: Any = Server(_IDENTITY["name"], version=__version__)
    server.request_handlers[types.ListToolsRequest] = lambda _: list_tools()
    server.request_handlers[types.CallToolRequest] = lambda _: call_tool()
    return server  # type: ignore[no-any-return]
