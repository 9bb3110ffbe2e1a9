"""The servers' processes: how each starts, stops, and shows what it has stored."""

import asyncio
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks.errors import SetupError
from benchmarks.postgres import Postgres, free_port
from benchmarks.virtualenvs import programs_of

PROJECT = Path(__file__).parent / "project"
_PATIENCE_SECONDS = 180
_FOREIGN_SETTINGS = ("DEERFLOW_", "LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "REDIS_", "POSTGRES_")


class Server(ABC):
    """A server on a copy of the project, which finds its data again after a restart."""

    health = "/ok"
    keeps_port = False

    def __init__(self, folder: Path, postgres: Postgres | None) -> None:
        self.folder = folder
        self.postgres = postgres
        self.variables: dict[str, str] = {}
        #: Other processes that belong to it, and that stop and are counted with it.
        self.companions: list[Server] = []
        self.port = 0
        self._process: subprocess.Popen[bytes] | None = None
        shutil.copytree(PROJECT, folder, dirs_exist_ok=True)

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def stored_bytes(self) -> int:
        """Return the size of the whole database. The server must have stopped."""

    def environment(self) -> dict[str, str]:
        return {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_SETTINGS)}

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(self) -> None:
        self._spawn()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        async with aiohttp.ClientSession() as http:
            while self.running and time.monotonic() < deadline:
                with suppress(aiohttp.ClientError):
                    async with http.get(self.url + self.health) as response:
                        if response.ok:
                            return
                await asyncio.sleep(0.1)
        raise SetupError(f"The server did not start: {self.log_tail()}")

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> bool:
        """Return whether `how` was enough. The server is stopped either way."""
        self.send(how)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.running and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        obeyed = not self.running
        self.kill()
        return obeyed

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        for server in (self, *self.companions):
            if server._process:
                server._process.wait()

    def send(self, number: signal.Signals) -> None:
        for companion in self.companions:
            companion.send(number)
        if self._process and self.running:
            os.killpg(self._process.pid, number)

    def log_tail(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")[-1500:]

    def cpu_ms(self) -> float:
        """Return the CPU time so far. That of Postgres is not part of it."""
        return sum(sum(process.cpu_times()[:2]) for process in self._tree()) * 1000

    def exact_cpu_ms(self) -> float:
        """Like `cpu_ms`, which counts in steps of 10 ms, but of the living threads only."""
        files = (f for p in self._tree() for f in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files) / 1e6

    def peak_mb(self) -> float:
        """Return the kernel's high-water mark of resident memory, which no sampling can miss."""
        status = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in self._tree())
        return sum(map(int, re.findall(r"VmHWM:\s+(\d+)", status))) * 1024 / 1e6

    def resident_mb(self) -> float:
        return float(sum(process.memory_info().rss for process in self._tree()) / 1e6)

    def _tree(self) -> list[psutil.Process]:
        assert self._process
        root = psutil.Process(self._process.pid)
        others = (process for companion in self.companions for process in companion._tree())
        return [root, *root.children(recursive=True), *others]

    def _spawn(self) -> None:
        self.port = self.port if self.keeps_port else free_port()
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self.command(), "--host", "127.0.0.1", "--port", str(self.port)],
                cwd=self.folder,
                env=self.environment() | self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


class Deerflow(Server):
    mode = "full"

    @property
    def database_url(self) -> str:
        return self.postgres.url if self.postgres else f"sqlite:///{self.folder}/threads.db"

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "deerflow_cli", "serve", "--checkpoint-mode", self.mode]

    def environment(self) -> dict[str, str]:
        checkout = str(PROJECT.parent.parent)
        own = {"PYTHONPATH": checkout, "DEERFLOW_DATABASE_URL": self.database_url}
        return super().environment() | own

    def stored_bytes(self) -> int:
        if self.postgres:
            return self.postgres.size()
        return sum(file.stat().st_size for file in self.folder.glob("threads.db*"))

    def used_bytes(self) -> int:
        """Return the size of the SQLite pages that are in use. The server may be running."""
        with closing(sqlite3.connect(self.folder / "threads.db")) as database:
            pages, free, size = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
        return int((pages - free) * size)


class DeerflowDelta(Deerflow):
    mode = "delta"


class Worker(Deerflow):
    def command(self) -> list[str]:
        return ["worker" if part == "serve" else part for part in super().command()]


class Bare(Server):
    """`project/bare.py`, which only takes turns."""

    def command(self) -> list[str]:
        flags = ["--log-level", "error", "--lifespan", "off", "--no-proxy-headers"]
        return [sys.executable, "-m", "uvicorn", "bare:app", *flags]

    def stored_bytes(self) -> int:
        return 0


class LanggraphDev(Server):
    def command(self) -> list[str]:
        flags = "--no-browser --no-reload --allow-blocking --n-jobs-per-worker 32"
        program = str(programs_of("langgraph-dev") / "langgraph")
        return [program, "dev", *flags.split(), "--server-log-level", "ERROR"]

    def environment(self) -> dict[str, str]:
        return super().environment() | {
            "LANGGRAPH_CLI_NO_ANALYTICS": "1",
            "LANGGRAPH_NO_VERSION_CHECK": "true",
            "LANGSMITH_TRACING": "false",
            "LOG_LEVEL": "ERROR",
        }

    def stored_bytes(self) -> int:
        files = (self.folder / ".langgraph_api").rglob("*")
        return sum(file.stat().st_size for file in files if file.is_file())


class Aegra(Server):
    health = "/health"
    _empty_bytes = 0

    def command(self) -> list[str]:
        # `aegra serve` runs this as a child. Without the parent Aegra needs less memory.
        python = str(programs_of("aegra") / "python")
        flags = ["--log-level", "error", "--no-access-log"]
        return [python, "-m", "uvicorn", "aegra_api.main:app", *flags]

    def environment(self) -> dict[str, str]:
        assert self.postgres
        return super().environment() | {
            "AEGRA_CONFIG": str(self.folder / "langgraph.json"),
            "DATABASE_URL": self.postgres.url,
            "AUTH_TYPE": "noop",
            "ENV_MODE": "PRODUCTION",
            "HOST": "127.0.0.1",
            "PORT": str(self.port),
            "LANGSMITH_TRACING": "false",
            "LOG_LEVEL": "ERROR",
        }

    async def start(self) -> None:
        assert self.postgres
        await super().start()
        self._empty_bytes = self._empty_bytes or self.postgres.size()

    def stored_bytes(self) -> int:
        """Leave out the several megabytes of an empty database."""
        assert self.postgres
        return self.postgres.size() - self._empty_bytes


SERVERS: dict[str, type[Server]] = {
    "deerflow": Deerflow,
    "deerflow-delta": DeerflowDelta,
    "deerflow-postgres": Deerflow,
    "bare": Bare,
    "langgraph-dev": LanggraphDev,
    "aegra": Aegra,
}
ON_POSTGRES = ("deerflow-postgres", "aegra")
