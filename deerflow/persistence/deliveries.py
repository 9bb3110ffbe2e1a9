"""Webhooks that have yet to be delivered."""

import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypedDict

import sqlalchemy as sa

from deerflow.errors import DamagedDataError, KeyUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import shared_cipher
from deerflow.persistence.tables import deliveries
from deerflow.persistence.tasks import PushTarget
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction

_c = deliveries.c


class Push(TypedDict):
    """A push notification of A2A."""

    #: The same in every attempt.
    message_id: str
    task_id: str
    target: PushTarget


@dataclass(slots=True)
class Delivery:
    id: int
    #: How many have been begun, this one included.
    attempts: int
    run_id: str
    url: str
    payload: bytes
    push: Push | None = None
    #: Why it cannot be decrypted.
    problem: Exception | None = None


def add_delivery(
    transaction: Transaction,
    run_id: str,
    url: str,
    payload: bytes,
    thread: ThreadKey | None = None,
    push: Push | None = None,
) -> None:
    """It is encrypted for the tenant of `thread`, and not by the key that goes with that."""
    context = thread.cipher(transaction).context_of() if thread else None
    row = {"run_id": run_id, "url": url, "payload": payload, "push": push}
    stored = shared_cipher(transaction, context).seal_row(deliveries, row)
    transaction.execute(sa.insert(deliveries), stored | {"due_at": now(), "attempts": 0})


def add_push(
    transaction: Transaction, thread: ThreadKey, task_id: str, run_id: str, target: PushTarget
) -> None:
    push = Push(message_id=str(uuid.uuid4()), task_id=task_id, target=target)
    add_delivery(transaction, run_id, target["url"], b"", thread, push)


def _opened(transaction: Transaction, stored: dict[str, Any]) -> Delivery:
    try:
        return Delivery(**shared_cipher(transaction).open_row(deliveries, stored))
    except (KeyUnavailableError, DamagedDataError) as error:
        return Delivery(stored["id"], stored["attempts"], stored["run_id"], "", b"", problem=error)


class DeliveryStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def next_due(self) -> datetime | None:
        query = sa.select(_c.due_at).order_by(_c.due_at).limit(1)
        return await self._database.aread(lambda transaction: transaction.execute(query).scalar())

    async def claim(self, limit: int, seconds: float) -> list[Delivery]:
        """Take deliveries that are due. Should their taker die, they are due again in `seconds`."""

        def work(transaction: Transaction) -> list[Delivery]:
            due = sa.select(_c.id).where(_c.due_at <= now()).order_by(_c.due_at).limit(limit)
            ids = transaction.execute(due.with_for_update(skip_locked=True)).scalars().all()
            taken = (
                sa.update(deliveries)
                .where(_c.id.in_(ids))
                .values(attempts=_c.attempts + 1, due_at=now() + timedelta(seconds=seconds))
                .returning(_c.id, _c.attempts, _c.run_id, _c.url, _c.payload, _c.push)
            )
            return [_opened(transaction, row._asdict()) for row in transaction.execute(taken).all()]

        return await self._database.awrite(work)

    async def settle(self, delivery: Delivery, *, retry_in: float | None) -> None:
        """Make a delivery due again in `retry_in` seconds, or else forget it."""
        this = sa.and_(
            _c.id == delivery.id, _c.run_id == delivery.run_id, _c.attempts == delivery.attempts
        )
        statement: sa.Executable = sa.delete(deliveries).where(this)
        if retry_in is not None:
            due_at = now() + timedelta(seconds=retry_in)
            statement = sa.update(deliveries).where(this).values(due_at=due_at)
        await self._database.awrite(lambda transaction: transaction.execute(statement))
