"""A client's own name for a run, by which any process can find the run to cancel it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import sqlalchemy as sa

from deerflow.errors import ConflictError
from deerflow.persistence.columns import now
from deerflow.persistence.idempotency import LIFETIME, IdempotencyKey
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import idempotency_keys as keys
from deerflow.persistence.transaction import Transaction

#: How long a cancel waits for the request that it has overtaken.
_EARLY_CANCEL = timedelta(minutes=1)
_NO_RUN = ""

_INSERT = Prepared(Upsert(keys, ["digest"]))
_REPLACE = Prepared(Upsert(keys, ["digest"], ["run_id", "expires_at"]))
_GET = Prepared(
    sa.select(keys.c.run_id, keys.c.expires_at).where(keys.c.digest == sa.bindparam("digest"))
)


@dataclass(frozen=True, slots=True)
class Alias:
    """It is stored, and expires, like an idempotency key. Unlike one, it may be used again."""

    digest: bytes

    @classmethod
    def of(cls, *parts: object) -> Self:
        """`parts` must say whose it is."""
        return cls(IdempotencyKey.of("alias", [*parts], None).digest)

    def give(self, transaction: Transaction, run_id: str) -> None:
        """Make this the name of a new run, unless it has been cancelled already."""
        named = self._claim(transaction, run_id, LIFETIME)
        if named == _NO_RUN:
            raise ConflictError("The request was cancelled before its run began")
        if named != run_id:
            transaction.run(_REPLACE, self._row(run_id, LIFETIME))

    def run_to_cancel(self, transaction: Transaction) -> str | None:
        """Return the latest run of this name. If it has none yet, that will be refused."""
        return self._claim(transaction, _NO_RUN, _EARLY_CANCEL) or None

    def _claim(self, transaction: Transaction, run_id: str, lifetime: timedelta) -> str | None:
        """Of several transactions that try at once, the others wait for the first."""
        transaction.run(_INSERT, self._row(run_id, lifetime))
        for named, expires_at in transaction.fetch(_GET, {"digest": self.digest}):
            if named != _NO_RUN or expires_at > now():
                return str(named)
        return None

    def _row(self, run_id: str, lifetime: timedelta) -> dict[str, object]:
        expires_at = now() + lifetime
        return {"digest": self.digest, "request": b"", "run_id": run_id, "expires_at": expires_at}
