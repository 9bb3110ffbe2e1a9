"""Moving values between a stock saver and nodes, byte for byte.

LangGraph's serializer turns an object whose class it cannot import into a dict. So objects stay
packed here, as msgpack extensions, and a move needs none of the project's classes.
"""

from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite, Send

from deerflow.langgraph_private import DELTA_MODE, EXT_DELTA_SNAPSHOT, DeltaSnapshot
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Kind, Node, Ref, bytes_of, items_of, pairs_of, unpack
from deerflow.persistence.values.packing import MSGPACK, packed


class Verbatim:
    """A serializer that leaves objects packed. It caches messages, so it serves one thread."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde
        self._messages: dict[bytes, Any] = {}
        self._packed: dict[Node, Any] = {}

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return self._serde.dumps_typed(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] == MSGPACK:
            return unpack(data[1], ormsgpack.Ext)
        return self._serde.loads_typed(data)

    def same(self, left: Any, right: Any) -> bool:
        return self.dumps_typed(left) == self.dumps_typed(right)

    def opened(self, value: Any) -> Any:
        """Unpack the objects in `value` that the encoder splits, if they pack to the same bytes."""
        kind, data = self.dumps_typed(value)
        return unpack(data, self._open) if kind == MSGPACK else value

    def packed(self, ref: Ref) -> Any:
        """Return what serializes as the value of `ref` does."""
        if not isinstance(ref, Node):
            return ref
        if ref in self._packed:
            return self._packed[ref]
        match ref.parts:
            case [Kind.LIST, *_]:
                return [*map(self.packed, items_of(ref))]
            case [Kind.DICT, *_]:
                return {key: self.packed(item) for key, item in pairs_of(ref)}
            case [Kind.SNAPSHOT, value]:
                return DeltaSnapshot(self.packed(value))
            case [Kind.OVERWRITE, value]:
                return Overwrite(self.packed(value))
            case [Kind.SEND, node, arg]:
                return Send(node, self.packed(arg))
            case [Kind.LEAF, kind, _]:
                return self.loads_typed((kind, bytes_of(ref)))
            case [Kind.MESSAGE, "msgpack", *_]:
                self._packed[ref] = self.loads_typed((MSGPACK, packed(ref)))
                return self._packed[ref]
            case [Kind.PACKED | Kind.DUMPS, *_]:
                return self.loads_typed((MSGPACK, packed(ref)))
        return build(ref, self._serde)

    def _open(self, code: int, data: bytes) -> Any:
        if data in self._messages:
            return self._messages[data]
        if code == EXT_DELTA_SNAPSHOT:
            DELTA_MODE.require()
            return DeltaSnapshot(unpack(data, self._open))
        whole = ormsgpack.Ext(code, data)
        match unpack(data, ormsgpack.Ext):
            case ["langgraph.types", "Send", [node, arg]] if self.same(Send(node, arg), whole):
                return Send(node, self.opened(arg))
            case ["langgraph.types", "Overwrite", {"value": v}] if self.same(Overwrite(v), whole):
                return Overwrite(self.opened(v))
            case [str(module), *_] if module.startswith("langchain_core.messages."):
                message = self._serde.loads_typed(self.dumps_typed(whole))
                self._messages[data] = message if self.same(message, whole) else whole
                return self._messages[data]
        return whole
