"""Reading objects whose module had another name in the program that stored them."""

from collections.abc import Mapping
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.persistence.values.nodes import unpack
from deerflow.persistence.values.packing import MSGPACK


class Renaming:
    """A serializer that reads a class of one of the modules `names` as one of its new module."""

    def __init__(self, serde: SerializerProtocol, names: Mapping[str, str]) -> None:
        self._serde, self._names = serde, names
        self._packages = {name.partition(".")[0].encode() for name in names}

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return self._serde.dumps_typed(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] == MSGPACK and self._mentions(data[1]):
            data = MSGPACK, _packed(unpack(data[1], self._renamed))
        return self._serde.loads_typed(data)

    def _mentions(self, data: bytes) -> bool:
        return any(package in data for package in self._packages)

    def _renamed(self, code: int, data: bytes) -> ormsgpack.Ext:
        """An object is an extension that starts with its module."""
        if not self._mentions(data):
            return ormsgpack.Ext(code, data)
        match parts := unpack(data, self._renamed):
            case [str(module), str(), *_] if module in self._names:
                parts[0] = self._names[module]
        return ormsgpack.Ext(code, _packed(parts))


def _packed(value: Any) -> bytes:
    return ormsgpack.packb(value, option=ormsgpack.OPT_NON_STR_KEYS)
