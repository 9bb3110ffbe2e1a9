"""The keys with which clients make the retry of a request safe."""

import hashlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import shared_cipher
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import idempotency_keys as keys
from deerflow.persistence.transaction import Transaction

LIFETIME = timedelta(hours=24)

_INSERT = Prepared(Upsert(keys, ["digest"]))
_GET = Prepared(
    sa.select(keys.c.request, keys.c.run_id).where(keys.c.digest == sa.bindparam("digest"))
)


class RepeatedRequestError(Exception):
    """An earlier request with this key has made the run."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    """Only hashes are stored, since a key outlives its thread."""

    digest: bytes
    request: bytes

    @classmethod
    def of(cls, key: str, scope: list[object], request: object) -> Self:
        """The same `key` in another `scope` is another key."""
        return cls(_hash([*scope, key]), _hash(request))

    def part(self, index: int) -> "IdempotencyKey":
        """Return the key for one of the runs of a request that makes several."""
        return IdempotencyKey(_hash([self.digest.hex(), index]), self.request)

    def claim(self, transaction: Transaction, run_id: str) -> None:
        """Tie the key to a new run. Of several transactions that try at once, one succeeds."""
        row = {"digest": self.digest, "request": self.request, "run_id": run_id}
        row = shared_cipher(transaction).seal_row(keys, row)
        transaction.run(_INSERT, row | {"expires_at": now() + LIFETIME})
        if (made := self.run_made(transaction)) not in (None, run_id):
            raise RepeatedRequestError(str(made))

    def run_made(self, transaction: Transaction) -> str | None:
        for request, run_id in transaction.fetch(_GET, {"digest": self.digest}):
            if (
                shared_cipher(transaction).open(keys.c.request, request, self.digest)
                != self.request
            ):
                raise InvalidInputError(
                    "Idempotency-Key: it has been used with another body. Send a new key with "
                    "each new request."
                )
            return str(run_id)
        return None


async def expire_keys(database: Database) -> None:
    spent = sa.delete(keys).where(keys.c.expires_at < now())
    await database.awrite(lambda transaction: transaction.execute(spent))


def _hash(document: object) -> bytes:
    return hashlib.sha256(jsonio.dumps(_in_order(document))).digest()[:16]


def _in_order(value: object) -> object:
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value)}
    return [_in_order(item) for item in value] if isinstance(value, list) else value
