"""The one HTTP client for every server. While the clock runs it only collects bytes."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
import orjson

from benchmarks.conversation import Conversation, Turn
from benchmarks.errors import WrongAnswerError, expect
from benchmarks.project import corpus
from benchmarks.servers import Server
from benchmarks.timing import Answer, ms_since

#: The pieces of a body, each with the milliseconds from the request to its arrival.
Chunks = list[tuple[float, bytes]]


class Client:
    def __init__(self, url: Callable[[], str]) -> None:
        self._url = url
        self._session = aiohttp.ClientSession(
            # Idle connections expire before a server's usual 5 s, so none is reused as it closes.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=300),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
            read_bufsize=2**22,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def receive(self, method: str, path: str, body: Any, chunks: Chunks) -> float:
        """Put the answer in `chunks`, and return the milliseconds until its end."""
        data, url = None if body is None else orjson.dumps(body), self._url() + path
        start = time.perf_counter()
        async with self._session.request(method, url, data=data) as response:
            if not response.ok:
                detail = (await response.text())[:300]
                raise WrongAnswerError(f"{method} {path}: {response.status} {detail}")
            async for chunk in response.content.iter_any():
                chunks.append((ms_since(start), chunk))
        return ms_since(start)

    async def call(self, method: str, path: str, body: Any = None) -> tuple[Any, float]:
        chunks: Chunks = []
        elapsed = await self.receive(method, path, body, chunks)
        return orjson.loads(joined(chunks)), elapsed

    async def open(self, graph: str, seed: str) -> Conversation:
        talk = Conversation(graph, seed)
        body = {"thread_id": talk.thread_id, "metadata": {"seed": seed}}
        await self.call("POST", "/threads", body)
        return talk

    async def copy(self, talk: Conversation) -> Conversation:
        thread, _ = await self.call("POST", f"/threads/{talk.thread_id}/copy")
        return talk.copied_to(thread["thread_id"])

    async def wait(self, turn: Turn) -> Answer:
        chunks: Chunks = []
        path = f"/threads/{turn.talk.thread_id}/runs/wait"
        elapsed = await self.receive("POST", path, _run(turn.talk, turn.prompt), chunks)
        return Answer(elapsed, lambda: turn.check_values(orjson.loads(joined(chunks))))

    async def stream(self, turn: Turn) -> Answer:
        chunks: Chunks = []
        path = f"/threads/{turn.talk.thread_id}/runs/stream"
        body = _run(turn.talk, turn.prompt) | {"stream_mode": ["updates"]}
        elapsed = await self.receive("POST", path, body, chunks)
        updates = (data for _, data in _events(chunks, "updates"))
        return Answer(elapsed, lambda: turn.check_updates(updates))

    async def tokens(self, talk: Conversation, count: int, pause: float = 0) -> list[float]:
        chunks: Chunks = []
        await self.receive_tokens(talk, count, pause, chunks)
        arrivals = token_arrivals(talk, chunks)
        expect(len(arrivals) == count, f"{len(arrivals)} tokens instead of {count}")
        return arrivals

    async def receive_tokens(
        self, talk: Conversation, count: int, pause: float, chunks: Chunks
    ) -> None:
        body = _run(talk, talk.seed, count=count, pause=pause) | {"stream_mode": ["messages-tuple"]}
        await self.receive("POST", f"/threads/{talk.thread_id}/runs/stream", body, chunks)

    async def state(self, talk: Conversation) -> float:
        state, elapsed = await self.call("GET", f"/threads/{talk.thread_id}/state")
        talk.check(state["values"])
        return elapsed

    async def history(self, talk: Conversation, limit: int) -> float:
        path = f"/threads/{talk.thread_id}/history"
        states, elapsed = await self.call("POST", path, {"limit": limit})
        talk.check_history(states, limit)
        return elapsed


class Http(Client):
    """The client of a server whose process is at hand. It follows the server through restarts."""

    def __init__(self, server: Server) -> None:
        super().__init__(lambda: server.url)
        self.server = server

    def cpu_ms(self) -> float:
        return self.server.cpu_ms()


def joined(chunks: Chunks) -> bytes:
    return b"".join(chunk for _, chunk in chunks)


def token_arrivals(talk: Conversation, chunks: Chunks) -> list[float]:
    """Check the tokens so far, and return when each arrived."""
    tokens = [(at, data[0]["content"]) for at, data in _events(chunks, "messages")]
    texts = [text for _, text in tokens if text]
    expect(texts == corpus.token_texts(talk.seed, len(texts)), "wrong tokens")
    return [at for at, text in tokens if text]


def _run(talk: Conversation, prompt: str, **more: float) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}]
    return {"assistant_id": talk.graph, "input": {"messages": messages, **more}}


def _events(chunks: Chunks, wanted: str) -> Iterator[tuple[float, Any]]:
    """Yield the server-sent events of one name, each with the arrival of its last byte."""
    name, rest, data = "", b"", list[bytes]()
    for arrival, chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"event:"):
                name = line[6:].strip().decode()
            elif line.startswith(b"data:"):
                data.append(line[5:])
            elif not line.strip():
                if name == "error":
                    raise WrongAnswerError(f"The run failed: {b''.join(data)[:300]!r}")
                if name == wanted:
                    yield arrival, orjson.loads(b"\n".join(data))
                name, data = "", []
