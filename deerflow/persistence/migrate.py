"""Bringing a database to the schema of this version."""

from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from deerflow import __version__
from deerflow.errors import ConfigError
from deerflow.persistence.schemas import VERSION_TABLE, enter_home, home_schema
from deerflow.persistence.transaction import Transaction

if TYPE_CHECKING:
    from alembic.config import Config

__all__ = ["VERSION_TABLE", "alembic_config", "known_revisions", "migrate", "stored_revision"]

_SCRIPTS = Path(__file__).parent / "migrations"


def known_revisions() -> list[str]:
    """Return the schema versions, oldest first. A migration's file name starts with its own."""
    return sorted(path.name.partition("_")[0] for path in _SCRIPTS.glob("versions/[0-9]*.py"))


def stored_revision(connection: sa.Connection) -> str | None:
    is_postgres = connection.dialect.name == "postgresql"
    return _revision_in(connection, home_schema(connection) if is_postgres else None)


def _revision_in(connection: sa.Connection, schema: str | None) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE, schema):
        return None
    table = sa.table(VERSION_TABLE, schema=schema)
    query = sa.select(sa.column("version_num", sa.Text)).select_from(table)
    return connection.execute(query).scalar()


def migrate(transaction: Transaction) -> None:
    """Apply the missing migrations. On SQLite, the one writer keeps other processes out."""
    connection = transaction.connection
    schema = enter_home(connection) if connection.dialect.name == "postgresql" else None
    stored, known = _revision_in(connection, schema), known_revisions()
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
