"""Work that goes on in the background for as long as the server runs."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Literal

import structlog

from deerflow.errors import UnavailableError
from deerflow.persistence.columns import now

logger = structlog.get_logger(__name__)

#: It may return when it has more to do.
PeriodicTask = Callable[[], Awaitable[datetime | None]]
#: The periodic tasks that a process which only answers may give to the workers.
WakeupName = Literal["crons", "webhooks", "mail"]


@asynccontextmanager
async def repeating(
    task: PeriodicTask, seconds: float | None, wakeup: asyncio.Event | None = None
) -> AsyncIterator[None]:
    """Do `task` at once and then every `seconds`, or sooner if it says so or `wakeup` is set.

    Without `seconds` it waits for those alone. A failure is logged, and ends nothing.
    """
    running = asyncio.create_task(_repeat(task, seconds, wakeup or asyncio.Event()))
    try:
        yield
    finally:
        running.cancel()
        await asyncio.wait([running])


def interval(minutes: float | None, default_seconds: float) -> float:
    return minutes * 60 if minutes else default_seconds


async def _repeat(task: PeriodicTask, seconds: float | None, wakeup: asyncio.Event) -> None:
    name = (task.func if isinstance(task, partial) else task).__qualname__
    while True:
        wakeup.clear()
        pause = seconds or math.inf
        try:
            if due := await task():
                pause = min(pause, (due - now()).total_seconds() + 0.001)
        except UnavailableError as error:
            logger.warning("periodic task has to wait", task=name, cause=str(error))
        except Exception:
            logger.exception("periodic task failed", task=name)
        with suppress(TimeoutError):
            async with asyncio.timeout(pause if pause < math.inf else None):
                await wakeup.wait()
