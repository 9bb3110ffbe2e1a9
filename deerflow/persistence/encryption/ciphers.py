"""What code that reads and writes rows asks for. Without keys it gets what changes nothing."""

from collections.abc import Mapping
from typing import Any, Protocol

import sqlalchemy as sa

from deerflow.persistence.encryption.keys import Context
from deerflow.persistence.transaction import Transaction

Column = sa.Column[Any]

#: Stands for an encrypted value in the copy of metadata that search reads. No identity has a NUL.
HIDDEN = "\0encrypted"
#: The key of a transaction's `notes` under which it has its keys.
KEYS = "keys"


class Cipher:
    """Encrypts the columns that `tables.py` declares as content. This one leaves them as they are.

    A `place` is the values of the columns that the table names as its place.
    """

    def seal(self, column: Column, value: Any, *place: Any) -> Any:
        return value

    def open(self, column: Column, stored: Any, *place: Any) -> Any:
        return stored

    def seal_row(self, table: sa.Table, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return `row`, which may be a part of one, as it is stored."""
        return row if type(row) is dict else dict(row)

    def open_row(self, table: sa.Table, row: Mapping[str, Any]) -> dict[str, Any]:
        return row if type(row) is dict else dict(row)

    def name_of(self, digest: bytes) -> bytes:
        """Return what an object is stored under. Its hash would confirm a guess of its content."""
        return digest

    def context_of(self, stored: Any = None) -> Context:
        """Return for which tenant `stored` was encrypted, or for which this writes."""
        return {}


PLAIN = Cipher()


class _Keys(Protocol):
    may_wait: bool

    def thread(self, thread_key: int, thread_id: str, epoch: int | None) -> Cipher: ...
    def shared(self, context: Context | None = None) -> Cipher: ...
    def add_data_key(self, thread_key: int, thread_id: str, epoch: int) -> None: ...
    def remove_data_key(self, thread_key: int) -> None: ...


def keys_of(transaction: Transaction) -> _Keys | None:
    return transaction.notes.get(KEYS)


def thread_cipher(
    transaction: Transaction, thread_key: int, thread_id: str, epoch: int | None = None
) -> Cipher:
    """With the thread's `epoch`, its key may be found without a query."""
    keys: _Keys | None = transaction.notes.get(KEYS)
    return keys.thread(thread_key, thread_id, epoch) if keys else PLAIN


def shared_cipher(transaction: Transaction, context: Context | None = None) -> Cipher:
    """For what belongs to no thread. It writes for `context`, by default the caller's."""
    keys = keys_of(transaction)
    return keys.shared(context) if keys else PLAIN


def visible_metadata(stored: Any) -> dict[str, Any]:
    """Return the copy that stands beside encrypted metadata, with `HIDDEN` for each secret."""
    visible = stored.get("visible") if isinstance(stored, dict) else None
    return visible if isinstance(visible, dict) else {}


def readable_metadata(stored: Any) -> dict[str, Any]:
    """Return what can be read of encrypted metadata without its key."""
    return {name: value for name, value in visible_metadata(stored).items() if value != HIDDEN}
