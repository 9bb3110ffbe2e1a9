"""Bringing in everything from another of our own databases, row for row."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from deerflow.errors import DamagedDataError, ThreadBusyError
from deerflow.maintenance.changes import Outcome, commit, stored_bytes
from deerflow.maintenance.checking import problems_of
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.maintenance.history import History
from deerflow.maintenance.importing import inventory_of, is_ahead
from deerflow.persistence import tables
from deerflow.persistence.contents import (
    SHARED,
    Row,
    contents_of,
    opened_row,
    pages_of,
    replace_contents,
    select_rows,
    stored_row,
)
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import PLAIN, shared_cipher
from deerflow.persistence.encryption.keys import Context, current_context, key_context
from deerflow.persistence.thread_keys import ThreadKey, require_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction

_ROWS_AT_ONCE = 200
#: An assistant brings its versions.
_SHARED = [tables.assistants, *(t for t in SHARED if t is not tables.assistant_versions)]


class _Copy(NamedTuple):
    """A row of no thread's in the clear, and for which tenant its source has encrypted it."""

    row: Row
    context: Context | None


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
        contents = contents_of(transaction, original, lacking=lacking)
        size, cipher = stored_bytes(transaction, original), original.cipher(transaction)
        context = cipher.context_of() or current_context.get()

    def write(transaction: Transaction, thread: ThreadKey) -> None:
        indexed = thread_rows.indexed_metadata(thread_rows.get(transaction, thread_id))
        replace_contents(transaction, thread, contents, indexed)
        thread.set_last_seq(transaction, max(original.last_seq, thread.last_seq))
        thread.set_mail_due(transaction, original.mail_due_at)

    with key_context(context):
        await commit(database, thread_id, stamp, write, dry_run=dry_run)
    return Outcome(True, len(history.saved), size, size)


def transfer_shared(
    source: ReadOnlyDatabase, database: Database, *, dry_run: bool
) -> Iterator[tuple[str, int]]:
    """Copy what belongs to no thread. Yields each table's name and its new or newer rows."""
    run = database.read if dry_run else database.write
    lacking = source.lacking
    for table in (table for table in _SHARED if table.name not in lacking):
        with source.snapshot() as transaction:
            query = select_rows(table, lacking).execution_options(yield_per=_ROWS_AT_ONCE)
            copied = 0
            for stored in transaction.execute(query).mappings().partitions(_ROWS_AT_ONCE):
                page = _opened(transaction, table, stored)
                versions = _versions_of(transaction, page) if table is tables.assistants else []
                copied += run(partial(_merge, table, page, versions, dry_run))
        yield table.name, copied
    if (table := tables.usage_calls).name not in lacking:
        with source.snapshot() as transaction:
            pages = pages_of(transaction, table)
            copied = sum(run(partial(_merge_calls, page, dry_run)) for page in pages)
        yield table.name, copied


def _merge_calls(page: list[Row], dry_run: bool, transaction: Transaction) -> int:
    """They come as new ones, so that a server adds them to the hours that it has already."""
    calls = tables.usage_calls.c
    span = calls.called_at.between(page[0]["called_at"], page[-1]["called_at"])
    is_offered = calls.call_id.in_([row["call_id"] for row in page])
    here = {*transaction.execute(sa.select(calls.call_id).where(span, is_offered)).scalars()}
    new = [row | {"is_summed": False} for row in page if row["call_id"] not in here]
    if new and not dry_run:
        transaction.execute(sa.insert(tables.usage_calls), new)
    return len(new)


def _opened(
    transaction: Transaction, table: sa.Table, found: Iterable[sa.RowMapping]
) -> list[_Copy]:
    cipher = shared_cipher(transaction) if table.info["content"] else PLAIN
    copies = []
    for stored in map(dict, found):
        row = opened_row(cipher, table, stored)  # the very same, if it is stored in the clear
        sealed = None if row is stored else stored[table.info["content"][0].name]
        copies.append(_Copy(row, (cipher.context_of(sealed) or None) if sealed else None))
    return copies


def _rows_at(transaction: Transaction, table: sa.Table, key: Row) -> list[Row]:
    found = transaction.execute(select_rows(table).filter_by(**key)).mappings()
    return [each.row for each in _opened(transaction, table, found)]


def _versions_of(transaction: Transaction, assistants: list[_Copy]) -> list[_Copy]:
    table, ids = tables.assistant_versions, [each.row["assistant_id"] for each in assistants]
    query = select_rows(table).where(table.c.assistant_id.in_(ids))
    return _opened(transaction, table, transaction.execute(query).mappings())


def _merge(
    table: sa.Table,
    page: list[_Copy],
    versions: list[_Copy],
    dry_run: bool,
    transaction: Transaction,
) -> int:
    copied = 0
    for each in page:
        row = each.row
        if table is tables.deliveries:  # whose serial number means nothing in another database
            if row not in _rows_at(transaction, table, {"run_id": row["run_id"]}):
                copied += 1
                if not dry_run:
                    _insert(transaction, table, [each])
            continue
        key = {column.name: row[column.name] for column in table.primary_key}
        if (here := _rows_at(transaction, table, key)) and not _supersedes(table, row, here[0]):
            continue
        if not dry_run:
            if row.get("thread_id") and not thread_rows.get(transaction, row["thread_id"]):
                continue  # it comes when its thread does
            _replace(transaction, table, key, [each])
            if own := [v for v in versions if v.row["assistant_id"] == row["assistant_id"]]:
                _replace(transaction, tables.assistant_versions, key, own)
        copied += 1
    return copied


def _supersedes(table: sa.Table, row: Row, here: Row) -> bool:
    """A server makes its graphs' assistants as it starts. One that was edited beats such a one."""

    def rank(row: Row) -> tuple[bool, Any]:
        is_edited = table is tables.assistants and row["updated_at"] != row["created_at"]
        return is_edited, row["updated_at"]

    return "updated_at" in row and rank(row) > rank(here)


def _replace(transaction: Transaction, table: sa.Table, key: Row, copies: list[_Copy]) -> None:
    transaction.execute(sa.delete(table).filter_by(**key))
    _insert(transaction, table, copies)
    if _rows_at(transaction, table, key) != [each.row for each in copies]:
        raise DamagedDataError(f"The copy of a row of {table.name} differs from the original")


def _insert(transaction: Transaction, table: sa.Table, copies: list[_Copy]) -> None:
    stored = [stored_row(shared_cipher(transaction, c.context), table, c.row) for c in copies]
    transaction.execute(sa.insert(table), stored)
