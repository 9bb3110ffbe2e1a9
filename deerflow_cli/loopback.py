"""Serving `get_client()` without a URL, with which a project's code calls its own server."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import httpx
import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deerflow.langgraph_private import offer_to_sdk
from deerflow.persistence.encryption.keys import INHERITED_KEY, current_context
from deerflow.runtime.auth.users import IN_PROCESS_KEY, current_user, is_in_process

logger = structlog.get_logger(__name__)

T = TypeVar("T")

#: How many chunks of a response may wait for their reader.
_BUFFERED_CHUNKS = 16


class Loopback:
    """The server's application as its own process sees it: without a prefix, and from the start."""

    def __init__(self, loop: asyncio.AbstractEventLoop, prefix: str) -> None:
        self._loop, self._prefix = loop, prefix
        self._target: asyncio.Future[tuple[ASGIApp, dict[str, Any]]] = loop.create_future()
        #: Done once a request has come. It waits until `open` is called.
        self.wanted: asyncio.Future[None] = loop.create_future()

    def offer_to_sdk(self) -> None:
        offer_to_sdk(self, _Transport(self, self._loop))

    def open(self, app: ASGIApp, state: dict[str, Any]) -> None:
        self._target.set_result((app, state))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.wanted.done():
            self.wanted.set_result(None)
        app, state = await asyncio.shield(self._target)
        inner = {"path": self._prefix + scope["path"], "root_path": "", "state": {**state}}
        await app({**scope, **inner}, receive, send)


class _Transport(httpx.AsyncBaseTransport):
    """Calls `app` on its loop, from any other. Unlike httpx's own, it hands on each chunk live."""

    def __init__(self, app: ASGIApp, loop: asyncio.AbstractEventLoop) -> None:
        self._app, self._loop = app, loop
        self._serving: set[Future[None]] = set()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if not self._loop.is_running():
            raise RuntimeError("get_client() cannot reach the server while it imports the project")
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": request.url.scheme,
            "path": request.url.path,
            "raw_path": request.url.raw_path.partition(b"?")[0],
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            "server": (request.url.host, request.url.port),
            "client": ("127.0.0.1", 0),
            IN_PROCESS_KEY: current_user.get(),
            INHERITED_KEY: current_context.get(),
        }
        exchange = _Exchange(self._loop, await request.aread())
        self._serving.add(serving := _submit(exchange.serve(self._app, scope), self._loop))
        serving.add_done_callback(self._serving.discard)
        try:
            start = await exchange.next_message()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx.Response(start["status"], headers=start.get("headers", []), stream=exchange)


class _Exchange(httpx.AsyncByteStream):
    """One request and its response. Closing it is a client's disconnect."""

    def __init__(self, loop: asyncio.AbstractEventLoop, body: bytes) -> None:
        self._loop = loop
        self._unread = [body]
        #: What the application has sent, and None once it has returned.
        self._sent: asyncio.Queue[Message | None] = asyncio.Queue(_BUFFERED_CHUNKS)
        self._closed = asyncio.Event()

    async def serve(self, app: ASGIApp, scope: Scope) -> None:
        is_in_process.set(True)
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            logger.exception("request from within the server failed", path=scope["path"])
        await self._send(None)

    async def next_message(self) -> Message:
        message = await asyncio.wrap_future(_submit(self._sent.get(), self._loop))
        if message is None:
            raise httpx.RemoteProtocolError("The server has not finished its response")
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        has_more = True
        while has_more:
            message = await self.next_message()
            has_more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        with suppress(RuntimeError):  # the server's loop has been closed
            self._loop.call_soon_threadsafe(self._disconnect)

    async def _receive(self) -> Message:
        if self._unread:
            return {"type": "http.request", "body": self._unread.pop()}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message | None) -> None:
        if not self._closed.is_set():
            await self._sent.put(message)

    def _disconnect(self) -> None:
        self._closed.set()
        while not self._sent.empty():  # frees a sender that waits for room
            self._sent.get_nowait()


def _submit(call: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> Future[T]:
    """In an empty context: a run that a node starts must not inherit that node's config."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, call, loop)
