"""Which scenario runs on which server, and in what order."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from benchmarks.heats import Heat
from benchmarks.lab import Lab
from benchmarks.results import BARE, FLOOR, MODES, OURS, OURS_DELTA, OURS_POSTGRES, PEERS, Results
from benchmarks.scenarios import (
    cold,
    crowd,
    encryption,
    gaps,
    growth,
    long,
    search,
    shapes,
    short,
    sizing,
)
from benchmarks.timing import Figures

SCENARIOS = (
    "short",
    "crowd",
    "sizing",
    "long",
    "size",
    "cold",
    "gaps",
    "search",
    "growth",
    "shapes",
    "encryption",
)
#: Sharing the machine with these would gain nothing.
_TIMED_THROUGHOUT = ("short", "crowd", "sizing")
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
    heats: tuple[Heat, ...] = ()

    @property
    def key(self) -> str:
        return "/".join(filter(None, (self.scenario, self.server, self.variant)))


def all_jobs(lab: Lab) -> Iterator[Job]:
    heat = Heat(lab)
    yield Job("short", FLOOR, "", partial(short.on_floor, lab, heat), (heat,))
    for name in (BARE, OURS, OURS_POSTGRES, *PEERS):
        yield Job("short", name, "", partial(short.on_server, lab, heat, name), (heat,))
    for name in (BARE, OURS, OURS_POSTGRES, "aegra"):
        yield Job("crowd", name, "", partial(crowd.on_server, lab, name))
    yield Job("crowd", OURS_POSTGRES, "remote", partial(crowd.across_processes, lab))
    for name in (OURS, OURS_POSTGRES):
        yield Job("crowd", name, "silent", partial(crowd.silent, lab, name))
    yield Job("sizing", OURS_POSTGRES, "served", partial(sizing.served_turns, lab))
    yield Job("sizing", OURS_POSTGRES, "load", partial(sizing.without_graphs, lab))
    reads = {graph: Heat(lab) for graph in _LONG_GRAPHS}
    for graph in _LONG_GRAPHS:
        heat = Heat(lab)
        yield Job("long", FLOOR, graph, partial(long.on_floor, lab, heat, graph), (heat,))
        if graph != _STORED_AS_WRITES:
            yield Job("long", BARE, graph, partial(long.on_bare, lab, heat, graph), (heat,))
        for name in (OURS, *([OURS_DELTA] if graph == "chat_delta" else []), *PEERS):
            both = heat, reads[graph]
            yield Job("long", name, graph, partial(long.on_server, lab, *both, name, graph), both)
    for name in (OURS, *PEERS):
        for turns in lab.settings.sized_turns:
            yield Job("size", name, str(turns), partial(long.size_at, lab, name, turns))
    for name, (_, graph) in MODES.items():
        heat = reads[graph]
        yield Job("cold", name, "", partial(cold.on_server, lab, heat, name, graph), (heat,))
        yield Job("gaps", name, "", partial(gaps.on_server, lab, name, graph))
        yield Job("search", name, "", partial(search.on_server, lab, name))
    for graph in _GROWTH_GRAPHS:
        for name in MODES if graph == _STORED_AS_WRITES else (BARE, *MODES):
            yield Job("growth", name, graph, partial(growth.on_server, lab, name, graph))
    for shape in shapes.SHAPES:
        yield Job("shapes", OURS, shape, partial(shapes.of_state, lab, shape))
    yield Job("shapes", OURS, "images", partial(shapes.of_images, lab))
    for name in (OURS, OURS_POSTGRES):
        for thread in (None, "chat", "coder"):
            measure = partial(encryption.on_server, lab, name, thread)
            yield Job("encryption", name, thread or "new", measure)


async def run_jobs(lab: Lab, jobs: list[Job], results: Results, save: Callable[[], None]) -> None:
    async def run(job: Job) -> None:
        # `langgraph dev` idles for most of each turn, and the jobs of a heat wait for each other.
        slot: AbstractAsyncContextManager[None]
        waits = job.heats or job.server == "langgraph-dev" or job.scenario in _TIMED_THROUGHOUT
        slot = nullcontext() if waits else lab.cores
        async with slot:
            try:
                results.figures[job.key] = await job.measure()
            except Exception as error:  # noqa: BLE001 - it voids this job's figures, and no others
                results.errors[job.key] = _describe(error)
        for heat in job.heats:
            heat.leave()
        results.seconds = time.monotonic() - lab.started
        outcome = results.errors.get(job.key, "done")
        print(f"{results.seconds:4.0f} s  {job.key}: {outcome}", file=sys.stderr)
        save()

    lab.started = time.monotonic()
    for job in jobs:
        for heat in job.heats:
            heat.join()
    for scenario in _TIMED_THROUGHOUT:
        await asyncio.gather(*(run(job) for job in jobs if job.scenario == scenario))
    await asyncio.gather(*(run(job) for job in jobs if job.scenario not in _TIMED_THROUGHOUT))


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _describe(error.exceptions[0])
    return f"{type(error).__name__}: {error}"
