"""What a turn costs in bytes, CPU and memory, for each shape of state and with many images."""

import base64
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.client import Chunks, Http, joined
from benchmarks.conversation import Conversation
from benchmarks.errors import expect
from benchmarks.lab import Lab
from benchmarks.project import corpus
from benchmarks.results import OURS
from benchmarks.servers import Deerflow
from benchmarks.timing import Figures

_IMAGE_CHARACTERS = 1_000_000


class Shape(ABC):
    """The turns of one thread, and what it must hold after them."""

    graph: str
    #: The text that the turns have added.
    text_bytes = 0

    @abstractmethod
    def next_input(self, turn: int) -> dict[str, Any]: ...

    @abstractmethod
    def check(self, values: dict[str, Any]) -> None: ...


class Chat(Shape):
    def __init__(self, graph: str) -> None:
        self.graph, self._talk = graph, Conversation(graph, "shape")

    def next_input(self, turn: int) -> dict[str, Any]:
        prompt = self._talk.next_turn().prompt
        self.text_bytes += len(prompt) + len(self._talk.messages[-1][1])
        if self.graph == "model_history":
            return {"prompt": prompt}
        return {"messages": [{"role": "user", "content": prompt}]}

    def check(self, values: dict[str, Any]) -> None:
        self._talk.check(values.get("chat", values))


class String(Shape):
    graph, _body = "string", ""

    def next_input(self, turn: int) -> dict[str, Any]:
        self._body += corpus.passage(turn)
        self.text_bytes = len(self._body)
        return {"turn": turn}

    def check(self, values: dict[str, Any]) -> None:
        expect(values["body"] == self._body, "wrong string")


class Files(Shape):
    graph = "files"

    def __init__(self, count: int, size: int, *, as_lines: bool = False) -> None:
        self._count, self._size, self._as_lines = count, size, as_lines
        self._texts: dict[str, str] = {}

    def next_input(self, turn: int) -> dict[str, Any]:
        path = f"src/module_{turn % self._count}.py"
        old = self._texts.get(path, "")
        new = corpus.small_edit(old, turn) if old else corpus.source_file(path, self._size)
        self._texts[path] = new
        self.text_bytes += len(new) - len(old)
        return {"turn": turn, "path": path, "size": self._size, "as_lines": self._as_lines}

    def check(self, values: dict[str, Any]) -> None:
        expected = {k: v.split("\n") if self._as_lines else v for k, v in self._texts.items()}
        expect({k: v["content"] for k, v in values["files"].items()} == expected, "wrong files")


SHAPES: dict[str, Callable[[], Shape]] = {
    "chat": partial(Chat, "chat"),
    "string": String,
    "subgraph": partial(Chat, "subgraph"),
    "model_subgraph": partial(Chat, "model_subgraph"),
    "dataclass_subgraph": partial(Chat, "dataclass_subgraph"),
    "model_history": partial(Chat, "model_history"),
    "files": partial(Files, 8, 100_000),
    "large_file": partial(Files, 1, 3_000_000),
    "lines": partial(Files, 1, 300_000, as_lines=True),
}


async def of_state(lab: Lab, name: str) -> Figures:
    shape, figures, turn = SHAPES[name](), Figures(), 0
    async with lab.serve(OURS, DEERFLOW_PROJECT="shapes.json") as http:
        server = http.server
        assert isinstance(server, Deerflow)
        async with lab.shared():
            thread = (await http.open(shape.graph, name)).thread_id
        empty = server.used_bytes()
        for mark in lab.settings.shape_turns:
            timed = min(lab.settings.shape_window, mark // 2)
            inputs = [shape.next_input(each) for each in range(turn, mark)]
            turn = mark
            for given in inputs[:-timed]:
                async with lab.shared():
                    await _turn(http, thread, shape.graph, given)
            sizes, cpu = [server.used_bytes()], server.cpu_ms()
            async with lab.alone(http):
                for given in inputs[-timed:]:
                    await _turn(http, thread, shape.graph, given)
                    sizes.append(server.used_bytes())
            figures |= {
                f"cpu_{mark}_ms": (server.cpu_ms() - cpu) / timed,
                f"peak_{mark}_mb": server.peak_mb(),
                f"text_{mark}_bytes": shape.text_bytes,
                f"stored_{mark}_bytes": sizes[-1] - empty,
                f"turn_{mark}_kb": (sizes[-1] - sizes[0]) / timed / 1000,
            }
        async with lab.shared():
            shape.check((await http.call("GET", f"/threads/{thread}/state"))[0]["values"])
    return figures


async def of_images(lab: Lab) -> Figures:
    figures, sent, timed = Figures(), 0, lab.settings.shape_window
    async with lab.serve(OURS, DEERFLOW_PROJECT="shapes.json") as http:
        async with lab.shared():
            thread = (await http.open("chat", "images")).thread_id
        say, server = partial(_turn, http, thread, "chat"), http.server
        idle = server.resident_mb()
        for megabytes in lab.settings.image_megabytes:
            for seed in range(sent, sent := megabytes):
                async with lab.shared():
                    await say({"messages": [{"role": "user", "content": [_image(seed)]}]})
            async with lab.alone(http):
                cpu, memory = server.cpu_ms(), server.resident_mb()
                for _ in range(timed):
                    await say({"messages": [{"role": "user", "content": "Go on."}]})
                figures |= {
                    f"cpu_{megabytes}_ms": (server.cpu_ms() - cpu) / timed,
                    f"grown_{megabytes}_mb": server.resident_mb() - idle,
                    f"drift_{megabytes}_mb": server.resident_mb() - memory,
                }
    return figures


def _image(seed: int) -> dict[str, Any]:
    data = base64.b64encode(random.Random(seed).randbytes(_IMAGE_CHARACTERS * 3 // 4)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


async def _turn(http: Http, thread: str, graph: str, given: dict[str, Any]) -> None:
    """The stream carries no state, whose JSON would cost what the state's size does."""
    chunks: Chunks = []
    body = {"assistant_id": graph, "input": given, "stream_mode": ["custom"]}
    await http.receive("POST", f"/threads/{thread}/runs/stream", body, chunks)
    expect(b"event: error" not in (events := joined(chunks)), f"The run failed: {events[-300:]!r}")
