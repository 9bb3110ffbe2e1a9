"""What code inside a graph can reach: the attempt that executes it, and its thread's log."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_stream_writer

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.persistence.events import Event
from deerflow.persistence.journal import Journal
from deerflow.runtime.checkpoint_state.gate import Saver, read_metadata
from deerflow.runtime.events.names import EMITTED
from deerflow.runtime.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore

#: How long to look out for a checkpoint. A subgraph without a checkpointer never stores its own.
_PUT_SECONDS = 2

_TYPE = re.compile(r"(?!turn\.|thread\.)[A-Za-z][\w.-]{0,99}", re.ASCII)

#: Stores an event for the run that the calling code belongs to. It is called on any thread.
current_sink: ContextVar[Callable[[str, Mapping[str, Any]], None] | None] = ContextVar(
    "current_sink", default=None
)


@dataclass(frozen=True, slots=True)
class RunContext:
    run: Run
    store: SqlRunStore
    saver: Saver
    journal: Journal
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    async def secure_step(self, config: RunnableConfig) -> None:
        """Wait until a crash would resume at the step of `config`, and not at an earlier one.

        With `async` durability a step starts while its checkpoint is still on its way.
        """
        if self.run.options.durability == "exit":
            return
        deadline = time.monotonic() + _PUT_SECONDS
        for ns, checkpoint_id in config["configurable"].get("checkpoint_map", {}).items():
            address = {"checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
            at = RunnableConfig(configurable=address | {"thread_id": self.run.thread_id})
            while await read_metadata(self.saver, at) is None and time.monotonic() < deadline:  # noqa: ASYNC110 - LangGraph gives no signal
                await asyncio.sleep(0.005)
        await self.journal.aflush()


current_attempt: ContextVar[RunContext | None] = ContextVar("current_attempt", default=None)


def emit(type: str, data: Mapping[str, Any] | None = None) -> None:
    """Add an event to the thread's log for good, and write it to the `custom` stream.

    Call it from a node, a tool or middleware, sync or async. It does not wait for the database.
    Outside a run of this server it only writes to the stream, as `{"type": type, **data}`.
    """
    if not _TYPE.fullmatch(type):
        raise InvalidInputError(
            f"{type!r} is no event type. Use up to 100 letters, digits, '.', '_' and '-', starting "
            "with a letter. Types that start with 'turn.' or 'thread.' are the server's."
        )
    write = get_stream_writer()
    if sink := current_sink.get():
        sink(type, data or {})
    write({**(data or {}), "type": type})


def emitted_event(type: str, data: Mapping[str, Any], run_id: str | None = None) -> Event:
    """Return the event as it is stored, for `Journal.add_event`."""
    return Event(EMITTED + type, [jsonio.dumps(data)], run_id)
