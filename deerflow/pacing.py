"""Long work on the event loop that leaves room for other threads' tokens."""

import asyncio
import time

_WORK_SECONDS = 0.004
_REST_SECONDS = 0.001


class Pacer:
    """Has the loop stand idle now and then.

    Yielding is not enough. A token takes several turns of the loop to reach its socket, and the
    thread that stores a step seldom gets the interpreter from a loop that always has more to do.
    """

    def __init__(self) -> None:
        self._rested = time.monotonic()

    async def pause(self) -> None:
        if time.monotonic() - self._rested > _WORK_SECONDS:
            await asyncio.sleep(_REST_SECONDS)
            self._rested = time.monotonic()
