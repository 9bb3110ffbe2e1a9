"""Shares the machine: threads are filled side by side, and whatever is timed has it alone."""

import asyncio
import gc
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar

from benchmarks.client import Http
from benchmarks.conversation import Conversation
from benchmarks.errors import SetupError
from benchmarks.postgres import Postgres, throwaway_cluster
from benchmarks.servers import ON_POSTGRES, SERVERS, Server
from benchmarks.settings import Settings
from benchmarks.virtualenvs import PACKAGES, programs_of

T = TypeVar("T")


class Lab(ExitStack):
    def __init__(self, settings: Settings, scratch: Path, postgres_url: str | None) -> None:
        super().__init__()
        self.settings = settings
        self.postgres = Postgres(postgres_url) if postgres_url else None
        self.postgres_description = ""
        self.started = time.monotonic()
        #: A job that keeps a core busy holds one of these.
        self.cores = asyncio.Semaphore(os.cpu_count() or 1)
        self._scratch = scratch
        self._servers: set[Server] = set()
        self._door = asyncio.Lock()
        self._sharing = 0
        self._empty = asyncio.Event()
        self._empty.set()
        spawn = multiprocessing.get_context("spawn")
        self._helper = self.enter_context(ProcessPoolExecutor(1, spawn))

    def prepare(self, name: str) -> None:
        """Get what the server needs, or say why it cannot be had."""
        if name in ON_POSTGRES:
            self.postgres = self.postgres or self.enter_context(throwaway_cluster(self._scratch))
            self.postgres_description = self.postgres.describe()
        if name in PACKAGES:
            programs_of(name)

    @contextmanager
    def new_server(self, name: str) -> Iterator[Server]:
        """Yield a server, not yet started, with an empty database."""
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(".bench", dir=self._scratch))
            database = None
            if self.postgres and name in ON_POSTGRES:
                database = stack.enter_context(self.postgres.new_database())
            server = SERVERS[name](Path(folder), database)
            self._servers.add(server)
            stack.callback(self._servers.remove, server)
            stack.callback(server.kill)
            yield server

    @asynccontextmanager
    async def serve(self, name: str, **variables: str) -> AsyncIterator[Http]:
        """Start a new server. It is made and removed while nothing is being timed."""
        with ExitStack() as stack:
            async with self.shared():
                server = stack.enter_context(self.new_server(name))
                server.variables = variables
                await server.start()
            async with aclosing(Http(server)) as http:
                yield http
            async with self.shared():
                stack.close()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        """For a short piece of work that is not timed."""
        async with self._door:
            self._sharing += 1
            self._empty.clear()
        try:
            yield
        finally:
            self._sharing -= 1
            if not self._sharing:
                self._empty.set()

    @asynccontextmanager
    async def alone(self, *timed: Http) -> AsyncIterator[None]:
        """Let the shared work pause, and suspend the other servers, which work even when idle."""
        async with self._door:
            await self._empty.wait()
            others = self._servers - {http.server for http in timed}
            for server in others:
                server.send(signal.SIGSTOP)
            gc.disable()
            try:
                os.sync()  # or a commit would wait for what others have written
                yield
            finally:
                gc.enable()
                for server in others:
                    server.send(signal.SIGCONT)

    async def elsewhere(self, call: Callable[[], T]) -> T:
        """Run `call` in another process."""
        return await asyncio.wrap_future(self._helper.submit(call))

    async def fill(self, http: Http, talk: Conversation, turns: int, *, mix: bool = False) -> None:
        """Take streamed turns up to `turns`. With `mix` every other one is a `runs/wait`."""
        while talk.turns < turns:
            async with self.shared():
                take = http.wait if mix and talk.turns % 2 else http.stream
                (await take(talk.next_turn())).check()

    async def stored_bytes(self, http: Http) -> int:
        """Stop the server cleanly, and return the size of its database."""
        async with self.shared():
            if not await http.server.stop():
                raise SetupError(f"The server did not stop: {http.server.log_tail()}")
            return http.server.stored_bytes()
