"""A thread's nodes in memory, and the cache that bounds them.

Nodes are immutable and named by their content, so a cached one is never stale. Only the
knowledge of which nodes the database has can go stale, and that is tied to the thread's epoch.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from deerflow.persistence.values import ids, nodes
from deerflow.persistence.values.compression import compress, decompress
from deerflow.persistence.values.nodes import Node

#: A node of at least this size is compressed against the last one that had the same name.
DELTA_BYTES = 512

# What a node costs in memory: its parts, its JSON and its decoded copies. Measured on messages.
_BYTES_PER_NODE = 1500
_COPIES_OF_BODY = 3
_BYTES_PER_SPACE = 2000


class Record:
    """The bytes of a row's record, and the nodes that must be stored with it."""

    __slots__ = ("body", "nodes")

    def __init__(self, structure: Any) -> None:
        self.body, self.nodes = nodes.pack(structure)

    def data(self) -> bytes:
        return compress(self.body)


class Space:
    """The nodes of one thread. Safe to use from several threads at once."""

    def __init__(self, thread_id: str, cache: "SpaceCache") -> None:
        self.thread_id = thread_id
        self.size = 0
        #: Counts the calls of `clear`.
        self.generation = 0
        #: Things derived from the nodes, such as decoded lists. They are dropped with the nodes.
        self.derived: dict[object, Any] = {}
        self._cache = cache
        self._nodes: dict[bytes | tuple[bytes], Node] = {}
        self._latest: dict[Hashable, Node] = {}
        self._stored: tuple[int, dict[bytes, int]] = (-1, {})

    @property
    def is_small(self) -> bool:
        """Whether decoding all of it takes no more than a millisecond or two."""
        return self.size < 100 * _BYTES_PER_NODE

    def stored(self, epoch: int) -> dict[bytes, int]:
        """Return the nodes known to be stored at `epoch`, each with the depth of its delta."""
        known = self._stored
        if known[0] != epoch:
            known = self._stored = (epoch, {})
        return known[1]

    def make(self, parts: list[Any], name: Hashable = None) -> Node:
        """Return the node with these parts. `name` says what it is a new version of."""
        body, children = nodes.pack(parts)
        inline = len(body) <= nodes.INLINE_BYTES
        node = self._node(body if inline else nodes.digest_of(body), inline)
        if not node.whole:
            node.parts, node.children, node.whole = parts, tuple(children), True
            if name is not None and len(body) >= DELTA_BYTES:
                node.like = self._latest.get(name)
            self._cache.grow(self, _cost(1, len(body)))
        if name is not None and len(body) >= DELTA_BYTES:
            self.note_version(name, node)
        return node

    def note_version(self, name: Hashable, node: Node) -> None:
        self._latest[name] = node

    def open(self, data: bytes) -> tuple[Any, list[Node]]:
        """Return the structure of a stored record and its nodes, which may yet need loading."""
        found: list[Node] = []
        return nodes.unpack(decompress(data), partial(self._resolve, found)), found

    def fill(self, unread: Sequence[Node], bodies: Sequence[bytes]) -> None:
        """Give each node the content that was read for it."""
        found: list[Node] = []
        resolve = partial(self._resolve, found)
        for node, body in zip(unread, bodies, strict=True):
            parts = nodes.unpack(body, resolve)
            if not node.parts:
                node.children, node.parts = tuple(found), parts
            found.clear()
        self._cache.grow(self, _cost(len(bodies), sum(map(len, bodies))))

    def clear(self) -> None:
        """Forget every node. Those still in use stay valid."""
        self._nodes, self._latest, self.derived, self._stored = {}, {}, {}, (-1, {})
        self.size = 0
        self.generation += 1

    def _resolve(self, found: list[Node], code: int, address: bytes) -> Node | str:
        if code > nodes.IN_PLACE:
            return ids.long(code, address)
        node = self._node(address, code == nodes.IN_PLACE)
        if node.inline and not node.parts:
            self.fill([node], [address])
        found.append(node)
        return node

    def _node(self, address: bytes, inline: bool) -> Node:
        key = (address,) if inline else address
        return self._nodes.get(key) or self._nodes.setdefault(key, Node(address, inline))


def _cost(count: int, size: int) -> int:
    return _BYTES_PER_NODE * count + _COPIES_OF_BODY * size


class SpaceCache:
    """The spaces of recently used threads, within a budget of bytes."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self.evictions = 0
        self._spaces: OrderedDict[str, Space] = OrderedDict()
        self._lock = threading.Lock()

    def __getitem__(self, thread_id: str) -> Space:
        with self._lock:
            if space := self._spaces.get(thread_id):
                self._spaces.move_to_end(thread_id)
                return space
            space = self._spaces[thread_id] = Space(thread_id, self)
        self.grow(space, _BYTES_PER_SPACE)
        return space

    def grow(self, space: Space, amount: int) -> None:
        with self._lock:
            space.size += amount
            if self._spaces.get(space.thread_id) is space:
                self.size += amount
                while self.size > self.max_bytes and self._spaces:
                    self.size -= self._spaces.popitem(last=False)[1].size
                    self.evictions += 1
            elif space.size > self.max_bytes:
                space.clear()  # evicted, and kept alive by a run

    def discard(self, thread_id: str) -> None:
        with self._lock:
            if space := self._spaces.pop(thread_id, None):
                self.size -= space.size
