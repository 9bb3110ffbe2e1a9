"""Threads that were deleted lately, so that every process can tell those who could see them."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.tables import deletions
from deerflow.persistence.thread_meta.terms import terms_of
from deerflow.persistence.transaction import Transaction

_KEPT = timedelta(minutes=10)


class Deletion(NamedTuple):
    deleted_at: datetime
    thread_id: str
    terms: frozenset[int]


def record_deletion(transaction: Transaction, thread_id: str, metadata: Mapping[str, Any]) -> None:
    row = {"deleted_at": now(), "thread_id": thread_id, "terms": list(terms_of(metadata))}
    transaction.execute(sa.insert(deletions), row)


def deletions_since(transaction: Transaction, since: datetime) -> list[Deletion]:
    query = sa.select(deletions).where(deletions.c.deleted_at > since).order_by("deleted_at")
    return [Deletion(at, name, frozenset(terms)) for at, name, terms in transaction.execute(query)]


async def expire_deletions(database: Database) -> None:
    old = sa.delete(deletions).where(deletions.c.deleted_at < now() - _KEPT)
    await database.awrite(lambda transaction: transaction.execute(old))
