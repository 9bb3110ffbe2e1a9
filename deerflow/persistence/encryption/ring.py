"""The tenants' keys of one database: making, unwrapping, caching and rotating them."""

import json
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from deerflow.errors import ConfigError, DamagedDataError, KeyUnavailableError, TooLargeError
from deerflow.persistence.columns import now
from deerflow.persistence.encryption.handlers import HandlerCalls
from deerflow.persistence.encryption.keys import Context, Keys
from deerflow.persistence.encryption.primitives import (
    SECRET_BYTES,
    DataKey,
    MasterKey,
    TenantKey,
    new_secret,
)
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import tenant_keys as table
from deerflow.persistence.transaction import Transaction

BY_HANDLER = "handler"
_WHAT = ("checkpoint", "data_key")
#: An entry of a Postgres index has room for little more.
_MAX_CONTEXT_BYTES = 2000
_MAX_DATA_KEYS = 10_000

#: A key, and until when it may be used without asking a handler.
_Cached = tuple[TenantKey, float]

_c = table.c
_ROWS = sa.select(_c.key_id, _c.context, _c.wrapper, _c.wrapped)
_BY_ID = Prepared(_ROWS.where(_c.key_id == sa.bindparam("key_id")))
_NEWEST = Prepared(
    sa.select(_c.key_id)
    .where(_c.context == sa.bindparam("context"), _c.wrapper == sa.bindparam("wrapper"))
    .order_by(_c.created_at.desc())
    .limit(1)
)
_INSERT = Prepared(Upsert(table, ["key_id"]))


class KeyRing:
    """What a master key has wrapped is kept for good, and what a handler has, for a while."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.calls = HandlerCalls(keys.cache_seconds)
        #: Queues a write that may as well be lost.
        self.write_later: Callable[[Callable[[Transaction], object]], object] = lambda _: None
        #: Whether some threads are in the clear, as while `deerflow encrypt` is at work.
        self.is_mixed = False
        self._masters = {master.name: master for master in map(MasterKey, keys.master)}
        self._tenants: dict[int, _Cached] = {}
        #: By context: the key to write with, and until when that is known to be the newest.
        self._current: dict[str, tuple[int, float]] = {}
        #: By context: a key that is not stored yet, as its id and its secret.
        self._drafts: dict[str, tuple[int, bytes]] = {}
        #: By a thread's key and its epoch.
        self._data_keys: dict[tuple[int, int], DataKey] = {}

    def load(self, transaction: Transaction, name: str) -> None:
        """Refuse keys that do not open the database `name`.

        A process that has them all can go on when they are rewrapped by a key that it lacks.
        """
        primary = next(iter(self._masters), None)
        for row in transaction.execute(_ROWS.order_by(_c.created_at)).all():
            if row.wrapper in self._masters:
                self._tenants[row.key_id] = self._unwrap(*row, may_wait=True)
                if row.wrapper == primary == self._wrapper_of(row.context):
                    self._current[row.context] = row.key_id, math.inf
            elif row.wrapper != BY_HANDLER or not self.keys.handlers.decrypt_blob:
                raise ConfigError(f"Database {name} {self._lacks(row.wrapper)}")

    def tenant_key(self, transaction: Transaction, key_id: int, *, may_wait: bool) -> TenantKey:
        return self._cached(transaction, key_id, may_wait=may_wait)[0]

    def current_key(
        self, transaction: Transaction, context: Context, *, may_wait: bool
    ) -> TenantKey:
        """Return the key to write with for a tenant. A tenant whose key is lost gets a new one."""
        name = _name_of(context)
        key_id, until = self._current.get(name, (None, 0))
        if key_id is not None and until > time.monotonic():
            return self.tenant_key(transaction, key_id, may_wait=may_wait)
        found, wrapper = None, self._wrapper_of(name)
        for (key_id,) in transaction.fetch(_NEWEST, {"context": name, "wrapper": wrapper}):
            with suppress(KeyUnavailableError):
                found = self._cached(transaction, key_id, may_wait=may_wait)
        key, until = found or self._add_key(transaction, name, may_wait=may_wait)
        transaction.on_commit(lambda: self._current.update({name: (key.key_id, until)}))
        return key

    def cached_data_key(self, thread_key: int, epoch: int) -> DataKey | None:
        return self._data_keys.get((thread_key, epoch))

    def cache_data_key(self, thread_key: int, epoch: int, key: DataKey) -> None:
        if len(self._data_keys) >= _MAX_DATA_KEYS:
            self._data_keys = {}
        self._data_keys[thread_key, epoch] = key

    def contexts(self, transaction: Transaction) -> list[str]:
        return list(transaction.execute(sa.select(_c.context).distinct()).scalars())

    def wrappers(self, transaction: Transaction) -> list[str]:
        """Return the names of the master keys, and of the handler, that the database needs."""
        return sorted(transaction.execute(sa.select(_c.wrapper).distinct()).scalars())

    def rotate(self, transaction: Transaction, name: str, *, may_wait: bool) -> int:
        """Wrap a tenant's keys anew, and add one for what is made from now on. Returns how many.

        The new one is of no use to whoever has an old master key and an old backup.
        """
        rows = transaction.execute(_ROWS.where(_c.context == name)).all()
        wrapper = self._wrapper_of(name)
        for row in rows:
            secret, _ = self._secret(*row, may_wait=may_wait)
            wrapped = self._wrap(row.key_id, name, wrapper, secret, may_wait=may_wait)
            this = sa.update(table).filter_by(key_id=row.key_id)
            transaction.execute(this.values(wrapper=wrapper, wrapped=wrapped))
        self._add_key(transaction, name, may_wait=may_wait)
        return len(rows)

    def _cached(self, transaction: Transaction, key_id: int, *, may_wait: bool) -> _Cached:
        cached = self._tenants.get(key_id)
        if cached is None or cached[1] < time.monotonic():
            self._tenants.pop(key_id, None)
            if not (rows := transaction.fetch(_BY_ID, {"key_id": key_id})):
                raise DamagedDataError("an encrypted value names a key that is not stored")
            cached = self._tenants[key_id] = self._unwrap(*rows[0], may_wait=may_wait)
        return cached

    def _add_key(self, transaction: Transaction, name: str, *, may_wait: bool) -> _Cached:
        key_id, secret = self._drafts.setdefault(name, (secrets.randbits(63), new_secret()))
        wrapper = self._wrapper_of(name)
        wrapped = self._wrap(key_id, name, wrapper, secret, may_wait=may_wait)
        cached = self._unwrap(key_id, name, wrapper, wrapped, may_wait=may_wait)
        self._tenants[key_id] = cached
        row = {"key_id": key_id, "context": name, "wrapper": wrapper, "wrapped": wrapped}
        transaction.run(_INSERT, row | {"created_at": now()})
        transaction.on_commit(lambda: self._drafts.pop(name, None))
        return cached

    def _wrapper_of(self, name: str) -> str:
        """Beside handlers, a master key takes only what no user's request has made."""
        handlers = self.keys.handlers
        is_nobodys = name == "{}" and handlers.context is not None
        if self._masters and (is_nobodys or not handlers.encrypt_blob):
            return next(iter(self._masters))
        return BY_HANDLER

    def _wrap(
        self, key_id: int, name: str, wrapper: str, secret: bytes, *, may_wait: bool
    ) -> bytes:
        if wrapper != BY_HANDLER:
            return self._masters[wrapper].wrap(secret, f"{key_id} {name}".encode())
        encrypt = self.keys.handlers.encrypt_blob
        assert encrypt
        wrapped: bytes = self.calls.ask(
            encrypt, json.loads(name), _WHAT, secret, may_wait=may_wait
        ).value
        if secret in wrapped:
            raise KeyUnavailableError("The project's handler encrypt.blob has encrypted nothing")
        if self._secret(key_id, name, wrapper, wrapped, may_wait=may_wait)[0] != secret:
            raise KeyUnavailableError("The project's decrypt.blob does not undo its encrypt.blob")
        return wrapped

    def _unwrap(self, *row: Any, may_wait: bool) -> _Cached:
        secret, until = self._secret(*row, may_wait=may_wait)
        if len(secret) != SECRET_BYTES:
            raise KeyUnavailableError("The project's handler decrypt.blob has returned no key")
        return TenantKey(row[0], json.loads(row[1]), secret), until

    def _secret(
        self, key_id: int, name: str, wrapper: str, wrapped: bytes, *, may_wait: bool
    ) -> tuple[bytes, float]:
        """Return a stored key's secret, and until when it may be used without asking."""
        if wrapper in self._masters:
            return self._masters[wrapper].unwrap(wrapped, f"{key_id} {name}".encode()), math.inf
        if wrapper != BY_HANDLER or not (decrypt := self.keys.handlers.decrypt_blob):
            raise KeyUnavailableError(f"This {self._lacks(wrapper)}")
        answer = self.calls.ask(decrypt, json.loads(name), _WHAT, wrapped, may_wait=may_wait)
        if replacement := answer.replacement:
            answer.replacement = None
            unchanged = sa.update(table).filter_by(key_id=key_id, wrapped=wrapped)
            self.write_later(lambda t: t.execute(unchanged.values(wrapped=replacement)))
        return answer.value, answer.renew_at

    def _lacks(self, wrapper: str) -> str:
        if wrapper == BY_HANDLER:
            return (
                "is encrypted by the blob handlers of a project's `encryption`, and there are none"
            )
        if not self._masters:
            return (
                "is encrypted with a master key too. Set LANGGRAPH_AES_KEY or encryption.key_file."
            )
        return (
            f"is encrypted with the key named {wrapper}, and the key that was given is wrong: it "
            f"is named {' or '.join(self._masters)}. If you are changing keys, give the other "
            "one in LANGGRAPH_AES_FALLBACK_KEYS or encryption.old_keys."
        )


def _name_of(context: Context) -> str:
    name = json.dumps(context, sort_keys=True, separators=(",", ":")) if context else "{}"
    if len(name) > _MAX_CONTEXT_BYTES:
        raise TooLargeError(f"The encryption context is longer than {_MAX_CONTEXT_BYTES:,} bytes")
    return name
