"""One server process, as the tests' process sees it.

Commands go to its stdin and answers come from its stdout, each a line of JSON. When its stdin
closes, it takes the tests' process for dead, and ends. `serving` is the other side.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import unittest
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

#: What each answer starts with. A `sitecustomize` may print before the server takes over stdout.
ANSWER_MARK = b"\0deerflow "


class ServerError(Exception):
    """The server did not start or stop as it should. The message has the cause and the log."""


class ModeUnavailableError(ServerError, unittest.SkipTest):
    """This LangGraph has no delta mode. Test runners take that for a skip."""


class Process:
    def __init__(self, folder: str, environment: Mapping[str, str], log: Path) -> None:
        with log.open("ab") as file:
            self._popen = subprocess.Popen(
                # With -P, the project's folder cannot hide one of our packages.
                [sys.executable, "-P", "-u", "-m", "deerflow_testing.serving"],
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                start_new_session=True,  # so that what a graph has started can be ended with it
            )
        self._answers: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._popen.poll() is None

    def ask(self, command: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        __tracebackhide__ = True
        assert self._popen.stdin
        with suppress(BrokenPipeError):  # it has ended, which the missing answer shows
            self._popen.stdin.write(json.dumps(command).encode() + b"\n")
            self._popen.stdin.flush()
        try:
            answer = self._answers.get(timeout=timeout)
        except queue.Empty:
            raise ServerError(f"it has not answered within {timeout:g} s (`timeout`)") from None
        if answer is None:
            raise ServerError(f"it has exited with status {self._popen.wait()}")
        return answer

    def terminate(self, timeout: float) -> None:
        """Let it drain its runs and end."""
        try:
            self._popen.terminate()
            self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise ServerError(f"it has not ended within {timeout:g} s (`timeout`)") from None
        finally:
            self.kill()

    def kill(self) -> None:
        kill_group(self._popen.pid)
        self._popen.wait()
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            self._popen.stdin.close()

    def _read(self) -> None:
        assert self._popen.stdout
        with self._popen.stdout as lines:
            for line in lines:
                if answer := line.partition(ANSWER_MARK)[2]:
                    self._answers.put(json.loads(answer))
        self._answers.put(None)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the second of a dead group
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)
