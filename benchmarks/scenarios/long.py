"""One long thread on a server of its own: its last turns, its reads, its memory and its size."""

from functools import partial

from benchmarks.client import Http
from benchmarks.conversation import Conversation
from benchmarks.lab import Lab
from benchmarks.results import BARE
from benchmarks.settings import Settings
from benchmarks.timing import Figures, Target, median, streamed_turn

HISTORY_ROWS = 10


async def on_server(lab: Lab, name: str, graph: str) -> Figures:
    settings = lab.settings
    seconds = settings.seconds / 2
    async with lab.serve(name) as http:
        talk, figures = await _take_turns(lab, http, graph)
        async with lab.alone(http):
            state, history = partial(http.state, talk), partial(http.history, talk, HISTORY_ROWS)
            figures["state_ms"] = await median(state, settings.reads, seconds)
            figures["history_ms"] = await median(history, settings.reads, seconds)
            figures["peak_mb"] = http.server.peak_mb()
        stored = await lab.stored_bytes(http)
    return figures | {"turns": talk.turns, "text_bytes": talk.text_bytes(), "stored_bytes": stored}


async def on_bare(lab: Lab, graph: str) -> Figures:
    async with lab.serve(BARE) as http:
        return (await _take_turns(lab, http, graph))[1]


async def size_at(lab: Lab, name: str, turns: int) -> Figures:
    """An earlier point of the plot. It takes a new server, as a size counts only after a stop."""
    async with lab.serve(name) as http:
        async with lab.shared():
            talk = await http.open("chat", "long")
        await lab.fill(http, talk, turns, mix=True)
        stored = await lab.stored_bytes(http)
    return {"turns": turns, "text_bytes": talk.text_bytes(), "stored_bytes": stored}


async def on_floor(settings: Settings, graph: str, floor: Target) -> Figures:
    talk, figures = await floor.open(graph, "long"), Figures()
    for mark in _marks(settings, graph):
        while talk.turns < mark - settings.window:
            talk.next_turn()
        turn = partial(streamed_turn, floor, talk)
        figures[f"turn_{mark}_ms"] = await median(turn, settings.window, settings.seconds)
    return figures


async def _take_turns(lab: Lab, http: Http, graph: str) -> tuple[Conversation, Figures]:
    settings, figures = lab.settings, Figures()
    async with lab.shared():
        talk = await http.open(graph, "long")
    turn = partial(streamed_turn, http, talk)
    for mark in _marks(settings, graph):
        await lab.fill(http, talk, mark - settings.window, mix=True)
        async with lab.alone(http):
            figures[f"turn_{mark}_ms"] = await median(turn, settings.window, settings.seconds / 2)
    await lab.fill(http, talk, settings.turns, mix=True)
    return talk, figures


def _marks(settings: Settings, graph: str) -> list[int]:
    """Only `chat` is plotted."""
    return [*(settings.timed_turns if graph == "chat" else ()), settings.turns]
