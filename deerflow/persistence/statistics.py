"""Figures about the whole database, each from an index or the catalog."""

import secrets
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.tables import deliveries, idempotency_keys, runs, thread_keys
from deerflow.persistence.transaction import Transaction

_SIZE = {
    "sqlite": "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()",
    "postgresql": "SELECT pg_database_size(current_database())",
}


@dataclass(frozen=True, slots=True)
class Statistics:
    running: int
    #: Runs that are due, and wait for their thread or for room.
    queued: int
    #: Runs that are not due yet.
    scheduled: int
    queued_since: datetime | None
    deliveries: int
    size_bytes: int


def touch(transaction: Transaction) -> None:
    transaction.execute(sa.select(thread_keys.c.key).limit(1)).all()


def try_writing(transaction: Transaction) -> None:
    """Change a page and leave no row, which a full disk or a standby refuses."""
    key = {"digest": secrets.token_bytes(16)}
    row = key | {"request": b"", "run_id": "", "expires_at": now()}
    transaction.execute(sa.insert(idempotency_keys), row)
    transaction.execute(sa.delete(idempotency_keys).filter_by(**key))


def read_statistics(transaction: Transaction) -> Statistics:
    moment, pending = now(), runs.c.status == "pending"
    queued = pending & (runs.c.due_at <= moment)
    live = sa.select(
        sa.func.count().filter(~pending),
        sa.func.count().filter(queued),
        sa.func.count().filter(pending & (runs.c.due_at > moment)),
        sa.func.min(runs.c.due_at).filter(queued),
    ).where(runs.c.due_at.is_not(None))
    undelivered = sa.select(sa.func.count()).select_from(deliveries)
    size = sa.text(_SIZE[transaction.connection.dialect.name])
    running, waiting, scheduled, since = transaction.execute(live).one()
    return Statistics(
        running,
        waiting,
        scheduled,
        since,
        deliveries=transaction.execute(undelivered).scalar_one(),
        size_bytes=transaction.execute(size).scalar_one(),
    )
