"""Statements on one Postgres connection, sent together.

Round trips are most of what a short turn costs on Postgres. This uses libpq's pipeline mode
through `psycopg.pq`, since psycopg's own pipeline spends longer on a statement than Postgres does.
"""

import asyncio
import selectors
from collections.abc import Generator, Sequence
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, PipelineStatus
from psycopg.pq.abc import PGresult

#: SQL with the placeholders $1, $2…, and their values.
Call = tuple[str, Sequence[Any]]

_BYTES = (bytes, psycopg.Binary)


class Pipeline:
    def __init__(self, connection: psycopg.Connection[Any], *, prepare: bool) -> None:
        self._pq = connection.pgconn
        self._adapter = Transformer(connection)
        self._prepares = prepare
        #: The name of each statement that the server has prepared.
        self._names: dict[str, bytes] = {}
        self._named = 0
        #: For each batch that is not answered yet, the SQL and name that each result prepares.
        self._unanswered: list[list[tuple[str, bytes] | None]] = []
        self._selector = selectors.DefaultSelector()
        self._socket = self._pq.socket
        self._selector.register(self._socket, selectors.EVENT_READ)

    def close(self) -> None:
        self._selector.close()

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
            if not self._prepares:
                pq.send_query_params(sql.encode(), values, None, formats, Format.BINARY)
            else:
                if not (name := self._names.get(sql) or fresh.get(sql)):
                    self._named += 1
                    name = fresh[sql] = b"deerflow_%d" % self._named
                    pq.send_prepare(name, sql.encode())
                    results.append((sql, name))
                pq.send_query_prepared(name, values, formats, Format.BINARY)
            results.append(None)
        pq.pipeline_sync()
        self._unanswered.append(results)
        while pq.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait()  # reading too, or both ends could wait for room to write
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def receive(self) -> list[Any]:
        """Wait for every answer. Return the rows of the last call, or raise the first failure."""
        answers = self._answers()
        while (rows := next(answers)) is None:
            self._wait()
        return rows

    async def areceive(self) -> list[Any]:
        loop, readable, answers = asyncio.get_running_loop(), asyncio.Event(), self._answers()
        while (rows := next(answers)) is None:
            readable.clear()
            loop.add_reader(self._socket, readable.set)
            try:
                await readable.wait()
            finally:  # before reading, since libpq closes a socket that it finds broken
                loop.remove_reader(self._socket)
            self._pq.consume_input()
        return rows

    def leave(self) -> None:
        """Give the connection back to psycopg."""
        self.receive()
        if self._pq.pipeline_status != PipelineStatus.OFF:
            self._pq.exit_pipeline_mode()

    def _answers(self) -> Generator[list[Any] | None, None, None]:
        """Yield None whenever more has to be read, and at last the rows."""
        last, failure = None, None
        while self._unanswered:
            for prepared in self._unanswered.pop(0):
                last = yield from self._next_result()
                self._pq.get_result()  # the None after each call's result, which is ready at once
                if last.status == ExecStatus.FATAL_ERROR:
                    failure = failure or psycopg.errors.error_from_result(last)
                elif prepared and last.status == ExecStatus.COMMAND_OK:
                    self._names[prepared[0]] = prepared[1]
            yield from self._next_result()  # the end of the batch
        if failure:
            raise failure
        if last is None or not last.ntuples:
            yield []
        else:
            self._adapter.set_pgresult(last)
            yield self._adapter.load_rows(0, last.ntuples, tuple)

    def _dump(self, values: Sequence[Any]) -> Any:
        formats = [PyFormat.BINARY if isinstance(v, _BYTES) else PyFormat.TEXT for v in values]
        return self._adapter.dump_sequence(values, formats)

    def _next_result(self) -> Generator[None, None, PGresult]:
        while self._pq.is_busy():
            yield None
        if (result := self._pq.get_result()) is None:
            raise psycopg.OperationalError(self._pq.get_error_message())
        return result

    def _wait(self) -> None:
        self._selector.select()
        self._pq.consume_input()
