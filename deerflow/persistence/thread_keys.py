"""A thread's key, and the lock and the hold that come with it."""

import secrets
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from deerflow.errors import NotFoundError
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import thread_keys
from deerflow.persistence.transaction import Transaction

_THIS_ID = thread_keys.c.thread_id == sa.bindparam("this")
_FIND = Prepared(sa.select(thread_keys).where(_THIS_ID))
_LOCK = Prepared(sa.select(thread_keys).where(_THIS_ID).with_for_update())
_LOCK_IF_FREE = Prepared(sa.select(thread_keys).where(_THIS_ID).with_for_update(skip_locked=True))
_CREATE = Prepared(Upsert(thread_keys, ["thread_id"]))
_UPDATE = Prepared(sa.update(thread_keys).where(thread_keys.c.key == sa.bindparam("this")))


@dataclass(slots=True)
class ThreadKey:
    """A row of `thread_keys`, as one transaction sees it."""

    key: int
    thread_id: str
    epoch: int
    last_seq: int
    holder: str | None
    mail_due_at: datetime | None

    def set_holder(self, transaction: Transaction, holder: str | None) -> None:
        self.holder = holder
        transaction.run(_UPDATE, {"this": self.key, "holder": holder})

    def set_last_seq(self, transaction: Transaction, seq: int) -> None:
        self.last_seq = seq
        transaction.run(_UPDATE, {"this": self.key, "last_seq": seq})

    def set_mail_due(self, transaction: Transaction, due: datetime | None) -> None:
        self.mail_due_at = due
        transaction.run(_UPDATE, {"this": self.key, "mail_due_at": due})

    def renew_epoch(self, transaction: Transaction) -> None:
        self.epoch = secrets.randbits(63)
        transaction.run(_UPDATE, {"this": self.key, "epoch": self.epoch})


def find_thread(transaction: Transaction, thread_id: str) -> ThreadKey | None:
    """Return the thread's key for reading, or None if nothing is stored for it."""
    rows = transaction.fetch(_FIND, {"this": thread_id})
    return ThreadKey(*rows[0]) if rows else None


def lock_existing_thread(transaction: Transaction, thread_id: str) -> ThreadKey | None:
    """Keep other writes off the thread until this transaction ends."""
    rows = transaction.fetch(_LOCK, {"this": thread_id})
    return ThreadKey(*rows[0]) if rows else None


def lock_thread_if_free(transaction: Transaction, thread_id: str) -> ThreadKey | None:
    """Like `lock_existing_thread`, and None too if another transaction has the lock."""
    rows = transaction.fetch(_LOCK_IF_FREE, {"this": thread_id})
    return ThreadKey(*rows[0]) if rows else None


def lock_thread(transaction: Transaction, thread_id: str) -> ThreadKey:
    """Like `lock_existing_thread`, and gives a new thread its key."""
    while not (thread := lock_existing_thread(transaction, thread_id)):
        row = {"thread_id": thread_id, "epoch": secrets.randbits(63), "last_seq": 0}
        transaction.run(_CREATE, row)
    return thread


def require_thread(transaction: Transaction, thread_id: str) -> ThreadKey:
    if thread := find_thread(transaction, thread_id):
        return thread
    raise NotFoundError("Thread", thread_id)


def lock_required_thread(transaction: Transaction, thread_id: str) -> ThreadKey:
    if thread := lock_existing_thread(transaction, thread_id):
        return thread
    raise NotFoundError("Thread", thread_id)
