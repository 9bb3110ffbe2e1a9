"""A Postgres server for the run: a throwaway cluster, or one that is given."""

import itertools
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import psycopg

from benchmarks.errors import SetupError
from benchmarks.virtualenvs import run

#: An idle connection reports its transactions to the statistics after 10 seconds.
REPORT_SECONDS = 10.5
#: Below the ports that Linux gives to connections, which could take one while its server starts.
_PORTS = itertools.count(10_000 + secrets.randbelow(20_000))


def free_port() -> int:
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@dataclass(frozen=True)
class Postgres:
    url: str

    def describe(self) -> str:
        version, fsync, commit = (
            self._ask(f"SHOW {name}") for name in ("server_version", "fsync", "synchronous_commit")
        )
        return f"Postgres {version.split()[0]} (fsync {fsync}, synchronous_commit {commit})"

    def size(self) -> int:
        return int(self._ask("SELECT pg_database_size(current_database())"))

    def activity(self) -> dict[str, float]:
        """Return the counts so far of this database's transactions, and of the cluster's WAL.

        `commits` has those that only read too. `writes` has those that got a transaction id.
        """
        queries = {
            "commits": "SELECT xact_commit FROM pg_stat_database WHERE datname = current_catalog",
            "writes": "SELECT pg_snapshot_xmax(pg_current_snapshot())::text",
            "wal": "SELECT pg_current_wal_insert_lsn() - '0/0'",
        }
        columns = ", ".join(f"({query})::float8" for query in queries.values())
        counts = dict(zip(queries, self._ask(f"SELECT ARRAY[{columns}]"), strict=True))
        return counts | self._cpu()

    def vacuum(self) -> None:
        self._ask("VACUUM df_events, df_thread_keys")

    def since(self, before: dict[str, float]) -> dict[str, float]:
        time.sleep(0.5)  # connections report as they close
        return {name: count - before[name] for name, count in self.activity().items()}

    @contextmanager
    def new_database(self) -> Iterator["Postgres"]:
        name = f"bench_{secrets.token_hex(6)}"
        self._ask(f"CREATE DATABASE {name}")
        try:
            yield Postgres(urlsplit(self.url)._replace(path=f"/{name}").geturl())
        finally:
            self._ask(f"DROP DATABASE {name} WITH (FORCE)")

    def _cpu(self) -> dict[str, float]:
        """Return the CPU time of all the cluster's processes, if they are on this machine."""
        one = self._ask("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
        with suppress(psutil.Error):
            if (parent := psutil.Process(one).parent()) and parent.name() == "postgres":
                time.sleep(0.05)  # until the process that has answered is counted as its child
                seconds = sum(sum(p.cpu_times()[:4]) for p in [parent, *parent.children()])
                return {"cpu_ms": 1000 * seconds}
        return {}

    def _ask(self, statement: str) -> Any:
        try:
            with psycopg.connect(self.url, autocommit=True, connect_timeout=20) as connection:
                cursor = connection.execute(statement)
                return cursor.fetchall()[0][0] if cursor.description else None
        except psycopg.Error as error:
            raise SetupError(f"Postgres: {error}") from None


@dataclass(frozen=True)
class Cluster(Postgres):
    """A server of our own, which may therefore be stopped."""

    folder: Path
    user: str | None

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {urlsplit(self.url).port} -k '' -c max_connections=300"
        self._control("--log", self.folder / "log", "--options", options, "start")

    def crash(self) -> None:
        """Stop at once and without a checkpoint, so that the next start has to recover."""
        if (self.folder / "data" / "postmaster.pid").exists():
            self._control("--mode=immediate", "stop")

    def _control(self, *arguments: str | Path) -> None:
        data = self.folder / "data"
        run(_programs() / "pg_ctl", "--pgdata", data, "--wait", *arguments, user=self.user)


@contextmanager
def throwaway_cluster(scratch: Path) -> Iterator[Cluster]:
    """Run a cluster with the default durability, on loopback."""
    programs, port, password = _programs(), free_port(), secrets.token_hex(16)
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
    with tempfile.TemporaryDirectory(prefix="bench-postgres-", dir=scratch) as name:
        folder = Path(name)
        data, secret = folder / "data", folder / "password"
        secret.write_text(password)
        if user:
            shutil.chown(folder, user)
            shutil.chown(secret, user)
        access = ["--username=bench", "--auth=scram-sha-256", f"--pwfile={secret}"]
        run(programs / "initdb", data, "--encoding=UTF8", "--no-locale", *access, user=user)
        cluster = Cluster(f"postgresql://bench:{password}@127.0.0.1:{port}/postgres", folder, user)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.crash()


def _programs() -> Path:
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    if initdb := shutil.which("initdb") or next(iter(packaged), None):
        return Path(initdb).resolve().parent
    raise SetupError("Postgres's initdb was not found. Install Postgres, or give --postgres URL.")
