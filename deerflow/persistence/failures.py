"""The failed turns of a thread. They are kept beside its state, so that no model sees them."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.statements import Upsert
from deerflow.persistence.tables import failures, thread_keys
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction

#: A run's id, and its error.
Failure = tuple[str, dict[str, Any]]

_INSERT = Upsert(failures, ["thread_key", "anchor", "run_id"])
_AFTER = (
    sa.select(failures.c.anchor, failures.c.run_id, failures.c.error)
    .join(thread_keys, thread_keys.c.key == failures.c.thread_key)
    .where(
        thread_keys.c.thread_id == sa.bindparam("thread_id"),
        failures.c.anchor.in_(sa.bindparam("anchors", expanding=True)),
    )
    .order_by(failures.c.created_at)
)


def record_failure(
    transaction: Transaction, thread: ThreadKey, after: str, run_id: str, error: Mapping[str, Any]
) -> None:
    """`after` is the id of the message that it follows, or empty if the thread has none."""
    row = {"thread_key": thread.key, "anchor": _anchor(after), "run_id": run_id}
    transaction.execute(_INSERT, row | {"created_at": now(), "error": error})


def failures_after(
    transaction: Transaction, thread_id: str, message_ids: Collection[str]
) -> dict[str, list[Failure]]:
    """Return the failures that follow each of these messages, oldest first."""
    ids = {_anchor(message_id): message_id for message_id in message_ids}
    found: dict[str, list[Failure]] = {}
    asked = {"thread_id": thread_id, "anchors": list(ids)}
    for anchor, run_id, error in transaction.execute(_AFTER, asked):
        found.setdefault(ids[anchor], []).append((run_id, error))
    return found


def copy_failures(transaction: Transaction, source: ThreadKey, target: ThreadKey) -> None:
    others = [column for column in failures.c if column is not failures.c.thread_key]
    rows = sa.select(sa.literal(target.key), *others).where(failures.c.thread_key == source.key)
    transaction.execute(sa.delete(failures).filter_by(thread_key=target.key))
    transaction.execute(sa.insert(failures).from_select([failures.c.thread_key, *others], rows))


def _anchor(message_id: str) -> int:
    digest = hashlib.sha256(message_id.encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], signed=True)
