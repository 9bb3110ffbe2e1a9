"""A thread's nodes in memory, and the cache that bounds them.

Nodes are immutable and named by their content, so a cached one is never stale. Only the
knowledge of which nodes the database has can go stale, and that is tied to the thread's epoch.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from deerflow.persistence.values import ids, nodes
from deerflow.persistence.values.compression import compress, decompress
from deerflow.persistence.values.nodes import CACHED_BYTES, Kind, Node

#: Nodes of these sizes are compressed against earlier ones. What is larger is never edited.
_DELTA_BYTES = range(256, 32 * 1024)
#: Text that begins or ends with the same this many characters may be a version of another.
_END_CHARACTERS = 48

# What a node costs in memory besides its bytes. Measured on messages.
_BYTES_PER_NODE = 1500
_BYTES_PER_SPACE = 2000
#: How long an unused thread that is larger than the cache stays in memory.
_OVERSIZED_SECONDS = 300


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
        #: The size of all the nodes that were ever made in it, and not read.
        self.made = 0
        #: The size that the last `trim` left.
        self.trimmed_size = 0
        #: Things derived from the nodes, such as decoded lists. They may be dropped at any time.
        self.derived: dict[object, Any] = {}
        self.cache = cache
        self._nodes: dict[bytes | tuple[bytes], Node] = {}
        #: The newest node with each name, each beginning and each ending, by the hash of that.
        self._latest: dict[int, Node] = {}
        self._current: dict[bool, Sequence[Node]] = {}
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
        """Return the node with these parts. `name` says what it may be a new version of."""
        body, children = nodes.pack(parts)
        inline = len(body) <= nodes.INLINE_BYTES
        node = self._node(body if inline else nodes.digest_of(body), inline)
        keys = [hash(name)] if name is not None and len(body) in _DELTA_BYTES else []
        if not node.whole:
            node.parts, node.children, node.whole = parts, tuple(children), True
            if keys := keys + _ends(parts, len(body)):
                node.like = tuple(dict.fromkeys(filter(None, map(self._latest.get, keys))))
            node.cost = _cost(parts[0], len(body))
            self.made += node.cost
            self.cache.grow(self, node.cost)
        for key in keys:
            self._latest[key] = node
        return node

    def note_version(self, name: Hashable, node: Node) -> None:
        if not node.inline and node.cost < _cost(Kind.TEXT, _DELTA_BYTES.stop):
            self._latest[hash(name)] = node

    def note_current(self, ns: str, roots: Sequence[Node]) -> None:
        """Say what the checkpoint that is being read or written consists of. `trim` spares it."""
        self._current[bool(ns)] = roots

    def open(self, data: bytes) -> tuple[Any, list[Node]]:
        """Return the structure of a decrypted record and its nodes, which may yet need loading."""
        found: list[Node] = []
        return nodes.unpack(decompress(data), partial(self._resolve, found)), found

    def fill(self, unread: Sequence[Node], bodies: Iterable[bytes]) -> None:
        """Give each node the content that was read for it."""
        found: list[Node] = []
        resolve, cost = partial(self._resolve, found), 0
        for node, body in zip(unread, bodies, strict=True):
            parts = nodes.unpack(body, resolve)
            if not node.parts:
                node.children, node.parts = tuple(found), parts
                node.cost = _cost(parts[0], len(body))
                node.may_be_outdated = True
                cost += node.cost
                for key in _ends(parts, len(body)):
                    self._latest[key] = node
            found.clear()
        self.cache.grow(self, cost)

    def trim(self) -> None:
        """Forget the nodes of the past. Those still in use stay valid."""
        kept: dict[bytes | tuple[bytes], Node] = {}
        waiting = [node for roots in [*self._current.values()] for node in roots]
        while waiting:
            node = waiting.pop()
            if (key := (node.address,) if node.inline else node.address) not in kept:
                kept[key] = node
                waiting += node.children
        self.size = self.trimmed_size = _BYTES_PER_SPACE + sum(n.cost for n in kept.values())
        self._latest = {k: node for k, node in self._latest.copy().items() if node.address in kept}
        self._nodes, self.derived = kept, {}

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


def _ends(parts: list[Any], size: int) -> list[int]:
    """A small edit leaves the beginning of a text or a list as it was, or else its end."""
    if size not in _DELTA_BYTES or parts[0] in (Kind.LEAF, Kind.MESSAGE, Kind.PACKED):
        return []
    content = parts[-1]
    if type(content) is list:
        return [hash((*content[:2],)), hash((*content[-2:],))]
    return [hash(content[:_END_CHARACTERS]), hash(content[-_END_CHARACTERS:])]


def _cost(kind: int, size: int) -> int:
    copies = 2 if kind == Kind.CHUNK else 3 if size <= CACHED_BYTES else 1
    return _BYTES_PER_NODE + copies * size


class SpaceCache:
    """The spaces of recently used threads, within a budget of bytes.

    The last large thread that did not fit is kept besides. Each of its runs needs all of it in
    memory anyway, and would only read it again.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self.evictions = 0
        self.oversized: Space | None = None
        self._oversized_until = 0.0
        self._spaces: OrderedDict[str, Space] = OrderedDict()
        #: These and the evicted ones that a run still uses. A thread has one space at a time.
        self._alive: WeakValueDictionary[str, Space] = WeakValueDictionary()
        self._lock = threading.Lock()
        #: Told, on any thread, the size of each large thing that the cache will not keep.
        self.on_garbage: Callable[[int], None] = lambda _: None

    def __getitem__(self, thread_id: str) -> Space:
        with self._lock:
            if space := self._spaces.get(thread_id):
                self._spaces.move_to_end(thread_id)
                return space
            if not (space := self._alive.get(thread_id)):
                space = self._alive[thread_id] = Space(thread_id, self)
                space.size = _BYTES_PER_SPACE
            self._admit(space)
            return space

    def grow(self, space: Space, amount: int) -> None:
        with self._lock:
            before = space.size
            space.size += amount
            if space.size > max(self.max_bytes // 2, 2 * space.trimmed_size):
                space.trim()
                self.on_garbage(before + amount - space.size)
            if self._spaces.get(space.thread_id) is not space:
                return
            self.size += space.size - before
            if self.size > self.max_bytes:
                self.size -= self._spaces.pop(space.thread_id).size
                self._admit(space)

    def expire(self) -> None:
        """Let go of an oversized thread that nobody has used for a while."""
        with self._lock:
            if self.oversized and time.monotonic() > self._oversized_until:
                self._evict(self.oversized)

    def discard(self, thread_id: str) -> None:
        with self._lock:
            if space := self._alive.pop(thread_id, None):
                self._drop(space)

    def _admit(self, space: Space) -> None:
        if space.size > self.max_bytes > 0:
            return self._keep_besides(space)
        if self.oversized is space:
            self.oversized = None
        self._spaces[space.thread_id] = space
        self.size += space.size
        while self.size > self.max_bytes:
            oldest = next(iter(self._spaces.values()))
            if oldest.size > self.max_bytes // 4 > 0 and self.oversized is None:
                self.size -= self._spaces.pop(oldest.thread_id).size
                self._keep_besides(oldest)
            else:
                self._evict(oldest)
        return None

    def _keep_besides(self, space: Space) -> None:
        if self.oversized and self.oversized is not space:
            self._evict(self.oversized)
        self.oversized, self._oversized_until = space, time.monotonic() + _OVERSIZED_SECONDS

    def _evict(self, space: Space) -> None:
        self._drop(space)
        self.evictions += 1

    def _drop(self, space: Space) -> None:
        if self.oversized is space:
            self.oversized = None
        elif self._spaces.pop(space.thread_id, None):
            self.size -= space.size
        if space.size > self.max_bytes // 8:
            self.on_garbage(space.size)
        space.derived = {}  # which refers to the space, and would keep it until a full collection
