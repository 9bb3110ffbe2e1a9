"""Reading a part of a stored list, and nothing else of it."""

from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.nodes import Kind, Node, Ref
from deerflow.persistence.values.objects import load
from deerflow.persistence.values.reader import ObjectReader
from deerflow.persistence.values.space import Space


def load_slice(
    transaction: Transaction, thread: ThreadKey, space: Space, ref: Ref, part: slice
) -> tuple[int, list[Ref]] | None:
    """Return where `part` starts and its items, loaded. None if `ref` is no LIST.

    It reads those items, and the segments from the list's end down to them: at most log n.
    """

    def opened(node: Node) -> Node:
        ObjectReader(transaction, thread).fill(space, [node])
        return node

    if isinstance(ref, Node) and opened(ref).parts[0] == Kind.SNAPSHOT:
        ref = ref.parts[1]
    if not isinstance(ref, Node) or opened(ref).parts[0] != Kind.LIST:
        return None
    start, stop, _ = part.indices(ref.parts[1])
    items: list[Ref] = []
    segment: Node | None = ref
    while segment is not None:
        _, length, prefix, own = opened(segment).parts
        first = length - len(own)
        items[:0] = own[max(start - first, 0) : max(stop - first, 0)]
        segment = prefix if first > start else None
    load(transaction, thread, space, [item for item in items if isinstance(item, Node)])
    return start, items
