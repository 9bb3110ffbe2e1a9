"""The gaps between one run's tokens: on a quiet server, beside a heavy reader, and in a crowd."""

import asyncio
import gc
import itertools
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import orjson
import uvloop

from benchmarks.client import Chunks, Client, Http, joined, token_arrivals
from benchmarks.conversation import Conversation
from benchmarks.errors import expect
from benchmarks.lab import Lab
from benchmarks.scenarios.cold import PAGE, long_threads
from benchmarks.timing import Figures, percentile

_PAUSE_SECONDS = 0.005
_CROWD_PAUSE_SECONDS = 0.5
_CROWD_TOKENS = 500
_HISTORY_ROWS = 50
_POLLED_THREADS = 3


async def on_server(lab: Lab, name: str, graph: str) -> Figures:
    settings = lab.settings
    # At the default limit most of the crowd, and the run that is timed, would wait their turn.
    limit = str(settings.streams + 1)
    async with lab.serve(name, DEERFLOW_SERVER_MAX_CONCURRENT_RUNS=limit) as http:
        talks = await long_threads(lab, http, graph, PAGE)

        async def gap(count: int = settings.gap_tokens) -> float:
            """Timed from another process, which the load's own client cannot hold up."""
            return await lab.elsewhere(partial(_p99_gap, http.server.url, count))

        async with lab.alone(http):
            await gap(20)  # warm-up
            figures = {"quiet_ms": await gap()}
            async with _polling(http, talks):
                figures["polled_ms"] = await gap()
            async with _crowd(http, settings.streams):
                figures["crowded_ms"] = await gap()
            http.server.kill()  # the crowd's runs would go on for minutes
    return figures


def _p99_gap(url: str, count: int) -> float:
    async def listen() -> list[float]:
        async with aclosing(Client(lambda: url)) as http:
            return await http.tokens(await http.open("tokens", "paced"), count, _PAUSE_SECONDS)

    gc.freeze()
    return percentile([b - a for a, b in itertools.pairwise(uvloop.run(listen()))], 0.99)


@asynccontextmanager
async def _polling(http: Http, talks: list[Conversation]) -> AsyncIterator[None]:
    """Ask for search and history without a pause. Answers repeat, so each is checked once."""
    searches: set[bytes] = set()
    histories: set[bytes] = set()
    done = asyncio.Event()

    async def ask(path: str, body: object) -> bytes:
        chunks: Chunks = []
        await http.receive("POST", path, body, chunks)
        return joined(chunks)

    async def poll() -> None:
        for talk in itertools.cycle(talks[:_POLLED_THREADS]):
            searches.add(await ask("/threads/search", {"metadata": {"seed": talk.seed}}))
            histories.add(await ask(f"/threads/{talk.thread_id}/history", {"limit": _HISTORY_ROWS}))
            if done.is_set():
                return

    async with asyncio.TaskGroup() as group:
        group.create_task(poll())
        yield
        done.set()
    for found in map(orjson.loads, searches):
        for talk, thread in zip(reversed(talks), found, strict=True):
            expect(thread["thread_id"] == talk.thread_id, "wrong threads in a search")
            talk.check(thread["values"])
    for states in map(orjson.loads, histories):
        talks[0].check_history(states, _HISTORY_ROWS)  # the threads are copies of this one


@asynccontextmanager
async def _crowd(http: Http, count: int) -> AsyncIterator[None]:
    """Keep `count` runs streaming slowly, each to a connection of its own."""
    streams = [(await http.open("tokens", f"crowd{i}"), Chunks()) for i in range(count)]
    async with asyncio.TaskGroup() as group:
        tasks = []
        for talk, chunks in streams:
            receive = http.receive_tokens(talk, _CROWD_TOKENS, _CROWD_PAUSE_SECONDS, chunks)
            tasks.append(group.create_task(receive))
            await asyncio.sleep(0.005)  # so that their tokens do not all fall due together
        for (talk, chunks), task in zip(streams, tasks, strict=True):
            while not token_arrivals(talk, chunks) and not task.done():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        yield
        expect(all(task.cancel() for task in tasks), "a stream of the crowd ended early")
    for talk, chunks in streams:
        token_arrivals(talk, chunks)
