"""SQLite's connections, and the one thread that writes."""

import queue
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import sqlalchemy as sa

from deerflow.errors import ConfigError, DatabaseUnavailableError
from deerflow.persistence.transaction import Transaction, driver_errors

T = TypeVar("T")
_Job = tuple[Callable[[Transaction], Any], "Future[Any]"]

#: The first with RETURNING.
_OLDEST = (3, 35)
#: On macOS, fsync leaves the data in the drive's cache. On other systems these change nothing.
_FULL_SYNC = ("fullfsync = ON", "checkpoint_fullfsync = ON")
_PRAGMAS = (
    "auto_vacuum = INCREMENTAL",  # takes effect on a new file, and lets pruning shrink it
    "journal_mode = WAL",
    "synchronous = FULL",  # a commit survives a power cut
    "secure_delete = ON",  # deleted text does not linger in free pages
    "wal_autocheckpoint = 256",
    "journal_size_limit = 1048576",
)
_BUSY_SECONDS = 30
_MAX_BATCH = 64
#: How long every write may wait for readers to leave the log, so that it can be emptied.
_SCRUB_MILLISECONDS = 50


def file_of(url: sa.URL) -> Path | None:
    """Return the file that `url` names, or None for a database in memory."""
    if not url.database or url.database == ":memory:":
        return None
    return Path(url.database).expanduser().absolute()


def check_version() -> None:
    if sqlite3.sqlite_version_info < _OLDEST:
        found, needed = (".".join(map(str, v)) for v in (sqlite3.sqlite_version_info, _OLDEST))
        raise ConfigError(
            f"This Python has SQLite {found}, and deerflow-threads needs {needed} or newer. Use "
            "another build of Python, such as one from `uv python install`, or Postgres."
        )


def sync_fully(connection: sqlite3.Connection) -> None:
    for pragma in _FULL_SYNC:
        connection.execute(f"PRAGMA {pragma}")


def create_engine(path: Path | None, *, readers: int) -> sa.Engine:
    check_version()

    def connect() -> sqlite3.Connection:
        # The driver opens no transaction by itself: `Writer` and `Database` say how each begins.
        connection = sqlite3.connect(
            path or ":memory:", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        sync_fully(connection)
        fresh = connection.execute("PRAGMA page_count").fetchone()[0] == 0
        for pragma in _PRAGMAS if fresh else _PRAGMAS[1:]:
            connection.execute(f"PRAGMA {pragma}")
        return connection

    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    return sa.create_engine(
        "sqlite://",
        creator=connect,
        poolclass=sa.QueuePool,
        pool_size=readers + 1,
        max_overflow=-1,
        pool_use_lifo=True,
        hide_parameters=True,
    )


def driver(connection: sa.Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def scrub_log(connection: sa.Connection) -> None:
    """Empty the write-ahead log. Until then it and the file keep the pages of deleted rows.

    If a long read is in the way, they go as later writes reuse the log.
    """
    raw = driver(connection)
    raw.execute(f"PRAGMA busy_timeout = {_SCRUB_MILLISECONDS}")
    with suppress(sqlite3.OperationalError):  # the deletion has been committed regardless
        raw.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    raw.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")


class Snapshots:
    """Connections for reading. They stay checked out, as the pool costs more than a lookup."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._idle: deque[tuple[sa.Connection, sqlite3.Cursor]] = deque()

    def read(self, work: Callable[[Transaction], T]) -> T:
        try:
            connection, cursor = link = self._idle.pop()
        except IndexError:
            connection = self._engine.connect()
            connection, cursor = link = connection, driver(connection).cursor()
        transaction = Transaction(connection, cursor)
        try:
            cursor.execute("BEGIN")
            result = work(transaction)
        finally:
            if cursor.connection.in_transaction:
                cursor.execute("ROLLBACK")  # which, unlike `rollback()`, is compiled once
            self._idle.append(link)
        transaction.committed()
        return result

    def close(self) -> None:
        while self._idle:
            connection, cursor = self._idle.pop()
            cursor.close()
            connection.close()


class Writer:
    """Runs every write, and commits whatever has queued with one sync of the disk."""

    def __init__(self, engine: sa.Engine, name: str) -> None:
        self._connection = engine.connect()
        self._driver = driver(self._connection)
        self._cursor = self._driver.cursor()
        self._name = name
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="deerflow-write", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[Transaction], T]) -> "Future[T]":
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        if self._open:
            self._jobs.put((work, future))
        else:
            future.set_exception(DatabaseUnavailableError(f"Database {self._name} is closed"))
        return future

    def shutdown(self) -> None:
        self._open = False
        self._jobs.put(None)
        self._thread.join()
        self._cursor.close()  # its last statement would keep the file open, and the log unmerged
        self._connection.close()

    def _serve(self) -> None:
        while job := self._jobs.get():
            batch = [job]
            while len(batch) < _MAX_BATCH and not self._jobs.empty():
                if not (job := self._jobs.get()):
                    self._jobs.put(None)
                    break
                batch.append(job)
            try:
                with driver_errors(self._name):
                    self._commit(batch)
            except Exception as error:  # noqa: BLE001 - each caller gets it through its future
                self._driver.rollback()
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)

    def _commit(self, batch: list[_Job]) -> None:
        """Run each job in a savepoint, so that one that fails takes no other with it."""
        finished: list[tuple[Transaction, Any, Future[Any]]] = []
        failed: list[tuple[Exception, Future[Any]]] = []
        self._driver.execute("BEGIN IMMEDIATE")
        for work, future in batch:
            transaction = Transaction(self._connection, self._cursor)
            self._driver.execute("SAVEPOINT job")
            try:
                with driver_errors(self._name):
                    finished.append((transaction, work(transaction), future))
            except Exception as error:
                if not self._driver.in_transaction:
                    raise  # SQLite has rolled back the whole batch
                self._driver.execute("ROLLBACK TO job")
                failed.append((error, future))
        self._driver.execute("COMMIT")
        for transaction, result, future in finished:
            transaction.committed()
            future.set_result(result)
        for failure, future in failed:
            future.set_exception(failure)
