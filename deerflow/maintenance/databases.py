"""Looking at a database without changing it, and giving its free space back."""

import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from deerflow.errors import ConfigError, MissingExtraError
from deerflow.persistence import sqlite, tables
from deerflow.persistence.database import Database
from deerflow.persistence.encryption import Keys
from deerflow.persistence.encryption.state import give_keys, open_ring
from deerflow.persistence.migrate import known_revisions, stored_revision
from deerflow.persistence.schemas import home_schema, quoted, use_search_path
from deerflow.persistence.transaction import Transaction, driver_errors
from deerflow.persistence.urls import display_url, parse_url, split_search_path

if TYPE_CHECKING:
    from deerflow.persistence.encryption.ring import KeyRing

_BUSY_SECONDS = 30
#: A program that has just ended may seem to be there for a moment longer.
_PATIENCE_SECONDS = 2
#: How many pages one write gives back, so that a server's writes get their turn.
_PAGES_AT_ONCE = 2000


def connect_read_only(path: Path) -> sqlite3.Connection:
    # A file in WAL mode needs a second one beside it, unless it is known never to change.
    frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    uri = f"{path.as_uri()}?mode=ro&immutable={int(frozen)}"
    return sqlite3.connect(
        uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )


def is_absent(url: str) -> bool:
    """Whether `url` names a SQLite file that has not been made yet."""
    parsed = parse_url(url)
    if parsed.get_backend_name() != "sqlite":
        return False
    path = sqlite.file_of(parsed)
    return path is None or not path.exists()


def postgres_engine(url: sa.URL, *, writes: bool) -> sa.Engine:
    """Each transaction must be begun through SQLAlchemy, which gives it the URL's search path."""
    try:
        from deerflow.persistence.connecting import create_engine
    except ImportError as error:
        raise MissingExtraError("Postgres", "postgres", error) from None
    engine = create_engine(url, writes=writes, paramstyle="format")
    if (path := split_search_path(url)[1]) is not None:
        sa.event.listen(engine, "begin", lambda connection: use_search_path(connection, path))
    return engine


class ReadOnlyDatabase:
    """Any SQLite or Postgres database, on a connection that refuses to write."""

    def __init__(self, url: str) -> None:
        self.name = display_url(url)
        #: None for a database in the clear, and until `unlock`.
        self.ring: KeyRing | None = None
        parsed = parse_url(url)
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        if self.is_sqlite:
            sqlite.check_version()
            path = sqlite.file_of(parsed)
            if path is None or not path.is_file():
                raise ConfigError(f"Database {self.name} does not exist")
            self._engine = sa.create_engine(
                "sqlite://", creator=lambda: connect_read_only(path), poolclass=sa.QueuePool
            )
            return
        self._engine = postgres_engine(parsed, writes=False).execution_options(
            isolation_level="REPEATABLE READ", postgresql_readonly=True
        )

    def close(self) -> None:
        self._engine.dispose()
        if self.ring:
            self.ring.calls.close()

    def unlock(self, keys: Keys) -> None:
        """Refuse keys that do not open the database. One in the clear needs none."""
        with self.snapshot() as transaction:
            self.ring = open_ring(transaction, keys, self.name)

    @contextmanager
    def snapshot(self) -> Iterator[Transaction]:
        with driver_errors(self.name), self._engine.connect() as connection:
            if self.is_sqlite:
                sqlite.driver(connection).execute("BEGIN")
            else:
                connection.begin()
            transaction = Transaction(connection)
            if self.ring:
                give_keys(transaction, self.ring, None, may_wait=True)
            yield transaction

    def revision(self) -> str | None:
        """Return the version of our schema, or None if the database has none of our tables."""
        with self.snapshot() as transaction:
            return stored_revision(transaction.connection)

    @cached_property
    def lacking(self) -> frozenset[str]:
        """What a later version of our schema adds: `table`, or `table.column`."""
        found: set[str] = set()
        with self.snapshot() as transaction:
            inspector = sa.inspect(transaction.connection)
            for name, table in tables.metadata.tables.items():
                if not inspector.has_table(name):
                    found.add(name)
                    continue
                present = {column["name"] for column in inspector.get_columns(name)}
                found |= {
                    f"{name}.{column.name}" for column in table.c if column.name not in present
                }
        return frozenset(found)

    def require_current_schema(self) -> None:
        """An older version will do, since the commands read nothing that it is `lacking`."""
        stored, known = self.revision(), known_revisions()
        if stored is None:
            raise ConfigError(
                f"Database {self.name} has no tables of deerflow-threads. If it is a stock "
                "saver's, bring its threads in with `deerflow import --from`."
            )
        if stored not in known:
            raise ConfigError(
                f"Database {self.name} has schema version {stored}, not {known[-1]}. "
                "Upgrade deerflow-threads."
            )


def disk_bytes(transaction: Transaction, names: Collection[str] = tables.metadata.tables) -> int:
    """Return the size of a SQLite file, or that of these Postgres tables with their indexes."""
    if transaction.connection.dialect.name == "sqlite":
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(transaction.execute(sa.text(query)).scalar_one())
    sizes = [sa.func.pg_total_relation_size(sa.func.to_regclass(name)) for name in names]
    return sum(size or 0 for size in transaction.execute(sa.select(*sizes)).one())


def is_in_use(url: str) -> bool:
    """Whether another program has a SQLite file open, or one of ours is connected to Postgres."""
    parsed = parse_url(url)
    if parsed.get_backend_name() != "sqlite":
        others = sa.text(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND "
            "application_name = current_setting('application_name') AND pid <> pg_backend_pid()"
        )
        for _ in range(_PATIENCE_SECONDS * 10):
            with closing(ReadOnlyDatabase(url)) as database, database.snapshot() as transaction:
                if not transaction.execute(others).scalar():
                    return False
            time.sleep(0.1)
        return True
    path = sqlite.file_of(parsed)
    assert path
    with closing(sqlite3.connect(path, _PATIENCE_SECONDS, isolation_level=None)) as probe:
        try:  # in WAL mode, even an idle connection is in the way of this
            probe.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
        except sqlite3.OperationalError as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False


def reclaim_space(database: Database, *, compact: bool = False) -> None:
    """Give free pages back. `compact` rewrites every table, and keeps writers out meanwhile."""
    with driver_errors(database.name), database.engine.connect() as connection:
        if not database.is_sqlite:
            home = quoted(database.read(lambda transaction: home_schema(transaction.connection)))
            names = ", ".join(f"{home}.{name}" for name in tables.metadata.tables)
            connection.execution_options(isolation_level="AUTOCOMMIT", no_parameters=True)
            connection.exec_driver_sql(f"VACUUM {'FULL ANALYZE' if compact else ''} {names}")
            return
        driver = sqlite.driver(connection)
        if compact:
            driver.execute("VACUUM")
        (free,) = driver.execute("PRAGMA freelist_count").fetchone()
        for _ in range(0, free, _PAGES_AT_ONCE):
            driver.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
        driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
