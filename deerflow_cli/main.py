"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import gc
import re
import sys
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deerflow import __version__
from deerflow.errors import DeerflowError
from deerflow_cli import maintenance, options
from deerflow_cli.chats import chats
from deerflow_cli.dockerfile import dockerfile
from deerflow_cli.ui import ui

if TYPE_CHECKING:
    from socket import socket

    from deerflow.config.app_config import AppConfig
    from deerflow.config.project import Project
    from deerflow_cli.serve import Role

_Workers = Annotated[
    int | None, typer.Option(help="How many processes to start, on Postgres. Default: 1.")
]
_POSTGRES_URL = re.compile(r"(jdbc:)?postgres(ql)?(\+\w+)?://\S*@\S*$")

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"deerflow-threads {__version__}")
        raise typer.Exit


@cli.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An open thread server for LangGraph projects."""


@cli.command()
def serve(
    config: options.ConfigFile = None,
    project: options.ProjectFile = None,
    database: options.DatabaseUrl = None,
    checkpoint_mode: options.Mode = None,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 2024.")] = None,
    no_worker: Annotated[
        bool, typer.Option("--no-worker", help="Only answer, and leave runs to other processes.")
    ] = False,
    allow_anonymous: options.AllowAnonymous = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when the project's source changes.")
    ] = False,
    workers: _Workers = None,
) -> None:
    """Serve a LangGraph project."""
    flags = _flags(project, database, checkpoint_mode, host, port, allow_anonymous)
    flags["server.processes"] = workers
    flags["server.worker"] = False if no_worker else None
    if reload:
        from deerflow_cli.reload import serve_with_reload

        serve_with_reload(config, flags)
        return

    from deerflow_cli.listener import bind, check_exposure
    from deerflow_cli.settings import load_settings

    settings, loaded = load_settings(config, flags)
    with bind(settings.server) as listener:
        check_exposure(settings.server, loaded, listener)
        _start(settings, loaded, config, flags, listener, "server")


@cli.command()
def worker(
    config: options.ConfigFile = None,
    project: options.ProjectFile = None,
    database: options.DatabaseUrl = None,
    checkpoint_mode: options.Mode = None,
    host: Annotated[str | None, typer.Option(help="For --port. Default: 127.0.0.1.")] = None,
    port: Annotated[
        int | None, typer.Option(help="Answer /ok, /ready and /metrics here. Default: nowhere.")
    ] = None,
    allow_anonymous: options.AllowAnonymous = False,
    workers: _Workers = None,
) -> None:
    """Execute the runs that servers on the same Postgres accept."""
    from deerflow_cli.listener import bind, check_exposure
    from deerflow_cli.settings import load_settings, require_postgres

    if host and port is None:
        raise typer.BadParameter("a worker listens only if it is given --port", param_hint="--host")
    flags = _flags(project, database, checkpoint_mode, host, port, allow_anonymous)
    flags["server.processes"] = workers
    flags["server.worker"] = True
    settings, loaded = load_settings(config, flags)
    require_postgres(settings, "`deerflow worker`")
    with nullcontext() if port is None else bind(settings.server) as listener:
        if listener:
            check_exposure(settings.server, loaded, listener)
        _start(settings, loaded, config, flags, listener, "worker")


def _start(
    settings: "AppConfig",
    project: "Project",
    file: Path | None,
    flags: dict[str, object],
    listener: "socket | None",
    role: "Role",
) -> None:
    if settings.server.processes > 1:
        from deerflow_cli.supervisor import supervise

        return supervise(settings.server, file, flags, listener, role)
    from deerflow_cli.serve import serve_project  # slow, so mistakes are reported before it

    return serve_project(settings, project, listener, role)


def _flags(
    project: Path | None,
    database: str | None,
    mode: str | None,
    host: str | None,
    port: int | None,
    allow_anonymous: bool,
) -> dict[str, object]:
    """Return the options that servers and workers share, by the keys of their settings."""
    return {
        "project": project,
        "database.url": database,
        "database.checkpoint_channel_mode": mode,
        "server.host": host,
        "server.port": port,
        "server.allow_anonymous": allow_anonymous or None,
    }


maintenance.add_commands(cli)
cli.command()(dockerfile)
cli.add_typer(chats, name="chats")
cli.add_typer(ui, name="ui")


def main() -> None:
    gc.set_threshold(200_000)  # collections during the imports would take a seventh of the start
    for before, word in pairwise(sys.argv):  # typer would print a stray one, password and all
        if _POSTGRES_URL.match(word) and before not in ("--database", "--from", "--to"):
            sys.exit("error: a database URL goes after --database, --from or --to")
    try:
        cli()
    except DeerflowError as error:
        sys.exit(f"error: {error}")
    except ImportError as error:
        if not (error.name or "").startswith("langgraph"):
            raise
        from deerflow.langgraph_private import incompatible

        sys.exit(f"error: {incompatible(error.msg)}")
