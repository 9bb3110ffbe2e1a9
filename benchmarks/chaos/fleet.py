"""Three processes on one Postgres, and the harm that is done to them."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.errors import SetupError
from benchmarks.postgres import Cluster, free_port
from benchmarks.servers import Deerflow

LEASE_SECONDS = 2
#: What the node of the graph `bad` can do, and the error that its run must end with.
NODE_FAULTS = {
    "exits": "SystemExit",
    "panics": "Panic",
    "blocks": None,
    "crashes": "TooManyAttemptsError",
}
_ROLES = (["serve"], ["serve", "--no-worker"], ["worker"])


class Process(Deerflow):
    keeps_port = True

    def __init__(self, folder: Path, cluster: Cluster, role: list[str], mode: str) -> None:
        super().__init__(folder, cluster)
        self.role, self.mode = role, mode
        self.port = free_port()
        self.variables = {
            "DEERFLOW_SERVER_LEASE_SECONDS": str(LEASE_SECONDS),
            "DEERFLOW_SERVER_DRAIN_SECONDS": "0.1",
            "DEERFLOW_PROJECT": "chaos.json",
        }

    def command(self) -> list[str]:
        command = super().command()
        at = command.index("serve")
        return [*command[:at], *self.role, *command[at + 1 :]]


class Fleet:
    def __init__(self, folder: Path, cluster: Cluster, mode: str, seed: int) -> None:
        self.processes = [
            Process(folder / f"process-{number}", cluster, role, mode)
            for number, role in enumerate(_ROLES)
        ]
        self._cluster = cluster
        self._random = random.Random(seed)

    @property
    def urls(self) -> list[str]:
        return [process.url for process in self.processes if process.role[0] == "serve"]

    async def start(self) -> None:
        """Start all at once, so that they race to make the schema."""
        await asyncio.gather(*(process.start() for process in self.processes))

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def plan(
        self, count: int, run_bad_node: Callable[[str], Awaitable[None]]
    ) -> list[tuple[str, Callable[[], Awaitable[None]]]]:
        """Return faults with their names. Each kind comes once before any comes again."""

        async def node_fault(do: str) -> None:
            run = asyncio.ensure_future(run_bad_node(do))
            while not run.done():
                if do == "crashes":
                    await self._replace_dead()
                await asyncio.wait([run], timeout=0.1)
            await run
            while do == "crashes" and not all(process.running for process in self.processes):
                await self._replace_dead()

        faults: list[tuple[str, Callable[[], Awaitable[None]]]] = []
        while len(faults) < count:
            kinds = ["kill", "freeze", "stop", "crash the database", *NODE_FAULTS]
            self._random.shuffle(kinds)
            faults += [
                (f"a node {kind}", partial(node_fault, kind))
                if kind in NODE_FAULTS
                else self._fault(kind)
                for kind in kinds
            ]
        return faults[:count]

    def require_alive(self) -> None:
        for process in self.processes:
            if not process.running:
                raise SetupError(f"`{' '.join(process.role)}` has ended: {process.log_tail()}")

    async def _replace_dead(self) -> None:
        for process in self.processes:
            if not process.running:
                with suppress(SetupError):  # the node may kill it before it is ready
                    await process.start()

    def _fault(self, kind: str) -> tuple[str, Callable[[], Awaitable[None]]]:
        victim = self._random.choice(self.processes)
        seconds = LEASE_SECONDS * self._random.uniform(1.5, 2.5)

        async def restart() -> None:
            await victim.stop(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            await victim.start()

        async def freeze() -> None:
            victim.send(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            victim.send(signal.SIGCONT)

        async def crash() -> None:
            await asyncio.to_thread(self._cluster.crash)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self._cluster.start)

        if kind == "crash the database":
            return kind, crash
        return f"{kind} `{' '.join(victim.role)}`", freeze if kind == "freeze" else restart
