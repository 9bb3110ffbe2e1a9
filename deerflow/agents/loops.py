"""One event loop for a model's client, on a server whose runs each have their own.

A client keeps its connections open, and each of them belongs to the loop that opened it.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import cache
from typing import TypeVar, cast

from deerflow.config.app_config import get_app_config

T = TypeVar("T")

_starting = threading.Lock()


def on_client_loop(items: AsyncIterator[T]) -> AsyncIterator[T]:
    return _relayed(items) if get_app_config().server.isolated_loops else items


async def _relayed(items: AsyncIterator[T]) -> AsyncIterator[T]:
    here, arrived = asyncio.get_running_loop(), asyncio.Queue[list[T]]()

    async def pump() -> None:
        async with aclosing(cast(AsyncGenerator[T], items)):
            async for item in items:
                here.call_soon_threadsafe(arrived.put_nowait, [item])

    with _starting:
        pumping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(pump(), _client_loop()))
    pumping.add_done_callback(lambda _: arrived.put_nowait([]))
    try:
        while found := await arrived.get():
            yield found[0]
        await pumping
    finally:
        pumping.cancel()


@cache
def _client_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="deerflow-model", daemon=True).start()
    return loop
