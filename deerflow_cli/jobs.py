"""The commands that write."""

from contextlib import closing

from deerflow.config.app_config import CheckpointMode
from deerflow.maintenance.changes import Outcome
from deerflow.maintenance.conversion import convert_thread
from deerflow.maintenance.databases import disk_bytes, reclaim_space
from deerflow.maintenance.exporting import export_thread
from deerflow.maintenance.inspection import newest_threads
from deerflow.maintenance.pruning import Retention, prune_thread
from deerflow.maintenance.stock import StockTarget
from deerflow.persistence.database import display_url
from deerflow_cli.batch import Batch, before_and_after
from deerflow_cli.context import CommandContext
from deerflow_cli.settings import warn
from deerflow_cli.terminal import say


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
