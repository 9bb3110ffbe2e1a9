"""The record of checks, and the requests that the scenarios share."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from benchmarks.errors import SetupError
from benchmarks.servers import Server

ACTIVE = ("pending", "running")
HANG_SECONDS = 30


async def until(condition: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.2)
    return True


def turn(tag: str) -> list[str]:
    """The messages that one run of the `slow` graph leaves."""
    return [tag, f"{tag}/first", f"{tag}/second"]


def request(tag: str, pauses: tuple[float, float] = (0, 0), **extra: Any) -> dict[str, Any]:
    # No message id: add_messages would use one to hide an input applied twice.
    messages = [{"role": "user", "content": tag}]
    run_input = {"messages": messages, "tag": tag, "pauses": pauses}
    return {"assistant_id": "slow", "input": run_input, **extra}


@dataclass
class Suite:
    http: httpx.AsyncClient
    server: Server
    patience: float
    scenario: str = ""
    checks: list[dict[str, Any]] = field(default_factory=list)

    def report(self, check: str, passed: bool, detail: str) -> None:
        row = {"scenario": self.scenario, "check": check, "passed": passed, "detail": detail}
        self.checks.append(row)
        print(f"{'pass' if passed else 'FAIL'}  {self.scenario}: {check}: {detail}", flush=True)

    async def start_server(self) -> None:
        await self.server.start()
        self.http.base_url = httpx.URL(self.server.url)

    async def answers(self) -> bool:
        try:
            response = await self.http.post("/assistants/search", json={}, timeout=10)
        except httpx.TransportError:
            return False
        return response.is_success

    async def post(self, path: str, body: Any) -> Any:
        return (await self.http.post(path, json=body)).raise_for_status().json()

    async def thread(self) -> str:
        return f"/threads/{(await self.post('/threads', {}))['thread_id']}"

    async def start_run(self, thread: str, body: Any) -> str:
        return f"{thread}/runs/{(await self.post(f'{thread}/runs', body))['run_id']}"

    async def status(self, path: str) -> str:
        response = await self.http.get(path)
        if response.status_code == 404:
            return "missing"
        return str(response.raise_for_status().json()["status"])

    async def texts(self, thread: str) -> list[str]:
        response = await self.http.get(f"{thread}/state")
        if response.status_code == 404:
            return []
        values = response.raise_for_status().json()["values"] or {}
        return [message["content"] for message in values.get("messages", [])]

    async def settle(self, paths: list[str]) -> list[str]:
        """Wait until these runs and threads are at rest, and return their statuses."""

        async def at_rest() -> bool:
            return all([await self.status(path) not in (*ACTIVE, "busy") for path in paths])

        await until(at_rest, self.patience)
        return [await self.status(path) for path in paths]

    async def run_to_midpoint(self, thread: str, tag: str, pause: float) -> str:
        """Start a run, and return once it is in its second step."""
        run = await self.start_run(thread, request(tag, (0, pause)))

        async def first_step_saved() -> bool:
            return f"{tag}/first" in await self.texts(thread)

        if not await until(first_step_saved, 20) or await self.status(run) not in ACTIVE:
            raise SetupError("could not catch the run between its two steps")
        return run
