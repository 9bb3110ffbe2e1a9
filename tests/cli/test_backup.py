"""`deerflow backup`, and a database from a newer version."""

import signal
import sqlite3
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa
from support import clusters
from support.clusters import TURN
from support.forked import Forked
from support.talking import new_thread, texts, transcript, user

from deerflow.errors import ConfigError
from deerflow.maintenance.backup import back_up
from deerflow.persistence.database import Database

gate = clusters.gate


def test_a_copy_of_a_busy_database_can_be_served_and_its_runs_go_on(serve, tmp_path, gate):
    server, copy = serve("cluster"), tmp_path / "back ups" / "copy.db"
    thread, held = new_thread(server.sdk, "hi", graph="work"), gate.hold(server)
    done = threading.Event()

    def talk():
        while not done.is_set():
            server.sdk.runs.wait(thread, "work", input=user("hi"))

    talker = threading.Thread(target=talk)
    talker.start()
    with Forked("backup", copy, "--database", server.database, cwd=tmp_path) as backup:
        status = backup.wait()
        done.set()
        talker.join()
        assert status == 0, backup.output
    assert [*copy.parent.iterdir()] == [copy]
    assert copy.stat().st_mode & 0o077 == 0

    server.stop(signal.SIGKILL)
    gate.open()
    server.database = f"sqlite:///{copy}"
    sdk = server.start().sdk
    assert texts(sdk.runs.join(*held)) == TURN
    sdk.runs.wait(thread, "work", input=user("hi"))
    assert transcript(sdk, thread) == TURN * len(sdk.runs.list(thread, limit=10_000))


def test_a_backup_destroys_nothing(tmp_path):
    file, other = tmp_path / "threads.db", tmp_path / "other"
    url = f"sqlite:///{file}"
    other.write_text("precious")
    (tmp_path / "link").symlink_to(file)
    with closing(sqlite3.connect(tmp_path / "foreign.db")) as foreign:
        foreign.execute("CREATE TABLE notes (text)")
    with Database(url), Database(f"sqlite:///{tmp_path}/live.db"):
        for source, target, replace, cause in [
            (url, other, False, "exists already"),
            (url, tmp_path / "link", True, "of the database itself"),
            (url, tmp_path / "threads.db-wal", True, "of the database itself"),
            (url, tmp_path / "live.db", True, "is in use"),
            (url, tmp_path, True, "is a folder"),
            (url, other / "copy.db", True, "No backup was written"),
            (f"{url}x", other, True, "does not exist"),
            (f"sqlite:///{tmp_path}/foreign.db", other, True, "has no tables"),
            ("postgresql://me:secret@127.0.0.1/name", other, True, r"\*\*\*.*pg_dump"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                back_up(source, target, replace=replace)
        assert other.read_text() == "precious"
        back_up(url, other, replace=True)
    Database(f"sqlite:///{other}").close()


def test_a_database_from_a_newer_version_is_refused(database_url):
    with Database(database_url) as database:
        database.write(lambda t: t.execute(sa.text("UPDATE deerflow_schema SET version_num = '9'")))
    with pytest.raises(ConfigError, match=r"schema version 9.*Upgrade deerflow-threads"):
        Database(database_url)
