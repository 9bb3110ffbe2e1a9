"""Moving nodes between a space and the `objects` table."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import RECORD_COLUMNS, objects
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import nodes
from deerflow.persistence.values.compression import compress, decompress
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.reader import ObjectReader, batches
from deerflow.persistence.values.space import Space

#: The longest chain of objects that are each compressed against the one before.
MAX_DELTA_DEPTH = 32

_DELETE = sa.delete(objects).where(
    objects.c.thread_key == sa.bindparam("thread"),
    objects.c.digest.in_(sa.bindparam("digests", expanding=True)),
)
_INSERT = Prepared(Upsert(objects, ["thread_key", "digest"]))


def store(transaction: Transaction, thread: ThreadKey, space: Space, roots: Iterable[Node]) -> None:
    """Store `roots` and all below them, apart from what the thread is known to have."""
    added = transaction.notes.setdefault((objects, thread.key, thread.epoch), {})
    new = _NewObjects(thread.key, space.stored(thread.epoch), added)
    for root in roots:
        new.add(root)
    if new.rows:
        transaction.run(_INSERT, *new.rows)
        transaction.on_commit(lambda: new.stored.update(new.depths))


class _NewObjects:
    def __init__(self, thread_key: int, stored: dict[bytes, int], added: dict[bytes, int]) -> None:
        self.thread_key = thread_key
        self.stored = stored
        #: Like `stored`, for the objects of this transaction.
        self.depths = added
        self.rows: list[dict[str, Any]] = []

    def add(self, node: Node) -> None:
        address = node.address
        if not node.inline and (address in self.stored or address in self.depths):
            return
        for child in node.children:
            self.add(child)
        if node.inline:
            return
        body = nodes.pack(node.parts)[0]
        base, data, depth = None, compress(body), 0
        like, node.like = node.like, None
        if like is not None:
            known = self.depths.get(like.address, self.stored.get(like.address, MAX_DELTA_DEPTH))
            if known < MAX_DELTA_DEPTH:
                delta = compress(body, nodes.pack(like.parts)[0])
                if len(delta) < len(data) // 2:
                    base, data, depth = like.address, delta, known + 1
        self.depths[address] = depth
        row = {"thread_key": self.thread_key, "digest": address, "base": base, "data": data}
        self.rows.append(row)


def load(transaction: Transaction, thread: ThreadKey, space: Space, roots: Iterable[Node]) -> None:
    """Read `roots` and all below them into memory, level by level."""
    visited: set[Node] = set()
    reader = ObjectReader(transaction, thread)
    level = {node for node in roots if not node.whole}
    while level:
        visited |= level
        reader.fill(space, level)
        level = {child for node in level for child in node.children if not child.whole} - visited
    for node in visited:
        node.whole = True


def open_record(transaction: Transaction, thread: ThreadKey, space: Space, data: bytes) -> Any:
    """Return the structure of a stored record, with its nodes loaded."""
    structure, found = space.open(data)
    load(transaction, thread, space, found)
    return structure


def reachable(transaction: Transaction, thread: ThreadKey, records: Iterable[bytes]) -> set[bytes]:
    """Return the objects that are needed to read the stored `records`."""
    level = {digest for data in records for digest in nodes.digests_in(decompress(data))}
    followed: set[bytes] = set()
    needed: set[bytes] = set()
    while level:
        followed |= level
        below: set[bytes] = set()
        for batch in batches(level):
            reader = ObjectReader(transaction, thread)
            below.update(child for body in reader.read(batch) for child in nodes.digests_in(body))
            needed |= reader.depths.keys()  # a base is needed for its bytes, but not its children
        level = below - followed
    return needed


def collect_garbage(transaction: Transaction, thread: ThreadKey) -> None:
    """Delete the objects of a locked thread that no record needs."""
    records = [
        data
        for column in RECORD_COLUMNS
        for data in transaction.execute(
            sa.select(column).where(column.table.c.thread_key == thread.key, column.is_not(None))
        ).scalars()
    ]
    present = sa.select(objects.c.digest).where(objects.c.thread_key == thread.key)
    garbage = set(transaction.execute(present).scalars()) - reachable(transaction, thread, records)
    for batch in batches(garbage):
        transaction.execute(_DELETE, {"thread": thread.key, "digests": batch})
    thread.renew_epoch(transaction)
