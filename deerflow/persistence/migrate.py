"""Bringing a database to the schema of this version."""

from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from deerflow import __version__
from deerflow.errors import ConfigError
from deerflow.persistence.transaction import Transaction

if TYPE_CHECKING:
    from alembic.config import Config

VERSION_TABLE = "deerflow_schema"
_SCRIPTS = Path(__file__).parent / "migrations"
_POSTGRES_LOCK = 0x6465657266_01


def known_revisions() -> list[str]:
    """Return the schema versions, oldest first. A migration's file name starts with its own."""
    return sorted(path.name.partition("_")[0] for path in _SCRIPTS.glob("versions/[0-9]*.py"))


def stored_revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    query = sa.select(sa.column("version_num", sa.Text)).select_from(sa.table(VERSION_TABLE))
    return connection.execute(query).scalar()


def take_turns(transaction: Transaction) -> None:
    """Wait for any other process that is changing the schema. SQLite's one writer does already."""
    if transaction.connection.dialect.name == "postgresql":
        # Importing alembic on a busy machine must not be taken for a frozen process.
        transaction.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = '60s'"))
        transaction.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_LOCK)))


def migrate(transaction: Transaction) -> None:
    """Apply the missing migrations."""
    take_turns(transaction)
    connection = transaction.connection
    stored, known = stored_revision(connection), known_revisions()
    if stored == known[-1]:
        return
    if stored is not None and stored not in known:
        raise ConfigError(
            f"The database has schema version {stored}, and deerflow-threads {__version__} knows "
            f"only those up to {known[-1]}. Upgrade deerflow-threads."
        )
    from alembic import command  # slow to import, and seldom needed

    command.upgrade(alembic_config(connection), "head")


def alembic_config(connection: sa.Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
    return config
