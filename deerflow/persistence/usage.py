"""The tokens of model calls: each call, and the sums by run, by thread and by hour."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from deerflow.errors import KeyUnavailableError
from deerflow.persistence.encryption.ciphers import shared_cipher
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import (
    runs,
    thread_keys,
    thread_usage,
    usage_calls,
    usage_hours,
    usage_users,
)
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction


class Counts(NamedTuple):
    calls: int = 0
    failed_calls: int = 0
    #: Those that may have used tokens, and whose provider has not said how many.
    unreported_calls: int = 0
    input_tokens: int = 0
    #: These two are a part of the input.
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    #: A part of the output.
    reasoning_tokens: int = 0

    @classmethod
    def sum(cls, parts: Iterable[Sequence[int]]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


#: The fields of `Counts`, in their order, for each `model_key`.
ByModel = Mapping[str, Sequence[int]]


def model_key(model: str, price: str) -> str:
    """A model's calls are summed apart for each price that it has had. No name has a tab."""
    return f"{model}\t{price}" if price else model


def split_model_key(key: str) -> tuple[str, str]:
    model, _, price = key.partition("\t")
    return model, price


@dataclass(frozen=True, slots=True)
class Spender:
    """What a call is put down to."""

    thread_id: str
    assistant_id: str
    graph_id: str
    user: str | None
    run_id: str | None = None


@dataclass(frozen=True, slots=True)
class ModelCall:
    spender: Spender
    called_at: datetime
    call_id: int
    model: str
    counts: Counts
    #: The model's at that time, if it had one, in the words of `Prices.quote`.
    price: str = ""


#: The columns by which sums are told apart.
DIMENSIONS = ("user_key", "assistant_id", "graph_id", "model", "price")
#: The `user_key` of calls that no user has made.
NOBODY = 0

_HOUR = timedelta(hours=1)
#: Few enough that no other write waits long for them.
_CALLS_AT_ONCE = 500

_calls, _hours = usage_calls.c, usage_hours.c
_THIS_CALL = _calls.called_at == sa.bindparam("at"), _calls.call_id == sa.bindparam("id")
_THIS_RUN = runs.c.run_id == sa.bindparam("run")
_IS_NEW = sa.text("NOT is_summed")  # word for word as in its index, or SQLite does not use that
_BEFORE = Prepared(
    sa.select(
        sa.exists().where(*_THIS_CALL),
        sa.exists().where(usage_users.c.user_key == sa.bindparam("user")),
        sa.select(runs.c.models).where(_THIS_RUN).scalar_subquery(),
        sa.select(thread_usage.c.models)
        .where(thread_usage.c.thread_key == sa.bindparam("thread"))
        .scalar_subquery(),
    )
)
_ADD_CALL = Prepared(Upsert(usage_calls, ["called_at", "call_id"]))
_ADD_USER = Prepared(Upsert(usage_users, ["user_key"]))
_SET_RUN = Prepared(sa.update(runs).where(_THIS_RUN))
_SET_THREAD = Prepared(Upsert(thread_usage, ["thread_key"], ["models"]))
_NEW_CALLS = sa.select(usage_calls).where(_IS_NEW).order_by(_calls.called_at).limit(_CALLS_AT_ONCE)
_SET_CALL = Prepared(sa.update(usage_calls).where(*_THIS_CALL))
_ADD_TO_HOUR = Prepared(Upsert(usage_hours, ["hour", *DIMENSIONS], add=Counts._fields))


def user_key_of(identity: str | None) -> int:
    if identity is None:
        return NOBODY
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], signed=True)


def store_call(transaction: Transaction, thread: ThreadKey | None, call: ModelCall) -> None:
    """Add a call, unless it is there already. `thread` is locked, or None if it is deleted."""
    spender, user = call.spender, user_key_of(call.spender.user)
    keys = {"user": user, "run": spender.run_id, "thread": thread and thread.key}
    ((is_stored, is_named, of_run, of_thread),) = transaction.fetch(
        _BEFORE, {"at": call.called_at, "id": call.call_id, **keys}
    )
    if is_stored:
        return
    row = {"called_at": call.called_at, "call_id": call.call_id, "is_summed": False}
    row |= {"user_key": user, "assistant_id": spender.assistant_id, "graph_id": spender.graph_id}
    row |= {"model": call.model, "price": call.price}
    transaction.run(_ADD_CALL, row | call.counts._asdict())
    if thread is None:
        return
    transaction.run(_SET_THREAD, {"thread_key": thread.key, "models": _with(of_thread, call)})
    if spender.run_id:
        transaction.run(_SET_RUN, {"run": spender.run_id, "models": _with(of_run, call)})
    if spender.user is not None and not is_named:
        with suppress(KeyUnavailableError):  # the user's next call gives the name
            cipher = shared_cipher(transaction, thread.cipher(transaction).context_of())
            named = {"user_key": user, "identity": spender.user}
            transaction.run(_ADD_USER, cipher.seal_row(usage_users, named))


def _with(models: ByModel | None, call: ModelCall) -> ByModel:
    both = merged([models or {}, {model_key(call.model, call.price): call.counts}])
    return {name: [*each] for name, each in both.items() if any(each)}


def merged(parts: Iterable[ByModel]) -> ByModel:
    found: dict[str, list[Sequence[int]]] = {}
    for models in parts:
        for name, counts in models.items():
            found.setdefault(name, []).append(counts)
    return {name: Counts.sum(each) for name, each in found.items()}


def of_threads(transaction: Transaction, thread_ids: Collection[str]) -> dict[str, ByModel]:
    """A thread that has made no call is left out."""
    query = sa.select(thread_keys.c.thread_id, thread_usage.c.models)
    query = query.join(thread_usage, thread_usage.c.thread_key == thread_keys.c.key)
    found = transaction.execute(query.where(thread_keys.c.thread_id.in_(thread_ids)))
    return {row.thread_id: row.models for row in found}


def of_runs(
    transaction: Transaction, thread_id: str, run_ids: Collection[str]
) -> dict[str, ByModel]:
    """A run that has made no call, or is another thread's, is left out."""
    query = sa.select(runs.c.run_id, runs.c.models)
    query = query.join(thread_keys, thread_keys.c.key == runs.c.thread_key)
    query = query.where(thread_keys.c.thread_id == thread_id, runs.c.run_id.in_(run_ids))
    return {run_id: models for run_id, models in transaction.execute(query) if models}


def has_new_calls(transaction: Transaction) -> bool:
    return transaction.execute(_NEW_CALLS.limit(1)).first() is not None


def sum_up(transaction: Transaction) -> bool:
    """Add some new calls to the rows of their hours. Returns whether there may be more.

    If each call did that itself, all runs of an assistant would wait for the same row.
    """
    found = transaction.execute(_NEW_CALLS.with_for_update(skip_locked=True)).mappings().all()
    by_hour: dict[tuple[Any, ...], list[list[int]]] = {}
    for row in found:
        key = _hour_of(row["called_at"]), *(row[name] for name in DIMENSIONS)
        by_hour.setdefault(key, []).append([row[name] for name in Counts._fields])
    names = "hour", *DIMENSIONS, *Counts._fields
    # In order, or two processes could each wait for a row of the other.
    sums = [(*key, *Counts.sum(by_hour[key])) for key in sorted(by_hour)]
    transaction.run(_ADD_TO_HOUR, *(dict(zip(names, each, strict=True)) for each in sums))
    done = ({"at": row["called_at"], "id": row["call_id"], "is_summed": True} for row in found)
    transaction.run(_SET_CALL, *done)
    return len(found) == _CALLS_AT_ONCE


#: Admits the calls that have all the values of one of its mappings, which are by dimension.
Selection = Sequence[Mapping[str, Any]]


def totals(
    transaction: Transaction,
    since: datetime,
    until: datetime,
    by: Sequence[str],
    *selections: Selection,
) -> dict[tuple[Any, ...], ByModel]:
    """Sum the calls that began from `since` to before `until`, for each value of `by`.

    Whole hours come from their rows, and the rest from the calls.
    """
    last = max(_hour_of(until), since)
    first = min(_hour_of(since - timedelta.resolution) + _HOUR, last)
    names = [*dict.fromkeys([*by, "model", "price"])]

    def part(time: sa.Column[datetime], start: datetime, end: datetime) -> sa.Select[Any]:
        c = time.table.c
        query = sa.select(*(c[name] for name in (*names, *Counts._fields)))
        for selection in selections:
            each = [sa.and_(sa.true(), *(c[k] == v for k, v in m.items())) for m in selection]
            query = query.where(sa.or_(sa.false(), *each))
        return query.where(time >= start, time < end)

    rows = sa.union_all(
        part(_hours.hour, first, last),
        part(_calls.called_at, first, last).where(_IS_NEW),
        part(_calls.called_at, since, first),
        part(_calls.called_at, last, until),
    ).subquery()
    keys = [rows.c[name] for name in names]
    query = sa.select(*keys, *(sa.func.sum(rows.c[name]) for name in Counts._fields))
    groups: dict[tuple[Any, ...], dict[str, Counts]] = {}
    for row in transaction.execute(query.group_by(*keys)):
        if any(counts := Counts(*map(int, row[len(names) :]))):
            groups.setdefault(row[: len(by)], {})[model_key(row.model, row.price)] = counts
    return {**groups}


def identities(transaction: Transaction, user_keys: Collection[int]) -> dict[int, str]:
    """One whose tenant's key is withdrawn is left out."""
    query = sa.select(usage_users).where(usage_users.c.user_key.in_(user_keys))
    cipher, found = shared_cipher(transaction), {}
    for row in transaction.execute(query).mappings().all():
        with suppress(KeyUnavailableError):
            found[row["user_key"]] = cipher.open_row(usage_users, dict(row))["identity"]
    return found


def _hour_of(moment: datetime) -> datetime:
    """`moment` is in UTC."""
    return moment.replace(minute=0, second=0, microsecond=0)
