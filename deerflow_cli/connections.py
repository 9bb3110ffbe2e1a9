"""The limits that lie below the application: on a request's head, and on open sockets."""

import sys
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

#: Well above one read from a socket, which may also hold the start of the body.
MAX_HEAD_BYTES = 2**20
#: How much of a refused body is thrown away, for a client that reads only once it has sent all.
MAX_DISCARDED_BYTES = 64 * 2**20
_OTHER_FILES = 4096


class BoundedHttp(HttpToolsProtocol):
    """httptools would keep headers of any size in memory, and read any body to its end."""

    _head_bytes: int | None = None
    _discarded_bytes = 0

    def on_message_begin(self) -> None:
        self._head_bytes = self._discarded_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if self.cycle and self.cycle.response_complete:
            self._discarded_bytes += len(body)
            if self._discarded_bytes > MAX_DISCARDED_BYTES:
                self.transport.close()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are larger than {MAX_HEAD_BYTES:,} bytes")


def allow_open_files(streams: int) -> None:
    """Raise the process's limit, often 1,024, towards what its streams need."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = streams + _OTHER_FILES
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError):  # macOS has a ceiling that it does not report
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
