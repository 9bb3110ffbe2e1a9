"""The commands that write."""

from deerflow.config.app_config import CheckpointMode
from deerflow.maintenance.changes import thread_ids
from deerflow.maintenance.conversion import convert_thread
from deerflow_cli.batch import Batch
from deerflow_cli.workbench import Workbench


def convert(bench: Workbench, named: list[str], to: CheckpointMode, *, dry_run: bool) -> None:
    batch = Batch("converted", dry_run, named=bool(named))
    with bench.existing_database() as database:
        bench.import_graphs()
        service = bench.threads(database)
        batch.run(
            named or database.read(thread_ids),
            lambda thread_id: convert_thread(service, thread_id, to, dry_run=dry_run),
        )
    batch.finish()
