"""Moving nodes between a space and the `objects` table."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import sqlalchemy as sa

from deerflow.persistence.encryption.ciphers import PLAIN, Cipher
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
_STORE_WHOLE = (
    sa.update(objects)
    .where(objects.c.thread_key == sa.bindparam("thread"), objects.c.digest == sa.bindparam("this"))
    .values(base=None)
)
_INSERT = Prepared(Upsert(objects, ["thread_key", "digest"]))


def store(transaction: Transaction, thread: ThreadKey, space: Space, roots: Iterable[Node]) -> None:
    """Store `roots` and all below them, apart from what the thread is known to have."""
    added = transaction.notes.setdefault((objects, thread.key, thread.epoch), {})
    new = _NewObjects(thread.key, space.stored(thread.epoch), added)
    for root in roots:
        new.add(root)
    if new.rows:
        cipher = thread.cipher(transaction)
        transaction.run(_INSERT, *(stored_object(cipher, row) for row in new.rows))
        transaction.on_commit(lambda: new.stored.update(new.depths))


def stored_object(cipher: Cipher, row: dict[str, Any]) -> dict[str, Any]:
    if cipher is PLAIN:
        return row
    base = row["base"] and cipher.name_of(row["base"])
    return cipher.seal_row(objects, row | {"digest": cipher.name_of(row["digest"]), "base": base})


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
        candidates, node.like, to_beat = node.like, (), len(data) // 2
        for like in candidates:
            known = self.depths.get(like.address, self.stored.get(like.address, MAX_DELTA_DEPTH))
            if known < MAX_DELTA_DEPTH:
                delta = compress(body, nodes.pack(like.parts)[0])
                if len(delta) < to_beat:
                    base, data, depth, to_beat = like.address, delta, known + 1, len(delta)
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
    """Return the structure of a record, which has been decrypted, with its nodes loaded."""
    structure, found = space.open(data)
    load(transaction, thread, space, found)
    return structure


def records_in(
    transaction: Transaction, thread: ThreadKey, column: sa.Column[Any]
) -> Iterator[Callable[[], bytes]]:
    """Yield what decrypts each of a thread's records in `column`. One may fail, and others not."""
    place = [column.table.c[name] for name in column.table.info["place"]]
    own = column.table.c.thread_key == thread.key, column.is_not(None)
    for row in transaction.execute(sa.select(column, *place).where(*own)).all():
        yield partial(thread.cipher(transaction).open, column, *row)


def _reachable(
    transaction: Transaction, thread: ThreadKey, records: Iterable[bytes]
) -> dict[bytes, bytes | None]:
    """Return the names of the objects that `records` refer to, each with that of its base."""
    name_of = thread.cipher(transaction).name_of
    level = {name_of(digest) for data in records for digest in nodes.digests_in(decompress(data))}
    found: dict[bytes, bytes | None] = {}
    while level:
        below: set[bytes] = set()
        for batch in batches(level):
            reader = ObjectReader(transaction, thread)
            below.update(child for body in reader.read(batch) for child in nodes.digests_in(body))
            found |= {name: reader.bases.get(name) for name in batch}
        level = {*map(name_of, below)}.difference(found)
    return found


def collect_garbage(transaction: Transaction, thread: ThreadKey) -> None:
    """Delete the objects of a locked thread that no record needs."""
    records = [
        opened() for column in RECORD_COLUMNS for opened in records_in(transaction, thread, column)
    ]
    present = sa.select(objects.c.digest).where(objects.c.thread_key == thread.key)
    needed = _reachable(transaction, thread, records)
    garbage = set(transaction.execute(present).scalars()).difference(needed)
    # Text that was removed must not live on as the base of the text that replaced it.
    for batch in batches([digest for digest, base in needed.items() if base in garbage]):
        for digest, body in zip(batch, ObjectReader(transaction, thread).read(batch), strict=True):
            data = thread.cipher(transaction).seal(objects.c.data, compress(body), digest)
            transaction.execute(_STORE_WHOLE, {"thread": thread.key, "this": digest, "data": data})
    for batch in batches(garbage):
        transaction.execute(_DELETE, {"thread": thread.key, "digests": batch})
    thread.renew_epoch(transaction)
