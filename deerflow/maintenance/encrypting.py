"""Encrypting a database that has content, and decrypting it again.

Each thread is rewritten and checked in a transaction of its own, and so is each other table. Until
the last is done, the database says that it is on its way, and no other program opens it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sqlalchemy as sa

from deerflow.errors import DamagedDataError, KeyUnavailableError
from deerflow.maintenance.changes import Outcome, stored_bytes
from deerflow.maintenance.databases import reclaim_space
from deerflow.persistence import tables
from deerflow.persistence.contents import (
    SHARED,
    Row,
    contents_of,
    opened_row,
    pages_of,
    replace_contents,
    stored_row,
)
from deerflow.persistence.database import Database
from deerflow.persistence.encryption import Keys, key_context, state
from deerflow.persistence.encryption.ciphers import PLAIN, keys_of, shared_cipher
from deerflow.persistence.encryption.keys import Context
from deerflow.persistence.encryption.state import State
from deerflow.persistence.thread_keys import lock_required_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction


@dataclass(frozen=True, slots=True)
class Tenants:
    """Says for which tenant to encrypt what no request has made."""

    context: Context = field(default_factory=dict)
    #: The keys of metadata whose values go into the context too.
    from_metadata: Sequence[str] = ()

    def of(self, metadata: Mapping[str, Any]) -> Context:
        return {**self.context, **{k: metadata[k] for k in self.from_metadata if k in metadata}}


class Rewrite:
    """The way of a database to being encrypted or, without `tenants`, to being clear."""

    def __init__(self, database: Database, tenants: Tenants | None) -> None:
        """`database` has been opened without `checks_keys`, and no other program is using it."""
        self._database, self._tenants = database, tenants

    def begin(self, keys: Keys) -> bool:
        """Returns False if the database is as it should be already."""
        database, encrypts = self._database, self._tenants is not None
        phase, done = database.read(state.state_of)
        ring = database.read(partial(state.load_ring, keys=keys, name=database.name))
        if phase == ("encrypted" if encrypts else "clear"):
            return False
        ring.is_mixed = True
        database.use_ring(ring)

        def work(transaction: Transaction) -> None:
            encrypted = [table.name for table in SHARED] if phase == "encrypted" else done
            state.set_state(
                transaction, State("encrypting" if encrypts else "decrypting", encrypted)
            )
            if encrypts:
                state.add_first_key(transaction, ring)

        database.write(work)
        return True

    async def thread(self, thread_id: str) -> Outcome:
        row = self._database.read(lambda transaction: thread_rows.get(transaction, thread_id))
        with key_context((self._tenants or Tenants()).of(row["metadata"] if row else {})):
            return await self._database.awrite(partial(self._thread, thread_id))

    def shared(self) -> Iterator[tuple[str, int]]:
        """Rewrite what belongs to no thread. Yields each table's name and its number of rows."""
        for table in SHARED:
            yield table.name, self._database.write(partial(self._table, table))

    def finish(self) -> None:
        """The old rows go first, so that a command that is killed meanwhile is run again."""
        database = self._database
        if self._tenants is not None:
            database.write(lambda t: t.execute(sa.delete(tables.deletions)))  # unkeyed hashes
        reclaim_space(database, compact=True)

        def work(transaction: Transaction) -> None:
            if self._tenants is None:
                transaction.execute(sa.delete(tables.tenant_keys))
            state.set_state(transaction, State("encrypted" if self._tenants else "clear", []))

        database.write(work)

    def _thread(self, thread_id: str, transaction: Transaction) -> Outcome:
        thread, keys = lock_required_thread(transaction, thread_id), keys_of(transaction)
        assert keys
        if (thread.cipher(transaction) is PLAIN) == (self._tenants is None):
            return Outcome(False)
        contents, before = contents_of(transaction, thread), stored_bytes(transaction, thread)
        indexed = thread_rows.indexed_metadata(thread_rows.get(transaction, thread_id))
        thread.renew_epoch(transaction)  # under which its key is cached
        if self._tenants is None:
            keys.remove_data_key(thread.key)
        else:
            keys.add_data_key(thread.key, thread_id, thread.epoch)
        replace_contents(transaction, thread, contents, indexed)
        count, after = len(contents[tables.checkpoints]), stored_bytes(transaction, thread)
        return Outcome(True, count, before, after)

    def _table(self, table: sa.Table, transaction: Transaction) -> int:
        phase, encrypted = state.state_of(transaction)
        if (table.name in encrypted) == (self._tenants is not None):
            return 0
        count = 0
        for page in pages_of(transaction, table):
            count += len(page)
            for stored in page:
                self._row(transaction, table, stored)
        state.set_state(transaction, State(phase, sorted({*encrypted} ^ {table.name})))
        return count

    def _row(self, transaction: Transaction, table: sa.Table, stored: Row) -> None:
        if self._tenants is None:
            row, cipher = opened_row(shared_cipher(transaction), table, stored), PLAIN
        else:
            context = self._tenants.of(_metadata_of(table, stored))
            row, cipher = stored, shared_cipher(transaction, context)
        key = {column.name: row[column.name] for column in table.primary_key}
        update = sa.update(table).filter_by(**key).values(stored_row(cipher, table, row))
        written = transaction.execute(update.returning(table)).mappings().one()
        if opened_row(cipher, table, dict(written)) != row:
            raise DamagedDataError(f"A row of {table.name} would not read as the original does")


def _metadata_of(table: sa.Table, row: Row) -> Mapping[str, Any]:
    for column in table.info["content"]:
        if path := column.info.get("metadata"):
            return row[column.name].get(path) or {}
    return {}


def rotate_keys(database: Database) -> Iterator[tuple[str, int | Exception]]:
    """Wrap each tenant's keys anew. Yields its context, and how many it has or why it failed."""
    ring = database.ring
    assert ring

    def rotate(context: str, transaction: Transaction) -> int:
        keys = keys_of(transaction)  # a server's writes must not wait for the KMS
        assert keys
        return ring.rotate(transaction, context, may_wait=keys.may_wait)

    for context in database.read(ring.contexts):
        try:
            yield context, database.write(partial(rotate, context))
        except (KeyUnavailableError, DamagedDataError) as error:
            yield context, error
