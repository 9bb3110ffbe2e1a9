"""Waiting out a lost database or a full disk."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog

from deerflow.errors import DatabaseUnavailableError

T = TypeVar("T")
logger = structlog.get_logger(__name__)

_LONGEST_PAUSE_SECONDS = 2


async def until_stored(write: Callable[[], Awaitable[T]]) -> T:
    """Repeat `write` for as long as the database is away."""
    pause = 0.0
    while True:
        try:
            return await write()
        except DatabaseUnavailableError as error:
            if not pause:
                logger.warning("write will be tried again", cause=str(error))
            pause = min(2 * pause or 0.1, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)
