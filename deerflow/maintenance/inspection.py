"""Threads, states and their differences as plain JSON, read without any graph."""

from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

import sqlalchemy as sa
from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow import jsonio
from deerflow.checkpoint import rows
from deerflow.checkpoint.records import CheckpointRecord, Place, Saved
from deerflow.errors import DamagedDataError, KeyUnavailableError, NotFoundError
from deerflow.langgraph_private import DeltaSnapshot
from deerflow.maintenance.changes import stored_bytes
from deerflow.maintenance.history import History, places_of
from deerflow.maintenance.merging import check_complete
from deerflow.persistence import tables
from deerflow.persistence.thread_keys import require_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import by_key
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import items_of
from deerflow.runtime.checkpoint_mode import checkpoint_metadata_uses_delta, without_marker
from deerflow.runtime.checkpoint_state.fallback import raw_snapshot

Document = dict[str, Any]


def newest_threads(transaction: Transaction, *, status: str | None = None) -> list[str]:
    """Return ids, last changed first. Threads that only `SqlSaver` has written come last."""
    keys, threads = tables.thread_keys, tables.threads
    has_checkpoint = sa.exists().where(tables.checkpoints.c.thread_key == keys.c.key)
    query = (
        sa.select(keys.c.thread_id)
        .outerjoin(threads, threads.c.thread_key == keys.c.key)
        .where(sa.or_(threads.c.listed, sa.and_(threads.c.listed.is_(None), has_checkpoint)))
        .order_by(threads.c.updated_at.desc().nulls_last(), keys.c.key.desc())
    )
    query = query.where(threads.c.status == status) if status else query
    return list(transaction.execute(query).scalars())


class Inspector:
    """One thread, in one snapshot of the database."""

    def __init__(self, transaction: Transaction, thread_id: str, serde: SerializerProtocol) -> None:
        self._transaction = transaction
        self._thread = require_thread(transaction, thread_id)
        self._history = History(thread_id, serde)
        self._serde = serde

    def overview(self) -> Document:
        """It decodes no state, so it also describes a damaged thread."""
        transaction, thread = self._transaction, self._thread
        row = thread_rows.get(transaction, thread.thread_id)
        record: Document = dict(thread_rows.to_record(row)) if row else {}
        count = sa.select(sa.func.count()).where(tables.checkpoints.c.thread_key == thread.key)
        return {
            "thread_id": thread.thread_id,
            "graph_id": row and (row["graph_id"] or row["metadata"].get("graph_id")),
            "mode": self._mode(row),
            "checkpoints": transaction.execute(count).scalar(),
            "bytes": stored_bytes(transaction, thread),
            **{key: record.get(key) for key in ("status", "created_at", "updated_at", "metadata")},
        }

    def history(self, ns: str, limit: int) -> list[Document]:
        found: list[Document] = []
        places = [place for place in places_of(self._transaction, self._thread) if place.ns == ns]
        if ns and not places:
            raise NotFoundError("Namespace", ns)
        for place in reversed(places):
            if len(found) == limit:
                break
            saved = self._read(ns, place.checkpoint_id)
            if saved and not saved.record.is_placeholder:
                written = dict.fromkeys(write.channel for write in saved.writes())
                found.append(self._heading(saved.record) | {"writes": [*written]})
        return found

    def state(self, ns: str, checkpoint_id: str | None) -> Document | None:
        """Return a checkpoint's values. Writes that only a reducer can merge are listed apart."""
        saved = self._read(ns, checkpoint_id)
        if saved is None:
            return None
        record = saved.record
        state = raw_snapshot(saved.to_tuple(self._history.workspace)._replace(metadata={}), "")
        unmerged = {
            name: {
                "base": _unwrapped(build(seed[0], self._serde)) if seed else None,
                "writes": [build(ref, self._serde) for ref in items_of(writes)[1::2]],
            }
            for name, (seed, writes) in record.deltas.items()
        }
        namespaces = {place.ns for place in places_of(self._transaction, self._thread)}
        document = self._heading(record) | {
            "values": by_key(state.values),
            "unmerged": unmerged,
            "interrupts": state.interrupts,
            "namespaces": sorted(namespaces - {""}),
        }
        plain: Document = jsonio.loads(jsonio.dumps(document))
        return plain

    def diff(self, ns: str, old_id: str | None, new_id: str | None) -> Document:
        """Compare two checkpoints: by default the latest, and the parent of the newer one."""
        new = self.state(ns, new_id)
        if new is None:
            raise NotFoundError("A checkpoint of thread", self._thread.thread_id)
        old_id = old_id or new["parent_id"]
        old = self.state(ns, old_id) if old_id else None
        before, after = _comparable(old) if old else {}, _comparable(new)
        return {
            "from": old_id,
            "to": new["checkpoint_id"],
            "unmerged": sorted({*new["unmerged"], *(old["unmerged"] if old else ())}),
            "changes": list(changes_between(before, after, [])),
        }

    def _read(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        place = Place(self._thread.thread_id, ns, checkpoint_id)
        saved = rows.read(self._transaction, self._history.spaces, place)
        if saved:
            check_complete(saved)
        elif checkpoint_id or ns:
            raise NotFoundError("Checkpoint" if checkpoint_id else "Namespace", checkpoint_id or ns)
        return saved

    def _mode(self, row: thread_rows.ThreadRow | None) -> str:
        if row:
            return "delta" if row["uses_delta"] else "full"
        try:
            found = rows.find(
                self._transaction, self._history.spaces, Place(self._thread.thread_id)
            )
        except (DamagedDataError, KeyUnavailableError):
            return "unknown"
        metadata = found.record.metadata(self._serde) if found else None
        return "delta" if checkpoint_metadata_uses_delta(metadata) else "full"

    def _heading(self, record: CheckpointRecord) -> Document:
        return {
            "checkpoint_id": record.place.checkpoint_id,
            "checkpoint_ns": record.place.ns,
            "parent_id": record.parent_id,
            "created_at": record.fields.get("ts"),
            "metadata": without_marker(record.metadata(self._serde)),
        }


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, DeltaSnapshot) else value


def _comparable(state: Document) -> Document:
    values = dict(state["values"])
    for name, channel in state["unmerged"].items():
        values[name] = laid_out([channel["base"], *channel["writes"]])
    return values


def laid_out(parts: list[Any]) -> list[Any]:
    """Return the items of an unmerged channel's base and writes, in one list."""
    lists = (part if isinstance(part, list) else [part] for part in parts if part is not None)
    return [item for items in lists for item in items]


def changes_between(old: Any, new: Any, path: list[str | int]) -> Iterator[Document]:
    """A changed value is removed and then added. An index is that in the value's own list."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old and key in new:
                yield from changes_between(old[key], new[key], [*path, key])
            else:
                change, value = ("removed", old[key]) if key in old else ("added", new[key])
                yield {"change": change, "path": [*path, key], "value": value}
    elif isinstance(old, list) and isinstance(new, list):
        left, right = [*map(jsonio.dumps, old)], [*map(jsonio.dumps, new)]
        for tag, start, end, new_start, new_end in SequenceMatcher(None, left, right).get_opcodes():
            if tag != "equal":
                before, after = enumerate(old[start:end], start), new[new_start:new_end]
                yield from _item_changes(dict(before), dict(enumerate(after, new_start)), path)
    elif jsonio.dumps(old) != jsonio.dumps(new):
        yield {"change": "removed", "path": path, "value": old}
        yield {"change": "added", "path": path, "value": new}


def _item_changes(
    old: dict[int, Any], new: dict[int, Any], path: list[str | int]
) -> Iterator[Document]:
    """Look inside the items that have kept their `id`, or, having none, their turn."""
    places, earlier = _by_identity(new), _by_identity(old)
    pairs = {places[name]: index for name, index in earlier.items() if name in places}
    for index in sorted(old.keys() - pairs.values()):
        yield {"change": "removed", "path": [*path, index], "value": old[index]}
    for index, item in new.items():
        if index in pairs:
            yield from changes_between(old[pairs[index]], item, [*path, index])
        else:
            yield {"change": "added", "path": [*path, index], "value": item}


def _by_identity(items: dict[int, Any]) -> dict[tuple[bytes, int], int]:
    found, seen = {}, Counter[bytes]()
    for index, item in items.items():
        if isinstance(item, dict | list):
            name = jsonio.dumps(item.get("id")) if isinstance(item, dict) else b""
            found[name, seen[name]] = index
            seen[name] += 1
    return found
