"""A very long thread against a new one, and the size that it reaches."""

from functools import partial

from benchmarks.conversation import Conversation
from benchmarks.lab import Lab
from benchmarks.results import BARE
from benchmarks.settings import Settings
from benchmarks.timing import Figures, Target, interleaved, streamed_turn


async def on_server(lab: Lab, name: str, graph: str) -> Figures:
    settings = lab.settings
    async with lab.serve(name, DEERFLOW_PROJECT="growth.json") as http:
        async with lab.shared():
            talk = await http.open(graph, "long")
        await lab.fill(http, talk, settings.growth_turns - settings.growth_pairs // 2)
        async with lab.alone(http):
            figures = await _against_new(settings, http, talk)
        if name == BARE:
            return figures
        await lab.fill(http, talk, settings.growth_size_turns)
        async with lab.shared():
            await http.state(talk)
        stored = await lab.stored_bytes(http)
    return figures | {"turns": talk.turns, "text_bytes": talk.text_bytes(), "stored_bytes": stored}


async def _against_new(settings: Settings, target: Target, talk: Conversation) -> Figures:
    async def new() -> float:
        return await streamed_turn(target, await target.open(talk.graph, "new"))

    old = partial(streamed_turn, target, talk)
    return await interleaved(settings.growth_pairs, new_ms=new, old_ms=old)
