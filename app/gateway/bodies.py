"""Reading JSON from a client, within the limits.

Parsed JSON takes up to 30 times the memory of its text. So a body is measured as it arrives,
and parsed only once it is known to fit.
"""

import json
from decimal import Decimal
from itertools import accumulate
from typing import Any

from starlette.requests import Request

from deerflow import jsonio
from deerflow.config.app_config import get_app_config
from deerflow.config.files import Key, dotted
from deerflow.config.server import ServerConfig
from deerflow.errors import InvalidInputError, TooLargeError

_SLICE_BYTES = 256 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
#: An opening bracket becomes 1, and a closing one -1 as a signed byte.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19


class _Gauge:
    """Follows the size, the depth and the number of values of JSON that comes in pieces."""

    def __init__(self, limits: ServerConfig) -> None:
        self._limits = limits
        self._bytes = self._values = self._depth = self._in_string = 0
        self._open_escape = b""

    def expect(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            raise TooLargeError(
                f"The body is larger than the limit of {limit:,} bytes (server.max_body_bytes)"
            )

    def feed(self, piece: bytes) -> None:
        self._bytes += len(piece)
        self.expect(self._bytes)
        marks = self._structure(piece)
        steps = marks.translate(_STEPS, b",")
        self._values += len(marks) - steps.count(b"\xff")
        if self._values > (limit := self._limits.max_json_values):
            raise TooLargeError(f"The body has more than {limit:,} values (server.max_json_values)")
        depths = list(accumulate(memoryview(steps).cast("b"), initial=self._depth))
        if max(depths) > (limit := self._limits.max_json_depth):
            raise InvalidInputError(
                f"The body is nested deeper than {limit} levels (server.max_json_depth)"
            )
        self._depth = depths[-1]
        if self._depth < 0:
            raise InvalidInputError("Invalid JSON: a bracket is closed that was never opened")

    def checked(self, document: Any) -> Any:
        """Hold the `metadata` of a request, a batch or a command to its own limit."""
        if self._values > (limit := self._limits.max_metadata_values):
            for part in document if isinstance(document, list) else [document]:
                match part:
                    case {"metadata": metadata} | {"params": {"metadata": metadata}}:
                        if _count(metadata) > limit:
                            raise TooLargeError(
                                f"metadata: has more than {limit:,} values "
                                "(server.max_metadata_values)"
                            )
        return document

    def _structure(self, piece: bytes) -> bytes:
        """Return the brackets and commas of `piece` that are outside strings."""
        piece = self._open_escape + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= (len(parts) - 1) % 2
        return outside


async def read_json(request: Request) -> Any:
    """Read a request's body. An empty one is an empty object."""
    gauge = _Gauge(get_app_config().server)
    gauge.expect(int(request.headers.get("content-length") or 0))
    pieces = []
    async for piece in request.stream():
        if piece:
            gauge.feed(piece)
            pieces.append(piece)
    body = b"".join(pieces)
    pieces.clear()
    return gauge.checked(_parse(body))


def parse_json(body: bytes) -> Any:
    """Parse a body that has come whole, as a WebSocket's message does."""
    gauge = _Gauge(get_app_config().server)
    for start in range(0, len(body), _SLICE_BYTES):
        gauge.feed(body[start : start + _SLICE_BYTES])
    return gauge.checked(_parse(body))


def _parse(body: bytes) -> Any:
    body = body.removeprefix(b"\xef\xbb\xbf")
    document = jsonio.loads(body or b"{}")
    if _LONG_NUMBER in body.translate(_DIGITS_AS_ZEROS):
        _check_integers(json.loads(body), ())
    return {} if document is None else document


def _count(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return len(value) + sum(map(_count, value.values() if isinstance(value, dict) else value))


def _check_integers(value: Any, path: Key) -> None:
    """Past 64 bits an integer is read as a float. JavaScript writes the float 1e20 like that."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_integers(item, (*path, key))
    elif (
        type(value) is int and value not in jsonio.INTEGERS and Decimal(str(float(value))) != value
    ):
        raise InvalidInputError(
            f"{dotted(path) or 'body'}: an integer past 64 bits would lose digits. "
            "Send it as a string."
        )
