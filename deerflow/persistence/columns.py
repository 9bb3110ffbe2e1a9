"""Column types that behave the same on SQLite and Postgres."""

from datetime import UTC, datetime, timedelta
from typing import Any

import orjson
import sqlalchemy as sa

from deerflow import jsonio

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

#: A key that counts up by itself. SQLite does that only for a column declared INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

#: Text that is compared and sorted by code point, whatever the database's locale.
Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def now() -> datetime:
    return datetime.now(UTC)


class Instant(sa.TypeDecorator[datetime]):
    """A moment in UTC, as microseconds since 1970."""

    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else (value - _EPOCH) // _MICROSECOND

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else _EPOCH + value * _MICROSECOND


class Document(sa.TypeDecorator[Any]):
    """JSON kept as text. Postgres's `jsonb` would refuse NUL and reorder keys."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else jsonio.dumps(value).decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else orjson.loads(value)
