"""One batch of operations: checked, embedded, read and then written."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core
from langgraph.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchOp,
)

from deerflow.config.store import MAX_TTL_MINUTES
from deerflow.errors import InvalidInputError, UnserializableError
from deerflow.persistence.store import rows
from deerflow.persistence.store.filters import compile_filter
from deerflow.persistence.store.vectors import SemanticIndex
from deerflow.persistence.transaction import Transaction

#: An entry of a Postgres index has room for little more.
MAX_ADDRESS_BYTES = 2000


@dataclass(slots=True)
class _Put:
    #: None deletes the item.
    value: bytes | None
    ttl: float | None
    texts: list[str]


class Batch:
    """As in LangGraph's own stores, its reads see none of its writes."""

    def __init__(self, ops: Iterable[Op], index: SemanticIndex | None) -> None:
        self._ops = list(ops)
        for op in self._ops:
            _check_labels(op)
            if isinstance(op, SearchOp | ListNamespacesOp) and min(op.limit, op.offset) < 0:
                raise InvalidInputError("limit and offset must not be negative")
        puts = [op for op in self._ops if isinstance(op, PutOp)]
        self._puts = {rows.address_of(op.namespace, op.key): _put(op, index) for op in puts}
        self._refreshed: set[rows.Address] = set()
        self._vectors: dict[str, bytes] = {}
        self._targets: dict[str | None, bytes] = {}
        self.results: list[Result] = [None] * len(self._ops)
        self.reads = len(puts) < len(self._ops)
        self.texts = list(dict.fromkeys(text for put in self._puts.values() for text in put.texts))
        self.queries = list({op.query for op in self._ops if isinstance(op, SearchOp) and op.query})

    @property
    def writes(self) -> bool:
        return bool(self._puts or self._refreshed)

    def use_vectors(self, vectors: list[bytes]) -> None:
        """Take the vectors of `texts` and `queries`, in that order."""
        self._vectors = dict(zip(self.texts, vectors, strict=False))
        self._targets = dict(zip(self.queries, vectors[len(self.texts) :], strict=True))

    def read(self, transaction: Transaction) -> None:
        for position, op in enumerate(self._ops):
            if isinstance(op, GetOp):
                if row := rows.get(transaction, rows.address_of(op.namespace, op.key)):
                    self.results[position] = rows.to_item(self._seen(row, op))
            elif isinstance(op, SearchOp):
                self.results[position] = [
                    rows.to_search_item(self._seen(row, op), score)
                    for row, score in self._search(transaction, op)
                ]
            elif isinstance(op, ListNamespacesOp):
                self.results[position] = rows.namespaces(transaction, op)

    def write(self, transaction: Transaction) -> None:
        # In one order for every writer, so that two cannot wait for each other's rows.
        for address in sorted(self._refreshed | self._puts.keys()):
            if (put := self._puts.get(address)) is None:
                rows.refresh(transaction, address)
            elif put.value is None:
                rows.delete(transaction, address)
            else:
                vectors = [self._vectors[text] for text in put.texts]
                rows.put(transaction, address, put.value, put.ttl, vectors)

    def _search(
        self, transaction: Transaction, op: SearchOp
    ) -> list[tuple[rows.Row, float | None]]:
        test = compile_filter(json.loads(_json("filter", op.filter))) if op.filter else None
        if target := self._targets.get(op.query):
            return rows.nearest(transaction, op, test, target)
        return [(row, None) for row in rows.search(transaction, op, test)]

    def _seen(self, row: rows.Row, op: GetOp | SearchOp) -> rows.Row:
        if op.refresh_ttl and row.lifetime is not None:
            self._refreshed.add((row.namespace, row.key))
        return row


def checked_put(op: PutOp, index: SemanticIndex | None) -> _Put:
    """Return what a batch would store for `op`, or raise what it would raise."""
    _check_labels(op)
    return _put(op, index)


def _put(op: PutOp, index: SemanticIndex | None) -> _Put:
    if op.value is None:
        return _Put(None, None, [])
    if sum(map(len, rows.address_of(op.namespace, op.key))) > MAX_ADDRESS_BYTES:
        raise InvalidInputError(
            f"namespace and key: together they must be at most {MAX_ADDRESS_BYTES:,} bytes"
        )
    if op.ttl is not None and not 0 < op.ttl <= MAX_TTL_MINUTES:
        raise InvalidInputError(f"ttl: must be above 0 and at most {MAX_TTL_MINUTES:,} minutes")
    value = _json("value", op.value)
    if index is None or op.index is False:
        return _Put(value, op.ttl, [])
    return _Put(value, op.ttl, index.texts(json.loads(value), op.index))


def _json(field: str, value: Any) -> bytes:
    try:
        plain = dict(value) if isinstance(value, Mapping) else value
        data = pydantic_core.to_json(plain, inf_nan_mode="null")
        if len(data) > sys.int_info.default_max_str_digits:
            json.loads(data)  # an integer of that many digits could never be read again
        return data
    except ValueError as error:
        raise UnserializableError(f"{field}: the store holds only JSON. {error}") from None


def _check_labels(op: Op) -> None:
    """`batch` skips the checks of the store's other methods, and "a.b" would be ("a", "b")."""
    if isinstance(op, ListNamespacesOp):
        paths = [condition.path for condition in op.match_conditions or ()]
    else:
        paths = [op.namespace_prefix if isinstance(op, SearchOp) else op.namespace]
    for path in paths:
        for label in path:
            if not (isinstance(label, str) and label) or "." in label or "\0" in label:
                raise InvalidNamespaceError(
                    f"Invalid label {label!r} in the namespace {path}: labels are strings that "
                    "are not empty, and cannot contain periods or NUL"
                )
