"""Column types that behave the same on SQLite and Postgres."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import orjson
import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import DamagedDataError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
UUID_TEXT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UUID_BYTES = 16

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


class PackedName(sa.TypeDecorator[str]):
    """Text that is nearly always a UUID, and then takes 16 bytes. It sorts as the text does.

    Any other text is stored behind the greatest UUID that sorts before it, and a zero byte.
    """

    impl = sa.LargeBinary
    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[str | None], bytes | None]:
        return _pack_name

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Callable[[Any], str | None]:
        return _unpack_name


@lru_cache(maxsize=1024)
def _pack_name(text: str | None) -> bytes | None:
    if text is None:
        return None
    # The nil UUID counts as other text, since some text sorts before it.
    if UUID_TEXT.fullmatch(text) and any(packed := bytes.fromhex(text.replace("-", ""))):
        return packed
    below = 0
    for bit in reversed(range(8 * _UUID_BYTES)):
        if uuid_text((below | 1 << bit).to_bytes(_UUID_BYTES)) <= text:
            below |= 1 << bit
    return below.to_bytes(_UUID_BYTES) + b"\0" + text.encode()


def _unpack_name(packed: bytes | None) -> str | None:
    if packed is None:
        return None
    if len(packed) == _UUID_BYTES:
        return uuid_text(packed)
    text = packed[_UUID_BYTES + 1 :].decode(errors="replace")
    if _pack_name(text) != packed:
        raise DamagedDataError(f"the stored id {packed.hex()} is malformed")
    return text


def uuid_text(packed: bytes) -> str:
    digits = packed.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
