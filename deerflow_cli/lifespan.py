"""The lifespan of a project's own application."""

import asyncio
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.lifespan.on import LifespanOn

from deerflow.config.project import Project
from deerflow.errors import ConfigError


class Lifespan:
    """Starts as it is made. Without an application it does nothing."""

    def __init__(self, custom: Starlette | None, project: Project) -> None:
        self._project = project
        self._driver = LifespanOn(
            uvicorn.Config(custom or Starlette(), lifespan="on", log_config=None)
        )
        self._starting = asyncio.create_task(self._driver.startup())
        self._has_ended = False

    @property
    def state(self) -> dict[str, Any]:
        """What the lifespan yields, for `request.state`."""
        return self._driver.state

    async def started(self, unless: asyncio.Future[None] | None = None) -> None:
        awaited = [self._starting, unless] if unless else [self._starting]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if self._driver.should_exit:
            raise ConfigError(f"{self._project.file}: http.app: its lifespan failed, as logged")

    async def end(self) -> None:
        if self._starting.done() and not self._driver.should_exit and not self._has_ended:
            self._has_ended = True
            await self._driver.shutdown()
