"""Sharing the run slots among users: their limits, and whose turn it is."""

import hashlib
from datetime import datetime
from itertools import count

import sqlalchemy as sa

from deerflow.errors import TooManyError
from deerflow.persistence.columns import now
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import runs, thread_keys
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.auth.users import Caller
from deerflow.runtime.model import SUSPECT_AFTER

_MAX_REMEMBERED = 10_000

_USER = sa.bindparam("user", type_=sa.BigInteger)
_IS_RUNNING = runs.c.status == "running"
_LOCK = Prepared(sa.select(sa.func.pg_advisory_xact_lock(_USER)))
_COUNTS = Prepared(
    sa.select(sa.func.count().filter(_IS_RUNNING), sa.func.count().filter(~_IS_RUNNING)).where(
        runs.c.user_key == _USER
    )
)
_RUNNING = (
    sa.select(runs.c.user_key, sa.func.count())
    .where(runs.c.due_at.is_not(None), _IS_RUNNING)
    .group_by(runs.c.user_key)
)
_other = runs.alias()
_IS_NEXT_OF_ITS_THREAD = ~sa.exists().where(
    _other.c.thread_key == runs.c.thread_key,
    _other.c.due_at.is_not(None),
    sa.tuple_(-_other.c.attempt, _other.c.due_at, _other.c.id)
    < sa.tuple_(-runs.c.attempt, runs.c.due_at, runs.c.id),
)
_startable = (
    sa.select(
        runs.c.user_key,
        thread_keys.c.thread_id,
        runs.c.due_at,
        sa.func.row_number()
        .over(partition_by=runs.c.user_key, order_by=[runs.c.due_at, runs.c.id])
        .label("place"),
    )
    .join(thread_keys, thread_keys.c.key == runs.c.thread_key)
    .where(
        runs.c.due_at <= sa.bindparam("now"),
        thread_keys.c.holder.is_(None),
        thread_keys.c.thread_id.not_in(sa.bindparam("passed_over", expanding=True)),
        runs.c.attempt - sa.func.coalesce(runs.c.handbacks, 0) < SUSPECT_AFTER,
        _IS_NEXT_OF_ITS_THREAD,
    )
    .subquery()
)
_FIRST_OF_EACH_USER = (
    sa.select(_startable.c.user_key, _startable.c.thread_id)
    .where(_startable.c.place == 1)
    .order_by(_startable.c.due_at)
)


def user_key_of(caller: Caller | None) -> int | None:
    if not caller or "user" not in caller:
        return None
    identity = str(caller["user"]["identity"]).encode(errors="replace")
    return int.from_bytes(hashlib.sha256(identity).digest()[:8], signed=True)


class UserLimits:
    """They count the runs of all processes. A run without a `user_key` has no limit."""

    def __init__(self, max_running: int, max_queued: int, *, needs_locks: bool) -> None:
        self._needs_locks = needs_locks
        self.max_running, self.max_queued = max_running, max_queued
        #: Threads whose next run cannot be read. They must not stay first in line, until this time.
        self.passed_over: dict[str, datetime | None] = {}
        self._turns = count(1)
        self._last_turn: dict[int | None, int] = {}

    def counts(self, transaction: Transaction, user: int) -> tuple[int, int]:
        """Return how many of the user's runs are running, and how many wait."""
        ((running, waiting),) = transaction.fetch(_COUNTS, {"user": user})
        return running, waiting

    def lock(self, transaction: Transaction, user: int) -> None:
        """Keep other transactions from adding to the counts. SQLite has only one at a time."""
        if self._needs_locks:
            transaction.fetch(_LOCK, {"user": user})

    def queue_is_full(self) -> TooManyError:
        return TooManyError(
            f"At most {self.max_queued:,} runs of one user may wait "
            "(server.max_queued_runs_per_user). Wait for some to end, or cancel them."
        )

    def next_thread(self, transaction: Transaction) -> str | None:
        """Return the thread of the oldest waiting run of the user whose turn it is.

        That is the user with the fewest running runs and, of those, the longest without a turn.
        """
        waits = self.passed_over.copy().items()
        self.passed_over = {name: until for name, until in waits if not until or until > now()}
        at = {"now": now(), "passed_over": [*self.passed_over]}
        if not (firsts := transaction.execute(_FIRST_OF_EACH_USER, at).all()):
            return None
        running = {row[0]: row[1] for row in transaction.execute(_RUNNING)}
        allowed = [(u, t) for u, t in firsts if u is None or running.get(u, 0) < self.max_running]
        allowed.sort(key=lambda first: (running.get(first[0], 0), self._last_turn.get(first[0], 0)))
        return allowed[0][1] if allowed else None

    def note_turn(self, user: int | None) -> None:
        if len(self._last_turn) > _MAX_REMEMBERED:
            self._last_turn = {}
        self._last_turn[user] = next(self._turns)
