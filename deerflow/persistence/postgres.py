"""Postgres's connections, and transactions that take few round trips."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import psycopg
import sqlalchemy as sa
import structlog
from psycopg.errors import DuplicatePreparedStatement, InvalidSqlStatementName
from psycopg.pq import ConnStatus, TransactionStatus
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from deerflow.persistence.connecting import create_engine
from deerflow.persistence.lookups import Lookups
from deerflow.persistence.pipeline import Call, Pipeline
from deerflow.persistence.statements import Prepared
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.urls import split_search_path

T = TypeVar("T")
logger = structlog.get_logger(__name__)

_DIALECT = PGDialect_psycopg(paramstyle="numeric_dollar", dbapi=psycopg)  # type: ignore[no-untyped-call]
_PATIENCE_SECONDS = 30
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
#: What a transaction or a lookup starts with.
_OPENERS = [sql for sql, _ in (*_READ, *_WRITE, _BY_INDEX)]


class _Link:
    """One connection, as SQLAlchemy, psycopg and the pipeline each see it."""

    def __init__(self, engine: sa.Engine) -> None:
        self.connection = engine.connect()
        self.driver = cast(psycopg.Connection[Any], self.connection.connection.driver_connection)
        self.pipeline = Pipeline(self.driver)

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
        if self._link:
            self._link.pipeline.send(calls)
            return self._link.pipeline.receive()
        # A connection may have been closed as it lay idle. Nothing has been read from it yet.
        while link := self._connections.take_idle():
            try:
                return self._open(link, calls)
            except psycopg.Error:
                if link.driver.pgconn.status != ConnStatus.BAD:
                    raise
                self._link = None
                link.close()
        return self._open(self._connections.connect(), calls)

    def _open(self, link: _Link, calls: list[Call]) -> list[Any]:
        self._link = link
        link.pipeline.send(calls)
        try:
            return link.pipeline.receive()
        except InvalidSqlStatementName:  # of the BEGIN, so nothing has been done
            self._connections.stop_preparing()
            link.pipeline.prepares = False
        link.pipeline.send(calls)
        return link.pipeline.receive()


class Connections:
    """Runs each transaction on the calling thread, and at most `size` at once."""

    dialect = _DIALECT

    def __init__(
        self, url: sa.URL, size: int, *, prepare: bool, stall_seconds: float | None
    ) -> None:
        # This class is the pool, begins each transaction, and prepares what is worth preparing.
        self.engine = create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        self._prepare = prepare
        self._idle: deque[_Link] = deque()
        self._room = threading.BoundedSemaphore(size)
        self._lookups = Lookups(_DIALECT, self._ask)
        _, path = split_search_path(url)
        self._path: list[Call] = []
        if path is not None:
            self._path.append(("SELECT set_config('search_path', $1, true)", [path]))
        self._read, self._write = [*_READ, *self._path], [*_WRITE, *self._path]
        if stall_seconds:  # or a process that freezes in a transaction would keep its locks
            limit = f"SET LOCAL idle_in_transaction_session_timeout = {stall_seconds * 1000:.0f}"
            self._write.append((limit, ()))

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._transact(work, self._read)

    async def lookup(self, work: Callable[[Transaction], T]) -> tuple[T] | None:
        return await self._lookups.read(work)

    def write(self, work: Callable[[Transaction], T]) -> T:
        return self._transact(work, self._write)

    def close(self) -> None:
        while link := self.take_idle():
            link.close()

    def connect(self) -> _Link:
        link = _Link(self.engine)
        try:
            if self._prepare:
                link.pipeline.start_preparing(_OPENERS)
        except DuplicatePreparedStatement:
            self.stop_preparing()
        except BaseException:
            link.close()
            raise
        return link

    def stop_preparing(self) -> None:
        if self._prepare:
            self._prepare = False
            logger.info("statements are no longer prepared, since the pooler does not keep them")

    def take_idle(self) -> _Link | None:
        try:
            link = self._idle.pop()
        except IndexError:
            return None
        link.pipeline.prepares &= self._prepare
        return link

    def put_back(self, link: _Link) -> None:
        self._idle.append(link)

    async def _ask(self, calls: list[Call]) -> list[list[Any]] | None:
        link = self.take_idle()
        try:
            if link is None:
                return None
            link.pipeline.send([_BY_INDEX, *self._path, *calls])
            answers = await link.pipeline.areceive(len(calls))
            self.put_back(link)
            link = None
            return answers
        except psycopg.Error:
            return None
        finally:
            if link:
                link.close()

    def _transact(self, work: Callable[[Transaction], T], begin: Sequence[Call]) -> T:
        if not self._room.acquire(timeout=_PATIENCE_SECONDS):
            raise TimeoutError(f"no connection came free within {_PATIENCE_SECONDS} seconds")
        transaction = PipelinedTransaction(self, begin)
        try:
            result = work(transaction)
            transaction.commit(wait=begin is not self._read)
        except BaseException as error:
            transaction.abandon()
            if isinstance(error, psycopg.Error):
                raise sa.exc.DBAPIError.instance(None, None, error, psycopg.Error) from error
            raise
        finally:
            self._room.release()
        transaction.committed()
        return result
