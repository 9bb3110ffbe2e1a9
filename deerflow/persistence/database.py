"""Transactions on SQLite and Postgres.

A transaction is a plain function of a `Transaction`. Async callers have it run on a thread, so
sync and async code share one body and the event loop never waits for the disk.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import sqlalchemy as sa
import structlog
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from deerflow.errors import ConfigError, MissingExtraError
from deerflow.persistence import sqlite
from deerflow.persistence.encryption import state
from deerflow.persistence.encryption.handlers import AnswerPendingError, until_answered
from deerflow.persistence.encryption.keys import Keys
from deerflow.persistence.migrate import migrate
from deerflow.persistence.statements import compile_queries
from deerflow.persistence.transaction import Transaction, driver_errors
from deerflow.persistence.urls import (
    allows_prepared_statements,
    display_url,
    parse_url,
    unused_sqlite_parameters,
)
from deerflow.persistence.values.space import SpaceCache

if TYPE_CHECKING:
    from deerflow.persistence.encryption.ring import KeyRing
    from deerflow.persistence.postgres import Connections

__all__ = ["DEFAULT_CACHE_BYTES", "Database", "Work", "display_url", "parse_url", "settled"]

logger = structlog.get_logger(__name__)

T = TypeVar("T")
Work = Callable[[Transaction], T]

DEFAULT_CACHE_BYTES = 64 * 2**20
_READERS = 4
_POSTGRES_WRITERS = 8
#: For the reads that wait for encryption handlers.
_WAITING_READERS = 2


class Database:
    """An open database at the current schema version, with its cache of stored values."""

    def __init__(
        self,
        url: str,
        *,
        serde: SerializerProtocol | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        prepared_statements: bool = True,
        stall_seconds: float | None = None,
        migrates: bool = True,
        keys: Keys | None = None,
        checks_keys: bool = True,
    ) -> None:
        """Postgres ends a write that has waited for this process for `stall_seconds`.

        Only a caller that commits nothing may do without `migrates`. Without `keys`, those of the
        environment are used. Without `checks_keys`, the caller has to call `use_ring`.
        """
        self.url = parse_url(url)
        self.serde = serde or JsonPlusSerializer()
        self.name = display_url(url)
        self.spaces = SpaceCache(cache_bytes)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        #: The SQLite file. None on Postgres, and for a database in memory.
        self.path: Path | None = None
        #: Is shown each write as it is queued.
        self.on_write: Callable[[Future[Any]], None] | None = None
        #: None for a database in the clear.
        self.ring: KeyRing | None = None
        self._snapshots: sqlite.Snapshots | None = None
        self._postgres: Connections | None = None
        self._writer: sqlite.Writer | ThreadPoolExecutor
        with driver_errors(self.name):
            if self.is_sqlite:
                if unused := unused_sqlite_parameters(url):
                    logger.warning("parameters of a SQLite URL have no effect", names=unused)
                self.path = sqlite.file_of(self.url)
                self.engine = sqlite.create_engine(self.path, readers=_READERS)
                self._writer = sqlite.Writer(self.engine, self.name)
                self._snapshots = sqlite.Snapshots(self.engine)
            else:
                prepare = prepared_statements and allows_prepared_statements(url)
                self._postgres = _connect_postgres(self.url, prepare, stall_seconds)
                self.engine = self._postgres.engine
                self._writer = ThreadPoolExecutor(_POSTGRES_WRITERS, "deerflow-write")
        self._thread = threading.local()
        self._readers = ThreadPoolExecutor(
            _READERS, "deerflow-read", lambda: setattr(self._thread, "may_wait", False)
        )
        self._waiting_readers = ThreadPoolExecutor(_WAITING_READERS, "deerflow-read-waiting")
        try:
            if migrates:
                self.write(migrate)
            if checks_keys:
                self._use_keys(keys, may_begin=migrates)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish the queued transactions and close every connection."""
        self._readers.shutdown()
        self._waiting_readers.shutdown()
        self._writer.shutdown()
        if self._snapshots:
            self._snapshots.close()
        if self._postgres:
            self._postgres.close()
        self.engine.dispose()
        if self.ring:
            self.ring.calls.close()

    def read(self, work: Work[T]) -> T:
        """Run `work` on one snapshot of the database."""
        return self._read(self._keyed(work, may_wait=getattr(self._thread, "may_wait", True)))

    def _read(self, work: Work[T]) -> T:
        if self._postgres:
            with driver_errors(self.name):
                return self._postgres.read(work)
        if self._snapshots is None or self.path is None:  # in memory there is only the writer
            return self._submit(work).result()
        with driver_errors(self.name):
            return self._snapshots.read(work)

    async def atry_inline(self, work: Work[T]) -> tuple[T] | None:
        """Do a read of a few rows by key on the event loop, or return None if that cannot be.

        `work` may be called more than once. A reader of a SQLite file waits for no writer, and
        takes a tenth of the time that the way to a thread and back does.
        """
        work = self._keyed(work, may_wait=False)
        try:
            if self.path:
                return (self._read(work),)
            return await self._postgres.lookup(work) if self._postgres else None
        except AnswerPendingError:
            return None

    aglance = atry_inline  # as it was released

    async def alookup(self, work: Work[T]) -> T:
        """Like `aread`, for what `atry_inline` takes."""
        found = await self.atry_inline(work)
        return found[0] if found else await self.aread(work)

    def compile_queries(self) -> None:
        compile_queries(self._postgres.dialect if self._postgres else self.engine.dialect)

    async def aread(self, work: Work[T]) -> T:
        return await self.offload(lambda: self.read(work))

    async def offload(self, call: Callable[[], T]) -> T:
        """Run `call`, which reads, on a thread that no graph's blocking nodes can take up.

        With encryption handlers it may be called more than once.
        """
        if not (self.ring and self.ring.keys.has_handlers):
            return await settled(self._readers.submit(call))
        first, last = (partial(p.submit, call) for p in (self._readers, self._waiting_readers))
        return await settled(until_answered(first, last))

    def submit(self, work: Work[T]) -> "Future[T]":
        """Queue `work` as a write. The future is done once the write is on disk."""
        if self.ring and self.ring.keys.has_handlers:
            first, last = (self._keyed(work, may_wait=waits) for waits in (False, True))
            future = until_answered(partial(self._submit, first), partial(self._submit, last))
        else:
            future = self._submit(self._keyed(work, may_wait=False))
        if self.on_write:
            self.on_write(future)
        return future

    def write(self, work: Work[T]) -> T:
        return self.submit(work).result()

    async def awrite(self, work: Work[T]) -> T:
        """Write and wait. The write goes through even if the caller is cancelled."""
        return await settled(self.submit(work))

    def _submit(self, work: Work[T]) -> "Future[T]":
        if isinstance(self._writer, sqlite.Writer):
            return self._writer.submit(work)
        return self._writer.submit(self._write_postgres, work)

    def _keyed(self, work: Work[T], *, may_wait: bool) -> Work[T]:
        return state.with_keys(work, self.ring, may_wait=may_wait) if self.ring else work

    def _use_keys(self, keys: Keys | None, *, may_begin: bool) -> None:
        if keys is None:
            keys = Keys.from_environment()
            # The variable may be meant for a serializer that encrypts, and memory is not at rest.
            is_in_memory = self.is_sqlite and not self.path
            may_begin &= isinstance(self.serde, JsonPlusSerializer) and not is_in_memory
        if keys and may_begin:
            self.write(partial(state.begin_if_new, keys=keys, name=self.name))
        self.use_ring(self.read(partial(state.open_ring, keys=keys, name=self.name)))

    def use_ring(self, ring: "KeyRing | None") -> None:
        self.ring = ring
        if ring:
            ring.write_later = self._submit

    def _write_postgres(self, work: Work[T]) -> T:
        assert self._postgres
        with driver_errors(self.name):
            return self._postgres.write(work)


async def settled(future: "Future[T]") -> T:
    """Await `future` without passing a cancellation on to it.

    With `shield(wrap_future(future))`, the way to a thread and back takes half as much CPU again.
    """
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def done(_: Any) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(wake)

    if not future.done():
        future.add_done_callback(done)
        await waiter
    return future.result()


def _connect_postgres(url: sa.URL, prepare: bool, stall_seconds: float | None) -> "Connections":
    if sys.platform == "win32":  # whose event loop cannot watch libpq's sockets
        raise ConfigError(
            "Postgres is not supported on Windows. Use SQLite, or run in WSL or a container."
        )
    try:
        from deerflow.persistence.postgres import Connections
    except ImportError as error:
        raise MissingExtraError("Postgres", "postgres", error) from None
    return Connections(
        url, _READERS + _POSTGRES_WRITERS, prepare=prepare, stall_seconds=stall_seconds
    )
