"""When the server's process collects garbage. Every stream waits meanwhile."""

import asyncio
import gc
import sys
import time

from deerflow.persistence.values.space import SpaceCache

_GARBAGE_BYTES = 32 * 2**20
#: Full collections for the sake of large values take at most this share of the time.
_SHARE = 0.05
#: Young objects are looked at in small steps. Old ones seldom are: most belong to the cache.
_YOUNG, _OLD, _NEVER = 4000, 60, 2**30
_GROWTH = 1.25


def tune_collector(cache: SpaceCache) -> None:
    """Call this on the event loop, once the server has started."""
    # What the imports made never becomes garbage, so the collector need not look at it.
    gc.collect()
    gc.freeze()
    gc.callbacks.append(_ByGrowth())
    cache.on_garbage = _BySize().add


class _ByGrowth:
    """Allows a full collection only if the heap has grown since the last one.

    Python would go by how many objects have become old. The tokens of every long reply do, but they
    are freed with their reply, and need no collection.
    """

    def __init__(self) -> None:
        self("stop", {"generation": 2})

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and info["generation"] == 2:
            self._limit = _GROWTH * sys.getallocatedblocks()
            gc.set_threshold(_YOUNG, 0, _NEVER)
        elif phase == "stop" and gc.get_count()[2] > _OLD:
            has_grown = sys.getallocatedblocks() >= self._limit
            gc.set_threshold(_YOUNG, 0, _OLD if has_grown else _NEVER)


class _BySize:
    """Python counts objects, so it would let a few huge strings pile up for hundreds of runs.

    They are not freed at once, since LangGraph's loop refers both to itself and to the state.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bytes = 0
        self._not_before = 0.0

    def add(self, size: int) -> None:
        self._bytes += size
        if self._is_due() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._collect)

    def _is_due(self) -> bool:
        return self._bytes >= _GARBAGE_BYTES and time.monotonic() >= self._not_before

    def _collect(self) -> None:
        if self._is_due():
            start = time.monotonic()
            gc.collect()
            self._bytes, self._not_before = 0, start + (time.monotonic() - start) / _SHARE
