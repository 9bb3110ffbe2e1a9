"""What was used in a span of time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from deerflow.errors import InvalidInputError
from deerflow.persistence import usage
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.usage import Counts
from deerflow.runtime.usage.ledger import Ledger
from deerflow.runtime.usage.pricing import Prices

#: What calls can be selected and grouped by, with the column of each.
FIELDS = {
    "model": "model",
    "assistant_id": "assistant_id",
    "graph_id": "graph_id",
    "user": "user_key",
}

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class UsageQuery:
    #: Each has a time zone. `until` is not a part of the span.
    since: datetime | None
    until: datetime | None
    group_by: Sequence[str]
    #: The values that calls must have, by field.
    where: Mapping[str, str]
    #: What the caller may see: the calls that have all the values of one of these.
    scope: Sequence[Mapping[str, str]]
    limit: int
    offset: int


async def report(ledger: Ledger, query: UsageQuery) -> dict[str, Any]:
    """Return the total, and a page of the groups, those with the most tokens first."""
    if query.since and query.until and query.until <= query.since:
        raise InvalidInputError("until: must be after `since`, and is not a part of the span")
    return await ledger.database.aread(partial(_report, ledger.prices, query))


def _report(prices: Prices, query: UsageQuery, transaction: Transaction) -> dict[str, Any]:
    span = _in_utc(query.since or _EARLIEST), _in_utc(query.until or _LATEST)
    by = [FIELDS[name] for name in query.group_by]
    selections = [_columns(query.where)], [*map(_columns, query.scope)]
    groups = usage.totals(transaction, *span, by, *selections)
    order = sorted(groups, key=lambda key: (-Counts.sum(groups[key].values()).total_tokens, key))
    order = order if by else []
    page = order[query.offset : query.offset + query.limit]
    labels = [dict(zip(query.group_by, key, strict=True)) for key in page]
    if "user" in query.group_by:
        names = usage.identities(transaction, [label["user"] for label in labels])
        for label in labels:
            unnamed = f"[unreadable {label['user'] % 2**64:016x}]"
            label["user"] = (
                None if label["user"] == usage.NOBODY else names.get(label["user"], unnamed)
            )
    return {
        "since": query.since,
        "until": query.until,
        "total": prices.payload(usage.merged(groups.values())),
        "groups": [
            label | prices.payload(groups[key]) for label, key in zip(labels, page, strict=True)
        ],
        "group_count": len(order),
    }


def _in_utc(moment: datetime) -> datetime:
    return min(max(moment, _EARLIEST), _LATEST).astimezone(UTC)


def _columns(values: Mapping[str, str]) -> dict[str, Any]:
    return {FIELDS[k]: usage.user_key_of(v) if k == "user" else v for k, v in values.items()}
