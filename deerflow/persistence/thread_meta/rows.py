"""Changes to the row of a locked thread, for whichever transaction needs them."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import DamagedDataError, KeyUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.encryption.ciphers import (
    PLAIN,
    Cipher,
    keys_of,
    readable_metadata,
    thread_cipher,
    visible_metadata,
)
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import thread_keys, threads
from deerflow.persistence.thread_keys import KEY_COLUMNS, ThreadKey, lock_thread
from deerflow.persistence.thread_meta.base import PINNED_KEY, NewThread, Summary, ThreadRecord
from deerflow.persistence.thread_meta.terms import reindex
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import objects
from deerflow.persistence.values.space import Record, Space

#: The `COLUMNS`, decrypted. An encrypted thread has `indexed` too, the metadata that search sees.
#: One that cannot be decrypted has a `problem`, and of its content only the readable metadata.
ThreadRow = dict[str, Any]

_keys = thread_keys.alias()
_EPOCH = sa.select(_keys.c.epoch).where(_keys.c.key == threads.c.thread_key).scalar_subquery()
#: Every column but those that refer to the state, whose damage must not hide a thread.
COLUMNS: list[sa.ColumnElement[Any]] = [
    *(column for column in threads.c if column.name not in ("summary", "checkpoint_id")),
    _EPOCH.correlate(threads).label("key_epoch"),
]
_CONTENT = {column.name for column in threads.info["content"]}
_GET = Prepared(sa.select(*COLUMNS).where(threads.c.thread_id == sa.bindparam("thread_id")))
_LOCK = Prepared(
    sa.select(*KEY_COLUMNS, *COLUMNS)
    .join(threads, threads.c.thread_key == thread_keys.c.key)
    .where(thread_keys.c.thread_id == sa.bindparam("thread_id"))
    .with_for_update()
)
_INSERT = Prepared(sa.insert(threads))
_UPDATE = Prepared(sa.update(threads).where(threads.c.thread_key == sa.bindparam("this")))


def get(transaction: Transaction, thread_id: str) -> ThreadRow | None:
    found = transaction.fetch(_GET, {"thread_id": thread_id})
    return from_columns(transaction, found[0]) if found else None


def from_columns(transaction: Transaction, values: Sequence[Any]) -> ThreadRow:
    row = dict(zip(_GET.names, values, strict=True))
    if not keys_of(transaction) or row["thread_key"] is None:
        return row
    indexed = {"indexed": visible_metadata(row["metadata"])}
    try:
        cipher = _cipher(transaction, row)
        return row if cipher is PLAIN else cipher.open_row(threads, row) | indexed
    except (KeyUnavailableError, DamagedDataError) as error:
        what = "is damaged:" if isinstance(error, DamagedDataError) else "cannot be read."
        problem = type(error)(f"Thread {row['thread_id']} {what} {error}")
        readable = {"metadata": readable_metadata(row["metadata"]), "problem": problem}
        return row | dict.fromkeys(_CONTENT - {"summary"}) | readable | indexed


def require_readable(row: Mapping[str, Any]) -> None:
    """`row` may be a `ThreadRecord` too."""
    if problem := row.get("problem"):
        raise problem


def indexed_metadata(row: ThreadRow | None) -> dict[str, Any]:
    """Return the metadata whose terms the index has."""
    return dict(row["indexed" if "indexed" in row else "metadata"]) if row else {}


def lock(transaction: Transaction, thread_id: str) -> tuple[ThreadKey, ThreadRow | None]:
    """Like `lock_thread` and then `get`, in one query for a thread that has its row."""
    for found in transaction.fetch(_LOCK, {"thread_id": thread_id}):
        return ThreadKey(*found[: -len(COLUMNS)]), from_columns(transaction, found[-len(COLUMNS) :])
    return lock_thread(transaction, thread_id), get(transaction, thread_id)


def insert(transaction: Transaction, thread: ThreadKey, new: NewThread) -> ThreadRow:
    at = now()
    row = {
        "thread_key": thread.key,
        "thread_id": new.thread_id,
        "status": "idle",
        "rest_status": "idle",
        "created_at": at,
        "updated_at": at,
        "state_updated_at": at,
        "metadata": new.metadata,
        "pinned": new.metadata.get(PINNED_KEY) is True,
        "assistant_id": new.assistant_id,
        "graph_id": new.graph_id,
        "settings": new.settings,
        "error": None,
        "uses_delta": False,
        "ttl": new.ttl,
        "expires_at": _expiry(new.ttl, at),
        "listed": new.listed,
        "owner": new.owner,
    }
    stored = thread.cipher(transaction).seal_row(threads, row)
    transaction.run(_INSERT, stored)
    if stored is not row:
        row["indexed"] = visible_metadata(stored["metadata"])
    reindex(transaction, thread.key, {}, indexed_metadata(row))
    return row | {"key_epoch": thread.epoch}


def update(
    transaction: Transaction, row: ThreadRow, changes: Mapping[str, Any], *, touch: bool = True
) -> None:
    """Change the row, here and in the database. `touch` counts that as the thread's activity."""
    if "problem" in row and not _CONTENT.isdisjoint(changes):
        require_readable(row)
    changes = {
        name: value
        for name, value in changes.items()
        if name not in ("metadata", "settings") or jsonio.dumps(value) != jsonio.dumps(row[name])
    }
    if "metadata" in changes:
        changes["pinned"] = changes["metadata"].get(PINNED_KEY) is True
    if touch:
        at = changes["updated_at"] = now()
        if ttl := changes.get("ttl", row["ttl"]):
            changes["expires_at"] = _expiry(ttl, at)
    if not changes:
        return
    stored, before = changes, indexed_metadata(row) if "metadata" in changes else None
    if "indexed" in row and not _CONTENT.isdisjoint(changes):
        stored = _cipher(transaction, row).seal_row(threads, changes)
        if before is not None:
            row["indexed"] = visible_metadata(stored["metadata"])
    transaction.run(_UPDATE, {"this": row["thread_key"], **stored})
    row.update(changes)
    if before is not None:
        reindex(transaction, row["thread_key"], before, indexed_metadata(row))


def summary_changes(
    transaction: Transaction, thread: ThreadKey, space: Space, summary: Summary
) -> dict[str, Any]:
    """Store the summary's objects, and return the columns that record it."""
    data = None
    if summary.values is not None:
        record = Record([summary.values, jsonio.dumps(summary.interrupts)])
        objects.store(transaction, thread, space, record.nodes)
        data = record.data()
    return {
        "rest_status": summary.status,
        "error": None,
        "summary": data,
        "checkpoint_id": summary.checkpoint_id,
        "uses_delta": summary.uses_delta,
        "state_updated_at": now(),
    }


def to_record(row: Mapping[str, Any]) -> ThreadRecord:
    record: ThreadRecord = {
        "thread_id": row["thread_id"],
        "assistant_id": row["assistant_id"],
        "graph_id": row["graph_id"],
        "status": row["status"],
        "created_at": row["created_at"].isoformat(),
        "updated_at": row["updated_at"].isoformat(),
        "state_updated_at": row["state_updated_at"].isoformat(),
        "metadata": row["metadata"],
        "settings": row["settings"] or {},
        "error": row["error"] if row["status"] == "error" else None,
        "uses_delta": row["uses_delta"],
        "ttl": row["ttl"],
        "expires_at": row["expires_at"] and row["expires_at"].isoformat(),
        "listed": row["listed"],
        "owner": row["owner"],
    }
    if problem := row.get("problem"):
        record["problem"] = problem
        record["error"] = {"error": type(problem).__name__, "message": str(problem)}
    return record


def _cipher(transaction: Transaction, row: ThreadRow) -> Cipher:
    return thread_cipher(transaction, row["thread_key"], row["thread_id"], row["key_epoch"])


def _expiry(ttl: Mapping[str, Any] | None, start: datetime) -> datetime | None:
    return start + timedelta(minutes=ttl["ttl"]) if ttl else None
