"""Routes: which thread may write to which."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from deerflow.errors import ConflictError, InvalidInputError, KeyUnavailableError, NotFoundError
from deerflow.persistence.encryption.ciphers import thread_cipher
from deerflow.persistence.statements import Upsert
from deerflow.persistence.tables import mail_routes as table
from deerflow.persistence.tables import thread_keys
from deerflow.persistence.thread_keys import ThreadKey, lock_required_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction

MAX_ROUTES = 1000

_source, _target, _back = thread_keys.alias(), thread_keys.alias(), table.alias()
# A deleted thread takes its half of the pair along. So the other half leads nowhere, even if
# someone makes a new thread with that id.
_OPEN = (
    sa.select(table.c.route_id, _source.c.thread_id, table.c.target_id, table.c.label)
    .add_columns(_back.c.label, _source.c.key, _target.c.key)
    .join(_source, _source.c.key == table.c.thread_key)
    .join(_target, _target.c.thread_id == table.c.target_id)
    .join(_back, (_back.c.thread_key == _target.c.key) & (_back.c.target_id == _source.c.thread_id))
    .where(table.c.route_id.is_not(None))
)
_PUT = Upsert(table, ["thread_key", "target_id"], ["route_id", "label"])


@dataclass(frozen=True, slots=True)
class Route:
    route_id: str
    source_id: str
    target_id: str
    #: What each of the two calls the other.
    target_label: str | None
    source_label: str | None

    def plain(self) -> dict[str, Any]:
        ids = {"source_thread_id": self.source_id, "target_thread_id": self.target_id}
        label = {"target_label": self.target_label} if self.target_label else {}
        return {"route_id": self.route_id} | ids | label


def find(transaction: Transaction, route_id: str) -> Route | None:
    return _first(transaction, _OPEN.where(table.c.route_id == route_id))


def between(transaction: Transaction, source_id: str, target_id: str) -> Route | None:
    ends = _source.c.thread_id == source_id, table.c.target_id == target_id
    return _first(transaction, _OPEN.where(*ends))


def leaving(transaction: Transaction, source_id: str) -> list[Route]:
    query = _OPEN.where(_source.c.thread_id == source_id).order_by(table.c.target_id)
    return [_route(transaction, row) for row in transaction.execute(query).all()]


def arriving(transaction: Transaction, target_id: str) -> list[Route]:
    query = _OPEN.where(_target.c.thread_id == target_id).order_by(_source.c.thread_id)
    return [_route(transaction, row) for row in transaction.execute(query).all()]


def lock_both(transaction: Transaction, one: str, other: str) -> tuple[ThreadKey, ThreadKey]:
    """Lock two threads, always in the same order, so that there is no deadlock."""
    locked = {each: lock_required_thread(transaction, each) for each in sorted((one, other))}
    return locked[one], locked[other]


def lock_ends(transaction: Transaction, route: Route) -> tuple[ThreadKey, ThreadKey]:
    """Lock a route's source and target. It must have lasted until then."""
    try:
        ends = lock_both(transaction, route.source_id, route.target_id)
    except NotFoundError:
        ends = None
    if ends is None or find(transaction, route.route_id) is None:
        raise NotFoundError("Route", route.route_id)
    return ends


def pair(
    transaction: Transaction,
    thread_ids: Sequence[str],
    labels: Sequence[str | None],
    owner: dict[str, Any] | None,
) -> list[Route]:
    """Open a route each way, and keep one that is open. A thread without an owner gets `owner`."""
    if thread_ids[0] == thread_ids[1]:
        raise InvalidInputError("thread_ids: a thread cannot be paired with itself")
    one, other = lock_both(transaction, *thread_ids)
    directions = [(one, other, labels[1]), (other, one, labels[0])]
    # Both are looked up first, since writing one half would bring a stale other half to life.
    before = [between(transaction, a.thread_id, b.thread_id) for a, b, _ in directions]
    for (source, target, label), old in zip(directions, before, strict=True):
        row = thread_rows.get(transaction, source.thread_id)
        if not row or not row["listed"]:
            raise NotFoundError("Thread", source.thread_id)
        if owner and not row["owner"]:  # or mail would wake it with nobody's restrictions
            thread_rows.update(transaction, row, {"owner": owner}, touch=False)
        if not old and len(leaving(transaction, source.thread_id)) >= MAX_ROUTES:
            raise ConflictError(
                f"Thread {source.thread_id} has {MAX_ROUTES:,} routes, which is the limit. "
                "Revoke one first."
            )
        half: dict[str, Any] = {
            "route_id": old.route_id if old else str(uuid.uuid4()),
            "label": label or (old and old.target_label),
        }
        half |= {"thread_key": source.key, "target_id": target.thread_id}
        transaction.execute(_PUT, source.cipher(transaction).seal_row(table, half))
    made = (between(transaction, a.thread_id, b.thread_id) for a, b, _ in directions)
    return [route for route in made if route]


def close(transaction: Transaction, route: Route) -> None:
    """The row stays, since the route back needs it."""
    transaction.execute(sa.update(table).filter_by(route_id=route.route_id).values(route_id=None))


def _first(transaction: Transaction, query: sa.Executable) -> Route | None:
    row = transaction.execute(query).first()
    return _route(transaction, row) if row else None


def _route(transaction: Transaction, row: Sequence[Any]) -> Route:
    route_id, source_id, target_id, target_label, source_label, source_key, target_key = row

    def opened(label: str | None, key: int, own_id: str, other_id: str) -> Any:
        with suppress(KeyUnavailableError):  # a thread whose key is withdrawn hides no other route
            return label and thread_cipher(transaction, key, own_id).open(
                table.c.label, label, other_id
            )
        return None

    target_label = opened(target_label, source_key, source_id, target_id)
    source_label = opened(source_label, target_key, target_id, source_id)
    return Route(route_id, source_id, target_id, target_label, source_label)
