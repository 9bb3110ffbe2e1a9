"""What a transaction's function is given, and how a driver's failures reach callers."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from deerflow.errors import DatabaseUnavailableError

Parameters = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Upsert:
    """An insert that updates the columns `update` of a row that exists, or else leaves it be."""

    def __init__(self, table: sa.Table, key: Sequence[str], update: Sequence[str] = ()) -> None:
        self.by_dialect: dict[str, sa.Executable] = {}
        inserts: dict[str, sqlite.Insert | postgresql.Insert] = {
            "sqlite": sqlite.insert(table),
            "postgresql": postgresql.insert(table),
        }
        for name, insert in inserts.items():
            changes = {column: insert.excluded[column] for column in update}
            self.by_dialect[name] = (
                insert.on_conflict_do_update(index_elements=key, set_=changes)
                if changes
                else insert.on_conflict_do_nothing(index_elements=key)
            ).execution_options(preserve_rowcount=True)


Statement = sa.Executable | Upsert


class Transaction:
    """One transaction on one connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self._on_commit: list[Callable[[], object]] = []

    def execute(
        self, statement: Statement, parameters: Parameters | None = None
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        if isinstance(statement, Upsert):
            statement = statement.by_dialect[self.connection.dialect.name]
        return self.connection.execute(statement, parameters)

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback`, on this transaction's thread, if and when it ends well."""
        self._on_commit.append(callback)

    def committed(self) -> None:
        for callback in self._on_commit:
            callback()


@contextmanager
def driver_errors(database: str) -> Iterator[None]:
    """Turn a lost connection, a full disk and their kin into `DatabaseUnavailableError`."""
    try:
        yield
    except (sa.exc.DBAPIError, sa.exc.TimeoutError, sqlite3.Error, OSError) as error:
        if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError | sa.exc.DataError):
            raise
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise DatabaseUnavailableError(f"Database {database} is unavailable: {cause}") from error
