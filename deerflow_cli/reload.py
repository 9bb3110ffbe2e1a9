"""`deerflow serve --reload`: a parent that keeps the port, and a new server for each change."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import typer
import watchfiles

from deerflow.config.server import ServerConfig
from deerflow.errors import ConfigError, DeerflowError
from deerflow_cli.listener import bind, check_exposure
from deerflow_cli.settings import DEFAULT_CONFIGS, load_settings, read_settings

_POLL_MILLISECONDS = 200
_GRACE_SECONDS = 15
_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages"})


@dataclass(frozen=True)
class _Watched:
    server: ServerConfig
    #: Where the project's Python files are.
    folders: list[Path]
    #: The files with settings. They are polled, since their folder may be a whole home.
    files: list[Path]

    def is_source(self, _: watchfiles.Change, name: str) -> bool:
        path = Path(name)
        places = (path.relative_to(top).parts for top in self.folders if path.is_relative_to(top))
        return path.suffix == ".py" and any(
            not any(part.startswith(".") or part in _NOT_SOURCE for part in place)
            for place in places
        )

    def stamps(self) -> dict[Path, int]:
        stamps = dict.fromkeys(self.files, 0)
        for file in self.files:
            with suppress(OSError):
                stamps[file] = file.stat().st_mtime_ns
        return stamps


def serve_with_reload(path: Path | None, flags: Mapping[str, Any]) -> None:
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    watched = _what_to_watch(path, flags)
    if watched.server.processes > 1:
        raise ConfigError("--reload starts one process, so it cannot be used with --workers")
    with bind(watched.server) as listener:
        while not stopping.is_set():
            arguments = (path, flags, listener)
            server = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            try:
                if changed := _run_until_change(server, watched, stopping.is_set):
                    typer.echo(f"{changed} changed. Restarting.", err=True)
            finally:
                _stop(server, watched.server.drain_seconds + _GRACE_SECONDS)
            with suppress(DeerflowError):  # the next server reports it
                watched = _what_to_watch(path, flags)


def _what_to_watch(path: Path | None, flags: Mapping[str, Any]) -> _Watched:
    shell = dict(os.environ)
    try:
        config, project = read_settings(path, flags)
    finally:  # each server reads the project's variables afresh
        os.environ.clear()
        os.environ.update(shell)
    files = [project.file, project.env_file, *([path] if path else DEFAULT_CONFIGS)]
    files += [Path(project.env)] if isinstance(project.env, str) else []  # it may be made later
    return _Watched(config.server, project.source_folders(), [file for file in files if file])


def _run_until_change(
    server: BaseProcess, watched: _Watched, is_stopping: Callable[[], bool]
) -> Path | None:
    """Start `server`, and return the first file that changes. None if the command is to end."""
    stamps, has_ended = watched.stamps(), False
    batches = watchfiles.watch(
        *(folder for folder in watched.folders if folder.is_dir()),
        watch_filter=watched.is_source,
        rust_timeout=_POLL_MILLISECONDS,
        debounce=2 * _POLL_MILLISECONDS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    with closing(batches):
        next(batches)  # from here on, no change is missed
        server.start()
        for changes in batches:
            if is_stopping():
                break
            changed = [Path(name) for _, name in changes]
            changed += [file for file, stamp in watched.stamps().items() if stamp != stamps[file]]
            if changed:
                return min(changed)
            if not has_ended and (has_ended := not server.is_alive()):
                typer.echo("The server has stopped. It starts again when a file changes.", err=True)
    return None


def _stop(server: BaseProcess, patience: float) -> None:
    if server.is_alive():
        server.terminate()
        server.join(patience)
        server.kill()
        server.join()


def _serve(path: Path | None, flags: Mapping[str, Any], listener: socket.socket) -> None:
    end_with_parent()
    try:
        config, project = load_settings(path, flags)
        check_exposure(config.server, project, listener)
        from deerflow_cli.serve import serve_project  # LangGraph must find the project's variables

        serve_project(config, project, listener, role="reloading")
    except DeerflowError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


def end_with_parent() -> None:
    """Have this process stop if its parent is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
