"""Storing each model call as it ends, and reading the sums."""

import asyncio
import secrets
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
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_keys import ThreadKey, lock_existing_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.usage import ByModel, Counts, ModelCall, Spender
from deerflow.runtime.periodic import repeating
from deerflow.runtime.usage.meter import Meter, current_meter
from deerflow.runtime.usage.pricing import Prices

logger = structlog.get_logger(__name__)

_RETRY_SECONDS = 1


class Ledger:
    """Keeps each call until it is stored.

    A call has been paid for even if its run is rolled back, or has lost its thread. So one that
    no journal stores gets a transaction of its own.
    """

    def __init__(self, database: Database, prices: Prices) -> None:
        self.database, self.prices = database, prices
        #: Is shown each call once, on any thread.
        self.on_call: Callable[[ModelCall], None] = lambda _: None
        self._unstored: dict[int, ModelCall] = {}

    def add(self, call: ModelCall) -> None:
        self._unstored[call.call_id] = call
        self.on_call(call)

    def unstored(self, spender: Spender) -> list[ModelCall]:
        return [call for call in self._unstored.copy().values() if call.spender is spender]

    def store(self, call: ModelCall, transaction: Transaction, thread: ThreadKey | None) -> None:
        usage.store_call(transaction, thread, call)
        transaction.on_commit(partial(self._unstored.pop, call.call_id, None))

    def submit(self, call: ModelCall) -> "Future[None]":
        """Store the call in a transaction of its own."""
        thread_id = call.spender.thread_id
        write = self.database.submit(
            lambda t: self.store(call, t, lock_existing_thread(t, thread_id))
        )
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
            for write in account.close():
                with suppress(DatabaseUnavailableError):
                    await settled(write)

    @asynccontextmanager
    async def retrying(self) -> AsyncIterator[None]:
        async with repeating(self._catch_up, _RETRY_SECONDS):
            yield
        with suppress(DatabaseUnavailableError):
            await self._catch_up()
        if self._unstored:
            logger.error("usage of model calls is lost", calls=len(self._unstored))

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
        for call in self._unstored.copy().values():
            if call.call_id in self._unstored:
                await settled(self.submit(call))

    def _check(self, call: ModelCall, write: "Future[None]") -> None:
        if (error := write.exception()) and not isinstance(error, DatabaseUnavailableError):
            self._unstored.pop(call.call_id, None)
            logger.error("usage of a model call is lost", cause=describe(error))


class Account:
    """The calls of one attempt, or of one edit."""

    def __init__(self, ledger: Ledger, spender: Spender, journal: Journal | None = None) -> None:
        """With `journal`, a call is stored with the run's next write, and so before its ending."""
        self._ledger, self._spender, self._journal = ledger, spender, journal
        self.meter = Meter(self._record)

    def close(self) -> "list[Future[None]]":
        """Store what the journal has not, and from now on each call that outlasts its run."""
        self._journal = None
        return [*map(self._ledger.submit, self._ledger.unstored(self._spender))]

    def _record(self, began: datetime, model: str, counts: Counts) -> None:
        price = self._ledger.prices.quote(model)
        call = ModelCall(self._spender, began, secrets.randbits(63), model, counts, price)
        self._ledger.add(call)
        if journal := self._journal:
            journal.add_step(partial(self._ledger.store, call))
        else:
            self._ledger.submit(call)
