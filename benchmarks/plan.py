"""Which scenario runs on which server, and in what order."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from benchmarks import floor
from benchmarks.lab import Lab
from benchmarks.results import BARE, FLOOR, MODES, OURS, OURS_DELTA, OURS_POSTGRES, PEERS, Results
from benchmarks.scenarios import cold, gaps, growth, long, search, short
from benchmarks.timing import Figures, Target

SCENARIOS = ("short", "long", "size", "cold", "gaps", "search", "growth")
_LONG_GRAPHS = ("coder", "chat", "chat_delta")
_GROWTH_GRAPHS = ("subgraph", "agent", "chat_delta", "chat")  # the slowest first
#: Its checkpoints do not hold its messages, so the bare server cannot run it.
_STORED_AS_WRITES = "chat_delta"


@dataclass(frozen=True)
class Job:
    scenario: str
    server: str
    variant: str
    measure: Callable[[], Awaitable[Figures]]

    @property
    def key(self) -> str:
        return "/".join(filter(None, (self.scenario, self.server, self.variant)))

    @property
    def goes_first(self) -> bool:
        """Whether it is timed nearly throughout, so that sharing the machine would gain nothing."""
        return self.scenario == "short" or (self.scenario == "long" and self.server not in PEERS)


def all_jobs(lab: Lab) -> Iterator[Job]:
    settings = lab.settings

    def on_floor(workload: Callable[[Target], Awaitable[Figures]]) -> Awaitable[Figures]:
        return lab.elsewhere(partial(floor.measure, workload))

    yield Job("short", FLOOR, "", partial(on_floor, partial(short.measure, settings)))
    for name in (BARE, OURS, OURS_POSTGRES, *PEERS):
        yield Job("short", name, "", partial(short.on_server, lab, name))
    for graph in _LONG_GRAPHS:
        yield Job("long", FLOOR, graph, partial(on_floor, partial(long.on_floor, settings, graph)))
        if graph != _STORED_AS_WRITES:
            yield Job("long", BARE, graph, partial(long.on_bare, lab, graph))
        for name in (OURS, *([OURS_DELTA] if graph == "chat_delta" else []), *PEERS):
            yield Job("long", name, graph, partial(long.on_server, lab, name, graph))
    for name in (OURS, *PEERS):
        for turns in settings.sized_turns:
            yield Job("size", name, str(turns), partial(long.size_at, lab, name, turns))
    for name, (_, graph) in MODES.items():
        yield Job("cold", name, "", partial(cold.on_server, lab, name, graph))
        yield Job("gaps", name, "", partial(gaps.on_server, lab, name, graph))
        yield Job("search", name, "", partial(search.on_server, lab, name))
    for graph in _GROWTH_GRAPHS:
        for name in MODES if graph == _STORED_AS_WRITES else (BARE, *MODES):
            yield Job("growth", name, graph, partial(growth.on_server, lab, name, graph))


async def run_jobs(lab: Lab, jobs: list[Job], results: Results, save: Callable[[], None]) -> None:
    async def run(job: Job) -> None:
        # `langgraph dev` idles for most of each turn, so its jobs need no core of their own.
        slot: AbstractAsyncContextManager[None]
        slot = nullcontext() if job.server == "langgraph-dev" else lab.cores
        async with slot:
            try:
                results.figures[job.key] = await job.measure()
            except Exception as error:  # noqa: BLE001 - it voids this job's figures, and no others
                results.errors[job.key] = _describe(error)
        results.seconds = time.monotonic() - lab.started
        outcome = results.errors.get(job.key, "done")
        print(f"{results.seconds:4.0f} s  {job.key}: {outcome}", file=sys.stderr)
        save()

    lab.started = time.monotonic()
    for job in jobs:
        if job.goes_first:
            await run(job)
    await asyncio.gather(*(run(job) for job in jobs if not job.goes_first))


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _describe(error.exceptions[0])
    return f"{type(error).__name__}: {error}"
