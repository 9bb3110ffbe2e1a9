"""The options of the commands that work on a database.

Each calls `_context` before it imports more, since LangGraph reads variables as it is imported.
"""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from deerflow_cli.headers import headers_of
from deerflow_cli.options import MODES, ConfigFile, DatabaseUrl, ProjectFile, one_of

if TYPE_CHECKING:
    from deerflow_cli.context import CommandContext

Threads = Annotated[
    list[str] | None,
    typer.Argument(metavar="THREAD", help="Only these threads.", show_default=False),
]
Everything = Annotated[bool, typer.Option("--all", help="Every thread.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and report, and write nothing.")]
Thread = Annotated[str, typer.Argument(metavar="THREAD")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, with every value in full.")]
Namespace = Annotated[str, typer.Option("--ns", help="A subgraph's namespace.", show_default=False)]
Limit = Annotated[int, typer.Option(min=1, max=10**9, help="The most rows to print.")]
KeyContext = Annotated[
    str,
    typer.Option(
        "--context", metavar="JSON", help="For encryption handlers: whose key to encrypt with."
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Go on although others are connected.")]

_AGE = re.compile(r"(\d{1,5}(?:\.\d+)?)([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def add_commands(cli: typer.Typer) -> None:
    cli.command()(convert)
    cli.command("import")(import_)
    for command in (export, prune, backup, encrypt, decrypt, rotate, doctor):
        cli.command()(command)
    threads = typer.Typer(no_args_is_help=True, help="Inspect threads. No graph is needed.")
    threads.command("list")(list_)
    for view in (show, history, diff):
        threads.command()(view)
    cli.add_typer(threads, name="threads")
    crons = typer.Typer(no_args_is_help=True, help="Change crons.")
    crons.command()(enable)
    cli.add_typer(crons, name="crons")


def convert(
    to: Annotated[Literal["full", "delta"], typer.Option(help="The mode to convert to.", **MODES)],
    threads: Threads = None,
    everything: Everything = False,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Convert threads to full or delta mode. Every checkpoint keeps its id and state."""
    named = _chosen(threads, everything)
    context = _context(config, project, database)
    from deerflow_cli import jobs

    jobs.convert(context, named, to, dry_run=dry_run)


def import_(
    source: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="URL",
            help="A running Agent Server, or a database: Aegra's, a stock saver's or one of ours.",
        ),
    ],
    threads: Threads = None,
    graph: Annotated[
        str | None, typer.Option(metavar="ID", help="The graph of threads that name none.")
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: VALUE'|@FILE",
            help="A header for the server, or a file of them. An API key may be in "
            "DEERFLOW_SOURCE_API_KEY.",
        ),
    ] = None,
    owner_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="The key of the metadata for Aegra's owners, if no handler can tell.",
        ),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(
            help="Leave these out.", **one_of("assistants", "store", "crons", "hidden-subgraphs")
        ),
    ] = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
    tenant: KeyContext = "{}",
) -> None:
    """Bring in all that a server or a database has, or the threads named. It is only read."""
    given, headers = _json_object(tenant), headers_of(header or [])
    context = _context(config, project, database)
    from deerflow.maintenance.encrypting import Tenants
    from deerflow.persistence.encryption import key_context
    from deerflow_cli import importing

    context.check_tenants(Tenants(given))
    place = {"--config": config, "--project": project, "--database": database}
    options = importing.Options(
        threads or [], graph, headers, owner_key, without or [], place, dry_run
    )
    with key_context(given):
        importing.import_from(context, source, options)


def enable(
    crons: Annotated[list[str], typer.Argument(metavar="CRON")],
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Enable crons, such as those that `import` has brought, also beside a server."""
    context = _context(config, project, database)
    from deerflow_cli import importing

    importing.enable(context, crons)


def export(
    to: Annotated[str, typer.Option(metavar="URL", help="A stock saver's database, new or not.")],
    threads: Threads = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Write all threads, or those named, for LangGraph's SqliteSaver or PostgresSaver."""
    context = _context(config, project, database)
    from deerflow_cli import jobs

    jobs.export_to(context, to, threads or [], dry_run=dry_run)


def prune(
    threads: Threads = None,
    everything: Annotated[bool, typer.Option("--all", help="Every thread: the default.")] = False,
    keep_last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep a thread's last N checkpoints.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete only what is older, as in 30d or 12h.")
    ] = None,
    compact: Annotated[
        bool, typer.Option("--compact", help="Then rewrite the tables, which blocks a server.")
    ] = False,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Delete old checkpoints, and give their space back. A thread's latest always stays."""
    named = _chosen(threads, everything or not threads)
    if keep_last is None and older_than is None:
        raise typer.BadParameter("give --keep-last or --older-than, or both")
    since = None if older_than is None else datetime.now(UTC) - _age(older_than)
    context = _context(config, project, database)
    from deerflow.maintenance.pruning import Retention
    from deerflow_cli import jobs

    keep = Retention(keep_last or 1, since)
    jobs.prune(context, named, keep, compact=compact, dry_run=dry_run)


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where the copy goes.")],
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Copy a SQLite database, also while a server is using it."""
    context, target = _context(config, project, database), file.expanduser().absolute()
    from deerflow.maintenance.backup import back_up

    back_up(context.config.database_url, target, replace=force, keys=context.keys)
    typer.echo(f"Wrote {target} ({target.stat().st_size:,} bytes).")
    if context.project and context.project.checkpointer.path:
        typer.echo("The project keeps its checkpoints elsewhere, so they are not in the copy.")
    if context.project and context.project.store.path:
        typer.echo("The project has a store of its own, whose items are not in the copy.")


def encrypt(
    tenant: KeyContext = "{}",
    context_from: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Add this key of each one's metadata to the context."),
    ] = None,
    force: Force = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Encrypt a database that is in the clear. Its servers must be stopped."""
    given = _json_object(tenant)
    context = _context(config, project, database)
    from deerflow.maintenance.encrypting import Tenants
    from deerflow_cli import encrypting

    encrypting.rewrite(context, Tenants(given, tuple(context_from or ())), force=force)


def decrypt(
    force: Force = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Put an encrypted database in the clear. Its servers must be stopped."""
    context = _context(config, project, database)
    from deerflow_cli import encrypting

    encrypting.rewrite(context, None, force=force)


def rotate(
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Wrap the database's keys with the current master key or handler, also beside a server."""
    context = _context(config, project, database)
    from deerflow_cli import encrypting

    encrypting.rotate(context)


def doctor(
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Check the settings, the graphs, the schema and every stored reference."""
    from deerflow_cli.settings import find_settings

    settings = find_settings(config, {"project": project, "database.url": database})
    from deerflow_cli.doctor import Doctor

    Doctor(settings).examine()


def list_(
    mode: Annotated[
        Literal["full", "delta"] | None, typer.Option(help="Only these.", **MODES)
    ] = None,
    status: Annotated[
        Literal["idle", "busy", "interrupted", "error"] | None,
        typer.Option(help="Only these.", **one_of("idle", "busy", "interrupted", "error")),
    ] = None,
    limit: Limit = 100,
    as_json: Json = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """List threads, last changed first."""
    context = _context(config, project, database, writes=False)
    from deerflow_cli import views

    views.list_threads(context, mode=mode, status=status, limit=limit, as_json=as_json)


def show(
    thread: Thread,
    checkpoint: Annotated[str | None, typer.Argument(help="Default: the latest.")] = None,
    ns: Namespace = "",
    as_json: Json = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Show a thread and its state."""
    context = _context(config, project, database, writes=False)
    from deerflow_cli import views

    views.show(context, thread, ns, checkpoint, as_json=as_json)


def history(
    thread: Thread,
    ns: Namespace = "",
    limit: Limit = 100,
    as_json: Json = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """List a thread's checkpoints, newest first."""
    context = _context(config, project, database, writes=False)
    from deerflow_cli import views

    views.history(context, thread, ns, limit, as_json=as_json)


def diff(
    thread: Thread,
    old: Annotated[str | None, typer.Argument(help="Default: the latest's parent.")] = None,
    new: Annotated[str | None, typer.Argument(help="Default: the latest.")] = None,
    ns: Namespace = "",
    as_json: Json = False,
    config: ConfigFile = None,
    project: ProjectFile = None,
    database: DatabaseUrl = None,
) -> None:
    """Show what changed from one checkpoint of a thread to another."""
    context = _context(config, project, database, writes=False)
    from deerflow_cli import views

    views.diff(context, thread, ns, old, new, as_json=as_json)


def _age(text: str) -> timedelta:
    if not (found := _AGE.fullmatch(text)):
        raise typer.BadParameter(
            "expected a number below 100000 and one of s, m, h, d or w, as in 30d",
            param_hint="--older-than",
        )
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(given := json.loads(text), dict):
            return given
    raise typer.BadParameter(
        'expected a JSON object, such as {"tenant_id": "acme"}', param_hint="--context"
    )


def _chosen(threads: list[str] | None, everything: bool) -> list[str]:
    if bool(threads) == everything:
        raise typer.BadParameter("name some threads or give --all, and not both")
    return threads or []


def _context(
    config: Path | None, project: Path | None, database: str | None, *, writes: bool = True
) -> "CommandContext":
    from deerflow_cli.settings import find_settings

    settings = find_settings(config, {"project": project, "database.url": database})
    if writes:
        settings.require_protections(serves=False)
    settings.print_findings()
    from deerflow_cli.context import CommandContext

    return CommandContext.of(settings.config, settings.project)
