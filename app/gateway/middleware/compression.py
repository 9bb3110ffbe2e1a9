"""Compressing JSON for clients across a network. On loopback it costs more time than it saves."""

import asyncio
import re
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import zstandard
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .loopback import is_direct_and_local

#: What is smaller travels in one packet anyway.
_COMPRESSED_TYPES = ("application/json", "text/javascript", "text/css")
_MIN_BYTES = 1400
_OFF_LOOP_BYTES = 32 * 1024
_REFUSED = re.compile(r"\s*q\s*=\s*0(\.0*)?\s*")

#: Takes a chunk and whether it is the last. What it returns can be decoded at once.
Encoder = Callable[[bytes, bool], bytes]


def _gzip() -> Encoder:
    stream = zlib.compressobj(1, wbits=31)
    return lambda chunk, last: (
        stream.compress(chunk) + stream.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)
    )


def _zstd(length: int) -> Encoder:
    """`length` is that of the whole body, or -1 if it is unknown."""
    # Browsers decode a window of up to 8 MB. It lets each entry of a history refer to the last.
    settings = zstandard.ZstdCompressionParameters.from_level(1, window_log=23, enable_ldm=True)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj(length)
    finish, block = zstandard.COMPRESSOBJ_FLUSH_FINISH, zstandard.COMPRESSOBJ_FLUSH_BLOCK
    return lambda chunk, last: stream.compress(chunk) + stream.flush(finish if last else block)


class Compression:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._workers = ThreadPoolExecutor(2, "deerflow-compress")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in (None, "HEAD") and not is_direct_and_local(scope):
            send = _CompressingSend(send, _accepted(Headers(scope=scope)), self._workers)
        await self._app(scope, receive, send)


def _accepted(headers: Headers) -> set[str]:
    offers = (
        offer.partition(";") for offer in headers.get("accept-encoding", "").lower().split(",")
    )
    return {name.strip() for name, _, weight in offers if not _REFUSED.fullmatch(weight)}


class _CompressingSend:
    """The `send` of one response."""

    def __init__(self, send: Send, accepted: set[str], workers: Executor) -> None:
        self._send, self._accepted, self._workers = send, accepted, workers
        self._encoder: Encoder | None = None
        #: The start and the body so far of a response that must state its compressed length.
        self._start: Message | None = None
        self._chunks: list[bytes] = []

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            return await self._begin(message)
        if self._encoder is None or message["type"] != "http.response.body":
            return await self._send(message)
        self._chunks.append(message.get("body", b""))
        last = not message.get("more_body")
        if self._start and not last:
            return None
        body, self._chunks = b"".join(self._chunks), []
        if len(body) < _OFF_LOOP_BYTES:
            body = self._encoder(body, last)
        else:
            loop = asyncio.get_running_loop()
            body = await loop.run_in_executor(self._workers, self._encoder, body, last)
        if self._start:
            MutableHeaders(scope=self._start)["content-length"] = str(len(body))
            await self._send(self._start)
        return await self._send({**message, "body": body})

    async def _begin(self, start: Message) -> None:
        headers = MutableHeaders(raw=list(start.get("headers", ())))
        length = headers.get("content-length")
        if (
            start["status"] == 200
            and headers.get("content-type", "").startswith(_COMPRESSED_TYPES)
            and "content-encoding" not in headers
            and "etag" not in headers  # it names the bytes as they are
            and (length is None or int(length) >= _MIN_BYTES)
        ):
            headers.add_vary_header("Accept-Encoding")
            # A body that asks not to be buffered is a wait, with heartbeats. It may be open for
            # hours, and gzip keeps far less memory meanwhile.
            if "zstd" in self._accepted and "x-accel-buffering" not in headers:
                headers["content-encoding"], self._encoder = "zstd", _zstd(int(length or -1))
            elif "gzip" in self._accepted:
                headers["content-encoding"], self._encoder = "gzip", _gzip()
            start = {**start, "headers": headers.raw}
        if self._encoder and length:
            self._start = start
        else:
            await self._send(start)
