"""What a transaction's function is given, and how a driver's failures reach callers."""

import sqlite3
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import sqlalchemy as sa

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.statements import Prepared, Upsert

_OUTAGES = (sa.exc.DBAPIError, sa.exc.TimeoutError, sqlite3.Error, OSError)
_OUR_FAULTS = (sa.exc.IntegrityError, sa.exc.ProgrammingError, sa.exc.DataError)
#: Postgres's code for a value that is too large. Trying again would not help.
_PAST_A_LIMIT = "54000"
#: And for a privilege that the role lacks, which psycopg counts as a fault of the program.
_NOT_PERMITTED = "42501"
#: What to do about some of PgBouncer's refusals.
_REMEDIES = {
    "unsupported startup parameter": (
        "Remove `options` from the URL, and give the role those settings with ALTER ROLE."
    ),
    "statement pooling mode": "Set the pooler's pool_mode to transaction.",
    "query_wait_timeout": "Raise the pooler's default_pool_size, or set pool_mode to transaction.",
}

Parameters = Mapping[str, Any] | Sequence[Mapping[str, Any]]


Statement = sa.Executable | Upsert


class Transaction:
    """One transaction on one connection."""

    def __init__(self, connection: sa.Connection, cursor: Any = None) -> None:
        """`cursor` is the driver's, from a caller that keeps one for the connection."""
        self._connection = connection
        self._cursor = cursor or connection.connection.cursor()
        self._begin()

    def _begin(self) -> None:
        self._on_commit: list[Callable[[], object]] = []
        #: What one step of the transaction leaves for a later one.
        self.notes: dict[Hashable, Any] = {}

    @property
    def connection(self) -> sa.Connection:
        return self._connection

    def execute(
        self, statement: Statement, parameters: Parameters | None = None
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        if isinstance(statement, Upsert):
            statement = statement.by_dialect[self.connection.dialect.name]
        return self.connection.execute(statement, parameters)

    @contextmanager
    def chunks(self, query: sa.Executable, size: int) -> Iterator[Iterator[Sequence[Any]]]:
        """Read a long result bit by bit. Other queries may be made between two chunks."""

        def read() -> Sequence[Any]:
            _ = self.connection  # on Postgres, a `fetch` has left it in pipeline mode
            return result.fetchmany(size)

        result = self.execute(query.execution_options(yield_per=size))
        try:
            yield iter(read, [])
        finally:
            _ = self.connection
            result.close()

    def fetch(self, query: Prepared, parameters: Mapping[str, Any]) -> list[Any]:
        """Return the rows of `query`, each a sequence of its columns."""
        plan = query.plan(self._connection.dialect, parameters)
        try:
            return plan.convert(self._cursor.execute(plan.sql, plan.bind(parameters)).fetchall())
        except self._connection.dialect.loaded_dbapi.Error as error:
            raise self._wrapped(error, plan.sql) from error

    def run(self, statement: Prepared, *rows: Mapping[str, Any]) -> None:
        """Execute `statement` for each of `rows`, which all have the same keys.

        On Postgres it is sent with whatever comes next, and so may fail only then.
        """
        if rows:
            plan = statement.plan(self._connection.dialect, rows[0])
            try:
                self._cursor.executemany(plan.sql, [*map(plan.bind, rows)])
            except self._connection.dialect.loaded_dbapi.Error as error:
                raise self._wrapped(error, plan.sql) from error

    def _wrapped(self, error: Exception, sql: str) -> Exception:
        failure = self._connection.dialect.loaded_dbapi.Error
        return cast(Exception, sa.exc.DBAPIError.instance(sql, None, error, failure))

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback`, on this transaction's thread, if and when it ends well."""
        self._on_commit.append(callback)

    def committed(self) -> None:
        for callback in self._on_commit:
            callback()


class driver_errors:
    """Turns a lost connection, a full disk and their kin into `DatabaseUnavailableError`."""

    def __init__(self, database: str) -> None:
        self._database = database

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, _OUTAGES):
            return
        code = getattr(getattr(error, "orig", None), "sqlstate", None)
        if code == _PAST_A_LIMIT or (isinstance(error, _OUR_FAULTS) and code != _NOT_PERMITTED):
            return
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        remedy = next((f". {text}" for sign, text in _REMEDIES.items() if sign in cause), "")
        message = f"Database {self._database} is unavailable: {cause}{remedy}"
        raise DatabaseUnavailableError(message) from error
