"""One server for a SQLite file, so that a starting server may take over every unfinished run."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from deerflow.errors import ConfigError
from deerflow.persistence.database import Database

#: A server that was just killed may hold its lock for a moment longer.
_PATIENCE_SECONDS = 2


@contextmanager
def sole_server(database: Database) -> Iterator[None]:
    """Hold a lock that ends with this process, however that ends."""
    if database.path is None:
        yield
        return
    try:
        held = FileLock(f"{database.path.resolve()}.lock").acquire(_PATIENCE_SECONDS)
    except Timeout:
        raise ConfigError(
            f"Another deerflow server is using {database.name}. Stop it, or give this one another "
            "database with --database. Several processes can share a Postgres database."
        ) from None
    with held:
        yield
