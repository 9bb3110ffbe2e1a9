"""`deerflow serve --workers N`: a parent that keeps the port, and replaces a process that dies.

uvicorn's supervisor runs only uvicorn's own `Server`, which would close the connections before the
runs have drained.
"""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deerflow.config.app_config import set_app_config
from deerflow.config.server import ServerConfig
from deerflow.errors import DeerflowError
from deerflow_cli.reload import end_with_parent
from deerflow_cli.settings import read_settings, warn

if TYPE_CHECKING:
    from deerflow_cli.serve import Role

_SPAWN = multiprocessing.get_context("spawn")
_POLL_SECONDS = 0.2
#: A process is started at most this often.
_RESTART_SECONDS = 1
_GRACE_SECONDS = 15
#: A terminal and systemd signal the whole group, and a server that gets the same signal twice
#: exits at once. So the parent passes on the other one.
_PASSED_ON = {signal.SIGINT: signal.SIGTERM, signal.SIGTERM: signal.SIGINT}


@dataclass(frozen=True)
class _Launch:
    """What each process is started with."""

    path: Path | None
    flags: Mapping[str, Any]
    listener: socket.socket | None
    role: "Role"
    #: Flags in shared memory: whether any process has become ready, and whether one could not.
    is_ready: Any
    has_failed: Any

    def start(self, *, announces: bool) -> BaseProcess:
        process = _SPAWN.Process(target=self._serve, args=[announces])
        process.start()
        return process

    def _serve(self, announces: bool) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
        end_with_parent()
        try:
            config, project = read_settings(self.path, self.flags)
            set_app_config(config)
            from deerflow_cli.serve import serve_project  # LangGraph must find the variables

            serve_project(config, project, self.listener, self.role, announces, self._note_ready)
        except KeyboardInterrupt:
            pass
        except Exception as error:  # noqa: BLE001 - the parent decides whether to try again
            self.has_failed.value = True
            sys.exit(
                f"error: {error}" if isinstance(error, DeerflowError) else traceback.format_exc()
            )

    def _note_ready(self) -> None:
        self.is_ready.value = True


def supervise(
    server: ServerConfig,
    path: Path | None,
    flags: Mapping[str, Any],
    listener: socket.socket | None,
    role: "Role",
) -> None:
    signals: list[signal.Signals] = []
    for number in _PASSED_ON:
        signal.signal(number, lambda got, _: signals.append(signal.Signals(got)))
    launch = _Launch(path, flags, listener, role, _SPAWN.RawValue("b"), _SPAWN.RawValue("b"))
    with tempfile.TemporaryDirectory(prefix="deerflow-metrics-") as metrics:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        started = {launch.start(announces=not n): time.monotonic() for n in range(server.processes)}
        try:
            while not signals:
                time.sleep(_POLL_SECONDS)
                _replace_dead(launch, started)
        finally:
            _stop([*started], signals, server.drain_seconds + _GRACE_SECONDS)


def _replace_dead(launch: _Launch, started: dict[BaseProcess, float]) -> None:
    from prometheus_client.multiprocess import mark_process_dead

    for process, since in [*started.items()]:
        if process.is_alive() or time.monotonic() < since + _RESTART_SECONDS:
            continue
        if launch.has_failed.value and not launch.is_ready.value:
            sys.exit(1)  # it has said why, and another would fail in the same way
        status = process.exitcode or 0
        how = (
            f"was killed by {signal.strsignal(-status)}" if status < 0 else f"exited with {status}"
        )
        warn(f"process {process.pid} {how}. Starting another.")
        mark_process_dead(process.pid)  # type: ignore[no-untyped-call]
        del started[process]
        started[launch.start(announces=not launch.is_ready.value)] = time.monotonic()


def _stop(processes: list[BaseProcess], signals: list[signal.Signals], patience: float) -> None:
    """Let them drain, unless the signal is repeated."""
    for process in filter(BaseProcess.is_alive, processes):
        assert process.pid
        os.kill(process.pid, _PASSED_ON[signals[0]] if signals else signal.SIGTERM)
    deadline = time.monotonic() + patience
    while len(signals) == len({*signals}) and time.monotonic() < deadline:
        if not (alive := [process.sentinel for process in processes if process.is_alive()]):
            break
        wait(alive, _POLL_SECONDS)
    for process in processes:
        process.kill()
        process.join()
