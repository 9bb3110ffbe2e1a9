"""One server for a database, so that a starting server may take over every unfinished run."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from filelock import FileLock, Timeout

from deerflow.errors import ConfigError
from deerflow.persistence.database import Database
from deerflow.persistence.transaction import driver_errors

_POSTGRES_LOCK = 0x6465657266_02
#: A server that was just killed may hold its lock for a moment longer.
_PATIENCE_SECONDS = 2


@contextmanager
def sole_server(database: Database) -> Iterator[None]:
    """Hold a lock that ends with this process, however that ends."""
    taken = ConfigError(
        f"Another deerflow server is using {database.name}. "
        "Stop it, or give this one another database with --database."
    )
    if not database.is_sqlite:
        with driver_errors(database.name):
            connection = database.engine.connect()
        try:
            connection.exec_driver_sql(f"SET lock_timeout = '{_PATIENCE_SECONDS}s'")
            try:
                connection.execute(sa.select(sa.func.pg_advisory_lock(_POSTGRES_LOCK)))
            except sa.exc.OperationalError:
                raise taken from None
            connection.commit()
            yield
        finally:
            connection.invalidate()
    elif database.path:
        try:
            held = FileLock(f"{database.path.resolve()}.lock").acquire(_PATIENCE_SECONDS)
        except Timeout:
            raise taken from None
        with held:
            yield
    else:
        yield
