"""Long threads that are not in the cache: too many of them in rotation, and after a restart."""

import itertools
from statistics import median

from benchmarks.client import Http
from benchmarks.conversation import Conversation
from benchmarks.errors import expect
from benchmarks.heats import Heat
from benchmarks.lab import Lab
from benchmarks.timing import Figures, Samples, interleaved, streamed_turn

PAGE = 10


async def on_server(lab: Lab, reads: Heat, name: str, graph: str) -> Figures:
    settings = lab.settings
    async with lab.serve(name) as http:
        talks = await long_threads(lab, http, graph, settings.copies)
        async with lab.shared():
            empty = [await http.open(graph, "empty") for _ in talks]
        # The copies were made in this order, so each read is of the one least recently used.
        rotation = iter(talks)

        async def read() -> Samples:
            share = itertools.islice(rotation, len(talks) // settings.rounds)
            return {"rotation_state_ms": [await http.state(talk) for talk in share]}

        figures = await reads.medians(settings.rounds, read, http)
        async with lab.alone(http):
            figures["rotation_turn_ms"] = median([await streamed_turn(http, t) for t in talks])
            figures["rotation_peak_mb"] = http.server.peak_mb()
            figures |= await _select(http, talks, empty)
            return figures | await _restarts(http, talks, settings.restarts)


async def long_threads(lab: Lab, http: Http, graph: str, count: int) -> list[Conversation]:
    """Fill one thread and copy it. Return them all, the oldest first."""
    async with lab.shared():
        talks = [await http.open(graph, "long")]
    await lab.fill(http, talks[0], lab.settings.turns)
    while len(talks) < count:
        async with lab.shared():
            talks.append(await http.copy(talks[-1]))
    return talks


async def _select(http: Http, long: list[Conversation], empty: list[Conversation]) -> Figures:
    """If `select` loads no values, a page of long threads costs what one of empty threads does."""
    # Each page comes twice, once for either kind of thread.
    offsets = itertools.cycle(sorted([*range(0, len(long), PAGE)] * 2))

    async def page(talks: list[Conversation]) -> float:
        offset = next(offsets)
        body = {"metadata": {"seed": talks[0].seed}, "limit": PAGE, "offset": offset}
        body |= {"select": ["thread_id", "status"], "sort_order": "asc"}
        found, elapsed = await http.call("POST", "/threads/search", body)
        wanted = [{"thread_id": t.thread_id, "status": "idle"} for t in talks[offset:][:PAGE]]
        expect(found == wanted, "wrong threads in a search with select")
        return elapsed

    return await interleaved(
        40, select_long_ms=lambda: page(long), select_empty_ms=lambda: page(empty)
    )


async def _restarts(http: Http, talks: list[Conversation], count: int) -> Figures:
    reads, turns = [], []
    for _ in range(count):
        await http.server.stop()
        await http.server.start()
        reads.append(await http.state(talks[0]))
        turns.append(await streamed_turn(http, talks[1]))
    return {"restart_state_ms": median(reads), "restart_turn_ms": median(turns)}
