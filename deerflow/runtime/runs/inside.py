"""What code inside a graph can reach of the attempt that executes it."""

import asyncio
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from langchain_core.runnables import RunnableConfig

from deerflow.persistence.journal import Journal
from deerflow.runtime.gate import Saver, read_metadata
from deerflow.runtime.runs.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore

#: How long to look out for a checkpoint. A subgraph without a checkpointer never stores its own.
_PUT_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Inside:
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


current_attempt: ContextVar[Inside | None] = ContextVar("current_attempt", default=None)
