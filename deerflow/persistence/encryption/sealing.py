"""Encrypting and decrypting the columns of content, within one transaction."""

import base64
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import ormsgpack
import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import DamagedDataError, KeyUnavailableError
from deerflow.persistence.encryption.ciphers import HIDDEN, PLAIN, Cipher, Column
from deerflow.persistence.encryption.handlers import Answer
from deerflow.persistence.encryption.keys import Context, ContextSource
from deerflow.persistence.encryption.primitives import DataKey, TenantKey, key_id_in, new_secret
from deerflow.persistence.encryption.ring import KeyRing
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import data_keys
from deerflow.persistence.transaction import Transaction

#: The keys of metadata that the server sets, which no JSON handler gets.
_SERVER_KEYS = frozenset({"graph_id", "assistant_id", "thread_id", "run_id", "cron_id"})
#: What a JSON handler is told that it encrypts.
_MODELS = {"df_threads": "thread", "df_assistant_versions": "assistant", "df_crons": "cron"}
#: Begins each text. AES-SIV takes no empty one, and another format would begin otherwise.
_FORMAT = b"\x01"

_WRAPPED = Prepared(
    sa.select(data_keys.c.wrapped).where(data_keys.c.thread_key == sa.bindparam("thread"))
)
_INSERT = Prepared(sa.insert(data_keys))


class TransactionKeys:
    """The keys as one transaction uses them. One that it has got stays valid until it ends."""

    def __init__(
        self,
        ring: KeyRing,
        transaction: Transaction,
        context: ContextSource | None,
        *,
        may_wait: bool,
    ) -> None:
        self.ring, self.may_wait = ring, may_wait
        self._transaction, self._context = transaction, context
        self._threads: dict[int, Cipher] = {}

    def thread(self, thread_key: int, thread_id: str, epoch: int | None) -> Cipher:
        if (cipher := self._threads.get(thread_key)) is None:
            key = self._data_key(thread_key, thread_id, epoch)
            cipher = self._threads[thread_key] = _OfThread(self, key, thread_key) if key else PLAIN
        return cipher

    def shared(self, context: Context | None = None) -> Cipher:
        return _Shared(self, context)

    def add_data_key(self, thread_key: int, thread_id: str, epoch: int) -> None:
        tenant, secret = self.writing_key(None), new_secret()
        wrapped = tenant.encrypt(secret, _place(data_keys.c.wrapped, [thread_id]))
        self._transaction.run(_INSERT, {"thread_key": thread_key, "wrapped": wrapped})
        self.ring.cache_data_key(thread_key, epoch, key := DataKey(tenant, secret))
        self._threads[thread_key] = _OfThread(self, key, thread_key)

    def remove_data_key(self, thread_key: int) -> None:
        self._transaction.execute(sa.delete(data_keys).filter_by(thread_key=thread_key))
        self._threads[thread_key] = PLAIN

    def writing_key(self, context: Context | None) -> TenantKey:
        """By default it is that of the tenant for whom the transaction was begun."""
        if context is None:
            source = self._context or {}
            context = source(self._transaction) if callable(source) else source
        return self.ring.current_key(self._transaction, context, may_wait=self.may_wait)

    def reading_key(self, key_id: int) -> TenantKey:
        return self.ring.tenant_key(self._transaction, key_id, may_wait=self.may_wait)

    def _data_key(self, thread_key: int, thread_id: str, epoch: int | None) -> DataKey | None:
        if epoch is not None and (key := self.ring.cached_data_key(thread_key, epoch)):
            self.reading_key(key.key_id)  # which may have been withdrawn
            return key
        for (wrapped,) in self._transaction.fetch(_WRAPPED, {"thread": thread_key}):
            tenant = self.reading_key(key_id_in(wrapped))
            key = DataKey(tenant, tenant.decrypt(wrapped, _place(data_keys.c.wrapped, [thread_id])))
            if epoch is not None:
                self.ring.cache_data_key(thread_key, epoch, key)
            return key
        if self.ring.is_mixed:
            return None
        raise DamagedDataError("its data key is missing")


class _Sealing(Cipher):
    """A value is bound to its column and its row. Text and JSON are stored as base64."""

    def __init__(self, keys: TransactionKeys) -> None:
        self._keys = keys

    @abstractmethod
    def _key(self, data: bytes | None) -> TenantKey | DataKey:
        """Return the key that has encrypted `data` or, without that, the one to write with."""

    def seal(self, column: Column, value: Any, *place: Any) -> Any:
        if value is None:
            return None
        key, at = self._key(None), _place(column, place)
        if type(value) is bytes:
            return key.encrypt(_FORMAT + value, at)
        if "metadata" in column.info:
            return self._seal_with_metadata(key, column, value, at)
        return _as_text(key, value, at)

    def open(self, column: Column, stored: Any, *place: Any) -> Any:
        if stored is None:
            return None
        at = _place(column, place)
        if type(stored) is bytes:
            return self._key(stored).decrypt(stored, at)[1:]
        if "metadata" in column.info:
            return self._open_with_metadata(column, stored, at)
        return self._from_text(stored, at)[1]

    def seal_row(self, table: sa.Table, row: Mapping[str, Any]) -> dict[str, Any]:
        return self._each(self.seal, table, row)

    def open_row(self, table: sa.Table, row: Mapping[str, Any]) -> dict[str, Any]:
        return self._each(self.open, table, row)

    def context_of(self, stored: Any = None) -> Context:
        data = None if stored is None else _bytes_in(stored)
        return self._key(data).context

    def _each(self, change: Any, table: sa.Table, row: Mapping[str, Any]) -> dict[str, Any]:
        changed = dict(row)
        for column in table.info["content"]:
            if row.get(column.name) is not None:
                place = map(row.__getitem__, table.info["place"])
                changed[column.name] = change(column, row[column.name], *place)
        return changed

    def _from_text(self, stored: Any, at: bytes) -> tuple[TenantKey | DataKey, Any]:
        key = self._key(data := _bytes_in(stored))
        return key, jsonio.loads(key.decrypt(data, at)[1:])

    def _seal_with_metadata(
        self, key: TenantKey | DataKey, column: Column, document: dict[str, Any], at: bytes
    ) -> dict[str, Any]:
        """The whole is encrypted. Beside it stands a copy of the metadata that is no secret."""
        keys, metadata = self._keys.ring.keys, _metadata_in(column, document)
        handled: dict[str, Any] = {}
        given = {name: value for name, value in metadata.items() if name not in _SERVER_KEYS}
        if given and keys.handlers.encrypt_json:
            returned = self._ask(keys.handlers.encrypt_json, key, column, given).value
            handled = {name: value for name, value in returned.items() if value != given[name]}
        visible = {
            name: HIDDEN
            if name in handled or _has_key({name: value}, keys.metadata_keys)
            else value
            for name, value in metadata.items()
        }
        whole = [_with_metadata(column, document, handled), [*handled]]
        return {"visible": visible, "sealed": _as_text(key, whole, at)}

    def _open_with_metadata(self, column: Column, stored: Any, at: bytes) -> Any:
        key, (document, names) = self._from_text(stored, at)
        if not names:
            return document
        if not (decrypt := self._keys.ring.keys.handlers.decrypt_json):
            raise KeyUnavailableError(
                "This is encrypted by the JSON handlers of a project's `encryption`, and there "
                "are none"
            )
        handled = {name: _metadata_in(column, document)[name] for name in names}
        answer = self._ask(decrypt, key, column, handled)
        if answer.replacement:
            whole = [_with_metadata(column, document, answer.replacement), names]
            new = stored | {"sealed": _as_text(key, whole, at)}
            unchanged = sa.update(column.table).where(column == stored, *self._row_filter(column))
            self._keys.ring.write_later(lambda t: t.execute(unchanged.values({column: new})))
        return _with_metadata(column, document, jsonio.loads(jsonio.dumps(answer.value)))

    def _ask(self, handler: Any, key: TenantKey | DataKey, column: Column, given: Any) -> Answer:
        what, keys = (_MODELS[column.table.name], "metadata"), self._keys
        return keys.ring.calls.ask(handler, key.context, what, given, may_wait=keys.may_wait)

    def _row_filter(self, column: Column) -> list[sa.ColumnElement[bool]]:
        return []


class _OfThread(_Sealing):
    def __init__(self, keys: TransactionKeys, key: DataKey, thread_key: int) -> None:
        self._keys, self._data_key, self._thread_key = keys, key, thread_key

    def name_of(self, digest: bytes) -> bytes:
        return self._data_key.name_of(digest)

    def _key(self, data: bytes | None) -> DataKey:
        return self._data_key

    def _row_filter(self, column: Column) -> list[sa.ColumnElement[bool]]:
        return [column.table.c.thread_key == self._thread_key]


class _Shared(_Sealing):
    def __init__(self, keys: TransactionKeys, context: Context | None) -> None:
        self._keys, self._context = keys, context

    def _key(self, data: bytes | None) -> TenantKey:
        if data is None:
            return self._keys.writing_key(self._context)
        return self._keys.reading_key(key_id_in(data))


def _place(column: Column, place: Any) -> bytes:
    return ormsgpack.packb([column.info["label"], *place])


def _as_text(key: TenantKey | DataKey, value: Any, at: bytes) -> str:
    return base64.b64encode(key.encrypt(_FORMAT + jsonio.dumps(value), at)).decode()


def _bytes_in(stored: Any) -> bytes:
    try:
        text = stored["sealed"] if isinstance(stored, dict) else stored
        return text if type(text) is bytes else base64.b64decode(text)
    except (KeyError, TypeError, ValueError):
        raise DamagedDataError("a value that should be encrypted is not") from None


def _metadata_in(column: Column, document: dict[str, Any]) -> dict[str, Any]:
    return document.get(path, {}) if (path := column.info["metadata"]) else document


def _with_metadata(column: Column, document: dict[str, Any], changes: dict[str, Any]) -> Any:
    if not changes:
        return document
    metadata = _metadata_in(column, document) | changes
    return document | {path: metadata} if (path := column.info["metadata"]) else metadata


def _has_key(value: Any, names: frozenset[str]) -> bool:
    if isinstance(value, dict):
        return any(key in names or _has_key(item, names) for key, item in value.items())
    return isinstance(value, list) and any(_has_key(item, names) for item in value)
