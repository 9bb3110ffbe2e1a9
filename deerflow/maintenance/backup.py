"""Copying a SQLite database that may be in use."""

import os
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from deerflow.errors import ConfigError, DamagedDataError
from deerflow.maintenance.databases import ReadOnlyDatabase, connect_read_only
from deerflow.persistence import sqlite
from deerflow.persistence.encryption import Keys
from deerflow.persistence.urls import display_url, parse_url

_SIDE_FILES = ("-wal", "-shm", "-journal", ".lock")


def back_up(url: str, target: Path, *, replace: bool = False, keys: Keys | None = None) -> None:
    """Write one snapshot to `target`, which appears only once it is whole and on disk.

    It is as encrypted as the database. `keys` are checked, so that the copy is known to open.
    """
    source = _file_of(url, keys)
    _check_target(source, target, replace=replace)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=target.parent) as folder:
            draft = Path(folder, "copy.db")
            draft.touch(0o600)
            _copy(source, draft)
            draft.replace(target)
        if os.name == "posix":
            _sync_folder(target.parent)
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"No backup was written to {target}: {error}") from None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            with suppress(OSError):  # some file systems lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def _file_of(url: str, keys: Keys | None) -> Path:
    parsed = parse_url(url)
    if parsed.get_backend_name() != "sqlite":
        raise ConfigError(f"{display_url(url)} is a Postgres database. Back it up with pg_dump.")
    with closing(ReadOnlyDatabase(url)) as database:
        if database.revision() is None:
            raise ConfigError(f"Database {database.name} has no tables of deerflow-threads")
        if keys is not None:
            database.unlock(keys)
    path = sqlite.file_of(parsed)
    assert path
    return path


def _check_target(source: Path, target: Path, *, replace: bool) -> None:
    own = {Path(f"{source.resolve()}{suffix}") for suffix in ("", *_SIDE_FILES)}
    if target.resolve() in own:
        raise ConfigError(f"{target} is a file of the database itself")
    if target.is_dir():
        raise ConfigError(f"{target} is a folder. Name the file to write.")
    if target.exists() and not replace:
        raise ConfigError(f"{target} exists already. Give --force to replace it.")
    if Path(f"{target}-wal").exists():  # SQLite would apply that log to the copy
        raise ConfigError(f"{target} is in use as a database, as {target}-wal shows")


def _copy(source: Path, draft: Path) -> None:
    with closing(connect_read_only(source)) as live, closing(sqlite3.connect(draft)) as copy:
        sqlite.sync_fully(copy)
        live.backup(copy)  # in one step, so that a server's writes cannot make it start over
        copy.execute("PRAGMA journal_mode = DELETE")  # one file, which needs no second to be read
        (verdict,) = copy.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise DamagedDataError(f"{source} is damaged, so no backup was written: {verdict}")
