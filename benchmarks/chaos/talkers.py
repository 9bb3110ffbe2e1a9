"""Clients that repeat each request until it is acknowledged, and then check their thread."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.errors import SetupError


@dataclass
class Crowd:
    http: aiohttp.ClientSession
    urls: Callable[[], list[str]]
    #: How many turns may begin. The faults raise it, so that each has some left to disturb.
    allowed: int = 0
    begun: int = 0
    tally: Counter[str] = field(default_factory=Counter)


class Talker:
    def __init__(self, crowd: Crowd, name: str, seed: int) -> None:
        self._crowd = crowd
        self._name = name
        self._path = f"/threads/{name}"
        self._random = random.Random(f"{seed} {name}")
        self._routes = random.Random(f"{seed} {name} routes")
        self._expected: list[str] = []
        self._turns = 0

    async def talk(self, turns: int) -> None:
        await self._ask("/threads", {"thread_id": self._name, "if_exists": "do_nothing"})
        for number in range(turns):
            while self._crowd.begun >= self._crowd.allowed:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            self._crowd.begun += 1
            await self._turn(f"{self._name}:{number}")

    async def run_bad_node(self, do: str, expected: str | None) -> None:
        """Run the graph `bad`, whose run must end with the error `expected`."""
        await self._ask("/threads", {"thread_id": self._name, "if_exists": "do_nothing"})
        body = {"assistant_id": "bad", "input": {"do": do}}
        key = {"Idempotency-Key": f"bad:{self._crowd.tally['bad nodes']}"}
        result = json.loads(await self._ask(f"{self._path}/runs/wait", body, key))
        self._crowd.tally["bad nodes"] += 1
        if result.get("__error__", {}).get("error") != expected:
            raise SetupError(f"A node that {do} has ended its run with {result}")

    async def problems(self) -> list[str]:
        """Wait for the thread's runs, and say how it differs from what was acknowledged."""
        while json.loads(await self._ask(self._path))["status"] == "busy":  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        found = _texts(json.loads(await self._ask(f"{self._path}/state"))["values"])
        runs = json.loads(await self._ask(f"{self._path}/runs?limit=1000"))
        statuses = Counter(run["status"] for run in runs)
        problems = []
        if found != self._expected:
            lost = [*Counter(self._expected) - Counter(found)]
            extra = [*Counter(found) - Counter(self._expected)]
            problems.append(f"{self._name}: lost {lost}, extra {extra}, or out of order")
        if statuses != {"success": min(self._turns, 1000)}:
            problems.append(f"{self._name}: {self._turns} turns made the runs {dict(statuses)}")
        return problems

    async def _turn(self, tag: str) -> None:
        route = self._random.choice(["", "/wait", "/stream"])
        # No message id, with which the reducer would hide an input that is applied twice.
        message = {"role": "user", "content": tag}
        pauses = [self._random.uniform(0, 0.3) for _ in range(2)]
        body = {
            "assistant_id": "slow",
            "input": {"messages": [message], "tag": tag, "pauses": pauses},
            "durability": self._random.choice(["sync", "async", "exit"]),
        }
        answer = await self._ask(f"{self._path}/runs{route}", body, {"Idempotency-Key": tag})
        self._expected += [tag, f"{tag}/first", f"{tag}/second"]
        self._turns += 1
        self._crowd.tally["turns"] += 1
        if route == "/wait" and _texts(json.loads(answer)) != self._expected:
            raise SetupError(f"{tag}: the run's result is not the conversation: {answer[-300:]}")
        if self._random.random() < 0.1:
            await self._edit(f"{tag}/edit")

    async def _edit(self, text: str) -> None:
        """An update has no idempotency key, so here an id makes the retry safe."""
        values = {"messages": [{"role": "user", "content": text, "id": text}]}
        await self._ask(f"{self._path}/state", {"values": values, "as_node": "second"})
        self._expected.append(text)
        self._crowd.tally["state updates"] += 1

    async def _ask(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> str:
        crowd, method = self._crowd, "GET" if body is None else "POST"
        while True:
            url = self._routes.choice(crowd.urls()) + path
            with suppress(aiohttp.ClientError, TimeoutError):
                async with crowd.http.request(method, url, json=body, headers=headers) as response:
                    text = await response.text()
                if response.ok:
                    return text
                if response.status == 409 and path.endswith("/state"):  # a run is still going
                    await asyncio.sleep(0.2)
                    continue
                if response.status != 503:
                    raise SetupError(f"{method} {path}: {response.status} {text[:300]}")
            crowd.tally["retries"] += 1
            await asyncio.sleep(0.2)


def _texts(values: dict[str, Any]) -> list[str]:
    return [message["content"] for message in values.get("messages", [])]
