"""The same turns on two servers in turn, of which one has a key, and the sizes that they reach."""

from collections.abc import Iterator
from functools import partial

from benchmarks.client import Http
from benchmarks.lab import Lab
from benchmarks.timing import Figures, interleaved, streamed_turn

_KEY = "a key for the benchmark, no more"


async def on_server(lab: Lab, name: str, graph: str | None) -> Figures:
    """Take the turns of one long thread of `graph` or, without one, first turns of many."""
    async with lab.serve(name) as clear, lab.serve(name, LANGGRAPH_AES_KEY=_KEY) as encrypted:
        servers, settings = {"clear": clear, "encrypted": encrypted}, lab.settings
        turns, pairs = {}, settings.turns // 3 if graph else settings.turns
        for kind, http in servers.items():
            turns[f"{kind}_ms"] = partial(_first_turn, http, iter(range(2 * pairs)))
            if graph:
                async with lab.shared():
                    talk = await http.open(graph, "long")
                await lab.fill(http, talk, settings.turns - pairs)
                turns[f"{kind}_ms"] = partial(streamed_turn, http, talk)
        async with lab.alone(clear, encrypted):
            figures = await interleaved(pairs, **turns)
        for kind, http in servers.items():
            figures[f"{kind}_bytes"] = await lab.stored_bytes(http)
    return figures


async def _first_turn(http: Http, numbers: Iterator[int]) -> float:
    return await streamed_turn(http, await http.open("chat", f"new{next(numbers)}"))
