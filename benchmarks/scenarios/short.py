"""New threads: a turn, the first token, tokens per second, and many threads at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks import floor
from benchmarks.client import Http
from benchmarks.conversation import Turn
from benchmarks.heats import Heat
from benchmarks.lab import Lab
from benchmarks.settings import Settings
from benchmarks.timing import Answer, Figures, Samples, Target, Workload, burst, ms_since


async def on_server(lab: Lab, heat: Heat, name: str) -> Figures:
    async with lab.serve(name) as http:
        return await _measure(lab.settings, heat, lambda workload: workload(http), http)


async def on_floor(lab: Lab, heat: Heat) -> Figures:
    return await _measure(lab.settings, heat, lambda w: lab.elsewhere(partial(floor.measure, w)))


async def _measure(
    settings: Settings, heat: Heat, run: Callable[[Workload], Awaitable[Samples]], *timed: Http
) -> Figures:
    figures = Figures()
    for rounds, workload in [
        (settings.rounds, _first_turns),
        (settings.token_rounds, _many_tokens),
        (settings.thread_rounds, _many_threads),
    ]:
        figures |= await heat.medians(rounds, partial(run, partial(workload, settings)), *timed)
    return figures


async def _first_turns(settings: Settings, target: Target) -> Samples:
    async def turn() -> float:
        talk = await target.open("chat", "short")
        return (await target.wait(talk.next_turn())).checked_ms()

    async def first_token() -> float:
        return (await target.tokens(await target.open("tokens", "first"), 20))[0]

    return {
        "turn_ms": await burst(turn, settings.short_burst, settings.seconds),
        "first_token_ms": await burst(first_token, settings.short_burst, settings.seconds),
    }


async def _many_tokens(settings: Settings, target: Target) -> Samples:
    """Counted from the request, so holding tokens back gains nothing."""
    arrivals = await target.tokens(await target.open("tokens", "rate"), settings.tokens)
    return {"tokens_per_s": [settings.tokens / arrivals[-1] * 1000]}


async def _many_threads(settings: Settings, target: Target) -> Samples:
    talks = [await target.open("chat", f"many{i}") for i in range(settings.threads)]
    scripts = [[talk.next_turn() for _ in range(settings.thread_turns)] for talk in talks]

    async def converse(script: list[Turn]) -> list[Answer]:
        return [await target.wait(turn) for turn in script]

    cpu, start = target.cpu_ms(), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(converse(script)) for script in scripts]
    elapsed, cpu = ms_since(start), target.cpu_ms() - cpu
    times = [answer.checked_ms() for task in tasks for answer in task.result()]
    return {"runs_per_s": [len(times) / elapsed * 1000], "run_cpu_ms": [cpu / len(times)]}
