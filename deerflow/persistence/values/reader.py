"""Reading the bytes of a thread's objects, and checking them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import sqlalchemy as sa

from deerflow.errors import DamagedDataError
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import objects
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.compression import decompress
from deerflow.persistence.values.nodes import Node, digest_of
from deerflow.persistence.values.space import Space

_BATCH = 128
#: A scan takes a quarter of the time for each row that a lookup does.
_SCANNED_PER_WANTED = 4
#: A scan may read objects in vain, so it leaves out the large ones.
_SCANNED_BYTES = 4096
#: A reader keeps this much of what it has read, and no large object at all.
_KEPT_BYTES, _LARGE_BYTES = 16 * 2**20, 64 * 1024

_OF_THREAD = objects.c.thread_key == sa.bindparam("thread")
_ROWS = sa.select(objects.c.digest, objects.c.base, objects.c.data).where(_OF_THREAD)
_SLOTS = [f"digest_{index}" for index in range(_BATCH)]
#: A query for each of a few sizes of batch, so that each is compiled once.
_FETCH = {
    size: Prepared(_ROWS.where(objects.c.digest.in_([*map(sa.bindparam, _SLOTS[:size])])))
    for size in (4, 32, _BATCH)
}
_SCAN = Prepared(_ROWS.where(sa.func.length(objects.c.data) < _SCANNED_BYTES))
_HAS_MORE = Prepared(
    sa.select(objects.c.thread_key)
    .where(_OF_THREAD)
    .limit(1)
    .offset(sa.bindparam("than", type_=sa.Integer))
)


class ObjectReader:
    """Keeps what it has read, since objects may be the bases of others.

    Its digests are those of the table, which are keyed if the thread is encrypted.
    """

    def __init__(self, transaction: Transaction, thread: ThreadKey) -> None:
        self._transaction = transaction
        self._thread = thread
        self._cipher = thread.cipher(transaction)
        self._rows: dict[bytes, Sequence[bytes]] = {}
        self._bodies: dict[bytes, bytes] = {}
        self._kept_bytes = 0
        self._has_scanned = False
        #: The depth of the delta of each object that has been read, bases included.
        self.depths: dict[bytes, int] = {}
        #: What each of those that is a delta is compressed against.
        self.bases: dict[bytes, bytes] = {}

    def read(self, digests: Sequence[bytes]) -> Iterator[bytes]:
        """Yield the bytes of each object."""
        if len(digests) > 2 * _BATCH and not self._has_scanned:
            self._scan_if_few(_SCANNED_PER_WANTED * len(digests))
        start, size = 0, _BATCH
        while start < len(digests):
            yield from self._read(digests[start : start + size])
            start += size
            # Small objects come in ever larger batches, whose bases share their queries.
            size = _BATCH if self._kept_bytes > _KEPT_BYTES else 2 * size
            if self._kept_bytes > _KEPT_BYTES:
                self._rows = {k: r for k, r in self._rows.items() if k not in self._bodies}
                self._bodies, self._kept_bytes = {}, 0

    def _read(self, digests: Sequence[bytes]) -> Iterator[bytes]:
        rows, seen, wanted = self._rows, set[bytes](), set(digests)
        while wanted:
            self._fetch(wanted.difference(rows))
            seen |= wanted
            wanted = {base for digest in wanted if (base := rows[digest][1])} - seen
        for digest in digests:
            body = self._bodies.get(digest) or self._from_bases(digest)
            if len(body) > _LARGE_BYTES:
                del self._bodies[digest]
            yield body

    def fill(self, space: Space, nodes: Iterable[Node]) -> None:
        """Give the nodes their parts. Their children are left as they are."""
        if missing := [node for node in nodes if not node.parts]:
            digests = [self._cipher.name_of(node.address) for node in missing]
            space.fill(missing, self.read(digests))
            # A mere base does not count as stored, since its children may have been deleted.
            depths = {
                node.address: self.depths[at] for node, at in zip(missing, digests, strict=True)
            }
            stored = space.stored(self._thread.epoch)
            self._transaction.on_commit(lambda: stored.update(depths))

    def _scan_if_few(self, most: int) -> None:
        at = {"thread": self._thread.key}
        if not self._transaction.fetch(_HAS_MORE, at | {"than": most}):
            self._rows |= {row[0]: row for row in self._transaction.fetch(_SCAN, at)}
            self._has_scanned = True

    def _fetch(self, digests: set[bytes]) -> None:
        for batch in batches(digests):
            size = min(size for size in _FETCH if size >= len(batch))
            slots = dict(zip(_SLOTS, batch + batch[-1:] * (size - len(batch)), strict=False))
            found = self._transaction.fetch(_FETCH[size], {"thread": self._thread.key, **slots})
            self._rows |= {row[0]: row for row in found}
        if lost := digests.difference(self._rows):
            raise DamagedDataError(f"object {min(lost).hex()} is missing")

    def _from_bases(self, digest: bytes) -> bytes:
        chain = []
        while digest not in self._bodies:
            if (base := self._rows[digest][1]) is None:
                self._accept(digest, decompress(self._data(digest)), 0)
            elif digest in chain:
                raise DamagedDataError(f"object {digest.hex()} is stored against itself")
            else:
                chain.append(digest)
                digest = base
        for step in reversed(chain):
            body = decompress(self._data(step), self._bodies[digest])
            self._accept(step, body, self.depths[digest] + 1)
            self.bases[step] = digest
            digest = step
        return self._bodies[digest]

    def _data(self, digest: bytes) -> bytes:
        data: bytes = self._cipher.open(objects.c.data, self._rows[digest][2], digest)
        return data

    def _accept(self, digest: bytes, body: bytes, depth: int) -> None:
        if self._cipher.name_of(digest_of(body)) != digest:
            raise DamagedDataError(f"object {digest.hex()} does not match its hash")
        self._bodies[digest], self.depths[digest] = body, depth
        self._kept_bytes += len(body)


def batches(digests: Collection[bytes]) -> Iterator[list[bytes]]:
    ordered = sorted(digests)  # the order of the index
    return (ordered[start : start + _BATCH] for start in range(0, len(ordered), _BATCH))
