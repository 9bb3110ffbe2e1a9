"""Checking that everything stored can be read."""

from collections.abc import Iterator

import sqlalchemy as sa
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from deerflow.checkpoint import rows
from deerflow.checkpoint.records import Place
from deerflow.errors import DamagedDataError, KeyUnavailableError
from deerflow.maintenance.history import History, places_of
from deerflow.maintenance.merging import check_complete
from deerflow.persistence import tables
from deerflow.persistence.contents import OF_A_THREAD, SHARED, contents_of, opened_row, pages_of
from deerflow.persistence.encryption.ciphers import keys_of, shared_cipher
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.objects import open_record, records_in

#: The tables of a thread that have encrypted columns beside their records.
_WITH_MORE_CONTENT = [
    table
    for table in OF_A_THREAD
    if table is not tables.objects and set(table.info["content"]) - set(tables.RECORD_COLUMNS)
]


def problems_of(transaction: Transaction, thread: ThreadKey) -> Iterator[str]:
    """Follow every reference of a thread to an object that matches its hash."""
    history = History(thread.thread_id, JsonPlusSerializer())
    named: set[str] = set()
    try:
        with rows.naming_thread(thread.thread_id):
            thread.cipher(transaction)
        places = places_of(transaction, thread)
    except DamagedDataError as error:
        yield str(error)
        return
    for place in [*places, Place(thread.thread_id)]:
        try:
            if saved := rows.read(transaction, history.spaces, place):
                check_complete(saved)
        except DamagedDataError as error:
            if str(error) not in named:  # the latest is read twice, the second time as such
                named.add(str(error))
                yield str(error)
    for column in tables.RECORD_COLUMNS:
        if column.table in (tables.checkpoints, tables.writes):
            continue
        for opened in records_in(transaction, thread, column):
            try:
                open_record(transaction, thread, history.space, opened())
            except DamagedDataError as error:
                yield f"Thread {thread.thread_id} has a damaged row in {column.table.name}: {error}"
    if keys_of(transaction):
        for table in _WITH_MORE_CONTENT:
            try:
                contents_of(transaction, thread, [table])
            except DamagedDataError as error:
                yield f"Thread {thread.thread_id} has a damaged row in {table.name}: {error}"


def problems_of_database(transaction: Transaction) -> Iterator[str]:
    """Check the file's pages, and that every row belongs to a thread."""
    if transaction.connection.dialect.name == "sqlite":
        for line in transaction.execute(sa.text("PRAGMA integrity_check(10)")).scalars().all():
            if line != "ok":
                yield f"SQLite reports: {line}"
    has_table = sa.inspect(transaction.connection).has_table  # an older format lacks some
    for table in tables.metadata.sorted_tables:
        if "thread_key" in table.c and has_table(table.name):
            has_thread = sa.exists().where(tables.thread_keys.c.key == table.c.thread_key)
            query = sa.select(sa.func.count()).select_from(table).where(~has_thread)
            if orphans := transaction.execute(query).scalar():
                yield f"{orphans:,} rows of {table.name} belong to no thread"
    if keys_of(transaction):
        for table in SHARED:
            if damaged := _count_damaged(transaction, table):
                yield f"{damaged:,} rows of {table.name} have been altered, or moved"


def _count_damaged(transaction: Transaction, table: sa.Table) -> int:
    """What is under a withdrawn key is meant to be unreadable."""
    cipher, damaged = shared_cipher(transaction), 0
    for page in pages_of(transaction, table):
        for stored in page:
            try:
                opened_row(cipher, table, stored)
            except KeyUnavailableError:
                continue
            except DamagedDataError:
                damaged += 1
    return damaged
