"""Bringing in everything from another of our own databases, row for row."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from deerflow.errors import DamagedDataError, ThreadBusyError
from deerflow.maintenance.changes import Outcome, commit, stored_bytes
from deerflow.maintenance.checking import problems_of
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.maintenance.history import History
from deerflow.maintenance.importing import inventory_of, is_ahead
from deerflow.persistence import tables
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import ThreadKey, require_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.terms import reindex
from deerflow.persistence.transaction import Transaction

Rows = list[dict[str, Any]]

_ROWS_AT_ONCE = 200
#: The terms are found by content only, so they are made anew from the thread's metadata.
_OF_A_THREAD = [
    table
    for table in tables.metadata.sorted_tables
    if "thread_key" in table.c and table is not tables.thread_terms
]
_SHARED = [
    table
    for table in tables.metadata.sorted_tables
    if "thread_key" not in table.c
    and table not in (tables.thread_keys, tables.assistant_versions, tables.deletions)
]


async def transfer_thread(
    source: ReadOnlyDatabase, database: Database, thread_id: str, *, dry_run: bool
) -> Outcome:
    """Copy a thread with its runs and events. A run that has yet to start comes along."""
    stamp, present = database.read(lambda t: inventory_of(t, database, thread_id))
    here = database.read(lambda t: thread_rows.get(t, thread_id))
    lacking = source.lacking
    with source.snapshot() as transaction:
        original = require_thread(transaction, thread_id)
        if original.holder:
            raise ThreadBusyError(thread_id)
        if problem := next(problems_of(transaction, original), None):
            raise DamagedDataError(problem)
        history = History(thread_id, database.serde).load(transaction, original)
        offered, there = history.inventory(), thread_rows.get(transaction, thread_id)
        is_newer = there and (not here or there["updated_at"] > here["updated_at"])
        if not (is_ahead(offered, present, thread_id) or (offered == present and is_newer)):
            return Outcome(False, note="it is here already")
        contents = _rows_of(transaction, original, lacking)
        size = stored_bytes(transaction, original)

    def write(transaction: Transaction, thread: ThreadKey) -> None:
        old = thread_rows.get(transaction, thread_id)
        for table, rows in contents.items():
            transaction.execute(sa.delete(table).filter_by(thread_key=thread.key))
            if rows:
                transaction.execute(
                    sa.insert(table), [r | {"thread_key": thread.key} for r in rows]
                )
        reindex(transaction, thread.key, _metadata_of(old), _metadata_of(there))
        thread.set_last_seq(transaction, max(original.last_seq, thread.last_seq))
        thread.set_mail_due(transaction, original.mail_due_at)
        thread.renew_epoch(transaction)
        if _rows_of(transaction, thread) != contents:
            raise DamagedDataError(f"The copy of thread {thread_id} differs from the original")

    await commit(database, thread_id, stamp, write, dry_run=dry_run)
    return Outcome(True, len(history.saved), size, size)


def transfer_shared(
    source: ReadOnlyDatabase, database: Database, *, dry_run: bool
) -> Iterator[tuple[str, int]]:
    """Copy what belongs to no thread. Yields each table's name and its new or newer rows."""
    run = database.read if dry_run else database.write
    lacking = source.lacking
    for table in _SHARED:
        with source.snapshot() as transaction:
            query = _select(table, lacking).execution_options(yield_per=_ROWS_AT_ONCE)
            pages = transaction.execute(query).mappings().partitions(_ROWS_AT_ONCE)
            copied = 0
            for page in pages:
                versions = _versions_of(transaction, page) if table is tables.assistants else []
                copied += run(partial(_merge, table, page, versions, dry_run))
        yield table.name, copied


def _metadata_of(row: thread_rows.ThreadRow | None) -> dict[str, Any]:
    return dict(row["metadata"]) if row else {}


def _versions_of(transaction: Transaction, assistants: Sequence[sa.RowMapping]) -> Rows:
    table = tables.assistant_versions
    query = _select(table).where(table.c.assistant_id.in_([r["assistant_id"] for r in assistants]))
    return [dict(row) for row in transaction.execute(query).mappings()]


def _merge(
    table: sa.Table,
    page: Sequence[sa.RowMapping],
    versions: Rows,
    dry_run: bool,
    transaction: Transaction,
) -> int:
    copied = 0
    for row in page:
        # A serial number means nothing in another database, so such a row is known by the rest.
        names = row.keys() if table.autoincrement_column is not None else table.primary_key.c.keys()
        key = {name: row[name] for name in names}
        here = transaction.execute(_select(table).filter_by(**key)).mappings().first()
        if here and not _supersedes(table, row, here):
            continue
        if not dry_run:
            if row.get("thread_id") and not thread_rows.get(transaction, row["thread_id"]):
                continue  # it comes when its thread does
            _replace(transaction, table, key, [dict(row)])
            if own := [v for v in versions if v["assistant_id"] == row["assistant_id"]]:
                _replace(transaction, tables.assistant_versions, key, own)
        copied += 1
    return copied


def _supersedes(table: sa.Table, row: sa.RowMapping, here: sa.RowMapping) -> bool:
    """A server makes its graphs' assistants as it starts. One that was edited beats such a one."""

    def rank(row: sa.RowMapping) -> tuple[bool, Any]:
        is_edited = table is tables.assistants and row["updated_at"] != row["created_at"]
        return is_edited, row["updated_at"]

    return "updated_at" in row and rank(row) > rank(here)


def _replace(transaction: Transaction, table: sa.Table, key: dict[str, Any], rows: Rows) -> None:
    transaction.execute(sa.delete(table).filter_by(**key))
    transaction.execute(sa.insert(table), rows)
    if [*map(dict, transaction.execute(_select(table).filter_by(**key)).mappings())] != rows:
        raise DamagedDataError(f"The copy of a row of {table.name} differs from the original")


def _rows_of(
    transaction: Transaction, thread: ThreadKey, lacking: Collection[str] = ()
) -> dict[sa.Table, Rows]:
    found = {}
    for table in _OF_A_THREAD:
        query = _select(table, lacking).where(table.c.thread_key == thread.key)
        rows = [] if table.name in lacking else transaction.execute(query).mappings().all()
        found[table] = [dict(row) for row in rows]
    return found


def _select(table: sa.Table, lacking: Collection[str] = ()) -> sa.Select[*tuple[Any, ...]]:
    """Select in the key's order, and without the numbers that each database gives out itself."""
    own = table.autoincrement_column, table.c.get("thread_key")
    columns = [
        sa.null().label(column.name) if f"{table.name}.{column.name}" in lacking else column
        for column in table.c
        if not any(column is other for other in own)
    ]
    return sa.select(*columns).order_by(*table.primary_key)
