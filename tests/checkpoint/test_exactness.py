"""Random runs on untidy state: what is stored is what `InMemorySaver` stores, by type and `repr`.

VALUES_SEQUENCES sets how many sequences are played, and VALUES_SEED which.
"""

import asyncio
import os
import random
import uuid
from contextlib import suppress
from functools import partial

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from support.in_process import Gateway, without_logs
from support.twin_graphs import delta, plain
from support.untidy_state import Player, TryAgainError

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver

SEQUENCES = int(os.environ.get("VALUES_SEQUENCES", "20"))
SEED = int(os.environ.get("VALUES_SEED", "1"))
#: This many threads take their runs in turn, between restarts.
AT_ONCE = 20

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")


def config(thread):
    return {"configurable": {"thread_id": thread}}


def stored(saver, thread):
    """Each checkpoint's values and writes, without the ids that differ from run to run."""
    return sorted(
        (
            saved.config["configurable"]["checkpoint_ns"].partition(":")[0],
            saved.metadata["step"],
            repr(sorted(saved.checkpoint["channel_values"].items())),
            sorted(repr(write[1:]) for write in saved.pending_writes),
        )
        for saved in saver.list(config(thread))
    )


class InProcess:
    """The graph on a saver, as a library's user runs it."""

    def __init__(self, saver):
        self.player, self.saver = Player(), saver
        self.graph = self.player.graph()

    async def run(self, thread, given, durability):
        graph = self.graph.copy({"checkpointer": self.saver})
        with suppress(TryAgainError):
            await graph.ainvoke(given, config(thread), durability=durability)
            return True
        return False

    async def history(self, thread):
        graph = self.graph.copy({"checkpointer": self.saver})
        return [jsonio.dumps(s.values) async for s in graph.aget_state_history(config(thread))]


class Library(InProcess):
    def __init__(self, file):
        self.url = f"sqlite:///{file}"
        super().__init__(SqlSaver.from_conn_string(self.url))

    async def run(self, thread, given, durability):
        """With `async`, LangGraph holds a checkpoint back until the one before is on disk."""
        return await super().run(thread, given, "sync" if durability == "async" else durability)

    async def restart(self):
        self.saver.close()
        self.saver = SqlSaver.from_conn_string(self.url)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.saver.close()


class Server(Gateway):
    def __init__(self, file, mode="full", field=plain):
        self.player, self.url = Player(), f"sqlite:///{file}"
        super().__init__(file, mode, {"graph": self.player.graph(field)})

    async def run(self, thread, given, durability):
        request = {"assistant_id": "graph", "input": given, "durability": durability}
        result = await self.json(
            f"/threads/{thread}/runs/wait", request | {"if_not_exists": "create"}
        )
        error = (result or {}).get("__error__")
        assert not error or error["error"] == "TryAgainError", error
        return not error

    async def history(self, thread):
        states = await self.json(f"/threads/{thread}/history", {"limit": 1000})
        return [jsonio.dumps(state["values"]) for state in states]


async def play(subject, numbers):
    reference = InProcess(InMemorySaver())
    threads = {str(uuid.UUID(int=n)): random.Random(f"{SEED}:{n}") for n in numbers}
    restarts = random.Random(f"{SEED}:{numbers}")
    for _ in range(3):
        if restarts.random() < 0.25:
            await subject.restart()
        for thread, rng in threads.items():
            given = {"seeds": [rng.randrange(10**9) for _ in range(rng.randint(1, 3))]}
            durability = rng.choice(["async", "async", "sync", "exit"])
            while True:
                has_ended = await reference.run(thread, given, durability)
                assert await subject.run(thread, given, durability) == has_ended, thread
                assert_same(*(x.player.seen.pop(thread, []) for x in (subject, reference)), thread)
                if has_ended:
                    break
                given = None
    histories = {thread: normal(await reference.history(thread)) for thread in threads}
    for thread in threads:
        assert_same(normal(await subject.history(thread)), histories[thread], thread)
    await subject.restart()
    with SqlSaver.from_conn_string(subject.url) as saver:
        for thread in threads:
            if getattr(subject, "mode", None) == "delta":  # it takes the graph to read these
                assert_same(normal(await subject.history(thread)), histories[thread], thread)
            else:
                assert_same(stored(saver, thread), stored(reference.saver, thread), thread)


def assert_same(found, expected, thread):
    """The states are long, so it shows only where they part."""
    if found != expected:
        found, expected = str(found), str(expected)
        at = next(
            (n for n, pair in enumerate(zip(found, expected, strict=False)) if len({*pair}) > 1), 0
        )
        near = slice(max(at - 200, 0), at + 100)
        pytest.fail(f"Thread {thread} has\n{found[near]}\nin place of\n{expected[near]}")


def normal(states):
    return [jsonio.dumps(jsonio.loads(state)) for state in states]


SUBJECTS = {
    "server": Server,
    "server in delta mode": partial(Server, mode="delta", field=delta),
    "library": Library,
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_state_is_what_the_in_memory_saver_has(name, tmp_path):
    first = [*SUBJECTS].index(name) * SEQUENCES

    async def search():
        for start in range(first, first + SEQUENCES, AT_ONCE):
            async with SUBJECTS[name](tmp_path / "threads.db") as subject:
                await play(subject, range(start, min(start + AT_ONCE, first + SEQUENCES)))
            for file in tmp_path.iterdir():
                file.unlink()

    with without_logs():
        asyncio.run(search())
