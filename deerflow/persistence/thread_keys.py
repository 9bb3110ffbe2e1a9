"""A thread's key, and the lock and the hold that come with it."""

import secrets
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Self

import sqlalchemy as sa

from deerflow.errors import NotFoundError
from deerflow.persistence.encryption.ciphers import Cipher, keys_of, thread_cipher
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import thread_keys
from deerflow.persistence.transaction import Transaction

#: The columns of a `ThreadKey`. Every format has them, so commands can read an older database.
KEY_COLUMNS = [column for column in thread_keys.c if column.name != "reserved_after"]

_SELECT = sa.select(*KEY_COLUMNS).where(thread_keys.c.thread_id == sa.bindparam("this"))
_FIND = Prepared(_SELECT)
_LOCK = Prepared(_SELECT.with_for_update())
_LOCK_IF_FREE = Prepared(_SELECT.with_for_update(skip_locked=True))
_CREATE = Prepared(Upsert(thread_keys, ["thread_id"]))
_UPDATE = Prepared(sa.update(thread_keys).where(thread_keys.c.key == sa.bindparam("this")))


class Holder(str):
    """`PROCESS/RUN:ATTEMPT` or `PROCESS/edit:TIME:RANDOM`. A process without a lease is 0."""

    @classmethod
    def for_edit(cls, process: int) -> Self:
        return cls(f"{process}/edit:{time.time():.0f}:{secrets.token_hex(8)}")

    @property
    def process(self) -> int:
        return int(self.partition("/")[0])

    @property
    def is_edit(self) -> bool:
        return "/edit:" in self


@dataclass(slots=True)
class ThreadKey:
    """A row of `thread_keys`, as one transaction sees it."""

    key: int
    thread_id: str
    epoch: int
    last_seq: int
    holder: str | None
    mail_due_at: datetime | None

    @property
    def is_held_by_run(self) -> bool:
        return bool(self.holder) and not Holder(self.holder).is_edit

    def cipher(self, transaction: Transaction) -> Cipher:
        return thread_cipher(transaction, self.key, self.thread_id, self.epoch)

    def set_holder(self, transaction: Transaction, holder: str | None) -> None:
        self.holder = holder
        transaction.run(_UPDATE, {"this": self.key, "holder": holder})

    def set_last_seq(self, transaction: Transaction, seq: int) -> None:
        self.last_seq = seq
        transaction.run(_UPDATE, {"this": self.key, "last_seq": seq})

    def set_reserved_after(self, transaction: Transaction, seq: int | None) -> None:
        transaction.run(_UPDATE, {"this": self.key, "reserved_after": seq})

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
    epoch = None
    while not (thread := lock_existing_thread(transaction, thread_id)):
        epoch = secrets.randbits(63)
        transaction.run(_CREATE, {"thread_id": thread_id, "epoch": epoch, "last_seq": 0})
    if thread.epoch == epoch and (keys := keys_of(transaction)):  # and no other was quicker
        keys.add_data_key(thread.key, thread_id, epoch)
    return thread


def require_thread(transaction: Transaction, thread_id: str) -> ThreadKey:
    if thread := find_thread(transaction, thread_id):
        return thread
    raise NotFoundError("Thread", thread_id)


def lock_required_thread(transaction: Transaction, thread_id: str) -> ThreadKey:
    if thread := lock_existing_thread(transaction, thread_id):
        return thread
    raise NotFoundError("Thread", thread_id)
