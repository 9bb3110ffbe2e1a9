"""Whether this process should be given work."""

import asyncio

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.database import Database
from deerflow.persistence.statistics import touch

#: How long a probe or a scrape waits for the database.
PATIENCE_SECONDS = 2


class Health:
    def __init__(self, database: Database) -> None:
        self.draining = False
        self._database = database
        self._touching: asyncio.Task[bool] | None = None

    async def problem(self) -> str | None:
        """Return why the process is not ready. Anybody may ask, so that names no address."""
        if self.draining:
            return "The server is stopping"
        return None if await self.database_answers() else "The database does not answer"

    async def database_answers(self) -> bool:
        # Probes share one query, so that they do not pile up behind a database that hangs.
        if self._touching is None or self._touching.done():
            self._touching = asyncio.create_task(self._touch())
        touching = self._touching
        await asyncio.wait([touching], timeout=PATIENCE_SECONDS)
        return touching.done() and touching.result()

    async def _touch(self) -> bool:
        try:
            await self._database.alookup(touch)
        except DatabaseUnavailableError:
            return False
        return True
