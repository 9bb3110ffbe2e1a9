"""One long thread on a server of its own: its last turns, its reads, its memory and its size."""

from functools import partial

from benchmarks import floor
from benchmarks.client import Http
from benchmarks.conversation import Conversation
from benchmarks.heats import Heat
from benchmarks.lab import Lab
from benchmarks.results import BARE
from benchmarks.settings import Settings
from benchmarks.timing import Figures, Samples, Target, burst, streamed_turn

HISTORY_ROWS = 10


async def on_server(lab: Lab, turns: Heat, reads: Heat, name: str, graph: str) -> Figures:
    settings = lab.settings
    async with lab.serve(name) as http:
        talk, figures = await _take_turns(lab, turns, http, graph)
        figures |= await reads.medians(settings.rounds, partial(_read, settings, http, talk), http)
        figures["peak_mb"] = http.server.peak_mb()
        stored = await lab.stored_bytes(http)
    return figures | {"turns": talk.turns, "text_bytes": talk.text_bytes(), "stored_bytes": stored}


async def on_bare(lab: Lab, turns: Heat, graph: str) -> Figures:
    async with lab.serve(BARE) as http:
        return (await _take_turns(lab, turns, http, graph))[1]


async def on_floor(lab: Lab, turns: Heat, graph: str) -> Figures:
    figures = Figures()
    for mark in _marks(lab.settings, graph):
        measure = partial(floor.measure, partial(_floor_turns, lab.settings, graph, mark))
        figures |= await turns.medians(lab.settings.rounds, partial(lab.elsewhere, measure))
    return figures


async def size_at(lab: Lab, name: str, turns: int) -> Figures:
    """An earlier point of the plot. It takes a new server, as a size counts only after a stop."""
    async with lab.serve(name) as http:
        async with lab.shared():
            talk = await http.open("chat", "long")
        await lab.fill(http, talk, turns, mix=True)
        stored = await lab.stored_bytes(http)
    return {"turns": turns, "text_bytes": talk.text_bytes(), "stored_bytes": stored}


async def _take_turns(lab: Lab, heat: Heat, http: Http, graph: str) -> tuple[Conversation, Figures]:
    settings, figures = lab.settings, Figures()
    async with lab.shared():
        talk = await http.open(graph, "long")
    for mark in _marks(settings, graph):
        await lab.fill(http, talk, mark - _window(settings), mix=True)
        measure = partial(_turns, settings, mark, http, talk)
        figures |= await heat.medians(settings.rounds, measure, http)
    await lab.fill(http, talk, settings.turns, mix=True)
    return talk, figures


async def _floor_turns(settings: Settings, graph: str, mark: int, target: Target) -> Samples:
    talk = await target.open(graph, "long")
    while talk.turns < mark - _window(settings) // 2:
        talk.next_turn()
    return await _turns(settings, mark, target, talk)


async def _turns(settings: Settings, mark: int, target: Target, talk: Conversation) -> Samples:
    turn = partial(streamed_turn, target, talk)
    return {f"turn_{mark}_ms": await burst(turn, settings.long_burst, settings.seconds)}


async def _read(settings: Settings, http: Http, talk: Conversation) -> Samples:
    state, history = partial(http.state, talk), partial(http.history, talk, HISTORY_ROWS)
    return {
        "state_ms": await burst(state, settings.long_burst, settings.seconds),
        "history_ms": await burst(history, settings.long_burst, settings.seconds),
    }


def _window(settings: Settings) -> int:
    """The turns that stand for "turn N" are at most this many, up to N."""
    return settings.rounds * (1 + settings.long_burst)


def _marks(settings: Settings, graph: str) -> list[int]:
    """Only `chat` is plotted."""
    return [*(settings.timed_turns if graph == "chat" else ()), settings.turns]
