"""Crons in the database."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import DamagedDataError, KeyUnavailableError, NotFoundError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import keys_of, readable_metadata, shared_cipher
from deerflow.persistence.encryption.keys import Context
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.tables import assistants, crons
from deerflow.persistence.thread_keys import lock_existing_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction

CronSortBy = Literal[
    "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
]

_UPCOMING = (
    sa.select(crons)
    .where(crons.c.enabled == sa.true(), crons.c.next_run_date.is_not(None))
    .order_by(crons.c.next_run_date)
)


@dataclass(slots=True)
class Cron:
    cron_id: str
    assistant_id: str
    thread_id: str | None
    schedule: str
    #: The `RunOptions` of each run, as the caller gave them.
    options: dict[str, Any] = field(default_factory=dict)
    #: What the headers of the request that made the cron add to each run's `configurable`.
    from_headers: dict[str, str] = field(default_factory=dict)
    #: On whose behalf its runs are made: a `Caller`.
    caller: Any = field(default=None, repr=False)
    timezone: str | None = None
    end_time: datetime | None = None
    on_run_completed: Literal["delete", "keep"] | None = None
    enabled: bool = True
    next_run_date: datetime | None = None
    created_at: datetime = field(default_factory=now)
    updated_at: datetime = field(default_factory=now)
    #: For which tenant it is encrypted, and so its runs are.
    key_context: Context | None = None
    #: Why it cannot be decrypted. Its options are then only the metadata that is not encrypted.
    problem: Exception | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self.options.get("metadata", {}))


@dataclass(slots=True)
class CronQuery:
    assistant_id: str | None = None
    thread_id: str | None = None
    enabled: bool | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    sort_by: CronSortBy = "created_at"
    descending: bool = True
    limit: int = 0
    offset: int = 0
    #: The crons that the caller may find at all.
    scope: MetadataFilter | None = None

    def admits(self, cron: Cron) -> bool:
        in_scope = self.scope is None or self.scope.admits(cron.metadata)
        return in_scope and jsonio.contains(cron.metadata, self.metadata)


class CronStore:
    def __init__(self, database: Database) -> None:
        self.database = database

    async def create(self, cron: Cron) -> None:
        def work(transaction: Transaction) -> None:
            # The locks keep a deletion of the thread or the assistant from missing this cron.
            if cron.thread_id is not None:
                lock_existing_thread(transaction, cron.thread_id)
                if not thread_rows.get(transaction, cron.thread_id):
                    raise NotFoundError("Thread", cron.thread_id)
            owner = sa.select(assistants).filter_by(assistant_id=cron.assistant_id)
            if not transaction.execute(owner.with_for_update(read=True)).first():
                raise NotFoundError("Assistant", cron.assistant_id)
            transaction.execute(sa.insert(crons), _stored(transaction, cron))

        await self.database.awrite(work)

    async def get(self, cron_id: str, *, must_read: bool = True) -> Cron:
        return await self.database.aread(lambda t: _get(t, cron_id, must_read=must_read))

    async def update(self, cron_id: str, change: Callable[[Cron], Cron]) -> Cron:
        def work(transaction: Transaction) -> Cron:
            this = sa.update(crons).filter_by(cron_id=cron_id)
            transaction.execute(this.values(updated_at=now()))  # which locks the row
            cron = change(_get(transaction, cron_id))
            transaction.execute(this.values(_stored(transaction, cron)))
            return cron

        return await self.database.awrite(work)

    async def delete(self, cron_id: str) -> None:
        statement = sa.delete(crons).filter_by(cron_id=cron_id)
        if not await self.database.awrite(lambda t: t.execute(statement).rowcount):
            raise NotFoundError("Cron", cron_id)

    async def search(self, query: CronQuery) -> tuple[list[Cron], int]:
        """Return a page of crons, and how many match."""
        equal = {name: getattr(query, name) for name in ("assistant_id", "thread_id", "enabled")}
        matching = sa.select(crons).filter_by(**{k: v for k, v in equal.items() if v is not None})
        if query.scope:
            matching = matching.where(query.scope.sieve(crons.c.options, bool(self.database.ring)))
        column = crons.c[query.sort_by]
        order = (column.desc() if query.descending else column.asc()).nulls_last()
        ordered = matching.order_by(order, crons.c.cron_id)

        def work(transaction: Transaction) -> tuple[list[Cron], int]:
            if query.metadata or query.scope:
                found = list(filter(query.admits, _all(transaction, ordered)))
                return found[query.offset : query.offset + query.limit], len(found)
            count = sa.select(sa.func.count()).select_from(matching.subquery())
            page = _all(transaction, ordered.limit(query.limit).offset(query.offset))
            return page, transaction.execute(count).scalar_one()

        return await self.database.aread(work)

    async def due(self, limit: int) -> list[Cron]:
        query = _UPCOMING.where(crons.c.next_run_date <= now()).limit(limit)
        return await self.database.aread(lambda transaction: _all(transaction, query))

    async def next_tick(self) -> datetime | None:
        query = _UPCOMING.with_only_columns(crons.c.next_run_date).limit(1)
        return await self.database.aread(lambda transaction: transaction.execute(query).scalar())


def advance(transaction: Transaction, cron: Cron, to: datetime | None) -> bool:
    """Claim the cron's tick. Fails if the cron has been advanced, changed or deleted since."""
    unchanged = sa.update(crons).filter_by(
        cron_id=cron.cron_id, next_run_date=cron.next_run_date, updated_at=cron.updated_at
    )
    return transaction.execute(unchanged.values(next_run_date=to)).rowcount == 1


def find(transaction: Transaction, cron_id: str) -> Cron | None:
    try:
        return _get(transaction, cron_id)
    except NotFoundError:
        return None


def restore(transaction: Transaction, cron: Cron) -> None:
    """Store a cron with its times, in the place of any with its id."""
    transaction.execute(sa.delete(crons).filter_by(cron_id=cron.cron_id))
    transaction.execute(sa.insert(crons), _stored(transaction, cron))


def _stored(transaction: Transaction, cron: Cron) -> dict[str, Any]:
    row = {column.name: getattr(cron, column.name) for column in crons.c}
    return shared_cipher(transaction, cron.key_context).seal_row(crons, row)


def _opened(transaction: Transaction, stored: dict[str, Any]) -> Cron:
    cipher = shared_cipher(transaction)
    try:
        context = cipher.context_of(stored["options"]) if keys_of(transaction) else None
        return Cron(**cipher.open_row(crons, stored), key_context=context)
    except (KeyUnavailableError, DamagedDataError) as error:
        options = {"metadata": readable_metadata(stored["options"])}
        readable: dict[str, Any] = {"options": options, "from_headers": {}, "caller": None}
        return Cron(**stored | readable, problem=error)


def _all(transaction: Transaction, query: sa.Executable) -> list[Cron]:
    return [_opened(transaction, row._asdict()) for row in transaction.execute(query).all()]


def _get(transaction: Transaction, cron_id: str, *, must_read: bool = True) -> Cron:
    for cron in _all(transaction, sa.select(crons).filter_by(cron_id=cron_id)):
        if cron.problem and must_read:
            raise cron.problem
        return cron
    raise NotFoundError("Cron", cron_id)
