"""The periodic task that wakes threads. Any number of processes may do it on one database."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import datetime

import sqlalchemy as sa
import structlog

from deerflow.mailbox.delivery import Courier
from deerflow.persistence.columns import now
from deerflow.persistence.tables import thread_keys
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.periodic import repeating

logger = structlog.get_logger(__name__)

_AT_ONCE = 32
_OUTAGE_PAUSE_SECONDS = 1
_DUE = thread_keys.c.mail_due_at
_WITH_MAIL = sa.select(thread_keys.c.thread_id, _DUE).where(_DUE.is_not(None)).order_by(_DUE)


def mailbox_layer(runtime: Runtime) -> AbstractAsyncContextManager[None]:
    """Give this to `open_runtime`. Without it, mail is accepted and wakes nobody."""
    store, loop = runtime.runs.store, asyncio.get_running_loop()
    wakeup = runtime.wakeups["mail"] = asyncio.Event()
    courier = Courier(runtime)
    store.on_end.append(courier.take_back)
    store.on_mail_due = lambda: loop.call_soon_threadsafe(wakeup.set)
    if not runtime.config.server.worker:
        return nullcontext()
    return _Waker(runtime, courier, wakeup).waking()


class _Waker:
    """Each thread gets a task, so that one whose graph is slow to build holds up no other."""

    def __init__(self, runtime: Runtime, courier: Courier, wakeup: asyncio.Event) -> None:
        self._runtime = runtime
        self._courier = courier
        self._bell = wakeup
        self._tasks: dict[str, asyncio.Task[None]] = {}
        #: The threads that had mail at the start. A restart may have mended what held it up.
        self._inherited: list[str] | None = None

    @asynccontextmanager
    async def waking(self) -> AsyncIterator[None]:
        sweep = self._runtime.config.server.sweep_seconds
        try:
            async with repeating(self.wake_due, sweep, self._bell):
                yield
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def wake_due(self) -> datetime | None:
        """Begin with the threads that are due, and return when the next one is."""
        if self._inherited is None:
            self._inherited = [*reversed(await self._with_mail(None))]
        soonest, at = await self._with_mail(_AT_ONCE + 1), now()
        for thread_id, due in soonest.items():
            if due <= at:
                self._begin(thread_id)
        while self._inherited and len(self._tasks) < _AT_ONCE:
            self._begin(self._inherited.pop())
        return min((due for due in soonest.values() if due > at), default=None)

    async def _with_mail(self, limit: int | None) -> dict[str, datetime]:
        query = _WITH_MAIL.limit(limit)
        found = await self._runtime.database.aread(lambda t: t.execute(query).all())
        return {row.thread_id: row.mail_due_at for row in found}

    def _begin(self, thread_id: str) -> None:
        if thread_id not in self._tasks and len(self._tasks) < _AT_ONCE:
            self._tasks[thread_id] = asyncio.create_task(self._wake(thread_id))

    async def _wake(self, thread_id: str) -> None:
        try:
            await self._courier.deliver(thread_id)
        except Exception as error:  # noqa: BLE001 - the thread stays due, and is tried again
            logger.warning("mail has to wait", thread_id=thread_id, cause=error)
            await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)
        finally:
            del self._tasks[thread_id]
            self._bell.set()
