"""Servers whose figures are compared take turns, so that the machine's drift hits them alike."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable

from benchmarks.client import Http
from benchmarks.lab import Lab
from benchmarks.timing import Figures, Samples


class Heat:
    """A group of jobs. Each calls `medians` at the same points of its work, or leaves."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._members = 0
        self._arrived = 0
        self._start = asyncio.Event()

    def join(self) -> None:
        self._members += 1

    def leave(self) -> None:
        self._members -= 1
        self._start_if_complete()

    async def medians(
        self, rounds: int, measure: Callable[[], Awaitable[Samples]], *timed: Http
    ) -> Figures:
        """Wait for the other members, and then measure in rounds, alone on the machine."""
        start = self._start
        self._arrived += 1
        self._start_if_complete()
        await start.wait()
        found: Samples = defaultdict(list)
        for _ in range(rounds):
            async with self._lab.alone(*timed):  # first come, first served
                for name, samples in (await measure()).items():
                    found[name] += samples
        return {name: statistics.median(samples) for name, samples in found.items()}

    def _start_if_complete(self) -> None:
        if self._arrived == self._members:
            self._start.set()
            self._arrived, self._start = 0, asyncio.Event()
