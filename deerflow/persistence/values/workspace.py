"""What one user of a thread has decoded and encoded, so that it need not be done twice."""

from collections.abc import Hashable

from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.persistence.values.nodes import CACHED_BYTES, Node
from deerflow.persistence.values.space import Space
from deerflow.persistence.values.tracking import Tracked, TrackedList

#: Lists up to this length are handled item by item.
SHORT_LIST = 8
#: A long run meets ever new objects. Past this size, and twice its thread's, they are forgotten.
_REMEMBERED_BYTES = 16 * 2**20
_BYTES_PER_OBJECT, _BYTES_PER_REFERENCE = 500, 40

Mirrors = dict[Hashable, TrackedList]


class Workspace:
    """Remembers objects by identity, for the length of one run or one request.

    A mirror is the list that was last decoded for a slot, such as a channel. Decoding the slot
    again reuses the unchanged objects of its mirror, so only an owner that knows its objects are
    no longer in use, or only read, may pass on `mirrors`.
    """

    def __init__(
        self,
        space: Space,
        serde: SerializerProtocol,
        mirrors: Mirrors | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        self.space = space
        self.serde = serde
        self._offered = {} if mirrors is None else mirrors
        self._read_only = read_only
        #: Whether the graph's code gets the objects. If none does, edits need no looking for:
        #: what a reader renders comes from the nodes.
        self.exposed = not read_only
        #: The mirrors that this workspace has made.
        self.mirrors: Mirrors = self._offered if read_only else {}
        self._lists: dict[int, TrackedList] = {}
        self._items: dict[int, Tracked] = {}
        self._unindexed: dict[int, TrackedList] = {}
        self._size = 0

    @property
    def is_warm(self) -> bool:
        """Whether a load will find little to decode."""
        return bool(self._offered) or self.space.is_small

    def unchanged(self, known: TrackedList, length: int) -> int:
        """Return how many of the first `length` items still are what they were."""
        return known.unchanged(length) if self.exposed else length

    def take_mirror(self, slot: Hashable) -> TrackedList | None:
        """Objects that a graph may change are lent once, so that no two loads share them."""
        return self._offered.get(slot) if self._read_only else self._offered.pop(slot, None)

    def remember(self, tracked: Tracked, size: int) -> None:
        """`size` is that of the object's text or bytes."""
        self._grow(size + _BYTES_PER_OBJECT + _BYTES_PER_REFERENCE * len(tracked.watch.contents))
        self._items[id(tracked.item)] = tracked
        if size > CACHED_BYTES:
            self.space.cache.on_garbage(size)

    def remember_list(self, tracked: TrackedList) -> None:
        first = id(tracked.items[0])
        if first not in self._lists:
            self._grow(_BYTES_PER_REFERENCE * len(tracked.items))
        self._lists[first] = self._unindexed[first] = tracked

    @property
    def long_texts(self) -> dict[Hashable, tuple[Node, str]]:
        """The newest string under each name, which runs share so that none joins it again."""
        texts: dict[Hashable, tuple[Node, str]] = self.space.derived.setdefault("texts", {})
        return texts

    def list_starting_with(self, item: object) -> TrackedList | None:
        return self._lists.get(id(item))

    def find(self, item: object) -> Tracked | None:
        return self._items.get(id(item))

    def index_lists(self) -> None:
        """Make the items of remembered lists known to `find`, for a list that was rearranged."""
        lists, self._unindexed = self._unindexed, {}
        for known in list(lists.values()):
            for tracked in map(Tracked, known.items, known.watches, known.refs):
                if isinstance(tracked.ref, Node):
                    self._items.setdefault(id(tracked.item), tracked)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > max(_REMEMBERED_BYTES, 2 * self.space.size):
            self._lists, self._items, self._unindexed, self._size = {}, {}, {}, size
