"""`deerflow encrypt`, `decrypt` and `rotate`."""

from contextlib import closing

import typer

from deerflow.errors import ConfigError
from deerflow.maintenance.changes import thread_ids
from deerflow.maintenance.databases import ReadOnlyDatabase, is_in_use
from deerflow.maintenance.encrypting import Rewrite, Tenants, rotate_keys
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.state import state_of
from deerflow_cli.batch import Batch
from deerflow_cli.context import CommandContext
from deerflow_cli.terminal import complain, count, say


def rewrite(context: CommandContext, tenants: Tenants | None, *, force: bool) -> None:
    """Encrypt the database or, without `tenants`, decrypt it."""
    url, keys = context.config.database_url, context.keys
    command, way_back = ("encrypt", "decrypt") if tenants else ("decrypt", "encrypt")
    with closing(ReadOnlyDatabase(url)) as existing:
        existing.require_current_schema()
        with existing.snapshot() as transaction:
            is_clear = state_of(transaction).phase == "clear"
    if is_clear and not tenants:
        return say(f"Database {existing.name} is not encrypted.")
    if is_clear and not keys:
        raise ConfigError(
            "There is no key to encrypt with. Set LANGGRAPH_AES_KEY or encryption.key_file, or "
            "name a project that has `encryption`."
        )
    if tenants:
        context.check_tenants(tenants)
    if not force and is_in_use(url):
        raise ConfigError(
            f"Another program is using {existing.name}, and would go on writing as before. Stop "
            "it first. If these are only a pooler's idle connections, give --force."
        )
    with Database(url, checks_keys=False) as database:
        job = Rewrite(database, tenants)
        if not job.begin(keys):
            return say(f"Database {database.name} is encrypted already.")
        batch = Batch(f"{command}ed", dry_run=False)
        batch.run(database.read(thread_ids), job.thread)
        if batch.failed:
            complain(
                f"No server starts until the database is {command}ed whole. Mend the cause and run "
                f"this again, or go back with `deerflow {way_back}` and delete those threads."
            )
            raise typer.Exit(1)
        for table, number in job.shared():
            say(f"{table}: {count(number, 'row')} {batch.done}")
        job.finish()
    say(f"Database {database.name} is {batch.done}.")
    if not tenants:
        return say("Take the key out of the settings before you start a server.")
    others = "" if database.is_sqlite else "Postgres's own log, replicas and "
    return say(f"The clear text is still in {others}any backups from before.")


def rotate(context: CommandContext) -> None:
    with context.existing_database(writes=True) as database:
        if not (ring := database.ring):
            raise ConfigError(f"Database {database.name} is not encrypted, so it has no keys")
        rewrapped = failed = 0
        for tenant, outcome in rotate_keys(database):
            if isinstance(outcome, int):
                rewrapped += outcome
            else:
                failed += 1
                complain(f"failed {tenant}: {outcome}")
        say(f"{count(rewrapped, 'key')} wrapped anew, {count(failed, 'tenant')} failed")
        say(f"The database now needs: {', '.join(database.read(ring.wrappers)) or 'no key yet'}")
    if failed:
        raise typer.Exit(1)
