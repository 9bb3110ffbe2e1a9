"""Storing each model call as it ends, and reading the sums."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

import structlog

from deerflow.errors import DatabaseUnavailableError, describe
from deerflow.persistence import usage
from deerflow.persistence.database import Database, settled
from deerflow.persistence.thread_keys import ThreadKey, lock_existing_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.usage import ByModel, Counts, ModelCall, Spender
from deerflow.runtime.periodic import repeating
from deerflow.runtime.usage.meter import Meter, current_meter
from deerflow.runtime.usage.pricing import Prices

logger = structlog.get_logger(__name__)

_RETRY_SECONDS = 1


class Ledger:
    """A call is stored in a transaction of its own, and not through the thread's journal.

    It has been paid for even if its run is rolled back, or has lost its thread.
    """

    def __init__(self, database: Database, prices: Prices) -> None:
        self.database, self.prices = database, prices
        #: Is shown each call once, on any thread.
        self.on_call: Callable[[ModelCall], None] = lambda _: None
        #: The calls for which the database was away.
        self._backlog: deque[ModelCall] = deque()

    def submit(self, call: ModelCall) -> "Future[None]":
        write = self.database.submit(partial(_store, call))
        write.add_done_callback(partial(self._check, call))
        return write

    @asynccontextmanager
    async def metering(self, spender: Spender) -> AsyncIterator[None]:
        """Count the model calls of the block, which belongs to no run."""
        account = Account(self, spender)
        token = current_meter.set(account.meter)
        try:
            yield
        finally:
            current_meter.reset(token)
            account.meter.write_off()
            await account.settled()

    @asynccontextmanager
    async def retrying(self) -> AsyncIterator[None]:
        async with repeating(self._catch_up, _RETRY_SECONDS):
            yield
        with suppress(DatabaseUnavailableError):
            await self._catch_up()
        if self._backlog:
            logger.error("usage of model calls is lost", calls=len(self._backlog))

    async def sum_up(self) -> None:
        more = await self.database.aread(usage.has_new_calls)
        while more:
            more = await self.database.awrite(usage.sum_up)
            await asyncio.sleep(0.01)  # on SQLite, other writes get their turn

    async def of_threads(self, thread_ids: Collection[str]) -> dict[str, dict[str, Any]]:
        found = await self.database.aread(lambda t: usage.of_threads(t, thread_ids))
        return {each: self.prices.payload(found.get(each)) for each in thread_ids}

    async def of_runs(self, thread_id: str, run_ids: Collection[str]) -> dict[str, ByModel]:
        """A run that has called no model is left out."""
        return await self.database.aread(lambda t: usage.of_runs(t, thread_id, run_ids))

    async def _catch_up(self) -> None:
        while self._backlog:
            await self.database.awrite(partial(_store, self._backlog[0]))
            self._backlog.popleft()

    def _check(self, call: ModelCall, write: "Future[None]") -> None:
        if isinstance(error := write.exception(), DatabaseUnavailableError):
            self._backlog.append(call)
        elif error:
            logger.error("usage of a model call is lost", cause=describe(error))


class Account:
    """The calls of one attempt, or of one edit."""

    def __init__(self, ledger: Ledger, spender: Spender) -> None:
        self._ledger, self._spender = ledger, spender
        self.meter = Meter(self._record)
        #: By their ids, the calls that are not known to be stored.
        self._unstored: dict[int, tuple[ModelCall, Future[None]]] = {}

    def store_rest(self, transaction: Transaction, thread: ThreadKey) -> None:
        """For the transaction that ends a run, so that whoever hears of that sees all its calls."""
        for call, _ in self._unstored.copy().values():
            usage.store_call(transaction, thread, call)

    async def settled(self) -> None:
        for _, write in self._unstored.copy().values():
            with suppress(DatabaseUnavailableError):
                await settled(write)

    def _record(self, began: datetime, model: str, counts: Counts) -> None:
        call = ModelCall(self._spender, began, secrets.randbits(63), model, counts)
        self._ledger.on_call(call)
        write = self._ledger.submit(call)
        self._unstored[call.call_id] = call, write
        write.add_done_callback(partial(self._forget, call.call_id))

    def _forget(self, call_id: int, write: "Future[None]") -> None:
        if not isinstance(write.exception(), DatabaseUnavailableError):
            del self._unstored[call_id]


def _store(call: ModelCall, transaction: Transaction) -> None:
    usage.store_call(transaction, lock_existing_thread(transaction, call.spender.thread_id), call)
