"""The failed turns of a thread. They are kept beside its state, so that no model sees them."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.encryption.ciphers import PLAIN, Cipher
from deerflow.persistence.statements import Upsert
from deerflow.persistence.tables import failures
from deerflow.persistence.thread_keys import ThreadKey, find_thread
from deerflow.persistence.transaction import Transaction

#: A run's id, and its error.
Failure = tuple[str, dict[str, Any]]

_INSERT = Upsert(failures, ["thread_key", "anchor", "run_id"])
_OF_THREAD = sa.select(failures).where(failures.c.thread_key == sa.bindparam("thread"))
_AFTER = _OF_THREAD.where(failures.c.anchor.in_(sa.bindparam("anchors", expanding=True)))
#: An anchor may be made of a message's text. So in an encrypted thread it is beside the error.
_NO_ANCHOR = 0


def record_failure(
    transaction: Transaction, thread: ThreadKey, after: str, run_id: str, error: Mapping[str, Any]
) -> None:
    """`after` is the id of the message that it follows, or empty if the thread has none."""
    row = {"thread_key": thread.key, "anchor": _anchor(after), "run_id": run_id}
    row |= {"created_at": now(), "error": error}
    transaction.execute(_INSERT, stored_failure(thread.cipher(transaction), row))


def failures_after(
    transaction: Transaction, thread_id: str, message_ids: Collection[str]
) -> dict[str, list[Failure]]:
    """Return the failures that follow each of these messages, oldest first."""
    ids = {_anchor(message_id): message_id for message_id in message_ids}
    found: dict[str, list[Failure]] = {}
    if thread := find_thread(transaction, thread_id):
        query, cipher = _AFTER.order_by(failures.c.created_at), thread.cipher(transaction)
        asked = {"thread": thread.key, "anchors": [*ids, _NO_ANCHOR]}
        for stored in transaction.execute(query, asked).mappings():
            if (row := opened_failure(cipher, dict(stored)))["anchor"] in ids:
                found.setdefault(ids[row["anchor"]], []).append((row["run_id"], row["error"]))
    return found


def copy_failures(transaction: Transaction, source: ThreadKey, target: ThreadKey) -> None:
    transaction.execute(sa.delete(failures).filter_by(thread_key=target.key))
    for stored in transaction.execute(_OF_THREAD, {"thread": source.key}).mappings().all():
        row = opened_failure(source.cipher(transaction), dict(stored)) | {"thread_key": target.key}
        transaction.execute(_INSERT, stored_failure(target.cipher(transaction), row))


def stored_failure(cipher: Cipher, row: dict[str, Any]) -> dict[str, Any]:
    if cipher is PLAIN:
        return row
    hidden = {"anchor": _NO_ANCHOR, "error": [row["anchor"], row["error"]]}
    return cipher.seal_row(failures, row | hidden)


def opened_failure(cipher: Cipher, stored: dict[str, Any]) -> dict[str, Any]:
    if cipher is PLAIN:
        return stored
    anchor, error = cipher.open_row(failures, stored)["error"]
    return stored | {"anchor": anchor, "error": error}


def _anchor(message_id: str) -> int:
    digest = hashlib.sha256(message_id.encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], signed=True)
