"""What the operating system and its SQLite must offer."""

import sqlite3
import sys

import pytest
import sqlalchemy as sa

from deerflow.errors import ConfigError
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.persistence.database import Database


def test_an_old_sqlite_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path / 'threads.db'}"
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    for kind in (Database, ReadOnlyDatabase):
        with pytest.raises(ConfigError, match=r"SQLite 3\.34\.1.* needs 3\.35"):
            kind(url)
    assert [*tmp_path.iterdir()] == []
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 35, 0))
    Database(url).close()


def test_commits_and_checkpoints_empty_the_cache_of_the_drive(tmp_path):
    def settings(transaction):
        names = ("synchronous", "fullfsync", "checkpoint_fullfsync")
        return [transaction.execute(sa.text(f"PRAGMA {name}")).scalar() for name in names]

    for _ in ("new", "existing"):
        with Database(f"sqlite:///{tmp_path / 'threads.db'}") as database:
            assert database.write(settings) == database.read(settings) == [2, 1, 1]


def test_postgres_is_refused_on_windows(postgres_url, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="not supported on Win"):
        patch.setattr(sys, "platform", "win32")
        Database(postgres_url)
