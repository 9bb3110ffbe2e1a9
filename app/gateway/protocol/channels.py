"""A thread's log, read as the channels of the thread protocol."""

import asyncio
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from deerflow import jsonio
from deerflow.errors import NotFoundError
from deerflow.persistence.events import Event, Head
from deerflow.runtime.events import names
from deerflow.runtime.events.protocol import PROTOCOL_MODES, SHARED_MODES
from deerflow.runtime.options import Fields
from deerflow.runtime.runs.manager import RunManager

CHANNELS = PROTOCOL_MODES | {"lifecycle", "input"}
#: How many runs a stream without a cursor replays, so that it costs the same on any thread.
REPLAYED_RUNS = 10
_MAX_FILTERS = 1000
#: About how long another process takes to store what it has sent.
_STORE_SECONDS = 0.05


def _check_channel(name: str) -> str:
    if name not in CHANNELS and not (name.startswith("custom:") and name != "custom:"):
        raise ValueError(f"must be custom:<name> or one of {', '.join(sorted(CHANNELS))}")
    return name


class Selection(Fields):
    """The events that a subscriber wants."""

    channels: list[Annotated[str, AfterValidator(_check_channel)]] = Field(
        min_length=1, max_length=_MAX_FILTERS
    )
    namespaces: list[list[str]] = Field([], max_length=_MAX_FILTERS)
    depth: int | None = Field(None, ge=0)
    since: int | None = Field(None, ge=0)

    def covers(self, namespace: list[str]) -> bool:
        """A part of a prefix that has no task id stands for every task of that node."""
        return not self.namespaces or any(
            len(prefix) <= len(namespace)
            and (self.depth is None or len(namespace) - len(prefix) <= self.depth)
            and all(a in (b, b.partition(":")[0]) for a, b in zip(prefix, namespace, strict=False))
            for prefix in self.namespaces
        )


@dataclass(frozen=True, slots=True)
class Envelope:
    method: str
    seq: int
    json: bytes


class ChannelReader:
    """Renders a thread's events. Each looks the same to every reader, and after a restart."""

    def __init__(self, runs: RunManager, thread_id: str) -> None:
        self._store, self._log = runs.store, runs.log
        self._thread_id = thread_id
        self._graph_of: tuple[str | None, str | None] = (None, None)

    async def replay_start(self, since: int | None, head: Head) -> int:
        """Return the cursor for a new subscriber. One from another log counts as none."""
        if since is not None and since <= head.highest:
            return since
        newest = head.newest
        recent = await self._store.page(self._thread_id, limit=REPLAYED_RUNS) if newest else []
        if len(recent) < REPLAYED_RUNS:
            return 0
        running = await self._store.page(self._thread_id, limit=1, status="running")
        starts = [run.first_seq - 1 for run in (*recent, *running) if run.first_seq]
        return min([newest, *starts])

    async def stored(
        self, after: int, through: int, thread_key: int | None = None
    ) -> AsyncIterator[Event]:
        """Yield the events that are still kept. It waits for any that are yet to be stored."""
        store = self._store.events
        while after < through:
            events, newest = await store.read(self._thread_id, after, thread_key)
            for event in events:
                if event.seq <= through:
                    yield event
            if events:
                after = events[-1].seq
            elif 0 < newest < through <= (await store.head(self._thread_id)).highest:
                self._log.demand(self._thread_id)
                await asyncio.sleep(_STORE_SECONDS)
            else:
                break

    async def envelope(self, event: Event, selections: Collection[Selection]) -> Envelope | None:
        """Return `event` as the protocol shows it, if it does, and one of `selections` wants it."""
        if (address := Address.of(event)) is None:
            return None
        channel = address.method.partition(".")[0]
        wanted = {c for s in selections if s.covers(address.namespace) for c in s.channels}
        is_named = channel == "custom" and any(name.startswith("custom:") for name in wanted)
        if channel not in wanted and not is_named:
            return None
        data = self._store.events.json(event)
        event_id = f"{event.time}:{event.seq}"
        if event.name in (names.RUN_STARTED, names.RUN_ENDED):
            data = jsonio.dumps(root_lifecycle(jsonio.loads(data)) | await self._graph(event))
            event_id = f"synth:{event.run_id}:{event.seq}"  # the JS SDK finds the run's id here
        elif channel == "values":
            if not (data := _without_interrupts(data)):
                return None
        elif channel not in wanted and _custom_channel(data) not in wanted:
            return None
        params = {"namespace": address.namespace, "timestamp": event.time}
        params |= {"node": address.node} if address.node else {}
        envelope = {
            "type": "event",
            "event_id": event_id,
            "seq": event.seq,
            "method": address.method,
            "params": {**params, "data": jsonio.Rendered(data)},
        }
        return Envelope(address.method, event.seq, jsonio.dumps(envelope))

    async def tree(self, run_id: str | None) -> dict[str, Any]:
        """Return a run, by default the newest, with the subgraphs whose events are still kept."""
        if run_id is None:
            if not (latest := await self._store.page(self._thread_id, limit=1)):
                raise NotFoundError("A run of thread", self._thread_id)
            run_id = latest[0].run_id
        run, newest = await self._store.get(self._thread_id, run_id)
        status = "started" if run.is_live else "interrupted"
        nodes: dict[tuple[str, ...], dict[str, Any]] = {
            (): {"namespace": [], "status": status, "graph_name": run.graph_id, "children": []}
        }
        async for event in self.stored((run.first_seq or newest + 1) - 1, newest):
            address = Address.of(event)
            if event.run_id != run_id or not address or address.method != "lifecycle":
                continue
            data, path = jsonio.loads(self._store.events.json(event)), tuple(address.namespace)
            if path not in nodes:
                above = len(path) - path[-1].isdigit()  # a task's later subgraphs are numbered
                parent = next(p for n in reversed(range(above)) if (p := nodes.get(path[:n])))
                nodes[path] = {"namespace": path, "graph_name": data["graph_name"], "children": []}
                parent["children"].append(nodes[path])
            nodes[path]["status"] = (data if path else root_lifecycle(data))["event"]
            if event.name == names.RUN_ENDED:
                break
        return nodes[()]

    async def _graph(self, event: Event) -> dict[str, str]:
        if event.run_id and self._graph_of[0] != event.run_id:
            run = await self._store.find(self._thread_id, event.run_id)
            self._graph_of = event.run_id, run.graph_id if run else None
        return {"graph_name": name} if (name := self._graph_of[1]) else {}


@dataclass(frozen=True, slots=True)
class Address:
    """Where in the protocol an event of the log belongs."""

    method: str
    namespace: list[str]
    node: str = ""

    @classmethod
    def of(cls, event: Event) -> Self | None:
        head, *namespace = event.name.split("|")
        if head.startswith(names.PROTOCOL):
            method, _, node = head.removeprefix(names.PROTOCOL).partition(":")
            return cls(method, namespace, node)
        if head in (names.RUN_STARTED, names.RUN_ENDED):
            return cls("lifecycle", [])
        return cls(head, namespace) if head in SHARED_MODES else None


def root_lifecycle(data: dict[str, Any]) -> dict[str, Any]:
    """Translate the data of a run's start or end."""
    if "status" not in data:
        return {"event": "running"}
    if error := data.get("error"):
        return {"event": "failed", "error": error["message"] or error["error"]}
    is_done = data["status"] == "success" and not data.get("paused")
    return {"event": "completed" if is_done else "interrupted"}


def _without_interrupts(values: bytes) -> bytes:
    """Returns nothing for an event that has only interrupts, as from a state that is no dict."""
    if b'"__interrupt__":' in values and isinstance(state := jsonio.loads(values), dict):
        state.pop("__interrupt__", None)
        return jsonio.dumps(state) if state else b""
    return values


def _custom_channel(payload: bytes) -> str | None:
    data = jsonio.loads(payload)
    return f"custom:{data['name']}" if isinstance(data, dict) and "name" in data else None
