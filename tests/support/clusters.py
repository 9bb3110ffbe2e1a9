"""Several processes on one Postgres, and the graph `work` of the project `cluster`."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from support.servers import Server, eventually
from support.talking import user

TURN = ["hi", "before", "after"]


class Gate:
    """Holds a run in its node `pause`, or a state update in its reducer."""

    def __init__(self, folder):
        self.folder = folder
        self.context = {"gate": str(folder)}

    @property
    def visitors(self):
        """The id of each process that has come to the gate."""
        file = self.folder / "visits"
        return [int(line) for line in file.read_text().split()] if file.exists() else []

    def reached(self, times=1):
        eventually(lambda: len(self.visitors) >= times)

    def open(self):
        (self.folder / "open").touch()

    def hold(self, server, *, blocks=False, **options):
        """Start a run on a new thread. Return both ids once it stands at the gate."""
        thread, times = server.sdk.threads.create()["thread_id"], len(self.visitors) + 1
        context = self.context | {"blocks": blocks}
        run = server.sdk.runs.create(thread, "work", input=user("hi"), context=context, **options)
        self.reached(times)
        return thread, run["run_id"]


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@contextmanager
def together(folders, database, env, *kinds):
    """Start processes at the same moment. Each kind is a class and its arguments."""
    servers = [
        kind("cluster", folders.mktemp("process"), database=database, env=env, arguments=arguments)
        for kind, *arguments in kinds
    ]
    try:
        with ThreadPoolExecutor(len(servers)) as pool:
            yield [*pool.map(Server.start, servers)]
    finally:
        for server in servers:
            server.stop(signal.SIGKILL)


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True, application_name="test") as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


def cut_connections(url):
    """End the connections that deerflow has to this database, and to no other."""
    return sql(
        url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = current_database() AND application_name = 'deerflow'",
    )
