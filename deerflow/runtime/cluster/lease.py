"""A process's place among the others. What it holds is its own for as long as that lasts."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

import structlog

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.database import Database
from deerflow.persistence.postgres import Connections
from deerflow.persistence.queue import Queue
from deerflow.persistence.thread_keys import Holder
from deerflow.persistence.transaction import Transaction, driver_errors
from deerflow.runtime.runs.store.holds import Coordinator

logger = structlog.get_logger(__name__)

BEATS_PER_LEASE = 5


class Lease(Coordinator):
    """Renewed by a thread and a connection of its own, which no node or busy pool can hold up."""

    def __init__(self, database: Database, queue: Queue, seconds: float) -> None:
        self.queue = queue
        self._database = database
        self._seconds = seconds
        self._connections = Connections(database.url, 1, prepare=False, stall_seconds=seconds)
        self._stop = threading.Event()
        #: Since when, and until when, the renewals have succeeded without a break.
        self._steady = (0.0, 0.0)
        self._sure_until = 0.0

    @contextmanager
    def kept(self) -> Iterator[None]:
        self._renew()
        thread = threading.Thread(target=self._keep, name="deerflow-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()
            with suppress(DatabaseUnavailableError), driver_errors(self._database.name):
                self._connections.write(lambda t: self.queue.within(t).leave(self.process))
            self._connections.close()

    def hand_over(
        self, transaction: Transaction, thread_id: str, due: datetime | None = None
    ) -> None:
        self.queue.within(transaction).add(thread_id, due)

    def is_alive(self, process: int) -> bool:
        return process == self.process and time.monotonic() < self._sure_until

    def has_left(self, transaction: Transaction, holder: Holder) -> bool:
        if not holder.process:
            return super().has_left(transaction, holder)
        return holder.process not in self.queue.within(transaction).silences()

    async def members(self) -> set[int]:
        """Return the processes that have a lease, having ended those that have run out."""
        silences = await self._database.aread(lambda t: self.queue.within(t).silences())
        # After an outage every lease looks spent, so the others get a full term to come back.
        since, until = self._steady
        is_fair = until - since >= self._seconds > time.monotonic() - until
        if not is_fair or max(silences.values(), default=0) <= self._seconds:
            return set(silences)
        expelled = await self._database.awrite(
            lambda transaction: self.queue.within(transaction).expel_silent(self._seconds)
        )
        for process in expelled:
            logger.warning("process is taken for dead", process=process)
        return silences.keys() - expelled

    def _keep(self) -> None:
        while not self._stop.wait(self._seconds / BEATS_PER_LEASE):
            try:
                self._renew()
            except Exception as error:  # noqa: BLE001 - this thread must outlast any failure
                self._steady = (0.0, 0.0)
                logger.warning("lease is not renewed", cause=str(error))

    def _renew(self) -> None:
        def work(transaction: Transaction) -> int:
            jobs = self.queue.within(transaction)
            jobs.renew(self.process)
            return self.process if self.process in jobs.silences() else jobs.join()

        asked = time.monotonic()
        with driver_errors(self._database.name):
            process = self._connections.write(work)
        if self.process not in (0, process):
            logger.warning("lease had run out", process=self.process, successor=process)
        self.process, at = process, time.monotonic()
        self._sure_until = asked + self._seconds
        since, until = self._steady
        self._steady = (since if until and at - until < self._seconds / 2 else at, at)
