"""JSON with nodes in it.

A template renders by joining ready bytes, and is stored as references. So a response, a stream
event or a thread's summary costs what is new in it, and holds no second copy of a message.
"""

from dataclasses import is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from deerflow import jsonio
from deerflow.errors import UnserializableError
from deerflow.langgraph_private import is_valid_content, message_fields
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.nodes import (
    CACHED_BYTES,
    Kind,
    Node,
    Ref,
    bytes_of,
    items_of,
    pairs_of,
)
from deerflow.persistence.values.workspace import SHORT_LIST

#: Pieces of JSON, and the nodes whose JSON goes between them.
Template = list[bytes | Node]

_SHARED_TEXT = 1024
_SHORT_DICT = 32
_MAX_DEPTH = 7
_SCALARS = frozenset({type(None), bool, int, float, jsonio.Rendered})
_CALL_KEYS = {"name", "args", "id", "type"}
_HOLE = b"\0"  # never occurs in JSON


def make_template(encoder: Encoder, value: Any, name: str = "") -> Template:
    """Return the JSON of `value`, with its messages and all that is long as nodes."""
    if not encoder.splits:
        return [jsonio.dumps(value)]
    holes: list[Node] = []
    first, *pieces = jsonio.dumps(_cut(encoder, holes, value, name, 0)).split(_HOLE)
    template: Template = [first]
    for hole, piece in zip(holes, pieces, strict=True):
        template += hole, piece
    return template


def _cut(encoder: Encoder, holes: list[Node], part: Any, name: str, depth: int) -> Any:
    """Return `part` with a hole for each node, which is added to `holes`."""
    kind, inner = type(part), depth + 1
    if kind in _SCALARS:
        return part
    if _may_be_state(part):
        try:
            ref = encoder.encode(part, name, is_state=False)
        except UnserializableError:
            ref = None  # a stream may carry what no checkpoint could
        if isinstance(ref, Node) and (ref.children or ref.parts[0] != Kind.LEAF):
            holes.append(ref)
            return jsonio.Rendered(_HOLE)
    if kind is dict and depth < _MAX_DEPTH:
        return {key: _cut(encoder, holes, item, str(key), inner) for key, item in part.items()}
    if kind is list and depth < _MAX_DEPTH and len(part) <= SHORT_LIST:
        return [_cut(encoder, holes, item, name, inner) for item in part]
    return part


def render(template: Template, serde: SerializerProtocol) -> bytes:
    pieces: list[bytes] = []
    for part in template:
        if isinstance(part, bytes):
            pieces.append(part)
        else:
            _add_json(pieces, part, serde)
    return b"".join(pieces)


def _add_json(pieces: list[bytes], ref: Ref, serde: SerializerProtocol) -> None:
    """The JSON of each item of a list is kept, but not the whole list's."""
    if not isinstance(ref, Node) or ref.parts[0] not in (Kind.LIST, Kind.DICT):
        pieces.append(_item_json(ref, serde))
    elif ref.parts[0] == Kind.DICT:
        pieces.append(b"{")
        for index, (key, item) in enumerate(pairs_of(ref)):
            name = jsonio.dumps({key: 0})[1:-2]  # with its colon, and quoted if it is a number
            pieces.append(b"," + name if index else name)
            _add_json(pieces, item, serde)
        pieces.append(b"}")
    elif items := items_of(ref):
        joined = [b","] * (2 * len(items) + 1)
        joined[0], joined[-1] = b"[", b"]"
        joined[1::2] = [(type(i) is Node and i.json) or _item_json(i, serde) for i in items]
        pieces += joined
    else:
        pieces.append(b"[]")


def _item_json(ref: Ref, serde: SerializerProtocol) -> bytes:
    if not isinstance(ref, Node):
        return _compact(jsonio.dumps(ref))
    if ref.json is None:
        value = _as_stored(ref, serde) or (ref.decoded[1] if ref.decoded else build(ref, serde))
        if len(data := jsonio.dumps(value)) > CACHED_BYTES:
            return data
        ref.json = _compact(data)
    return ref.json


def _compact(data: bytes) -> bytes:
    """orjson's buffer takes kilobytes however short its content, so what is kept is a copy."""
    return bytes(memoryview(data))


def _as_stored(node: Node, serde: SerializerProtocol) -> dict[str, Any] | None:
    """Return a message's fields without building it, which takes five times as long."""
    kind, *stored = node.parts
    if kind not in (Kind.MESSAGE, Kind.LEAF) or type(serde) is not JsonPlusSerializer:
        return None
    fields = message_fields(stored[0], bytes_of(node))
    if not fields or _gains_tool_calls(fields):
        return None
    if kind == Kind.MESSAGE:
        fields["content"] = build(stored[2], serde)
    return fields if is_valid_content(fields.get("content")) else None


def _gains_tool_calls(fields: dict[str, Any]) -> bool:
    """Whether building the message would complete its calls, as after some edits in place."""
    if calls := fields.get("tool_calls"):
        return not all(isinstance(call, dict) and call.keys() == _CALL_KEYS for call in calls)
    return "tool_calls" in (fields.get("additional_kwargs") or ())


def _may_be_state(part: Any) -> bool:
    """Whether `part` is large, or may be, and so is likely to share its nodes with the state."""
    kind: type = type(part)
    if kind is str or kind is bytes:
        return len(part) >= _SHARED_TEXT
    if kind is list and part and isinstance(part[0], BaseMessage):
        return True
    if kind is list or kind is tuple:
        return len(part) > SHORT_LIST
    if kind is dict:
        return len(part) > _SHORT_DICT or (
            len(part) > SHORT_LIST
            and sum(len(x) for x in part.values() if type(x) is str) >= 4 * _SHARED_TEXT
        )
    return (isinstance(part, BaseModel) or is_dataclass(kind)) and not (
        isinstance(part, BaseMessage) or kind.__module__.startswith(("langchain", "langgraph"))
    )
