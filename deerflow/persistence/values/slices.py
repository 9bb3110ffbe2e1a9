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

    It reads those items, and the few nodes that lead from the list's end to them.
    """

    def opened(node: Node) -> Node:
        ObjectReader(transaction, thread).fill(space, [node])
        return node

    def between(own: list[Ref] | Node, start: int, stop: int) -> list[Ref]:
        if isinstance(own, list):
            return own[max(start, 0) : max(stop, 0)]
        if opened(own).parts[0] == Kind.CHUNK:
            return between(own.parts[1], start, stop)
        found: list[Ref] = []
        for length, child in zip(*own.parts[1:], strict=True):
            if start < length and stop > 0:
                found += between(child, start, stop)
            start, stop = start - length, stop - length
        return found

    if isinstance(ref, Node) and opened(ref).parts[0] == Kind.SNAPSHOT:
        ref = ref.parts[1]
    if not isinstance(ref, Node) or opened(ref).parts[0] != Kind.LIST:
        return None
    start, stop, _ = part.indices(ref.parts[1])
    items: list[Ref] = []
    segment: Node | None = ref
    while segment is not None:
        _, length, prefix, own = opened(segment).parts
        first = length - len(own) if isinstance(own, list) else 0  # a rope has no prefix
        items[:0] = between(own, start - first, stop - first)
        segment = prefix if first > start else None
    load(transaction, thread, space, [item for item in items if isinstance(item, Node)])
    return start, items
