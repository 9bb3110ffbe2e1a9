"""The options of the commands that work on a database."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deerflow_cli.options import ConfigFile, DatabaseUrl, ProjectFile

if TYPE_CHECKING:
    from deerflow_cli.workbench import Workbench

Threads = Annotated[list[str] | None, typer.Argument(metavar="[THREAD]...", show_default=False)]
Everything = Annotated[bool, typer.Option("--all", help="Every thread.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and report, and write nothing.")]


def add_commands(cli: typer.Typer) -> None:
    cli.command()(convert)


def convert(
    to: Annotated[Literal["full", "delta"], typer.Option(help="The mode to convert to.")],
    threads: Threads = None,
    everything: Everything = False,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Convert threads to full or delta mode. Every checkpoint keeps its id and state."""
    named = _chosen(threads, everything)
    from deerflow_cli import jobs

    jobs.convert(_bench(config, project, database), named, to, dry_run=dry_run)


def _chosen(threads: list[str] | None, everything: bool) -> list[str]:
    if bool(threads) == everything:
        raise typer.BadParameter("name some threads or give --all, and not both")
    return threads or []


def _bench(config: Path | None, project: Path | None, database: str | None) -> "Workbench":
    from deerflow_cli.workbench import Workbench

    return Workbench.load(config, project, database)
