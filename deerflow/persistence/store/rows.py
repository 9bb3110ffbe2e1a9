"""The store's queries. An item whose time is up is never read, whether or not it is swept yet."""

import heapq
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import sqlalchemy as sa
from langgraph.store.base import Item, ListNamespacesOp, SearchItem, SearchOp

from deerflow.errors import UnserializableError
from deerflow.persistence.columns import Instant, now
from deerflow.persistence.encryption.ciphers import Cipher, shared_cipher
from deerflow.persistence.statements import Upsert
from deerflow.persistence.store.filters import Test, meets
from deerflow.persistence.store.vectors import similarities
from deerflow.persistence.tables import store_items as items
from deerflow.persistence.transaction import Transaction

#: The columns `namespace` and `key`.
Address = tuple[bytes, bytes]
_Stored = sa.Row[*tuple[Any, ...]]


class Row(NamedTuple):
    namespace: bytes
    key: bytes
    created_at: datetime
    updated_at: datetime
    lifetime: int | None
    value: bytes


_CHUNK = 500
_c = items.c
_NOW = sa.bindparam("now", type_=Instant(), callable_=now)
_THIS = sa.and_(_c.namespace == sa.bindparam("ns"), _c.key == sa.bindparam("name"))
_ALIVE = sa.or_(_c.expires_at.is_(None), _c.expires_at > _NOW)
_ITEMS = sa.select(_c.namespace, _c.key, _c.created_at, _c.updated_at, _c.lifetime, _c.value)
_GET = _ITEMS.where(_THIS, _ALIVE)
_NEWEST_FIRST = (_c.updated_at.desc(), _c.namespace, _c.key)
_PUT = Upsert(
    items,
    ["namespace", "key"],
    ["updated_at", "lifetime", "expires_at", "dims", "vectors", "value"],
)
_DELETE = sa.delete(items).where(_THIS)
_DELETE_EXPIRED = _DELETE.where(_c.expires_at <= _NOW)
_REFRESH = (
    sa.update(items).where(_THIS, _c.expires_at > _NOW).values(expires_at=_c.lifetime.op("+")(_NOW))
)
_EXPIRED = sa.select(_c.namespace, _c.key).where(_c.expires_at <= _NOW).limit(_CHUNK)


def address_of(namespace: Iterable[str], key: str) -> Address:
    try:
        return _packed(namespace), key.encode()
    except UnicodeEncodeError as error:
        raise UnserializableError(f"namespace and key: must be whole characters. {error}") from None


def to_item(row: Row) -> Item:
    return Item(**_fields(row))


def to_search_item(row: Row, score: float | None) -> SearchItem:
    return SearchItem(**_fields(row), score=score)


def get(transaction: Transaction, address: Address, *, even_expired: bool = False) -> Row | None:
    query = _ITEMS.where(_THIS) if even_expired else _GET
    stored = transaction.execute(query, _this(address)).first()
    return _opened(shared_cipher(transaction), stored) if stored else None


def expiry(transaction: Transaction, address: Address) -> datetime | None:
    return transaction.execute(sa.select(_c.expires_at).where(_THIS), _this(address)).scalar()


def addresses(transaction: Transaction) -> Iterator[tuple[Address, str]]:
    """Yield each item's address, also as a person would write it."""
    query = sa.select(_c.namespace, _c.key).where(_ALIVE).execution_options(yield_per=_CHUNK)
    with transaction.execute(query) as found:
        for namespace, key in found:
            yield (namespace, key), f"{'.'.join(_unpacked(namespace))}/{key.decode()}"


def put(
    transaction: Transaction,
    address: Address,
    value: bytes,
    ttl: float | None,
    vectors: list[bytes],
) -> None:
    at, lifetime = now(), None if ttl is None else timedelta(minutes=ttl)
    transaction.execute(_DELETE_EXPIRED, _this(address))  # or its `created_at` would live on
    microseconds = None if lifetime is None else lifetime // timedelta(microseconds=1)
    row = Row(*address, at, at, microseconds, value)
    _write(transaction, row, None if lifetime is None else at + lifetime, vectors)


def restore(
    transaction: Transaction, row: Row, expires_at: datetime | None, vectors: list[bytes]
) -> None:
    """Store an item with its times, in the place of any at its address."""
    delete(transaction, (row.namespace, row.key))
    _write(transaction, row, expires_at, vectors)


def delete(transaction: Transaction, address: Address) -> None:
    transaction.execute(_DELETE, _this(address))


def refresh(transaction: Transaction, address: Address) -> None:
    transaction.execute(_REFRESH, _this(address))


def expired(transaction: Transaction) -> list[Address]:
    """Return some of the items whose time is up."""
    return [(namespace, key) for namespace, key in transaction.execute(_EXPIRED)]


def sweep(transaction: Transaction, addresses: Sequence[Address]) -> None:
    transaction.execute(_DELETE_EXPIRED, [_this(address) for address in sorted(addresses)])


def search(transaction: Transaction, op: SearchOp, test: Test | None) -> list[Row]:
    """Return a page of the items under a prefix, the last written first."""
    query = _ITEMS.where(*_under(op.namespace_prefix)).order_by(*_NEWEST_FIRST)
    opened = partial(_opened, shared_cipher(transaction))
    if test is None:
        return [*map(opened, transaction.execute(query.limit(op.limit).offset(op.offset)).all())]
    with transaction.chunks(query, _CHUNK) as chunks:
        found = chain.from_iterable(chunks)
        passing = (row for row in map(opened, found) if test(json.loads(row.value)))
        return list(islice(passing, op.offset, op.offset + op.limit))


def nearest(
    transaction: Transaction, op: SearchOp, test: Test | None, vector: bytes
) -> list[tuple[Row, float | None]]:
    """Return a page of the items by their likeness to `vector`. Those with no vector come last."""
    comparable = sa.case((_c.dims == len(vector) // 4, _c.vectors)).label("vectors")
    query = sa.select(_c.namespace, _c.key, comparable).where(*_under(op.namespace_prefix))
    query = query.add_columns(_c.value) if test else query
    cipher = shared_cipher(transaction)

    def opened(column: sa.Column[Any], row: _Stored) -> bytes:
        data: bytes = cipher.open(column, getattr(row, column.name), row.namespace, row.key)
        return data

    def scored(chunk: Sequence[_Stored]) -> Iterator[tuple[Address, float | None]]:
        passing = [row for row in chunk if test is None or test(json.loads(opened(_c.value, row)))]
        vectors = [opened(_c.vectors, row) for row in passing if row.vectors]
        scores = iter(similarities(vector, vectors) if vectors else ())
        return (
            ((row.namespace, row.key), next(scores) if row.vectors else None) for row in passing
        )

    with transaction.chunks(query, _CHUNK) as chunks:
        best = heapq.nsmallest(
            op.offset + op.limit,
            chain.from_iterable(map(scored, chunks)),
            key=lambda pair: (pair[1] is None, -(pair[1] or 0), pair[0]),
        )
    page = ((get(transaction, address), score) for address, score in best[op.offset :])
    return [(row, score) for row, score in page if row]


def namespaces(transaction: Transaction, op: ListNamespacesOp) -> list[tuple[str, ...]]:
    conditions = op.match_conditions or ()
    prefix = next((c.path for c in conditions if c.match_type == "prefix"), ())
    fixed = takewhile(lambda label: label != "*", prefix)
    query = sa.select(_c.namespace).where(*_under(fixed)).distinct().order_by(_c.namespace)
    listed: dict[tuple[str, ...], None] = {}
    with transaction.execute(query.execution_options(yield_per=_CHUNK)) as found:
        for namespace in map(_unpacked, found.scalars()):
            if len(listed) == op.offset + op.limit:
                break
            if all(meets(namespace, condition) for condition in conditions):
                listed[namespace[: op.max_depth]] = None
    return list(listed)[op.offset :]


def _write(
    transaction: Transaction, row: Row, expires_at: datetime | None, vectors: list[bytes]
) -> None:
    columns = row._asdict() | {
        "expires_at": expires_at,
        "dims": len(vectors[0]) // 4 if vectors else None,
        "vectors": b"".join(vectors) or None,
    }
    transaction.execute(_PUT, shared_cipher(transaction).seal_row(items, columns))


def _opened(cipher: Cipher, stored: _Stored) -> Row:
    row = Row(*stored)
    return row._replace(value=cipher.open(_c.value, row.value, row.namespace, row.key))


def _packed(namespace: Iterable[str]) -> bytes:
    return b"".join(label.encode() + b"\0" for label in namespace)


def _unpacked(data: bytes) -> tuple[str, ...]:
    return tuple(data.decode().split("\0")[:-1])


def _under(prefix: Iterable[str]) -> list[sa.ColumnElement[bool]]:
    start = _packed(prefix)
    return [_c.namespace >= start, _c.namespace < start + b"\xff", _ALIVE]  # UTF-8 has no FF


def _this(address: Address) -> dict[str, bytes]:
    return {"ns": address[0], "name": address[1]}


def _fields(row: Row) -> dict[str, Any]:
    return {
        "namespace": _unpacked(row.namespace),
        "key": row.key.decode(),
        "value": json.loads(row.value),
        "created_at": row.created_at,
        "updated_at": row.updated_at,
    }
