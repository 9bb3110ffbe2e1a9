"""One JSON-RPC request. The library parses and renders it, within our limits and responses."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import InvalidRequestError, JSONParseError
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes.common import ServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils.constants import VERSION_HEADER
from a2a.utils.errors import ContentTypeNotSupportedError
from fastapi import Request, Response

from deerflow import jsonio
from deerflow.errors import DeerflowError, InvalidInputError, TooLargeError
from deerflow.persistence.assistants import Assistant
from deerflow.runtime.model import RunError

from ..auth.rules import UNTIL_REFUSED_KEY
from ..bodies import read_json
from ..errors import error_response, status_of
from ..responses import json_response
from ..services import runtime_of
from ..sse import EVENT_STREAM, LiveResponse, heartbeat
from .handler import Handler

#: The statuses that clients and proxies act on. Any other error comes with 200, as is usual.
_KEPT_STATUSES = (401, 403, 409, 413, 429, 503)

# They log a traceback for each malformed request. `Handler` logs what is our fault.
for _name in ("a2a.server.routes.jsonrpc_dispatcher", "a2a.compat.v0_3.jsonrpc_adapter"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class _Call(Request, ServerCallContextBuilder):
    """A request whose body has been read, and which names its version of the protocol."""

    def __init__(self, request: Request, document: Any) -> None:
        super().__init__(request.scope)
        self._document = document
        fields = document if isinstance(document, dict) else {}
        self.id = fields.get("id") if type(fields.get("id")) in (str, int) else None
        #: The names of the methods tell the versions apart, for a client that names none.
        self.version = "0.3" if "/" in str(fields.get("method")) else "1.0"

    async def json(self) -> Any:
        return self._document

    def build(self, request: Request) -> ServerCallContext:
        named = self.headers.get(VERSION_HEADER) or self.query_params.get(VERSION_HEADER)
        return ServerCallContext(state={"headers": {VERSION_HEADER: named or self.version}})

    def failure(self, error: RunError) -> bytes:
        refusal = InvalidRequestError(message=error["message"])
        return jsonio.dumps(build_error_response(self.id, refusal))


async def answer(request: Request, assistant: Assistant) -> Response:
    try:
        call = _Call(request, await read_json(request))
    except InvalidInputError as error:
        return _with_status(json_response(_unreadable(request, error)), error)
    handler = Handler(request, assistant, call.version)
    dispatcher = JsonRpcDispatcher(handler, call, enable_v0_3_compat=True)
    with ExitStack() as stack:
        stack.enter_context(handler.resources)
        answering = asyncio.create_task(dispatcher.handle_requests(call))
        waiting = asyncio.create_task(handler.is_waiting.wait())
        stack.callback(answering.cancel)
        stack.callback(waiting.cancel)
        await asyncio.wait([answering, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():  # newlines fill the wait, and a client that leaves ends it
            return _live(call, _body_of(answering), "application/json", stack.pop_all())
        response = answering.result()
        if (events := getattr(response, "body_iterator", None)) is None:
            return _with_status(response, handler.refusal)
        first = await anext(events)
        if handler.refusal and status_of(handler.refusal) in _KEPT_STATUSES:
            return _with_status(json_response(jsonio.loads(first["data"])), handler.refusal)
        return _live(call, _frames(call, first, events), EVENT_STREAM, stack.pop_all())


def _unreadable(request: Request, error: InvalidInputError) -> dict[str, Any]:
    if isinstance(error, TooLargeError):
        return build_error_response(None, InvalidRequestError(message=str(error)))
    if "json" not in request.headers.get("content-type", "json"):
        return build_error_response(None, ContentTypeNotSupportedError(f"Send JSON. {error}"))
    return build_error_response(None, JSONParseError(message=str(error)))


def _with_status(response: Response, error: DeerflowError | None) -> Response:
    plain = error_response(error) if error else None
    if plain is None or plain.status_code not in _KEPT_STATUSES:
        return response
    headers = {name: value for name, value in plain.headers.items() if name != "content-length"}
    return Response(response.body, plain.status_code, headers)


def _live(
    call: _Call, chunks: AsyncGenerator[bytes, None], media_type: str, resources: ExitStack
) -> LiveResponse:
    """A client that leaves does not take its task with it."""
    frame = b"event: error\r\ndata: %b\r\n\r\n" if media_type == EVENT_STREAM else b"%b"
    response = LiveResponse(
        chunks,
        lambda _: resources.close(),
        media_type,
        refusal=lambda error: frame % call.failure(error),
        heartbeat=heartbeat(runtime_of(call)),
    )
    response.until_refused = call.scope.get(UNTIL_REFUSED_KEY)
    return response


async def _body_of(answering: asyncio.Task[Response]) -> AsyncGenerator[bytes, None]:
    yield bytes((await answering).body)


async def _frames(
    call: _Call, first: dict[str, str], rest: AsyncIterator[dict[str, str]]
) -> AsyncGenerator[bytes, None]:
    event: dict[str, str] | None = first
    while event is not None:
        data = event["data"].encode()
        if call.version == "0.3" and b'"input-required"' in data:
            data = _marked_final(data)
        name = b"event: error\r\n" if event.get("event") == "error" else b""
        yield b"%bdata: %b\r\n\r\n" % (name, data)
        event = await anext(rest, None)


def _marked_final(data: bytes) -> bytes:
    """In 0.3 the last event of a stream says so. The library marks only a task that has ended."""
    match document := jsonio.loads(data):
        case {"result": {"kind": "status-update", "status": {"state": "input-required"}} as update}:
            update["final"] = True
    return jsonio.dumps(document)
