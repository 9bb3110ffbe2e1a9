"""`deerflow import`: choosing the source, and printing the report."""

import asyncio
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import typer

from deerflow.errors import ConfigError, DatabaseUnavailableError
from deerflow.maintenance.changes import Outcome, thread_ids
from deerflow.maintenance.databases import ReadOnlyDatabase, disk_bytes
from deerflow.maintenance.stock import stock_disk_bytes
from deerflow.maintenance.transfer import transfer_shared, transfer_thread
from deerflow.moving.crons import enable_crons
from deerflow.moving.mover import LISTING, Mover
from deerflow.moving.owners import Owners
from deerflow.moving.records import Source, SourceUnavailableError
from deerflow.moving.report import (
    ASSISTANT,
    CHECKPOINT,
    CRON,
    HIDDEN_SUBGRAPHS,
    ITEM,
    PENDING_STEP,
    RUN,
    STATE_KEY,
    SUBGRAPH_LIST,
    THREAD,
    VERSION,
    Groups,
    Report,
)
from deerflow.moving.sources.database import DatabaseSource
from deerflow.moving.sources.server import ServerSource
from deerflow.moving.target import Target
from deerflow.persistence.database import Database, display_url
from deerflow.runtime.auth.policy import load_policy
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.permissions.access import Authorizer
from deerflow_cli.batch import Batch, before_and_after, outcome_line
from deerflow_cli.context import CommandContext
from deerflow_cli.headers import api_key_header
from deerflow_cli.terminal import complain, count, paragraph, progress_bar, say

_NO_OWNERS = "--owner-key: only Aegra's database keeps owners apart from the metadata"
_ONLY_VISIBLE = (
    "the source shows only what these credentials may see. Unless they are an admin's, other "
    "users' data has not come, and what is here of theirs seems to be gone from the source"
)


@dataclass(frozen=True, slots=True)
class Options:
    threads: list[str]
    graph_id: str | None
    headers: dict[str, str] = field(repr=False)
    owner_key: str | None
    without: list[str]
    #: The flags that say which database this is, for a command that the report suggests.
    place: Mapping[str, Path | str | None]
    dry_run: bool

    @property
    def done(self) -> str:
        return "would be imported" if self.dry_run else "imported"


def import_from(context: CommandContext, url: str, options: Options) -> None:
    if options.graph_id and context.project and options.graph_id not in context.project.graphs:
        known = ", ".join(context.project.graphs)
        raise ConfigError(f"--graph: the project has no graph {options.graph_id}, only {known}")
    if options.threads and {*options.without} - {HIDDEN_SUBGRAPHS}:
        raise ConfigError("--without: if you name threads, nothing else is imported anyway")
    if url.strip().lower().startswith(("http://", "https://")):
        _from_server(context, url.strip(), options)
    elif options.headers:
        raise ConfigError("--header: the source is a database, and not a server")
    elif HIDDEN_SUBGRAPHS in options.without:
        raise ConfigError(f"--without {HIDDEN_SUBGRAPHS}: from a database, every checkpoint comes")
    else:
        with closing(ReadOnlyDatabase(url)) as source:
            _from_database(context, source, options)


def enable(context: CommandContext, cron_ids: list[str]) -> None:
    with context.existing_database(writes=True) as database:
        for cron in asyncio.run(enable_crons(database, cron_ids)):
            tick = cron.next_run_date
            when = f"its next run is at {tick.isoformat()}" if tick else "it has no tick left"
            say(f"enabled {cron.cron_id}: {when}")


def _from_server(context: CommandContext, url: str, options: Options) -> None:
    if options.owner_key:
        raise ConfigError(_NO_OWNERS)
    if context.project is None:
        raise ConfigError(
            "A server's threads are rebuilt through their graphs, and there is no langgraph.json "
            "here: name one with --project."
        )
    counts_hidden = HIDDEN_SUBGRAPHS not in options.without
    source = ServerSource(url, api_key_header() | options.headers, counts_hidden=counts_hidden)
    with asyncio.Runner() as runner:
        try:
            runner.run(source.check())
            with context.target_database(dry_run=options.dry_run) as database:
                context.import_graphs()
                report = runner.run(_move(_target(context, database, options), source, options))
        finally:
            runner.run(source.aclose())
    if context.project.auth and not options.threads:
        report.has_doubts = True
        report.note(LISTING, "", _ONLY_VISIBLE)
    _conclude(report, options)


def _from_database(context: CommandContext, stored: ReadOnlyDatabase, options: Options) -> None:
    source = DatabaseSource(stored, context.keys.master)
    has_stock = source.stock_ids is not None or source.has_store
    # A stock saver may share its database with us, on either side.
    is_ours = stored.name != display_url(context.config.database_url) and stored.revision()
    if not (is_ours or has_stock):
        raise ConfigError(
            f"--from: {stored.name} has no tables of a SqliteSaver, a PostgresSaver or their "
            "stores, and is not another database of deerflow-threads"
        )
    if options.owner_key and not source.has_owners:
        raise ConfigError(_NO_OWNERS)
    if options.graph_id and is_ours and not source.stock_ids:
        raise ConfigError("--graph: the threads of this source name their own graphs")
    if options.without and is_ours:
        raise ConfigError("--without: another database of deerflow-threads is copied whole")
    if is_ours:
        stored.require_current_schema()
        stored.unlock(context.keys)
    with stored.snapshot() as transaction:
        own = thread_ids(transaction) if is_ours else []
        source_size = disk_bytes(transaction) if is_ours else stock_disk_bytes(transaction)
    source.pass_over(own)
    stock = set(source.stock_ids or ())
    foreign = [each for each in options.threads if each in stock or not is_ours]
    has_foreign = bool(foreign if options.threads else stock or source.has_store or not is_ours)
    batch, report = Batch("imported", options.dry_run, named=bool(options.threads)), None

    with context.target_database(dry_run=options.dry_run) as database:
        size = database.read(disk_bytes)
        if is_ours:
            named = [each for each in options.threads if each not in stock]
            _transfer(batch, stored, database, named if options.threads else own)
        if has_foreign:
            context.import_graphs()
            target = _target(context, database, options)
            report = asyncio.run(_move(target, source, replace(options, threads=foreign)))
        if not options.dry_run and (batch.changed or (report and report.imported[THREAD])):
            say(f"Source on disk: {source_size:,} bytes")
            say(f"This database on disk: {before_and_after(size, database.read(disk_bytes))}")
    if report:
        _conclude(report, options)
    if is_ours:
        batch.finish()


def _transfer(batch: Batch, source: ReadOnlyDatabase, database: Database, ids: list[str]) -> None:
    batch.run(ids, lambda each: transfer_thread(source, database, each, dry_run=batch.dry_run))
    if not batch.named:
        for table, number in transfer_shared(source, database, dry_run=batch.dry_run):
            say(f"{table}: {count(number, 'row')} {batch.done}")


def _target(context: CommandContext, database: Database, options: Options) -> Target:
    def tell_of(thread_id: str, outcome: Outcome) -> None:
        if outcome.changed:
            say(outcome_line(options.done, thread_id, outcome))
        elif options.threads:
            say(f"unchanged {thread_id}: {outcome.note}")

    def tell_failure(kind: str, name: str, reason: str) -> None:
        is_part = kind in (CHECKPOINT, RUN, PENDING_STEP, STATE_KEY, SUBGRAPH_LIST)
        what = name if kind == THREAD else f"{kind} of {name}" if is_part else f"{kind} {name}"
        complain(f"failed {what}: {reason}")

    project, service = context.project, context.threads(database)
    policy = load_policy(project) if project else None
    authorizer = Authorizer(policy, service.threads, service.checkpointer) if policy else None
    scopes_graphs = bool(project and project.auth and project.auth.scope_graph_store)
    return Target(
        database,
        service,
        project,
        context.graphs,
        Owners(authorizer, options.owner_key, scopes_graphs),
        ContextSecrets(context.config.server.context_secrets),
        Report(tell_of, tell_failure, lambda each: say(f"skipped {each}: it is running")),
        context.keys.master,
        options.graph_id,
        options.dry_run,
    )


async def _move(target: Target, source: Source, options: Options) -> Report:
    mover, report = Mover(source, target, progress_bar), target.report
    try:
        if options.threads:
            await mover.move_threads(options.threads)
        else:
            await mover.move_all(options.without)
    except (SourceUnavailableError, DatabaseUnavailableError) as error:
        report.fail(LISTING, "of all that was left", f"the import has stopped. {error}")
    for kind in (THREAD, CHECKPOINT, RUN, ASSISTANT, VERSION, ITEM, CRON):
        imported, unchanged = report.imported[kind], report.unchanged[kind]
        if kind == THREAD or imported or unchanged:
            is_part = kind in (CHECKPOINT, RUN, VERSION)
            rest = "" if is_part else f", {unchanged:,} unchanged"
            say(f"{count(imported, kind)} {options.done}{rest}")
    if report.bytes_after:
        say(f"Data: {before_and_after(report.bytes_before, report.bytes_after)}")
    return report


def _conclude(report: Report, options: Options) -> None:
    _print_groups("Notes:", report.notes)
    _print_groups("Left behind:", report.failures)
    if report.to_enable:
        flags = [
            word
            for flag, value in options.place.items()
            if value
            for word in (flag, display_url(value) if isinstance(value, str) else str(value))
        ]
        paragraph("Crons come disabled. Once the source has stopped, enable those that run there:")
        say(f"  {shlex.join(['deerflow', 'crons', 'enable', *report.to_enable, *flags])}")
    left_out = f" Not asked for: {', '.join(options.without)}." if options.without else ""
    doubts = " The Notes say what the source cannot show." if report.has_doubts else ""
    rest = left_out + ("" if report.failed else doubts)
    verdict = "." if report.failed or rest else ": nothing was left behind."
    paragraph(f"{report.skipped:,} skipped, {report.failed:,} failed{verdict}{rest}")
    if options.dry_run:
        say("This was a dry run: nothing was written.")
    if report.failed:
        raise typer.Exit(1)


def _print_groups(title: str, groups: Groups) -> None:
    if groups:
        paragraph(title)
    for (kind, reason), group in sorted(groups.items()):
        say(f"  {count(group.number, kind)}: {reason}")
        if group.examples:
            say(f"    {', '.join(sorted(group.examples))}{' and others' if group.has_more else ''}")
