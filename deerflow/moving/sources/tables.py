"""Another program's tables, whose columns differ between its versions."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from deerflow.maintenance.databases import ReadOnlyDatabase

Row = dict[str, Any]

_ROWS_AT_ONCE = 100


class Tables:
    """Each query has a snapshot of its own, so that a long import holds back no vacuum."""

    def __init__(self, database: ReadOnlyDatabase) -> None:
        self.database = database
        with database.snapshot() as transaction:
            self.names = set(sa.inspect(transaction.connection).get_table_names())

    def has(self, table: str, *columns: str) -> bool:
        if table not in self.names or not columns:
            return table in self.names
        with self.database.snapshot() as transaction:
            present = transaction.execute(sa.text(f"SELECT * FROM {table} LIMIT 0")).keys()
        return set(columns) <= set(present)

    def count(self, table: str) -> int:
        return int(self.select(f"SELECT count(*) AS number FROM {table}")[0]["number"])

    def select(self, query: str, **parameters: Any) -> list[Row]:
        with self.database.snapshot() as transaction:
            found = transaction.execute(sa.text(query), parameters).mappings()
            return [{name: _in_utc(value) for name, value in row.items()} for row in found]

    def pages(self, table: str, *key: str, columns: str = "*") -> Iterator[list[Row]]:
        order, bound = ", ".join(key), ", ".join(f":{name}" for name in key)
        head, tail = f"SELECT {columns} FROM {table}", f"ORDER BY {order} LIMIT {_ROWS_AT_ONCE}"
        page = self.select(f"{head} {tail}")
        while page:
            yield page
            last = {name: page[-1][name] for name in key}
            page = self.select(f"{head} WHERE ({order}) > ({bound}) {tail}", **last)

    def rows(self, table: str, *key: str, columns: str = "*") -> Iterator[Row]:
        return (row for page in self.pages(table, *key, columns=columns) for row in page)


def _in_utc(value: Any) -> Any:
    """Postgres gives times in the session's zone."""
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value
