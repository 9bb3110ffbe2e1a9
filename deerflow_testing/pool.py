"""The servers of one pytest process. A start is slow, so one test after another uses the same."""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pytest

from deerflow_testing.options import Options, options_of
from deerflow_testing.process import ModeUnavailableError
from deerflow_testing.server import Server

#: Each one keeps a few hundred megabytes.
_MAX_IDLE = 4


class ServerPool:
    def __init__(self) -> None:
        #: The most recently used is last.
        self._idle: list[Server] = []
        #: The running test's servers, each with whether it is shared.
        self._in_use: dict[Server, bool] = {}
        self._why_no_delta: str | None = None

    def acquire(self, *, shared: bool = True, **given: Any) -> Server:
        __tracebackhide__ = True
        options = options_of(**given)
        if options.mode == "delta" and self._why_no_delta:
            raise ModeUnavailableError(self._why_no_delta)
        server = next((each for each in self._idle if shared and _fits(each, options)), None)
        if server:
            self._idle.remove(server)
        if server and not server.is_running:
            server.close()
        if not (server and server.is_running):
            try:
                server = Server(**given).open()
            except ModeUnavailableError as error:
                self._why_no_delta = str(error)
                raise
        self._why_no_delta = server.why_no_delta
        self._in_use[server] = shared
        return server

    def release_all(self) -> None:
        """Empty the running test's servers for the next test, and close those that cannot be."""
        with ExitStack() as stack:
            for server, is_shared in self._in_use.items():
                stack.callback(self._release, server, is_shared)
            self._in_use = {}
        while len(self._idle) > _MAX_IDLE:
            self._idle.pop(0).close()

    def close(self) -> None:
        with ExitStack() as stack:
            for server in [*self._idle, *self._in_use]:
                stack.callback(server.close)

    def _release(self, server: Server, is_shared: bool) -> None:
        try:
            if is_shared and server.reset():
                self._idle.append(server)
        finally:
            if server not in self._idle:
                server.close()

    @pytest.hookimpl(hookwrapper=True)  # the newer `wrapper` needs pluggy 1.1
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        for server in self._in_use if report.failed else ():
            report.sections.append((f"Captured deerflow server log, {server.url}", server.log))


def _fits(server: Server, wanted: Options) -> bool:
    """A restart may have changed the server's mode and variables."""
    has_mode = server.mode == (wanted.mode or server.configured_mode)
    return has_mode and replace(server.options, mode=wanted.mode) == wanted
