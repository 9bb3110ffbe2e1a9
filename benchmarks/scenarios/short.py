"""New threads: a turn, the first token, tokens per second, and many threads at once."""

import asyncio
import statistics
import time

from benchmarks.conversation import Turn
from benchmarks.lab import Lab
from benchmarks.settings import Settings
from benchmarks.timing import Answer, Figures, Target, median, ms_since, percentile, sample


async def on_server(lab: Lab, name: str) -> Figures:
    async with lab.serve(name) as http, lab.alone(http):
        return await measure(lab.settings, http)


async def measure(settings: Settings, target: Target) -> Figures:
    async def turn() -> float:
        talk = await target.open("chat", "short")
        return (await target.wait(talk.next_turn())).checked_ms()

    async def first_token() -> float:
        return (await target.tokens(await target.open("tokens", "first"), 20))[0]

    async def last_token() -> float:
        """Counted from the request, so holding tokens back gains nothing."""
        return (await target.tokens(await target.open("tokens", "rate"), settings.tokens))[-1]

    await sample(turn, 10, 1)  # warm-up
    await first_token()
    turns = await sample(turn, settings.samples, settings.seconds)
    first_token_ms = await median(first_token, settings.samples, settings.seconds)
    last_token_ms = await median(last_token, settings.token_runs, settings.seconds)
    return {
        "turn_ms": statistics.median(turns),
        "turn_p95_ms": percentile(turns, 0.95),
        "first_token_ms": first_token_ms,
        "tokens_per_s": settings.tokens / last_token_ms * 1000,
        **await _many_threads(settings, target),
    }


async def _many_threads(settings: Settings, target: Target) -> Figures:
    talks = [await target.open("chat", f"many{i}") for i in range(settings.threads)]
    scripts = [[talk.next_turn() for _ in range(settings.rounds)] for talk in talks]

    async def converse(script: list[Turn]) -> list[Answer]:
        return [await target.wait(turn) for turn in script]

    cpu, start = target.cpu_ms(), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(converse(script)) for script in scripts]
    elapsed, cpu = ms_since(start), target.cpu_ms() - cpu
    times = [answer.checked_ms() for task in tasks for answer in task.result()]
    return {"runs_per_s": len(times) / elapsed * 1000, "run_cpu_ms": cpu / len(times)}
