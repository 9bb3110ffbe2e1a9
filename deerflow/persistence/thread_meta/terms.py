"""The index of thread metadata, which works the same on every database."""

import hashlib
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import thread_terms
from deerflow.persistence.transaction import Transaction

_INSERT = Prepared(sa.insert(thread_terms))
_DELETE = Prepared(
    sa.delete(thread_terms).where(
        thread_terms.c.term == sa.bindparam("term"),
        thread_terms.c.thread_key == sa.bindparam("thread_key"),
    )
)


def terms_of(document: Any) -> set[int]:
    """Return a hash of each scalar with its path. A document has the terms of all it contains."""
    return {int.from_bytes(leaf[:8], signed=True) for leaf in _leaves(document, b"")}


def is_decisive(part: Any) -> bool:
    """Whether having the terms of `part` proves containing it, hash collisions aside."""
    if isinstance(part, dict):
        return all(value != {} and is_decisive(value) for value in part.values())
    return not isinstance(part, list)


def reindex(transaction: Transaction, thread_key: int, before: Any, after: Any) -> None:
    old, new = terms_of(before), terms_of(after)
    for statement, changed in [(_DELETE, old - new), (_INSERT, new - old)]:
        if changed:
            rows = [{"term": term, "thread_key": thread_key} for term in sorted(changed)]
            transaction.run(statement, *rows)


def _leaves(value: Any, path: bytes) -> Iterator[bytes]:
    """A path is passed on as its hash, so that a long key is read once for all below it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, _hash(path, [key]))
    elif isinstance(value, list):
        inside = _hash(path, [])
        for item in value:
            yield from _leaves(item, inside)
    else:
        is_whole = isinstance(value, float) and value.is_integer()
        yield _hash(path, int(value) if is_whole else value)


def _hash(path: bytes, step: Any) -> bytes:
    return hashlib.sha256(path + jsonio.dumps(step)).digest()
