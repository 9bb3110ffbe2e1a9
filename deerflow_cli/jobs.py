"""The commands that write."""

from contextlib import closing

from deerflow.config.app_config import CheckpointMode
from deerflow.errors import ConfigError
from deerflow.maintenance.changes import Outcome, thread_ids
from deerflow.maintenance.conversion import convert_thread
from deerflow.maintenance.databases import ReadOnlyDatabase, disk_bytes, reclaim_space
from deerflow.maintenance.exporting import export_thread
from deerflow.maintenance.importing import import_thread
from deerflow.maintenance.inspection import newest_threads
from deerflow.maintenance.pruning import Retention, prune_thread
from deerflow.maintenance.stock import StockTarget, stock_disk_bytes, stock_thread_ids
from deerflow.maintenance.transfer import transfer_shared, transfer_thread
from deerflow.persistence.database import display_url
from deerflow_cli.batch import Batch, before_and_after
from deerflow_cli.context import CommandContext
from deerflow_cli.settings import warn
from deerflow_cli.terminal import count, say


def convert(
    context: CommandContext, named: list[str], to: CheckpointMode, *, dry_run: bool
) -> None:
    batch = Batch("converted", dry_run, named=bool(named))
    with context.existing_database(writes=not dry_run) as database:
        context.import_graphs()
        service = context.threads(database)

        async def change(thread_id: str) -> Outcome:
            if to == "delta" and not named and not (await service.get(thread_id)).graph_name:
                return Outcome(False)  # it opens in delta mode as it is
            return await convert_thread(service, thread_id, to, dry_run=dry_run)

        batch.run(named or database.read(newest_threads), change)
    batch.finish()


def import_from(
    context: CommandContext, url: str, named: list[str], graph_id: str | None, *, dry_run: bool
) -> None:
    if graph_id and context.project and graph_id not in context.project.graphs:
        known = ", ".join(context.project.graphs)
        raise ConfigError(f"--graph: the project has no graph {graph_id}, only {known}")
    batch = Batch("imported", dry_run, named=bool(named))
    with closing(ReadOnlyDatabase(url)) as source:
        # A stock saver may share its database with us, on either side.
        is_ours = source.name != display_url(context.config.database_url) and source.revision()
        if is_ours:
            source.require_current_schema()
            source.unlock(context.keys)
        with source.snapshot() as transaction:
            own = dict.fromkeys(thread_ids(transaction) if is_ours else ())
            stock = stock_thread_ids(transaction)
            source_size = disk_bytes(transaction) if is_ours else stock_disk_bytes(transaction)
        if not is_ours and stock is None:
            raise ConfigError(
                f"--from: {source.name} has no tables of a SqliteSaver or PostgresSaver, and is "
                "not another database of deerflow-threads"
            )
        if graph_id and is_ours and not stock:
            raise ConfigError("--graph: the threads of this source name their own graphs")

        with context.target_database(dry_run=dry_run) as database:
            if stock:
                context.import_graphs()
            service, size = context.threads(database), database.read(disk_bytes)

            async def bring(thread_id: str) -> Outcome:
                if thread_id in own or not stock:
                    return await transfer_thread(source, database, thread_id, dry_run=dry_run)
                return await import_thread(
                    source,
                    database,
                    service,
                    thread_id,
                    graph_id=graph_id,
                    dry_run=dry_run,
                    keys=context.keys.master,
                )

            batch.run(named or [*own, *(stock or ())], bring)
            if is_ours and not named:
                for table, number in transfer_shared(source, database, dry_run=dry_run):
                    say(f"{table}: {count(number, 'row')} {batch.done}")
            if batch.changed and not dry_run:
                now = database.read(disk_bytes)
                say(f"Source on disk: {source_size:,} bytes")
                say(f"This database on disk: {before_and_after(size, now)}")
    batch.finish()


def export_to(context: CommandContext, url: str, named: list[str], *, dry_run: bool) -> None:
    batch = Batch("exported", dry_run, named=bool(named))
    with (
        context.existing_database(writes=False) as database,
        closing(StockTarget(url, dry_run=dry_run)) as to,
    ):
        if database.ring:
            warn(
                f"the database is encrypted, and {display_url(url)} gets its threads in clear text"
            )
        context.import_graphs()
        service = context.threads(database)
        batch.run(
            named or database.read(newest_threads),
            lambda thread_id: export_thread(database, service, to, thread_id),
        )
    batch.finish()


def prune(
    context: CommandContext, named: list[str], keep: Retention, *, compact: bool, dry_run: bool
) -> None:
    batch = Batch("pruned", dry_run, named=bool(named))
    with context.existing_database(writes=not dry_run) as database:
        size = database.read(disk_bytes)
        batch.run(
            named or database.read(newest_threads),
            lambda thread_id: prune_thread(database, thread_id, keep, dry_run=dry_run),
        )
        if not dry_run:
            reclaim_space(database, compact=compact)
            say(f"On disk: {before_and_after(size, database.read(disk_bytes))}")
    batch.finish()
