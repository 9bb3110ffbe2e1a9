"""Rows as they are without encryption, to copy them or to store them under other keys."""

from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from deerflow.errors import DamagedDataError
from deerflow.persistence import tables
from deerflow.persistence.assistants import opened_version, stored_version
from deerflow.persistence.encryption.ciphers import PLAIN, Cipher, visible_metadata
from deerflow.persistence.failures import opened_failure, stored_failure
from deerflow.persistence.statements import Upsert
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.terms import reindex
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.nodes import digest_of
from deerflow.persistence.values.objects import stored_object
from deerflow.persistence.values.reader import ObjectReader, batches

Row = dict[str, Any]
#: By table, each in the order of its key.
Contents = dict[sa.Table, list[Row]]

#: The terms are found by content only, so they are made anew from a thread's metadata.
OF_A_THREAD = [
    table
    for table in tables.metadata.sorted_tables
    if "thread_key" in table.c and table not in (tables.thread_terms, tables.data_keys)
]
#: What belongs to no thread, and has content.
SHARED = [t for t in tables.metadata.sorted_tables if "thread_key" not in t.c and t.info["content"]]

_ROWS_AT_ONCE = 200
_NEW_OBJECTS = Upsert(tables.objects, ["thread_key", "digest"])


def select_rows(table: sa.Table, lacking: Collection[str] = ()) -> sa.Select[*tuple[Any, ...]]:
    """Select in the key's order, and without the numbers that each database gives out itself.

    `lacking` are the columns that the database's format does not have, by table and name.
    """
    own = table.autoincrement_column, table.c.get("thread_key")
    columns = [
        sa.null().label(column.name) if column.info["label"] in lacking else column
        for column in table.c
        if not any(column is other for other in own)
    ]
    return sa.select(*columns).order_by(*table.primary_key)


def pages_of(transaction: Transaction, table: sa.Table) -> Iterator[list[Row]]:
    """Yield a table's rows as they are stored. They may be updated between two pages."""
    key = sa.tuple_(*table.primary_key)
    query = first = sa.select(table).order_by(*table.primary_key).limit(_ROWS_AT_ONCE)
    while page := [*map(dict, transaction.execute(query).mappings())]:
        yield page
        query = first.where(key > tuple(page[-1][column.name] for column in table.primary_key))


def contents_of(
    transaction: Transaction,
    thread: ThreadKey,
    wanted: Iterable[sa.Table] = OF_A_THREAD,
    lacking: Collection[str] = (),
) -> Contents:
    cipher, contents = thread.cipher(transaction), Contents()
    for table in wanted:
        query = select_rows(table, lacking).where(table.c.thread_key == thread.key)
        found = [] if table.name in lacking else transaction.execute(query).mappings().all()
        contents[table] = [opened_row(cipher, table, dict(row)) for row in found]
    contents.get(tables.failures, []).sort(key=itemgetter("anchor", "run_id"))
    if cipher is not PLAIN and tables.objects in contents:
        _restore_digests(transaction, thread, contents[tables.objects])
    return contents


def insert_contents(transaction: Transaction, thread: ThreadKey, contents: Contents) -> Row:
    """Add the rows to a locked thread. Returns its metadata as the index is to have it."""
    cipher, indexed = thread.cipher(transaction), Row()
    for table, rows in contents.items():
        if stored := [stored_row(cipher, table, row) | {"thread_key": thread.key} for row in rows]:
            transaction.execute(
                _NEW_OBJECTS if table is tables.objects else sa.insert(table), stored
            )
            if table is tables.threads:
                metadata: Any = stored[0]["metadata"]
                indexed = metadata if cipher is PLAIN else visible_metadata(metadata)
    return indexed


def replace_contents(
    transaction: Transaction, thread: ThreadKey, contents: Contents, indexed: Row
) -> None:
    """Replace all rows of a locked thread, whose metadata the index has as `indexed`."""
    for table in contents:
        transaction.execute(sa.delete(table).filter_by(thread_key=thread.key))
    reindex(transaction, thread.key, indexed, insert_contents(transaction, thread, contents))
    thread.renew_epoch(transaction)
    if contents_of(transaction, thread) != contents:
        raise DamagedDataError(f"The copy of thread {thread.thread_id} differs from the original")


def stored_row(cipher: Cipher, table: sa.Table, row: Row) -> Row:
    if table is tables.objects:
        return stored_object(cipher, row)
    if table is tables.failures:
        return stored_failure(cipher, row)
    if table is tables.assistant_versions:
        return stored_version(cipher, row)
    return row if _is_alias(table, row) else cipher.seal_row(table, row)


def opened_row(cipher: Cipher, table: sa.Table, stored: Row) -> Row:
    if table is tables.failures:
        return opened_failure(cipher, stored)
    if table is tables.assistant_versions:
        return opened_version(cipher, stored)
    return stored if _is_alias(table, stored) else cipher.open_row(table, stored)


def _is_alias(table: sa.Table, row: Row) -> bool:
    """A run's alias is stored as an idempotency key that has no request."""
    return table is tables.idempotency_keys and not row["request"]


def _restore_digests(transaction: Transaction, thread: ThreadKey, rows: list[Row]) -> None:
    """A keyed digest cannot be undone, so each object is hashed again."""
    digests: dict[bytes | None, bytes | None] = {None: None}
    for names in batches([row["digest"] for row in rows]):
        bodies = ObjectReader(transaction, thread).read(names)
        digests |= zip(names, map(digest_of, bodies), strict=True)
    for row in rows:
        row["digest"], row["base"] = digests[row["digest"]], digests[row["base"]]
    rows.sort(key=itemgetter("digest"))
