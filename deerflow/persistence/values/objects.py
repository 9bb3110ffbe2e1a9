"""Moving nodes between a space and the `objects` table."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from deerflow.errors import DamagedDataError
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import RECORD_COLUMNS, objects
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import nodes
from deerflow.persistence.values.compression import compress, decompress
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.space import Space

#: The longest chain of objects that are each compressed against the one before.
MAX_DELTA_DEPTH = 32
_BATCH = 128

_OF_THREAD = objects.c.thread_key == sa.bindparam("thread")
_SLOTS = [f"digest_{index}" for index in range(_BATCH)]
#: A query for each of a few sizes of batch, so that each is compiled once.
_FETCH = {
    size: Prepared(
        sa.select(objects.c.digest, objects.c.base, objects.c.data).where(
            _OF_THREAD, objects.c.digest.in_([sa.bindparam(slot) for slot in _SLOTS[:size]])
        )
    )
    for size in (4, 32, _BATCH)
}
_DELETE = sa.delete(objects).where(
    _OF_THREAD, objects.c.digest.in_(sa.bindparam("digests", expanding=True))
)
_INSERT = Prepared(Upsert(objects, ["thread_key", "digest"]))


def store(transaction: Transaction, thread: ThreadKey, space: Space, roots: Iterable[Node]) -> None:
    """Store `roots` and all below them, apart from what the thread is known to have."""
    new = _NewObjects(thread.key, space.stored(thread.epoch))
    for root in roots:
        new.add(root)
    if new.rows:
        transaction.run(_INSERT, *new.rows)
        transaction.on_commit(lambda: new.stored.update(new.depths))


class _NewObjects:
    def __init__(self, thread_key: int, stored: dict[bytes, int]) -> None:
        self.thread_key = thread_key
        self.stored = stored
        self.depths: dict[bytes, int] = {}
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
    """Read `roots` and all below them into memory, with a query for each level."""
    visited: set[Node] = set()
    depths: dict[bytes, int] = {}
    level = {node for node in roots if not node.whole}
    while level:
        visited |= level
        missing = [node for node in level if not node.parts]
        bodies = read_bodies(transaction, thread, {node.address for node in missing})
        depths.update({node.address: bodies[node.address][1] for node in missing})
        space.fill((node, bodies[node.address][0]) for node in missing)
        level = {child for node in level for child in node.children if not child.whole} - visited
    for node in visited:
        node.whole = True
    if depths:
        stored = space.stored(thread.epoch)
        transaction.on_commit(lambda: stored.update(depths))


def open_record(transaction: Transaction, thread: ThreadKey, space: Space, data: bytes) -> Any:
    """Return the structure of a stored record, with its nodes loaded."""
    structure, found = space.open(data)
    load(transaction, thread, space, found)
    return structure


def read_bodies(
    transaction: Transaction, thread: ThreadKey, digests: Collection[bytes]
) -> dict[bytes, tuple[bytes, int]]:
    """Return the checked bytes of these objects and their bases, and each one's delta depth."""
    rows: dict[bytes, tuple[bytes | None, bytes]] = {}
    wanted = set(digests)
    while wanted:
        for batch in _batches(wanted):
            size = min(size for size in _FETCH if size >= len(batch))
            slots = dict(zip(_SLOTS, batch + batch[-1:] * (size - len(batch)), strict=False))
            found = transaction.fetch(_FETCH[size], {"thread": thread.key, **slots})
            rows.update({digest: (base, data) for digest, base, data in found})
        if lost := wanted - rows.keys():
            raise DamagedDataError(f"object {min(lost).hex()} is missing")
        wanted = {base for digest in wanted if (base := rows[digest][0]) and base not in rows}

    bodies: dict[bytes, tuple[bytes, int]] = {}
    for digest in digests:
        chain: list[bytes] = []
        link: bytes | None = digest
        while link is not None and link not in bodies:
            if link in chain:
                raise DamagedDataError(f"object {link.hex()} is stored against itself")
            chain.append(link)
            link = rows[link][0]
        body, depth = (None, -1) if link is None else bodies[link]
        for step in reversed(chain):
            body, depth = decompress(rows[step][1], body), depth + 1
            if nodes.digest_of(body) != step:
                raise DamagedDataError(f"object {step.hex()} does not match its hash")
            bodies[step] = body, depth
    return bodies


def reachable(transaction: Transaction, thread: ThreadKey, records: Iterable[bytes]) -> set[bytes]:
    """Return the objects that are needed to read the stored `records`."""
    level = {digest for data in records for digest in nodes.digests_in(decompress(data))}
    followed: set[bytes] = set()
    needed: set[bytes] = set()
    while level:
        followed |= level
        below: set[bytes] = set()
        for batch in _batches(level):
            bodies = read_bodies(transaction, thread, batch)
            needed |= bodies.keys()  # a base is needed for its bytes, but its children are not
            below.update(child for digest in batch for child in nodes.digests_in(bodies[digest][0]))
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
    for batch in _batches(garbage):
        transaction.execute(_DELETE, {"thread": thread.key, "digests": batch})
    thread.renew_epoch(transaction)


def _batches(digests: Collection[bytes]) -> Iterator[list[bytes]]:
    ordered = sorted(digests)  # the order of the index
    return (ordered[start : start + _BATCH] for start in range(0, len(ordered), _BATCH))
