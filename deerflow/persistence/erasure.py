"""Deleting everything that is stored for a thread."""

import sqlalchemy as sa

from deerflow.persistence import sqlite, tables
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction

_BY_THREAD = (
    tables.data_keys,
    tables.objects,
    tables.checkpoints,
    tables.writes,
    tables.events,
    tables.runs,
    tables.failures,
    tables.tasks,
    tables.threads,
    tables.thread_usage,
    tables.mail,
    tables.mail_routes,
    tables.mail_capabilities,
)


def erase_thread(database: Database, transaction: Transaction, thread: ThreadKey) -> None:
    """Delete a locked thread's rows. Its terms, which are found by content, are the caller's."""
    listed = sa.select(tables.threads.c.listed).filter_by(thread_key=thread.key)
    # The threads of stateless runs expire by the thousand, and nobody waits for that.
    if database.path and transaction.execute(listed).scalar() is not False:
        transaction.on_commit(lambda: sqlite.scrub_log(transaction.connection))
    for table in _BY_THREAD:
        transaction.execute(sa.delete(table).where(table.c.thread_key == thread.key))
    transaction.execute(sa.delete(tables.crons).filter_by(thread_id=thread.thread_id))
    keys = tables.thread_keys
    transaction.execute(sa.delete(keys).where(keys.c.key == thread.key))
    transaction.on_commit(lambda: database.spaces.discard(thread.thread_id))
