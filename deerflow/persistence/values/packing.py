"""Splitting what the serializer has made of an object, and putting the same bytes together again.

The serializer alone decides what is stored of a model or a dataclass, and how it is rebuilt. So
the split is made in its MessagePack, which needs no class and cannot change the result.
"""

from collections.abc import Hashable
from typing import Any, cast

import ormsgpack

from deerflow.langgraph_private import MODEL_FIELDS, dumped_message, is_stock_message, model_fields
from deerflow.persistence.values.nodes import (
    Kind,
    Node,
    Ref,
    bytes_of,
    digest_of,
    items_of,
    pairs_of,
    text_of,
    unpack,
)
from deerflow.persistence.values.ropes import leaf_node, sequence, text_node
from deerflow.persistence.values.space import Space

MSGPACK = "msgpack"
#: A string of at least this many characters is a node, and so is stored once.
SHARED_TEXT = 96
#: Fewer bytes are not worth splitting. Providers put much beside a message that is never shared.
_SPLIT_BYTES, _SPLIT_MESSAGE_BYTES = 512, 2048
#: Longer lists and dicts are nodes of their own, and so is each of their items.
_INLINE_ITEMS, _INLINE_KEYS = 8, 32
#: A node holds this many levels of lists and dicts.
_INLINE_DEPTH = 4
#: What lies deeper is left as bytes.
_MAX_DEPTH = 48
_SCALARS = frozenset({type(None), bool, int, float, str})


class _Extension:
    """An object within MessagePack. Unlike `ormsgpack.Ext`, it can be looked into."""

    __slots__ = ("code", "data")

    def __init__(self, code: int, data: bytes) -> None:
        self.code, self.data = code, data


def serialized_node(space: Space, kind: str, data: bytes, name: Hashable, depth: int = 0) -> Node:
    """Return the node of what `dumps_typed` has returned."""
    if kind == MSGPACK and len(data) > SHARED_TEXT and depth < _MAX_DEPTH:
        try:
            if node := _Splitter(space).split(data, name, depth):
                return node
        except (ormsgpack.MsgpackDecodeError, ormsgpack.MsgpackEncodeError):
            pass  # it is no MessagePack that could be packed again
    return leaf_node(space, kind, data, name)


class _Splitter:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._holes = 0

    def split(self, data: bytes, name: Hashable, depth: int) -> Node | None:
        structure = unpack(data, _Extension)
        code, least = None, _SPLIT_BYTES
        if type(structure) is _Extension:
            code, structure = structure.code, unpack(structure.data, _Extension)
        fields = model_fields(code, structure) or {}
        if fields and is_stock_message(structure):
            least = _SPLIT_MESSAGE_BYTES
        content = fields.get("content")
        is_long = type(content) is list or (type(content) is str and len(content) >= SHARED_TEXT)
        if (len(data) < least and not is_long) or _object(code, structure) != data:
            return None
        if is_long:
            fields["content"] = ""
            if len(shell := _object(code, structure)) < least:
                return self._space.make([Kind.MESSAGE, MSGPACK, shell, self._part(content, depth)])
            fields["content"] = content
        outline = self._outline(structure, name, depth, 0)
        if code is None and isinstance(outline, Node):
            return outline
        return self._space.make([Kind.PACKED, code, outline], name) if self._holes else None

    def _part(self, part: Any, depth: int) -> Node:
        outline = self._outline(part, None, depth, 0)
        if isinstance(outline, Node):
            return outline
        return self._space.make([Kind.PACKED, None, outline])

    def _outline(self, part: Any, name: Hashable, depth: int, level: int) -> Any:
        """Return `part`, with a node in the place of each object and of all that is long."""
        kind, space = type(part), self._space
        if kind in _SCALARS or kind is bytes:
            if (kind is not str and kind is not bytes) or len(part) < SHARED_TEXT:
                return part
        elif kind is not _Extension and not part:
            return part
        elif kind is list and all(map(_is_dumped_message, part)):
            # A model's dump has its messages as dicts. The thread is likely to have them already.
            self._holes += 1
            messages: list[Ref] = [self._node(each, None, depth, is_dump=True) for each in part]
            return space.make([Kind.DUMPS, sequence(space, Kind.LIST, messages, name)])
        elif kind is list and len(part) <= _INLINE_ITEMS and level < _INLINE_DEPTH:
            return [self._outline(each, name, depth + 1, level + 1) for each in part]
        elif kind is dict and level < _INLINE_DEPTH and len(part) <= _INLINE_KEYS:
            return {
                key: self._outline(each, name and (name, key), depth + 1, level + 1)
                for key, each in part.items()
            }
        self._holes += 1
        if kind is list and len(part) > _INLINE_ITEMS:
            return sequence(space, Kind.LIST, [self._item(x, None, depth) for x in part], name)
        if kind is dict and len(part) > _INLINE_KEYS:
            if not _SCALARS.issuperset(map(type, part)):  # a DICT's keys are references
                return leaf_node(space, MSGPACK, _pack(part), name)
            refs: list[Ref] = []
            for key, each in part.items():
                refs += key, self._item(each, name and (name, key), depth)
            return sequence(space, Kind.DICT, refs, name)
        return self._item(part, name, depth)

    def _item(self, item: Any, name: Hashable, depth: int) -> Ref:
        kind, space = type(item), self._space
        if kind is str and len(item) >= SHARED_TEXT:
            return text_node(space, item, name)
        if kind in _SCALARS:
            return item  # type: ignore[no-any-return]
        if kind is bytes:
            return leaf_node(space, "bytes", item, name)
        return self._node(item, name, depth)

    def _node(self, item: Any, name: Hashable, depth: int, *, is_dump: bool = False) -> Node:
        """A model that holds a history is serialized at each step, with mostly the same items."""
        data = _pack(item)
        known: dict[bytes, Node] = self._space.derived.setdefault(("serialized", is_dump), {})
        if (node := known.get(digest := digest_of(data))) is None:
            data = _object(*dumped_message(item)) if is_dump else data
            node = known[digest] = serialized_node(self._space, MSGPACK, data, name, depth + 1)
        return node


def _is_dumped_message(part: Any) -> bool:
    return type(part) is dict and "additional_kwargs" in part and type(part.get("type")) is str


def packed(ref: Ref) -> bytes:
    """Return the MessagePack that `ref` was split from."""
    return _pack(ref)


def _object(code: int | None, structure: Any) -> bytes:
    return _pack(structure if code is None else ormsgpack.Ext(code, _pack(structure)))


def _pack(structure: Any) -> bytes:
    return ormsgpack.packb(structure, default=_one_level, option=ormsgpack.OPT_NON_STR_KEYS)


def _one_level(part: Node | _Extension) -> Any:
    """Return what is packed in the place of `part`. It may have more nodes in it."""
    if isinstance(part, _Extension):
        return ormsgpack.Ext(part.code, part.data)
    match part.parts:
        case [Kind.TEXT | Kind.LONG_TEXT, _]:
            return text_of(part)
        case [Kind.PACKED, code, outline]:
            return outline if code is None else ormsgpack.Ext(code, _pack(outline))
        case [Kind.LIST, *_]:
            return items_of(part)
        case [Kind.DICT, *_]:
            return dict(pairs_of(part))
        case [Kind.LEAF, "msgpack", _]:
            return unpack(bytes_of(part), ormsgpack.Ext)
        case [Kind.LEAF, "bytes" | "bytearray", _]:
            return bytes_of(part)
        case [Kind.MESSAGE, "msgpack", *_]:
            code, structure = _model(part)
            return ormsgpack.Ext(code, _pack(structure))
        case [Kind.DUMPS, messages]:
            return [_model(cast(Node, message))[1][MODEL_FIELDS] for message in items_of(messages)]
    raise TypeError("the node is no MessagePack")


def _model(node: Node) -> tuple[int, Any]:
    """Return the extension type of a serialized model, and its content."""
    if node.parts[0] == Kind.PACKED:
        return node.parts[1], node.parts[2]
    extension = unpack(bytes_of(node), _Extension)
    structure = unpack(extension.data, ormsgpack.Ext)
    if node.parts[0] == Kind.MESSAGE:
        structure[MODEL_FIELDS]["content"] = node.parts[3]
    return extension.code, structure
