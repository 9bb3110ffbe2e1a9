"""The floor: the same graphs in process, with no checkpointer and no HTTP."""

import gc
import importlib
import json
import sys
import time
from typing import Any

import uvloop
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from benchmarks.conversation import Conversation, Message, Turn
from benchmarks.errors import expect
from benchmarks.project import corpus
from benchmarks.servers import PROJECT
from benchmarks.timing import Answer, Samples, Workload, ms_since


class Floor:
    """Having no checkpointer, it hands a graph the messages so far as part of the input."""

    def __init__(self) -> None:
        sys.path.insert(0, str(PROJECT))
        self._graphs: dict[str, Any] = {}
        self._histories: dict[str, list[BaseMessage]] = {}
        for file in PROJECT.glob("*.json"):
            for name, target in json.loads(file.read_text())["graphs"].items():
                module, attribute = target.removeprefix("./").split(".py:")
                self._graphs[name] = getattr(importlib.import_module(module), attribute)

    async def open(self, graph: str, seed: str) -> Conversation:
        return Conversation(graph, seed)

    async def wait(self, turn: Turn) -> Answer:
        given, start = self._input(turn), time.perf_counter()
        values = await self._graphs[turn.talk.graph].ainvoke(given)
        return Answer(ms_since(start), lambda: turn.check_values(_plain(values)))

    async def stream(self, turn: Turn) -> Answer:
        given, start = self._input(turn), time.perf_counter()
        events = self._graphs[turn.talk.graph].astream(given, stream_mode="updates")
        updates = [update async for update in events]
        plain = ({node: _plain(values) for node, values in u.items()} for u in updates)
        return Answer(ms_since(start), lambda: turn.check_updates(plain))

    async def tokens(self, talk: Conversation, count: int) -> list[float]:
        given = {"count": count, "messages": [{"role": "user", "content": talk.seed}]}
        start = time.perf_counter()
        events = self._graphs[talk.graph].astream(given, stream_mode="messages")
        tokens = [(ms_since(start), chunk.content) async for chunk, _ in events if chunk.content]
        expect([text for _, text in tokens] == corpus.token_texts(talk.seed, count), "wrong tokens")
        return [at for at, _ in tokens]

    def cpu_ms(self) -> float:
        return time.process_time() * 1000

    def _input(self, turn: Turn) -> dict[str, Any]:
        history = self._histories.setdefault(turn.talk.thread_id, [])
        history += (_message(i, turn.talk.messages[i]) for i in range(len(history), turn.start))
        given = {"messages": [*history, {"role": "user", "content": turn.prompt}]}
        return given | ({"files": turn.files_before} if turn.talk.graph == "coder" else {})


def measure(workload: Workload) -> Samples:
    """Run `workload` on the floor, with the event loop and the frozen imports of our server."""

    async def run() -> Samples:
        floor = Floor()
        gc.collect()
        gc.freeze()
        return await workload(floor)

    return uvloop.run(run())


def _message(index: int, message: Message) -> BaseMessage:
    kind, text, arguments = message
    if kind == "human":
        return HumanMessage(text, id=str(index))
    if kind == "tool":
        return ToolMessage(text, id=str(index), tool_call_id=str(index - 1))
    calls = [{"id": str(index), "name": "edit_file", "args": args} for args in arguments]
    return AIMessage(text, id=str(index), tool_calls=calls)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return values | {"messages": [vars(message) for message in values["messages"]]}
