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
Chore = Callable[[], Awaitable[datetime | None]]
#: The chores that a process which only answers may give to the workers.
BellName = Literal["crons", "webhooks", "mail"]


@asynccontextmanager
async def repeating(
    chore: Chore, seconds: float | None, bell: asyncio.Event | None = None
) -> AsyncIterator[None]:
    """Do `chore` at once and then every `seconds`, or sooner if it says so or `bell` is set.

    Without `seconds` it waits for those alone. A failure is logged, and ends nothing.
    """
    task = asyncio.create_task(_repeat(chore, seconds, bell or asyncio.Event()))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def interval(minutes: float | None, default_seconds: float) -> float:
    return minutes * 60 if minutes else default_seconds


async def _repeat(chore: Chore, seconds: float | None, bell: asyncio.Event) -> None:
    name = (chore.func if isinstance(chore, partial) else chore).__qualname__
    while True:
        bell.clear()
        pause = seconds or math.inf
        try:
            if due := await chore():
                pause = min(pause, (due - now()).total_seconds() + 0.001)
        except UnavailableError as error:
            logger.warning("chore has to wait", chore=name, cause=str(error))
        except Exception:
            logger.exception("chore failed", chore=name)
        with suppress(TimeoutError):
            async with asyncio.timeout(pause if pause < math.inf else None):
                await bell.wait()
