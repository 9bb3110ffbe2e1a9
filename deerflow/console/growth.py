"""A thread's stored bytes by step, beside what whole snapshots would take. Nothing is decoded."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from deerflow.checkpoint import SqlSaver
from deerflow.errors import DamagedDataError, ImpossibleRequestError
from deerflow.maintenance.changes import stored_bytes
from deerflow.persistence.tables import checkpoints, objects, writes
from deerflow.persistence.thread_keys import ThreadKey, require_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.compression import decompress
from deerflow.persistence.values.nodes import DIGEST_BYTES, digests_in
from deerflow.persistence.values.reader import ObjectReader
from deerflow.runtime.checkpoint_state.gate import Saver

MAX_POINTS = 300
#: A digest, and the two bytes with which MessagePack introduces it.
_REFERENCE_BYTES = DIGEST_BYTES + 2
_OBJECTS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class Point:
    """The totals up to a checkpoint, with its writes. Those of subgraphs and branches count."""

    checkpoints: int
    stored: int
    #: With every reference replaced by what it refers to, and without compression.
    snapshots: int


@dataclass(frozen=True, slots=True)
class Growth:
    points: list[Point]
    #: All of the thread, which also has runs and events.
    total: int


class _Object(NamedTuple):
    stored: int
    base: bytes | None
    length: int
    children: list[bytes]


async def growth_of(checkpointer: Saver, thread_id: str) -> Growth:
    if not isinstance(checkpointer, SqlSaver):
        raise ImpossibleRequestError(
            "Only threads in the server's own database can be measured, and this project has a "
            "checkpointer of its own"
        )
    return await checkpointer.database.aread(lambda transaction: _measure(transaction, thread_id))


def _measure(transaction: Transaction, thread_id: str) -> Growth:
    thread = require_thread(transaction, thread_id)
    records: defaultdict[tuple[str, str], list[tuple[bytes, int]]] = defaultdict(list)
    points: list[Point] = []
    try:
        cipher = thread.cipher(transaction)
        for table in (checkpoints, writes):
            query = sa.select(table.c.checkpoint_id, table.c.ns, table.c.record)
            for at, ns, data in transaction.execute(query.where(table.c.thread_key == thread.key)):
                records[at, ns].append((cipher.open(table.c.record, data, ns, at), len(data)))
        scales = _Scales(_objects_of(transaction, thread), cipher.name_of)
        for number, key in enumerate(sorted(records), 1):  # ids rise with time
            for data, stored in records[key]:
                scales.add(data, stored)
            points.append(Point(number, scales.stored, scales.snapshots))
    except DamagedDataError as error:
        raise DamagedDataError(f"Thread {thread_id} is damaged: {error}") from None
    stride = len(points) // MAX_POINTS + 1
    return Growth(points[::-stride][::-1], stored_bytes(transaction, thread))


def _objects_of(transaction: Transaction, thread: ThreadKey) -> dict[bytes, _Object]:
    query = sa.select(objects.c.digest, sa.func.length(objects.c.data), objects.c.base)
    rows = transaction.execute(query.where(objects.c.thread_key == thread.key))
    found = {}
    for batch in list(rows.partitions(_OBJECTS_AT_ONCE)):
        bodies = ObjectReader(transaction, thread).read([digest for digest, *_ in batch])
        for (digest, stored, base), body in zip(batch, bodies, strict=True):
            found[digest] = _Object(stored, base, len(body), digests_in(body))
    return found


class _Scales:
    """Weighs records in turn. An object counts as stored with the first record that needs it."""

    def __init__(self, known: dict[bytes, _Object], name_of: Callable[[bytes], bytes]) -> None:
        self.stored = self.snapshots = 0
        self._name_of = name_of
        self._known = known
        self._counted: set[bytes] = set()
        self._whole: dict[bytes, int] = {}

    def add(self, data: bytes, stored: int) -> None:
        body = decompress(data)
        self.snapshots += len(body) + self._expansion(digests_in(body))
        self.stored += stored

    def _expansion(self, digests: Iterable[bytes]) -> int:
        return sum(self._whole_bytes(self._name_of(each)) - _REFERENCE_BYTES for each in digests)

    def _whole_bytes(self, digest: bytes) -> int:
        if digest not in self._whole:
            if (found := self._known.get(digest)) is None:
                raise DamagedDataError(f"object {digest.hex()} is missing")
            self._count(digest)
            self._whole[digest] = found.length + self._expansion(found.children)
        return self._whole[digest]

    def _count(self, digest: bytes | None) -> None:
        while digest is not None and digest not in self._counted:
            self._counted.add(digest)
            self.stored += self._known[digest].stored
            digest = self._known[digest].base
