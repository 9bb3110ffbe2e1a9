"""The ids and versions in a record, in fewer bytes than their digits compress to."""

import re
from functools import lru_cache
from typing import Any

from ormsgpack import Ext

from deerflow.persistence.columns import UUID_TEXT, uuid_text

UUID, VERSION = 3, 4  # msgpack extension types
_VERSION_TEXT = re.compile(r"0{23}([0-9]{9})\.([0-9a-f]{8})")


def short(value: Any) -> Any:
    """Return what is stored in place of `value`, and is read as it."""
    return _short_text(value) if type(value) is str else value


def long(code: int, data: bytes) -> str:
    if code == UUID:
        return uuid_text(data)
    return f"{int.from_bytes(data[:4]):032}.{data[4:].hex()}"


@lru_cache(maxsize=1024)
def _short_text(text: str) -> Ext | str:
    if match := _VERSION_TEXT.fullmatch(text):
        return Ext(VERSION, int(match[1]).to_bytes(4) + bytes.fromhex(match[2]))
    return Ext(UUID, bytes.fromhex(text.replace("-", ""))) if UUID_TEXT.fullmatch(text) else text
