"""Postgres's connections, and transactions that take few round trips."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import make_conninfo
from psycopg.pq import ConnStatus, TransactionStatus
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from deerflow.persistence.pipeline import Call, Pipeline
from deerflow.persistence.statements import Prepared
from deerflow.persistence.transaction import Transaction

T = TypeVar("T")

_DIALECT = PGDialect_psycopg(paramstyle="numeric_dollar", dbapi=psycopg)  # type: ignore[no-untyped-call]
#: A host that has vanished is given up on within half a minute. The URL may say otherwise.
_DEFAULTS = {
    "application_name": "deerflow",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
_PATIENCE_SECONDS = 30
_LOOKUPS = 4
_READ: list[Call] = [("BEGIN ISOLATION LEVEL REPEATABLE READ", ())]
_WRITE: list[Call] = [("BEGIN ISOLATION LEVEL READ COMMITTED", ())]
_COMMIT: Call = ("COMMIT", ())
#: For `Prepared` statements. Postgres scans a table that was small at its last ANALYZE, and keeps
#: that plan as the table grows. A scan that cannot be avoided would now look costly enough for JIT.
#: Both settings end with the transaction, since a pooler gives the connection to others.
_BY_INDEX: Call = (
    "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)",
    (),
)
_BY_ANY_PLAN: Call = ("SET LOCAL enable_seqscan TO DEFAULT", ())


def conninfo(url: sa.URL) -> str:
    """Return `url` as libpq takes it."""
    _, given = _DIALECT.create_connect_args(url)  # type: ignore[no-untyped-call]
    given.pop("context", None)
    return make_conninfo(**_DEFAULTS | given | {"client_encoding": "utf8"})


def _create_engine(url: sa.URL) -> sa.Engine:
    # `Connections` is the pool, begins each transaction, and prepares what is worth preparing.
    return sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(conninfo(url), prepare_threshold=None),
        poolclass=sa.NullPool,
        isolation_level="AUTOCOMMIT",
        use_native_hstore=False,
        hide_parameters=True,
    )


class _Link:
    """One connection, as SQLAlchemy, psycopg and the pipeline each see it."""

    def __init__(self, engine: sa.Engine, *, prepare: bool) -> None:
        self.connection = engine.connect()
        self.driver = cast(psycopg.Connection[Any], self.connection.connection.driver_connection)
        self.pipeline = Pipeline(self.driver, prepare=prepare)

    def close(self) -> None:
        self.pipeline.close()
        self.connection.invalidate()
        self.connection.close()


class PipelinedTransaction(Transaction):
    """Holds back BEGIN and each statement without a result, until an answer is needed."""

    def __init__(self, connections: "Connections", begin: Sequence[Call]) -> None:
        self._connections = connections
        self._link: _Link | None = None
        self._queued = list(begin)
        self._by_index = False
        self._begin()

    @property
    def connection(self) -> sa.Connection:
        if self._by_index:  # a search or a clean-up may be right to scan
            self._queued.append(_BY_ANY_PLAN)
            self._by_index = False
        if self._queued:
            self._exchange()
        assert self._link
        self._link.pipeline.leave()
        return self._link.connection

    def fetch(self, query: Prepared, parameters: Mapping[str, Any]) -> list[Any]:
        plan = query.plan(_DIALECT, parameters)
        self._queue([(plan.sql, plan.bind(parameters))])
        return plan.convert(self._exchange())

    def run(self, statement: Prepared, *rows: Mapping[str, Any]) -> None:
        if rows:
            plan = statement.plan(_DIALECT, rows[0])
            self._queue([(plan.sql, plan.bind(row)) for row in rows])

    def commit(self, *, wait: bool) -> None:
        if self._link is None:
            if not wait:
                return
            self._exchange()  # not with the COMMIT, which must never be sent twice
        assert self._link
        self._link.pipeline.send([*self._queued, _COMMIT])
        if wait:
            self._link.pipeline.receive()
        self._connections.put_back(self._link)

    def abandon(self) -> None:
        if link := self._link:
            with suppress(psycopg.Error):
                link.pipeline.leave()
                if link.driver.pgconn.transaction_status != TransactionStatus.IDLE:
                    link.pipeline.send([("ROLLBACK", ())])
                    link.pipeline.receive()
                return self._connections.put_back(link)
            link.close()
        return None

    def _queue(self, calls: list[Call]) -> None:
        if not self._by_index:
            self._queued.append(_BY_INDEX)
            self._by_index = True
        self._queued += calls

    def _exchange(self) -> list[Any]:
        calls, self._queued = self._queued, []
        # A connection may have been closed as it lay idle. Nothing has been read from it yet.
        while self._link is None and (link := self._connections.take_idle()):
            try:
                self._link = link
                link.pipeline.send(calls)
                return link.pipeline.receive()
            except psycopg.Error:
                if link.driver.pgconn.status != ConnStatus.BAD:
                    raise
                self._link = None
                link.close()
        self._link = self._link or self._connections.connect()
        self._link.pipeline.send(calls)
        return self._link.pipeline.receive()


class _UnansweredError(Exception):
    def __init__(self, call: Call | None = None) -> None:
        self.call = call


class _OneQuery(Transaction):
    """Shows which query a read makes. Given the answer, it lets that read finish."""

    def __init__(self, answer: list[Any] | None = None) -> None:
        self._answer = answer
        self._begin()

    @property
    def connection(self) -> sa.Connection:
        raise _UnansweredError

    def fetch(self, query: Prepared, parameters: Mapping[str, Any]) -> list[Any]:
        plan = query.plan(_DIALECT, parameters)
        answer, self._answer = self._answer, None
        if answer is None:
            raise _UnansweredError((plan.sql, plan.bind(parameters)))
        return plan.convert(answer)


class Connections:
    """Runs each transaction on the calling thread, and at most `size` at once."""

    dialect = _DIALECT

    def __init__(
        self, url: sa.URL, size: int, *, prepare: bool, stall_seconds: float | None
    ) -> None:
        self.engine = _create_engine(url)
        self._prepare = prepare
        self._idle: deque[_Link] = deque()
        self._room = threading.BoundedSemaphore(size)
        # Counted apart, since a node that blocks the loop would keep them from every thread.
        self._lookups = threading.BoundedSemaphore(_LOOKUPS)
        self._write = _WRITE
        if stall_seconds:  # or a process that freezes in a transaction would keep its locks
            limit = f"SET LOCAL idle_in_transaction_session_timeout = {stall_seconds * 1000:.0f}"
            self._write = [*_WRITE, (limit, ())]

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._transact(work, _READ)

    async def lookup(self, work: Callable[[Transaction], T]) -> tuple[T] | None:
        """Do a read of one query on the event loop, which saves a thread, BEGIN and COMMIT.

        `work` is called twice. Returns None if it has to be done by `read` after all.
        """
        try:
            return (work(_OneQuery()),)
        except _UnansweredError as asked:
            call = asked.call
        if call and (answer := await self._ask(call)) is not None:
            with suppress(_UnansweredError):
                result = work(transaction := _OneQuery(answer))
                transaction.committed()
                return (result,)
        return None

    def write(self, work: Callable[[Transaction], T]) -> T:
        return self._transact(work, self._write)

    def close(self) -> None:
        while link := self.take_idle():
            link.close()

    def connect(self) -> _Link:
        return _Link(self.engine, prepare=self._prepare)

    def take_idle(self) -> _Link | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def put_back(self, link: _Link) -> None:
        self._idle.append(link)

    async def _ask(self, call: Call) -> list[Any] | None:
        if not self._lookups.acquire(blocking=False):
            return None
        link = self.take_idle()
        try:
            if link is None:
                return None
            link.pipeline.send([_BY_INDEX, call])
            rows = await link.pipeline.areceive()
            self.put_back(link)
            link = None
            return rows
        except psycopg.Error:
            return None
        finally:
            if link:
                link.close()
            self._lookups.release()

    def _transact(self, work: Callable[[Transaction], T], begin: Sequence[Call]) -> T:
        if not self._room.acquire(timeout=_PATIENCE_SECONDS):
            raise TimeoutError(f"no connection came free within {_PATIENCE_SECONDS} seconds")
        transaction = PipelinedTransaction(self, begin)
        try:
            result = work(transaction)
            transaction.commit(wait=begin is not _READ)
        except BaseException as error:
            transaction.abandon()
            if isinstance(error, psycopg.Error):
                raise sa.exc.DBAPIError.instance(None, None, error, psycopg.Error) from error
            raise
        finally:
            self._room.release()
        transaction.committed()
        return result
