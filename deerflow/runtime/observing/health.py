"""Whether this process should be given work."""

import asyncio
from collections.abc import Awaitable, Callable

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.database import Database
from deerflow.persistence.statistics import touch, try_writing

#: How long a probe or a scrape waits for the database.
PATIENCE_SECONDS = 2


class _Probe:
    """Askers share one attempt, so that they do not pile up behind a database that hangs."""

    def __init__(self, attempt: Callable[[], Awaitable[None]]) -> None:
        self._attempt = attempt
        self._task: asyncio.Task[bool] | None = None

    async def __call__(self) -> bool:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._succeeds())
        task = self._task
        await asyncio.wait([task], timeout=PATIENCE_SECONDS)
        return task.done() and task.result()

    async def _succeeds(self) -> bool:
        try:
            await self._attempt()
        except DatabaseUnavailableError:
            return False
        return True


class Health:
    def __init__(self, database: Database) -> None:
        self.draining = False
        #: While it is set, probes write too. A process that gets no requests would never find
        #: out that there is room again.
        self.write_has_failed = False
        self.database_answers = _Probe(lambda: database.alookup(touch))
        self._database_writes = _Probe(lambda: database.awrite(try_writing))

    async def problem(self) -> str | None:
        """Return why the process is not ready. Anybody may ask, so that names no address."""
        if self.draining:
            return "The server is stopping"
        if not await self.database_answers():
            return "The database does not answer"
        if self.write_has_failed:
            if not await self._database_writes():
                return "The database takes no writes"
            self.write_has_failed = False
        return None
