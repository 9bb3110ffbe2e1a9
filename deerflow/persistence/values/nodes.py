"""The immutable parts that a value is made of, and their bytes."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, Final

import ormsgpack

#: A node of at most this many bytes is written in place, since a row of its own would cost more.
INLINE_BYTES = 64
DIGEST_BYTES = 16
BY_DIGEST, IN_PLACE = 1, 2  # msgpack extension types
#: The decoded copy and the JSON of a node are cached up to this size. More is soon made again.
CACHED_BYTES = 16 * 1024
_OPTIONS = ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_REPLACE_SURROGATES


class Kind:
    """What a node is. Its `parts` are this number and then the fields named here.

    It is no enum, whose members take ten times as long to look up.
    """

    LEAF: Final = 0  # the serializer's type, and its bytes
    TEXT: Final = 1  # a string
    LIST: Final = 2  # the length, the node of a prefix or None, and the items after that prefix
    DICT: Final = 3  # the same, with a key and a value for each item
    MESSAGE: Final = 4  # the fields of a LEAF for the message without content, and the content
    SNAPSHOT: Final = 5  # the value of a DeltaChannel
    OVERWRITE: Final = 6  # the value
    SEND: Final = 7  # the node's name, and its input
    PACKED: Final = 8  # a MessagePack extension type or None, and its content with nodes in it
    DUMPS: Final = 9  # a LIST of messages, which stand for the dicts of their fields
    LONG_TEXT: Final = 10  # a string's UTF-8, as a ROPE
    # Either of these may also stand for the bytes of a LEAF, or the items of a LIST or a DICT.
    ROPE: Final = 11  # the length of each child, and the children
    CHUNK: Final = 12  # some bytes, or some items


class Node:
    """One part of a value. Equal content has an equal `address`."""

    __slots__ = (
        "address",
        "children",
        "cost",
        "decoded",
        "inline",
        "json",
        "like",
        "may_be_outdated",
        "parts",
        "whole",
    )

    def __init__(self, address: bytes, inline: bool) -> None:
        #: The hash of the node's bytes; for an inline node, the bytes themselves.
        self.address = address
        self.inline = inline
        #: Empty until the node has been read.
        self.parts: list[Any] = []
        self.children: tuple[Node, ...] = ()
        #: Whether this node and all below it are in memory.
        self.whole = False
        #: About how many bytes it takes in memory, with its JSON and its decoded copies.
        self.cost = 0
        #: Earlier nodes that this one may compress well against.
        self.like: tuple[Node, ...] = ()
        #: A serializer and what it made of this node. Only copies of that are ever handed out.
        self.decoded: tuple[object, Any] | None = None
        self.json: bytes | None = None
        #: Whether it was read, and so may have been made of classes that have changed since.
        self.may_be_outdated = False

    @property
    def is_in_memory(self) -> bool:
        """Whether loading this node takes no query."""
        return self.whole or (self.inline and all(child.is_in_memory for child in self.children))


#: A node, or a scalar small enough to stand for itself.
Ref = Node | str | int | float | bool | None


def digest_of(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:DIGEST_BYTES]


def pack(structure: Any) -> tuple[bytes, list[Node]]:
    """Return the bytes of plain data with nodes in it, and those nodes."""
    found: list[Node] = []

    def refer(node: object) -> ormsgpack.Ext:
        if not isinstance(node, Node):
            raise TypeError(f"{type(node).__name__} is not plain data")
        found.append(node)
        return ormsgpack.Ext(IN_PLACE if node.inline else BY_DIGEST, node.address)

    return ormsgpack.packb(structure, default=refer, option=_OPTIONS), found


def unpack(body: bytes, resolve: Callable[[int, bytes], Any]) -> Any:
    return ormsgpack.unpackb(body, ext_hook=resolve, option=ormsgpack.OPT_NON_STR_KEYS)


def digests_in(body: bytes) -> list[bytes]:
    """Return the stored objects that `body` refers to, directly or through inline nodes."""
    found: list[bytes] = []

    def visit(code: int, address: bytes) -> None:
        if code == BY_DIGEST:
            found.append(address)
        elif code == IN_PLACE:
            unpack(address, visit)

    unpack(body, visit)
    return found


def prefix_length(length: int) -> int:
    """Return how many items a sequence of this length leaves to its prefix node.

    Clearing the lowest set bit, as a Fenwick tree does, makes the split depend on nothing but
    the length. Sequences that start alike therefore share nodes wherever they occur, and an append
    writes a few references. Whole multiples of 64 items are left to a rope, where an edit or an
    insertion anywhere changes little.
    """
    return 0 if length <= 8 or length % 64 == 0 else length & (length - 1)


def segments(node: Node | None) -> Iterator[Node]:
    """Yield a sequence's node and those of its prefixes, longest first."""
    while node is not None:
        yield node
        node = node.parts[2]


def items_of(node: Node) -> list[Ref]:
    """Return the items of a LIST, or the keys and values of a DICT in turn."""
    items: list[Ref] = []
    for segment in reversed(list(segments(node))):
        own = segment.parts[3]
        for chunk in (own,) if type(own) is list else _chunks(own):
            items += chunk
    return items


def unwrapped_ref(ref: Ref) -> Ref:
    """Return the value of a channel, which may be stored as a SNAPSHOT."""
    if isinstance(ref, Node) and ref.parts[0] == Kind.SNAPSHOT:
        ref = ref.parts[1]
    return ref


def pairs_of(node: Node) -> list[tuple[Any, Ref]]:
    items = items_of(node)
    return list(zip(items[::2], items[1::2], strict=True))


def text_of(node: Node) -> str:
    text: str | Node = node.parts[1]
    return text if isinstance(text, str) else b"".join(_chunks(text)).decode()


def bytes_of(node: Node) -> bytes:
    """Return the serializer's bytes in a LEAF or a MESSAGE."""
    data: bytes | Node = node.parts[2]
    return data if isinstance(data, bytes) else b"".join(_chunks(data))


def _chunks(node: Node) -> Iterator[Any]:
    if node.parts[0] == Kind.CHUNK:
        yield node.parts[1]
    else:
        for child in node.children:
            yield from _chunks(child)
