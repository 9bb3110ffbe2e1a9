"""Statements on one Postgres connection, sent together.

Round trips are most of what a short turn costs on Postgres. This uses libpq's pipeline mode
through `psycopg.pq`, since psycopg's own pipeline spends longer on a statement than Postgres does.

A pooler may give each transaction another session, which lacks our prepared statements or has
those of another client. Both show before a transaction has done anything: see `start_preparing`.
"""

import asyncio
import hashlib
import secrets
import selectors
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, PipelineStatus
from psycopg.pq.abc import PGresult

#: SQL with the placeholders $1, $2…, and their values.
Call = tuple[str, Sequence[Any]]

_BYTES = (bytes, psycopg.Binary)


class Pipeline:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._pq = connection.pgconn
        self._adapter = Transformer(connection)
        #: While it is not set, each statement is sent as text.
        self.prepares = False
        #: The name of each statement that the server has prepared.
        self._names: dict[str, bytes] = {}
        #: How often each has been sent to be prepared. PgBouncer keeps even a name that failed.
        self._tries: Counter[str] = Counter()
        #: For each batch that is not answered yet, the SQL and name that each result prepares.
        self._unanswered: list[list[tuple[str, bytes] | None]] = []
        #: What the server or a pooler gave as its reason for ending the connection.
        self._fatal: psycopg.Error | None = None
        self._selector = selectors.DefaultSelector()
        self._socket = self._pq.socket
        self._selector.register(self._socket, selectors.EVENT_READ)

    def close(self) -> None:
        self._selector.close()

    def start_preparing(self, openers: Iterable[str]) -> None:
        """Prepare statements from now on. Every transaction must start with one of `openers`.

        Raises `DuplicatePreparedStatement` if another pipeline has been in this session, so no
        session gets statements from two. The names of `openers` are this pipeline's alone, so a
        transaction in any other session fails at its start, with `InvalidSqlStatementName`.
        """
        own = b"_" + secrets.token_hex(8).encode()
        named = [("COMMIT", _name_of("COMMIT")), *((sql, _name_of(sql) + own) for sql in openers)]
        self._pq.enter_pipeline_mode()
        for sql, name in named:
            self._pq.send_prepare(name, sql.encode())
            # PgBouncer never answers the second of two in a row, if the first has filled its cache.
            self._pq.send_describe_prepared(name)
        self._end_batch([result for prepared in named for result in (prepared, None)])
        self.receive()
        self.prepares = True

    def send(self, calls: Sequence[Call]) -> None:
        """Send a batch, and wait for no answer."""
        pq = self._pq
        # First, so that a value that cannot be sent leaves no half batch behind.
        dumped = [(sql, self._dump(values), self._adapter.formats) for sql, values in calls]
        if pq.pipeline_status == PipelineStatus.OFF:
            pq.enter_pipeline_mode()
        results: list[tuple[str, bytes] | None] = []
        fresh: dict[str, bytes] = {}
        for sql, values, formats in dumped:
            if not self.prepares:
                pq.send_query_params(sql.encode(), values, None, formats, Format.BINARY)
            else:
                if not (name := self._names.get(sql) or fresh.get(sql)):
                    name = fresh[sql] = _name_of(sql, self._tries[sql])
                    self._tries[sql] += 1
                    pq.send_prepare(name, sql.encode())
                    results.append((sql, name))
                pq.send_query_prepared(name, values, formats, Format.BINARY)
            results.append(None)
        self._end_batch(results)

    def receive(self) -> list[Any]:
        """Wait for every answer. Return the rows of the last call, or raise the first failure."""
        answers = self._answers()
        while (results := next(answers)) is None:
            self._wait()
        return self._rows(results[-1]) if results else []

    async def areceive(self, count: int = 1) -> list[list[Any]]:
        """Like `receive`, for the rows of each of the last `count` calls."""
        loop, readable, answers = asyncio.get_running_loop(), asyncio.Event(), self._answers()
        while (results := next(answers)) is None:
            readable.clear()
            loop.add_reader(self._socket, readable.set)
            try:
                await readable.wait()
            finally:  # before reading, since libpq closes a socket that it finds broken
                loop.remove_reader(self._socket)
            self._pq.consume_input()
        return [*map(self._rows, results[-count:])]

    def leave(self) -> None:
        """Give the connection back to psycopg."""
        self.receive()
        if self._pq.pipeline_status != PipelineStatus.OFF:
            self._pq.exit_pipeline_mode()

    def _end_batch(self, results: list[tuple[str, bytes] | None]) -> None:
        self._pq.pipeline_sync()
        self._unanswered.append(results)
        while self._pq.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait()  # reading too, or both ends could wait for room to write
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _answers(self) -> Generator[list[PGresult] | None, None, None]:
        """Yield None whenever more has to be read, and at last the result of each call."""
        results, failure = [], None
        while self._unanswered:
            for prepared in self._unanswered.pop(0):
                last = yield from self._next_result()
                self._pq.get_result()  # the None after each call's result, which is ready at once
                if last.status == ExecStatus.FATAL_ERROR:
                    error = psycopg.errors.error_from_result(last)
                    failure = failure or error
                    if (error.diag.severity_nonlocalized or error.diag.severity) == "FATAL":
                        self._fatal = psycopg.OperationalError(str(error))
                elif prepared and last.status == ExecStatus.COMMAND_OK:
                    self._names[prepared[0]] = prepared[1]
                elif not prepared:
                    results.append(last)
            yield from self._next_result()  # the end of the batch
        if failure:
            raise failure
        yield results

    def _rows(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._adapter.set_pgresult(result)
        return self._adapter.load_rows(0, result.ntuples, tuple)

    def _dump(self, values: Sequence[Any]) -> Any:
        formats = [PyFormat.BINARY if isinstance(v, _BYTES) else PyFormat.TEXT for v in values]
        return self._adapter.dump_sequence(values, formats)

    def _next_result(self) -> Generator[None, None, PGresult]:
        while self._pq.is_busy():
            yield None
        if (result := self._pq.get_result()) is None:
            raise self._fatal or psycopg.OperationalError(self._pq.get_error_message())
        return result

    def _wait(self) -> None:
        self._selector.select()
        try:
            self._pq.consume_input()
        except psycopg.OperationalError as error:
            raise self._fatal or error from None


def _name_of(sql: str, tries: int = 0) -> bytes:
    digest = hashlib.sha256(f"{tries} {sql}".encode()).hexdigest()
    return f"deerflow_{digest[:32]}".encode()
