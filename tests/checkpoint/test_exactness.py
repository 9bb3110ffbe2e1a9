"""Random runs on untidy state: what is stored is what `InMemorySaver` stores, by type and `repr`.

VALUES_SEQUENCES sets how many sequences are played, and VALUES_SEED which.
"""

import asyncio
import os
import random
import uuid
from contextlib import suppress

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from support.in_process import Gateway, without_logs
from support.untidy_state import Player, TryAgainError

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver

SEQUENCES = int(os.environ.get("VALUES_SEQUENCES", "40"))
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
    def __init__(self, file):
        self.player, self.url = Player(), f"sqlite:///{file}"
        super().__init__(file, "full", {"graph": self.player.graph()})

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
                assert subject.player.seen.pop(thread, []) == reference.player.seen.pop(thread, [])
                if has_ended:
                    break
                given = None
    with SqlSaver.from_conn_string(subject.url) as restarted:
        for thread in threads:
            expected = [jsonio.dumps(jsonio.loads(s)) for s in await reference.history(thread)]
            warm = [jsonio.dumps(jsonio.loads(state)) for state in await subject.history(thread)]
            assert warm == expected, thread
            assert stored(restarted, thread) == stored(reference.saver, thread), thread


@pytest.mark.parametrize("kind", [Server, Library])
def test_every_state_is_what_the_in_memory_saver_has(kind, tmp_path):
    async def search():
        first = 0 if kind is Server else SEQUENCES
        for start in range(first, first + SEQUENCES, AT_ONCE):
            async with kind(tmp_path / "threads.db") as subject:
                await play(subject, range(start, min(start + AT_ONCE, first + SEQUENCES)))
            for file in tmp_path.iterdir():
                file.unlink()

    with without_logs():
        asyncio.run(search())
