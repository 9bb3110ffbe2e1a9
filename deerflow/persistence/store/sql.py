"""LangGraph's `BaseStore` on SQLite and Postgres."""

from collections.abc import Iterable
from functools import partial

import structlog
from langgraph.store.base import BaseStore, Op, Result, TTLConfig

from deerflow.persistence.database import Database
from deerflow.persistence.store import rows
from deerflow.persistence.store.batch import Batch
from deerflow.persistence.store.vectors import SemanticIndex

logger = structlog.get_logger(__name__)


class SqlStore(BaseStore):
    """The writes of a batch are one transaction, and on disk when it returns."""

    supports_ttl = True

    def __init__(
        self,
        database: Database,
        *,
        index: SemanticIndex | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        self.ttl_config = ttl
        self._database = database
        self._index = index
        self._has_warned = False

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        batch = self._prepare(ops)
        if self._index and (batch.texts or batch.queries):
            batch.use_vectors(self._index.embed(batch.texts, batch.queries))
        if batch.reads:
            self._database.read(batch.read)
        if batch.writes:
            self._database.write(batch.write)
        return batch.results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        batch = self._prepare(ops)
        if self._index and (batch.texts or batch.queries):
            batch.use_vectors(await self._index.aembed(batch.texts, batch.queries))
        if batch.reads:
            await self._database.aread(batch.read)
        if batch.writes:
            await self._database.awrite(batch.write)
        return batch.results

    async def sweep_ttl(self) -> None:
        """Delete the items whose time is up, a few at a time, so that other writes go between."""
        while addresses := await self._database.aread(rows.expired):
            await self._database.awrite(partial(rows.sweep, addresses=addresses))

    def _prepare(self, ops: Iterable[Op]) -> Batch:
        batch = Batch(ops, self._index)
        # Libraries pass a query whether or not the store has an index, so it cannot be refused.
        if batch.queries and not (self._index or self._has_warned):
            self._has_warned = True
            logger.warning("store searches ignore `query`, since `store.index` is not set")
        return batch
