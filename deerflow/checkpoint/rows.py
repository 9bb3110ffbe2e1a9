"""The queries on `checkpoints` and `writes`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.checkpoint.records import CheckpointRecord, Place, Saved, WriteBatch, damaged
from deerflow.checkpoint.snapshots import snapshots_of
from deerflow.errors import DamagedDataError
from deerflow.persistence.contents import contents_of, insert_contents
from deerflow.persistence.encryption.ciphers import keys_of
from deerflow.persistence.failures import copy_failures
from deerflow.persistence.journal import Row
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import checkpoints, objects, thread_keys, threads, writes
from deerflow.persistence.thread_keys import KEY_COLUMNS, ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.ids import short
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.objects import collect_garbage, load, open_record
from deerflow.persistence.values.space import Record, Space, SpaceCache

_PUT = Prepared(
    Upsert(checkpoints, ["thread_key", "ns", "checkpoint_id"], ["parent_id", "run_id", "record"])
)
_AT = {name: sa.bindparam(name, type_=writes.c[name].type) for name in ("ns", "checkpoint_id")}
_AT["thread_key"] = sa.bindparam("thread_key", type_=sa.BigInteger)
_WRITES_AT = sa.select(writes.c.record).filter_by(**_AT)
_WRITES = Prepared(_WRITES_AT.order_by(writes.c.position))
_NEXT_POSITION = _WRITES_AT.with_only_columns(
    sa.func.coalesce(sa.func.max(writes.c.position) + sa.text("1"), sa.text("0"))
)
_PUT_WRITES = Prepared(sa.insert(writes).values(**_AT, position=_NEXT_POSITION.scalar_subquery()))

_c = checkpoints.c
_others = checkpoints.alias()
_ONE = sa.literal_column("1", sa.Integer)  # a parameter would be hidden from a prepared plan
_OF_CHECKPOINT = [writes.c[name] == _c[name] for name in ("thread_key", "ns", "checkpoint_id")]
# Postgres would answer an `EXISTS` for a page of rows by hashing the writes of every thread.
# Without the order, it may scan them in the hope of an early match.
_A_WRITE = sa.select(writes.c.position).where(*_OF_CHECKPOINT).order_by(writes.c.position)
_HAS_WRITES = (
    _A_WRITE.correlate(checkpoints).limit(_ONE).scalar_subquery().is_not(None).label("has_writes")
)
_COLUMNS = _c.ns, _c.checkpoint_id, _c.parent_id, _c.run_id, _c.record, _HAS_WRITES
_ROWS = sa.select(*KEY_COLUMNS, *_COLUMNS).join(checkpoints, _c.thread_key == thread_keys.c.key)

_named = thread_keys.alias()
_KEY = sa.select(_named.c.key).where(_named.c.thread_id == sa.bindparam("thread_id"))
#: Through a join, Postgres would read and sort all the thread's checkpoints to find the newest.
_OF_THREAD = _c.thread_key == _KEY.scalar_subquery()
_IN_NAMESPACE = _ROWS.where(_OF_THREAD, _c.ns == sa.bindparam("ns"))
_newest = (
    sa.select(*_COLUMNS)
    .where(_OF_THREAD, _c.ns == sa.bindparam("ns"))
    .order_by(_c.checkpoint_id.desc())
    .limit(_ONE)
    .subquery()
)
#: The latest checkpoint, or nulls, and then the id of the one that the thread's row knows of.
_LATEST = Prepared(
    sa.select(*KEY_COLUMNS, _newest, threads.c.checkpoint_id.label("known_id"))
    .select_from(thread_keys)
    .outerjoin(threads, threads.c.thread_key == thread_keys.c.key)
    .outerjoin(_newest, sa.true())
    .where(thread_keys.c.thread_id == sa.bindparam("thread_id"))
)
_BY_ID = Prepared(_IN_NAMESPACE.where(_c.checkpoint_id == sa.bindparam("checkpoint_id")))
_CHILDREN = _IN_NAMESPACE.where(_c.parent_id.is_not_distinct_from(sa.bindparam("checkpoint_id")))


def checkpoint_row(record: CheckpointRecord) -> Row:
    _, ns, checkpoint_id = record.place
    columns = {"ns": ns, "checkpoint_id": checkpoint_id, "parent_id": record.parent_id}
    return Row(_PUT, columns | {"run_id": record.run_id}, Record(record.structure()))


def writes_row(place: Place, run_id: str | None, batch: WriteBatch) -> Row:
    columns = {"ns": place.ns, "checkpoint_id": place.checkpoint_id, "run_id": run_id}
    traceback = [batch.traceback] if batch.traceback else []
    record = Record([short(batch.task_id), batch.task_path, batch.writes, *traceback])
    return Row(_PUT_WRITES, columns, record)


@dataclass(slots=True)
class Found:
    """A checkpoint's row. Its metadata has been read, and its values have not."""

    transaction: Transaction
    thread: ThreadKey
    space: Space
    record: CheckpointRecord
    nodes: list[Node]
    has_writes: bool

    @classmethod
    def of(cls, transaction: Transaction, spaces: SpaceCache, row: Sequence[Any]) -> "Found":
        *key, ns, checkpoint_id, parent_id, run_id, data, has_writes = row
        thread = ThreadKey(*key)
        place, space = Place(thread.thread_id, ns, checkpoint_id), spaces[thread.thread_id]
        with _naming(place):
            data = thread.cipher(transaction).open(_c.record, data, ns, checkpoint_id)
            structure, nodes = space.open(data)
            record = CheckpointRecord.from_structure(place, parent_id, run_id, structure)
            if isinstance(record.other_metadata, Node):
                load(transaction, thread, space, [record.other_metadata])
        return cls(transaction, thread, space, record, nodes, has_writes)

    @property
    def is_in_memory(self) -> bool:
        return all(node.is_in_memory for node in self.nodes)

    def load(self) -> Saved:
        transaction, thread, place = self.transaction, self.thread, self.record.place
        self.space.note_current(place.ns, self.nodes)
        with _naming(place):
            load(transaction, thread, self.space, self.nodes)
            batches = [
                WriteBatch(*open_record(transaction, thread, self.space, data))
                for data in self.write_records()
            ]
        return Saved(self.record, batches)

    def batches(self) -> list[WriteBatch]:
        """Return the writes on it, oldest first, with their values not loaded."""
        return [WriteBatch(*self.space.open(data)[0]) for data in self.write_records()]

    def write_records(self) -> list[bytes]:
        if not self.has_writes:
            return []
        _, ns, checkpoint_id = self.record.place
        at = {"thread_key": self.thread.key, "ns": ns, "checkpoint_id": checkpoint_id}
        cipher, stored = self.thread.cipher(self.transaction), self.transaction.fetch(_WRITES, at)
        return [cipher.open(writes.c.record, data, ns, checkpoint_id) for (data,) in stored]


def find(transaction: Transaction, spaces: SpaceCache, place: Place) -> Found | None:
    with naming_thread(place.thread_id):
        rows = transaction.fetch(_BY_ID if place.checkpoint_id else _LATEST, place._asdict())
    if not rows or place.checkpoint_id:
        return Found.of(transaction, spaces, rows[0]) if rows else None
    *row, known_id = rows[0]
    latest_id = row[-5]
    if known_id and not place.ns and (latest_id or "") < known_id:
        with _naming(place.at(known_id)):
            raise DamagedDataError("its row is missing")
    return Found.of(transaction, spaces, row) if latest_id else None


def read(transaction: Transaction, spaces: SpaceCache, place: Place) -> Saved | None:
    found = find(transaction, spaces, place)
    return found.load() if found else None


def children(transaction: Transaction, spaces: SpaceCache, place: Place) -> list[CheckpointRecord]:
    rows = transaction.execute(_CHILDREN, place._asdict()).all()
    return [Found.of(transaction, spaces, row).load().record for row in rows]


def outlines_before(
    transaction: Transaction, spaces: SpaceCache, place: Place, limit: int
) -> list[CheckpointRecord]:
    """Return the records before `place`, or the newest, with their values not loaded."""
    query = _IN_NAMESPACE.order_by(_c.checkpoint_id.desc()).limit(limit)
    if place.checkpoint_id:
        query = query.where(_c.checkpoint_id < place.checkpoint_id)
    rows = transaction.execute(query, {"thread_id": place.thread_id, "ns": place.ns}).all()
    return [Found.of(transaction, spaces, row).record for row in rows]


@dataclass(slots=True)
class Listing:
    """A walk through checkpoints, newest first, that reads each page in its own transaction."""

    thread_id: str | None
    ns: str | None
    checkpoint_id: str | None
    before: str | None
    wanted: Callable[[CheckpointRecord], bool]
    remaining: int | None
    done: bool = False
    _cursor: tuple[str, int, str] | None = None
    _page_size: int = 100

    def next_page(self, transaction: Transaction, spaces: SpaceCache) -> list[Saved]:
        # A filter may turn rows down, so after a first try the pages are full.
        size = self._page_size
        if self.remaining is not None and self._cursor is None:
            size = max(0, min(size, self.remaining))
        with naming_thread(self.thread_id):
            at = {"thread_id": self.thread_id}
            rows = transaction.execute(self._query().limit(size), at).all()
        page: list[Saved] = []
        cursor = self._cursor  # it moves only with a whole page, as a transaction may be done again
        for row in rows:
            cursor = row.checkpoint_id, row.key, row.ns
            found = Found.of(transaction, spaces, row)
            if self.wanted(found.record):
                page.append(found.load())
                if len(page) == self.remaining:
                    break
        self._cursor = cursor
        if self.remaining is not None:
            self.remaining -= len(page)
        self.done = len(rows) < size or (self.remaining is not None and self.remaining <= 0)
        return page

    def _query(self) -> sa.Select[*tuple[Any, ...]]:
        query = _ROWS if self.thread_id is None else _ROWS.where(_OF_THREAD)
        for column, value in [(_c.ns, self.ns), (_c.checkpoint_id, self.checkpoint_id)]:
            if value is not None:
                query = query.where(column == value)
        if self.before:
            query = query.where(_c.checkpoint_id < self.before)
        order = [_c.checkpoint_id, _c.thread_key, _c.ns]
        if self.thread_id is not None and self.ns is not None:
            order = order[:1]
        if self._cursor:
            query = query.where(sa.tuple_(*order) < self._cursor[: len(order)])
        return query.order_by(*(column.desc() for column in order))


def last_of_run(transaction: Transaction, thread_id: str, run_id: str) -> str | None:
    """Return the last checkpoint of the root graph that a run has made, or has written at."""
    found: list[str] = []
    for table in (checkpoints, writes):
        query = sa.select(table.c.checkpoint_id).filter_by(ns="", run_id=run_id)
        query = query.where(table.c.thread_key == _KEY.scalar_subquery())
        if found:  # or every write of the thread would be looked at, for a run that has none
            query = query.where(table.c.checkpoint_id > found[0])
        query = query.order_by(table.c.checkpoint_id.desc()).limit(1)
        found += transaction.execute(query, {"thread_id": thread_id}).scalars()
    return found[-1] if found else None


def threads_of_runs(transaction: Transaction, run_ids: Sequence[str]) -> list[str]:
    keys = sa.union(
        *(sa.select(t.c.thread_key).where(t.c.run_id.in_(run_ids)) for t in (checkpoints, writes))
    )
    query = sa.select(thread_keys.c.thread_id).where(thread_keys.c.key.in_(keys))
    return sorted(transaction.execute(query).scalars())


def delete_all(transaction: Transaction, thread: ThreadKey) -> None:
    delete_where(transaction, thread, sa.true())


def delete_runs(transaction: Transaction, thread: ThreadKey, run_ids: Sequence[str]) -> None:
    """Delete these runs' checkpoints, and what they wrote on the checkpoints of others."""
    made_by_them = sa.and_(writes.c.thread_key == thread.key, writes.c.run_id.in_(run_ids))
    transaction.execute(sa.delete(writes).where(made_by_them))
    delete_where(transaction, thread, _c.run_id.in_(run_ids))


def keep_latest(transaction: Transaction, thread: ThreadKey, serde: SerializerProtocol) -> None:
    """Delete all but the latest checkpoint of each namespace, and the root's snapshots."""
    spaces = SpaceCache(sys.maxsize)

    def record_at(checkpoint_id: str | None) -> CheckpointRecord | None:
        saved = read(transaction, spaces, Place(thread.thread_id, "", checkpoint_id))
        return saved.record if saved else None

    # Reading them also shows that what stays is sound.
    snapshots = snapshots_of(filter(None, [record_at(None)]), record_at, serde)
    is_snapshot = sa.and_(_c.ns == "", _c.checkpoint_id.in_(snapshots))
    has_newer = sa.exists().where(
        _others.c.thread_key == _c.thread_key,
        _others.c.ns == _c.ns,
        _others.c.checkpoint_id > _c.checkpoint_id,
    )
    delete_where(transaction, thread, sa.and_(has_newer, ~is_snapshot))


def copy_thread(transaction: Transaction, source: ThreadKey, target: ThreadKey) -> None:
    """Replace the checkpoints of `target` with those of `source`, row for row."""
    delete_all(transaction, target)
    if keys_of(transaction):  # each has its own key
        with _tracing_damage(transaction, source):
            copied = contents_of(transaction, source, [objects, checkpoints, writes])
        insert_contents(transaction, target, copied)
    else:
        _copy_as_stored(transaction, source, target)
    copy_failures(transaction, source, target)
    with _tracing_damage(transaction, source):
        collect_garbage(transaction, target)


def _copy_as_stored(transaction: Transaction, source: ThreadKey, target: ThreadKey) -> None:
    present = sa.select(objects.c.digest).where(objects.c.thread_key == target.key)
    for table, condition in [
        (objects, objects.c.digest.not_in(present.correlate(None))),
        (checkpoints, sa.true()),
        (writes, sa.true()),
    ]:
        names = [column.name for column in table.c if column.name != "thread_key"]
        rows = sa.select(sa.literal(target.key), *(table.c[name] for name in names))
        rows = rows.where(table.c.thread_key == source.key, condition)
        transaction.execute(sa.insert(table).from_select(["thread_key", *names], rows))


def delete_where(
    transaction: Transaction, thread: ThreadKey, which: sa.ColumnElement[bool]
) -> None:
    """Delete checkpoints, the writes that lose their checkpoint, and the objects that they free."""
    these = sa.and_(_c.thread_key == thread.key, which)
    doomed = sa.select(_c.checkpoint_id).where(these)
    known = threads.c.thread_key == thread.key, threads.c.checkpoint_id.in_(doomed)
    transaction.execute(sa.update(threads).where(*known).values(checkpoint_id=None))
    transaction.execute(sa.delete(checkpoints).where(these))
    has_checkpoint = sa.exists().where(*_OF_CHECKPOINT)
    transaction.execute(sa.delete(writes).where(writes.c.thread_key == thread.key, ~has_checkpoint))
    with _tracing_damage(transaction, thread):
        collect_garbage(transaction, thread)


@contextmanager
def _tracing_damage(transaction: Transaction, thread: ThreadKey) -> Iterator[None]:
    """Name the checkpoint that a damaged object belongs to, or else just its thread."""
    try:
        yield
    except DamagedDataError:
        spaces = SpaceCache(sys.maxsize)
        query = _ROWS.where(thread_keys.c.key == thread.key).order_by(_c.checkpoint_id.desc())
        for row in transaction.execute(query).all():
            Found.of(transaction, spaces, row).load()
        with naming_thread(thread.thread_id):
            raise


@contextmanager
def naming_thread(thread_id: str | None) -> Iterator[None]:
    """For damage that is met before a checkpoint's id is known."""
    try:
        yield
    except DamagedDataError as error:
        name = f"Thread {thread_id}" if thread_id else "A thread"
        raise DamagedDataError(f"{name} is damaged: {error}") from None


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    try:
        yield
    except DamagedDataError as error:
        raise damaged(place, str(error)) from None
