"""The long-term store's items, a page at a time."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from langgraph.store.base import InvalidNamespaceError, PutOp

from deerflow.errors import ConflictError, DamagedDataError, DeerflowError, UnavailableError
from deerflow.maintenance.changes import write_or_rehearse
from deerflow.moving.records import SourceItem
from deerflow.moving.report import ITEM
from deerflow.moving.target import Target
from deerflow.persistence.columns import now
from deerflow.persistence.store import rows
from deerflow.persistence.store.batch import checked_put
from deerflow.persistence.store.vectors import SemanticIndex, normalized
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.store import semantic_index


@dataclass(slots=True)
class _Copy:
    offered: SourceItem
    row: rows.Row
    expires_at: datetime | None
    #: What has yet to be embedded.
    texts: list[str]
    vectors: list[bytes]
    note: str

    @property
    def address(self) -> rows.Address:
        return self.row.namespace, self.row.key


class ItemMover:
    def __init__(self, target: Target) -> None:
        self._target, self._report = target, target.report
        #: A hash of each address that an item of the source has taken.
        self.seen: set[int] = set()

    @cached_property
    def _index(self) -> SemanticIndex | None:
        return semantic_index(self._target.project) if self._target.project else None

    async def move(self, page: Sequence[SourceItem]) -> None:
        copies, index = [], self._index
        for item in page:
            if item.expires_at and item.expires_at <= now():
                self._report.note(ITEM, item.name, "it had expired, and so was not imported")
                continue
            try:
                copies.append(await self._prepare(item, index))
            except (DeerflowError, InvalidNamespaceError) as error:
                self._report.fail(ITEM, item.name, error)
        database = self._target.database
        present = await database.aread(
            lambda t: [(rows.get(t, c.address), rows.expiry(t, c.address)) for c in copies]
        )
        new = [
            copy for copy, here in zip(copies, present, strict=True) if self._is_new(copy, *here)
        ]
        if index and not self._target.dry_run:
            new = await self._embedded(new, index)

        def write(transaction: Transaction) -> None:
            for copy in sorted(new, key=lambda each: each.address):
                rows.restore(transaction, copy.row, copy.expires_at, copy.vectors)
                if rows.get(transaction, copy.address, even_expired=True) != copy.row:
                    raise DamagedDataError(f"The copy of {copy.offered.name} differs from it")

        await write_or_rehearse(database, write, dry_run=self._target.dry_run)
        for copy in new:
            self._report.count(ITEM, changed=True)
            if copy.note:
                self._report.note(ITEM, copy.offered.name, copy.note)

    async def _prepare(self, item: SourceItem, index: SemanticIndex | None) -> _Copy:
        target, note = self._target, ""
        if not isinstance(item.value, dict):
            raise DamagedDataError("its value is not a JSON object")
        if (namespace := await target.owners.namespace_of(item)) is None:
            namespace = item.namespace
            note = "it keeps Aegra's namespace, which no handler of the project turns into another"
        elif target.owners.policy and not (item.owner or item.is_scoped):
            note = "it has no owner, so a handler that moves namespaces hides it from every user"
        ttl, expires_at = item.ttl_minutes, item.expires_at
        if not item.has_ttl and target.project and (ttl := target.project.store.ttl.default_ttl):
            expires_at = now() + timedelta(minutes=ttl)
            note = "the source does not show when it expires, so `default_ttl` starts now"
        # A source that keeps embeddings has none for an item that was put with `index=False`.
        are_usable = item.vectors is not None and (
            index is None or all(len(vector) == index.dims for vector in item.vectors)
        )
        op = PutOp(namespace, item.key, item.value, False if are_usable else None, ttl or None)
        put, address = checked_put(op, index), rows.address_of(namespace, item.key)
        if hash(address) in self.seen:
            raise ConflictError("another item of the source has taken its place here")
        self.seen.add(hash(address))
        assert put.value is not None
        lifetime = timedelta(minutes=ttl) // timedelta(microseconds=1) if ttl else None
        row = rows.Row(*address, item.created_at, item.updated_at, lifetime, put.value)
        vectors = normalized(item.vectors) if are_usable and item.vectors else []
        return _Copy(item, row, expires_at, put.texts, vectors, note)

    def _is_new(self, copy: _Copy, here: rows.Row | None, expires_at: datetime | None) -> bool:
        if here is None:
            return True
        is_equal = json.loads(here.value) == json.loads(copy.row.value)
        if here.updated_at > copy.row.updated_at:
            if not is_equal:
                self._report.note(ITEM, copy.offered.name, "a newer one is here, and was kept")
        elif not is_equal or here.updated_at < copy.row.updated_at:
            return True
        elif expires_at and copy.offered.expires_at and copy.offered.expires_at > expires_at:
            return True  # a read in the source has refreshed it
        self._report.count(ITEM, changed=False)
        return False

    async def _embedded(self, copies: list[_Copy], index: SemanticIndex) -> list[_Copy]:
        """Return those that have their vectors. A text that the model refuses fails alone."""
        if not (texts := list(dict.fromkeys(text for copy in copies for text in copy.texts))):
            return copies
        try:
            vectors = dict(zip(texts, await index.aembed(texts, []), strict=True))
        except UnavailableError as error:
            if len(copies) > 1:
                return [done for copy in copies for done in await self._embedded([copy], index)]
            self._report.fail(ITEM, copies[0].offered.name, error)
            return []
        for copy in copies:
            copy.vectors += [vectors[text] for text in copy.texts]
        return copies
