"""Responses of JSON."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Response
from starlette.responses import StreamingResponse

from deerflow import jsonio
from deerflow.pacing import Pacer
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor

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
