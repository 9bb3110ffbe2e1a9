"""Assistants and their versions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from deerflow.errors import KeyUnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import (
    Cipher,
    keys_of,
    readable_metadata,
    shared_cipher,
)
from deerflow.persistence.encryption.state import is_from_manifest
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.statements import Prepared, Upsert
from deerflow.persistence.tables import assistant_versions as versions
from deerflow.persistence.tables import assistants, crons
from deerflow.persistence.transaction import Transaction

_CREATE = Upsert(assistants, ["assistant_id"])
_CURRENT = sa.select(assistants, versions.c.definition).join(
    versions,
    sa.and_(
        versions.c.assistant_id == assistants.c.assistant_id,
        versions.c.version == assistants.c.version,
    ),
)
_GET = Prepared(_CURRENT.where(assistants.c.assistant_id == sa.bindparam("id")))


@dataclass(slots=True)
class Definition:
    """What a version of an assistant fixes."""

    graph_id: str
    name: str = "Untitled"
    description: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Assistant:
    assistant_id: str
    version: int
    created_at: datetime
    updated_at: datetime
    definition: Definition


class AssistantStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, assistant_id: str) -> Assistant | None:
        return await self._database.alookup(lambda transaction: _get(transaction, assistant_id))

    async def all(self, scope: MetadataFilter | None = None) -> list[Assistant]:
        """Leave out those whose tenant's key is withdrawn, which must hide no other's."""

        def work(transaction: Transaction) -> list[Assistant]:
            is_encrypted, found = bool(keys_of(transaction)), []
            sieve = scope.sieve(versions.c.definition, is_encrypted) if scope else sa.true()
            for row in transaction.execute(_CURRENT.where(sieve)).all():
                with suppress(KeyUnavailableError):
                    found.append(_assistant(transaction, row))
            return found

        found = await self._database.aread(work)
        return [each for each in found if scope is None or scope.admits(each.definition.metadata)]

    async def get_unreadable(self, assistant_id: str) -> Assistant | None:
        """Return what can be read of an assistant without its key: its metadata, or some of it."""
        for _, version, created_at, updated_at, stored in await self._database.aread(
            lambda transaction: transaction.fetch(_GET, {"id": assistant_id})
        ):
            definition = Definition("", "", None, {}, {}, readable_metadata(stored))
            return Assistant(assistant_id, version, created_at, updated_at, definition)
        return None

    async def create(self, assistant_id: str, definition: Definition) -> tuple[Assistant, bool]:
        """Return the assistant, and whether it is new. One that exists is left as it is."""

        def work(transaction: Transaction) -> tuple[Assistant, bool]:
            at = now()
            row = {"assistant_id": assistant_id, "version": 1, "created_at": at, "updated_at": at}
            if not transaction.execute(_CREATE, row).rowcount and (
                existing := _get(transaction, assistant_id)
            ):
                return existing, False
            _add_version(transaction, assistant_id, 1, definition)
            return Assistant(assistant_id, 1, at, at, definition), True

        return await self._database.awrite(work)

    async def revise(
        self, assistant_id: str, change: Callable[[Definition], Definition]
    ) -> Assistant | None:
        """Make a new latest version from the current one."""

        def work(transaction: Transaction) -> Assistant | None:
            _touch(transaction, assistant_id)  # which locks the row
            if not (current := _get(transaction, assistant_id)):
                return None
            newest = sa.select(sa.func.max(versions.c.version)).filter_by(assistant_id=assistant_id)
            version = transaction.execute(newest).scalar_one() + 1
            _add_version(transaction, assistant_id, version, change(current.definition))
            _touch(transaction, assistant_id, version=version)
            return _get(transaction, assistant_id)

        return await self._database.awrite(work)

    async def redefine(self, assistant: Assistant, definition: Definition) -> None:
        """Replace the assistant's current version, without making a new one."""
        this = {"assistant_id": assistant.assistant_id, "version": assistant.version}

        def work(transaction: Transaction) -> None:
            row = stored_version(
                shared_cipher(transaction), this | {"definition": asdict(definition)}
            )
            transaction.execute(sa.update(versions).filter_by(**this).values(row))

        await self._database.awrite(work)

    async def set_latest(self, assistant_id: str, version: int) -> Assistant | None:
        def work(transaction: Transaction) -> Assistant | None:
            wanted = sa.select(versions).filter_by(assistant_id=assistant_id, version=version)
            if not transaction.execute(wanted).first():
                return None
            _touch(transaction, assistant_id, version=version)
            return _get(transaction, assistant_id)

        return await self._database.awrite(work)

    async def versions(self, assistant_id: str) -> list[Assistant]:
        """Return every version, newest first."""
        return await self._database.aread(lambda transaction: _versions(transaction, assistant_id))

    async def delete(self, assistant_id: str) -> None:
        def work(transaction: Transaction) -> None:
            for table in (assistants, versions, crons):
                transaction.execute(sa.delete(table).filter_by(assistant_id=assistant_id))

        await self._database.awrite(work)


def with_versions(
    transaction: Transaction, assistant_id: str
) -> tuple[Assistant | None, list[Assistant]]:
    return _get(transaction, assistant_id), _versions(transaction, assistant_id)


def restore(transaction: Transaction, current: Assistant, history: Sequence[Assistant]) -> None:
    """Store an assistant with these versions and times, in the place of any with its id."""
    for table in (assistants, versions):
        transaction.execute(sa.delete(table).filter_by(assistant_id=current.assistant_id))
    transaction.execute(
        sa.insert(assistants), {c.name: getattr(current, c.name) for c in assistants.c}
    )
    for each in history:
        _add_version(transaction, each.assistant_id, each.version, each.definition, each.created_at)


def stored_version(cipher: Cipher, row: dict[str, Any]) -> dict[str, Any]:
    is_clear = is_from_manifest(row["version"], row["definition"])
    return row if is_clear else cipher.seal_row(versions, row)


def opened_version(cipher: Cipher, stored: dict[str, Any]) -> dict[str, Any]:
    is_clear = is_from_manifest(stored["version"], stored["definition"])
    return stored if is_clear else cipher.open_row(versions, stored)


def _assistant(transaction: Transaction, row: Sequence[Any]) -> Assistant:
    assistant_id, version, created_at, updated_at, stored = row
    own = {"assistant_id": assistant_id, "version": version, "definition": stored}
    definition = opened_version(shared_cipher(transaction), own)["definition"]
    return Assistant(assistant_id, version, created_at, updated_at, Definition(**definition))


def _get(transaction: Transaction, assistant_id: str) -> Assistant | None:
    rows = transaction.fetch(_GET, {"id": assistant_id})
    return _assistant(transaction, rows[0]) if rows else None


def _versions(transaction: Transaction, assistant_id: str) -> list[Assistant]:
    v = versions.c
    query = (
        sa.select(v.assistant_id, v.version, v.created_at, v.created_at, v.definition)
        .where(v.assistant_id == assistant_id)
        .order_by(v.version.desc())
    )
    return [_assistant(transaction, row) for row in transaction.execute(query).all()]


def _touch(transaction: Transaction, assistant_id: str, **changes: int) -> None:
    update = sa.update(assistants).filter_by(assistant_id=assistant_id)
    transaction.execute(update.values(updated_at=now(), **changes))


def _add_version(
    transaction: Transaction,
    assistant_id: str,
    version: int,
    definition: Definition,
    at: datetime | None = None,
) -> None:
    row = {"assistant_id": assistant_id, "version": version, "created_at": at or now()}
    row["definition"] = asdict(definition)
    transaction.execute(sa.insert(versions), stored_version(shared_cipher(transaction), row))
