"""Timed loops, and what can be timed: a server over HTTP, or the graphs in process."""

import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from benchmarks.conversation import Conversation, Turn

Figures = dict[str, float]
Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Answer:
    """How long an answer took. It is parsed and checked only once the clock has stopped."""

    ms: float
    check: Callable[[], None]

    def checked_ms(self) -> float:
        self.check()
        return self.ms


class Target(Protocol):
    async def open(self, graph: str, seed: str) -> Conversation: ...

    async def wait(self, turn: Turn) -> Answer: ...

    async def stream(self, turn: Turn) -> Answer: ...

    async def tokens(self, talk: Conversation, count: int) -> list[float]:
        """Return the milliseconds from the request to each token, all of them checked."""

    def cpu_ms(self) -> float: ...


Workload = Callable[[Target], Awaitable[Samples]]


def ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1000


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


async def burst(action: Callable[[], Awaitable[float]], count: int, seconds: float) -> list[float]:
    """Warm up once, and time up to `count` more. A first that outlasts `seconds` is the sample."""
    deadline = time.monotonic() + seconds
    times = [await action()]
    while len(times) <= count and time.monotonic() < deadline:
        times.append(await action())
    return times[1:] or times


async def interleaved(count: int, **actions: Callable[[], Awaitable[float]]) -> Figures:
    """Return each action's median. They take turns, so that the machine's drift cancels."""
    rounds = [{name: await action() for name, action in actions.items()} for _ in range(count)]
    return {name: statistics.median(times[name] for times in rounds) for name in actions}


async def streamed_turn(target: Target, talk: Conversation) -> float:
    return (await target.stream(talk.next_turn())).checked_ms()
