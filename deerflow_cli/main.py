"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from deerflow import __version__
from deerflow.errors import DeerflowError
from deerflow_cli import maintenance, options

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
) -> None:
    """Serve a LangGraph project."""
    from deerflow_cli.serve import serve_project
    from deerflow_cli.settings import load_settings

    flags = {
        "project": project,
        "database.url": database,
        "database.checkpoint_channel_mode": checkpoint_mode,
        "server.host": host,
        "server.port": port,
    }
    serve_project(*load_settings(config, flags))


maintenance.add_commands(cli)


def main() -> None:
    try:
        cli()
    except DeerflowError as error:
        sys.exit(f"error: {error}")
