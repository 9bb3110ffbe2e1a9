"""Responses: JSON at once, and those that stay open."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deerflow import jsonio
from deerflow.pacing import Pacer
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor

HEARTBEAT = b": heartbeat\r\n\r\n"
EVENT_STREAM = "text/event-stream"
DEGRADED = {"X-Deerflow-Degraded": "true"}
#: A longer array has no `Content-Length`, and goes out in chunks.
_WHOLE_ARRAY_BYTES = 2 * 2**20
_ARRAY_CHUNK_BYTES = 2**18


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(jsonio.dumps(content), status, headers, "application/json")


def read_response(content: Any, accessor: CheckpointStateAccessor) -> Response:
    """Answer with state, and say so if it was read without its graph."""
    headers = DEGRADED if accessor.has_degraded else {}
    if isinstance(content, list):
        return _array_response(content, headers)
    return json_response(content, headers=headers)


def page_response(content: list[Any], offset: int, *, more: bool, total: int | None) -> Response:
    headers = {"X-Pagination-Next": str(offset + len(content))} if more else {}
    if total is not None:
        headers["X-Pagination-Total"] = str(total)
    return _array_response(content, headers)


def _array_response(rows: list[Any], headers: Mapping[str, str]) -> Response:
    """A page of long threads is too large to join and send in one turn of the event loop."""
    remaining = iter(rows)

    def next_chunk(separator: bytes, limit: int) -> tuple[bytes, bool]:
        parts: list[bytes] = []
        for row in remaining:
            parts += separator, jsonio.dumps(row)
            separator, limit = b",", limit - len(parts[-1])
            if limit < 0:
                return b"".join(parts), True
        return b"".join([*parts, b"[]" if separator == b"[" else b"]"]), False

    async def chunks(chunk: bytes, more: bool) -> AsyncIterator[bytes]:
        pacer = Pacer()
        yield chunk
        while more:
            await pacer.pause()
            chunk, more = next_chunk(b",", _ARRAY_CHUNK_BYTES)
            yield chunk

    first, more = next_chunk(b"[", _WHOLE_ARRAY_BYTES)
    if not more:
        return Response(first, 200, headers, "application/json")
    return StreamingResponse(chunks(first, more), 200, headers, "application/json")


def sse_frame(name: str, data: bytes, event_id: int | None = None) -> bytes:
    if not name.isprintable():  # a node's name is part of its events' names
        name = " ".join(name.splitlines())
    end = b"\r\nid: %d\r\n\r\n" % event_id if event_id else b"\r\n\r\n"
    return b"".join([b"event: ", name.encode(errors="replace"), b"\r\ndata: ", data, end])


class ResponseAbandonedError(Exception):
    """Raised by the chunks of a `LiveResponse` to close its connection without an ending."""


class LiveResponse(Response):
    """Sends each chunk as it comes. `on_close` is always called, and told if the client left."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        on_close: Callable[[bool], None],
        media_type: str = EVENT_STREAM,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(
            {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})}
        )
        self._chunks = chunks
        self.on_close = [on_close]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, left = asyncio.current_task(), False

        async def watch() -> None:
            nonlocal left
            while (await receive())["type"] != "http.disconnect":
                pass
            left = True
            if sending:
                sending.cancel()

        watcher = asyncio.create_task(watch())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            watcher.cancel()
            await send({"type": "http.response.body", "body": b""})
        except ResponseAbandonedError:
            pass
        except asyncio.CancelledError:
            if not (left and sending and sending.uncancel() == 0):
                raise
        finally:
            watcher.cancel()
            for close in self.on_close:
                close(left)
