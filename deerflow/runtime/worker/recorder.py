"""Putting a run's events in its journal, and deciding when the journal is flushed."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from deerflow.persistence.events import Event
from deerflow.persistence.journal import Journal
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.templates import Template, make_template
from deerflow.persistence.values.workspace import Workspace
from deerflow.runtime.events import outline
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.events.names import protocol_name
from deerflow.runtime.worker.context import emitted_event

#: How long what nobody is waiting for stays queued. A short run then takes one transaction.
_LINGER_SECONDS = 0.05
#: The least time between two flushes for a reader.
_PACE_SECONDS = 0.01
#: How long a step's output waits for its checkpoint and the run's ending, which follow at once.
_STEP_SECONDS = 0.003
#: A flush that the event loop has not made after this long is made by the watchdog.
_OVERDUE_SECONDS = 0.1
#: Events that promise nothing, since a crash has their node run again in any case.
_LOOSE = (
    *("messages", "custom", "tools"),
    *(protocol_name("messages"), protocol_name("tools")),
    *(outline.MESSAGES, outline.DISPATCHED),
)
_MODEL_TOKENS = ("on_chat_model_stream", "on_llm_stream")


class Recorder:
    def __init__(
        self,
        journal: Journal,
        log: EventLog,
        workspace: Workspace,
        run_id: str,
        keep: float,
        duties: set[Callable[[], None]] | None = None,
    ) -> None:
        """`duties` are the watchdog's. It has one of ours while a flush is due."""
        self._duties = set() if duties is None else duties
        self._journal = journal
        self._log = log
        self._workspace = workspace
        self._run_id = run_id
        self._keep = keep
        self._use_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        #: Keeps a flush from another thread out of the transaction that ends the run.
        self._closing = threading.Lock()
        self._due = math.inf
        self._flushed = -math.inf
        self._closed = False
        journal.on_row = self._row_queued
        if journal.numbers:
            journal.numbers.on_demand = self._flush_on_demand

    def flush_overdue(self) -> None:
        """Store what a node that blocks the loop would keep in memory. It is called on a thread."""
        if self._closed:
            self._duties.discard(self.flush_overdue)
        elif time.monotonic() > self._due + _OVERDUE_SECONDS and self._journal.needs_flush:
            self._start_flush()

    def begin(self) -> None:
        """Call this on the loop that runs the graph, which then keeps the timers."""
        self._use_running_loop()
        self._flush_within(_LINGER_SECONDS)

    async def record(self, name: str, payload: Any) -> None:
        """Send or queue an event. A payload that is `bytes` is its JSON."""
        data = self._template(payload, self._workspace)
        event = Event(name, data, self._run_id, self._keep, is_loose=_is_loose(name, payload))
        try:
            if not event.is_loose:  # LangGraph streams a checkpoint before its task has put it
                await asyncio.sleep(0)
        finally:
            is_sent = not self._closed and self._journal.send_event(event)
        if self._journal.is_behind:
            await self._journal.aflush()
        elif is_sent:
            return
        elif event.is_loose or not self._log.is_watched(self._journal.thread_id):
            self._flush_within(_LINGER_SECONDS)  # a loose one goes out with what it waits for
        else:
            paced = self._flushed + _PACE_SECONDS - time.monotonic()
            self._flush_within(max(paced, _STEP_SECONDS))

    def record_last(self, name: str, payload: Any, workspace: Workspace | None = None) -> None:
        """Queue an event and flush nothing. `workspace` is the one that has read the payload."""
        self.add(name, self._template(payload, workspace or self._workspace))

    def add(self, name: str, data: Template) -> None:
        self._journal.add_event(Event(name, data, self._run_id, self._keep))

    def emit(self, type: str, data: Mapping[str, Any]) -> None:
        """Store an event for good, at once. It may be called on any thread."""
        if not self._closed:
            self._journal.add_event(emitted_event(type, data, self._run_id))
            self._start_flush()

    def close(self) -> None:
        """Leave the rest to the transaction that ends the run."""
        with self._closing:
            self._closed = True
        self._duties.discard(self.flush_overdue)
        if self._timer and threading.get_ident() == self._thread:
            self._timer.cancel()

    def _use_running_loop(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def _template(self, payload: Any, workspace: Workspace) -> Template:
        is_json = isinstance(payload, bytes)
        return [payload] if is_json else make_template(Encoder(workspace), payload)

    def _row_queued(self) -> None:
        if threading.get_ident() == self._thread:
            self._flush_within(_LINGER_SECONDS)
        elif self._due == math.inf and not self._closed:
            self._due = time.monotonic() + _LINGER_SECONDS
            self._duties.add(self.flush_overdue)
            self._loop.call_soon_threadsafe(self._flush_when_due)

    def _flush_when_due(self) -> None:
        if self._timer is None:
            self._due = math.inf
            self._flush_within(_LINGER_SECONDS)

    def _flush_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        if self._closed or due > self._due - 0.001:
            return
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = due, self._loop.call_later(seconds, self._flush)
        self._duties.add(self.flush_overdue)

    def _flush(self) -> None:
        self._duties.discard(self.flush_overdue)
        self._due, self._timer = math.inf, None
        if self._journal.has_events:
            self._flushed = time.monotonic()
        if self._journal.needs_flush:
            self._start_flush()

    def _flush_on_demand(self) -> None:
        self._journal.demand()
        self._start_flush(rows=False)

    def _start_flush(self, *, rows: bool = True) -> None:
        with self._closing:
            if not self._closed:
                self._journal.flush(rows=rows)


def _is_loose(name: str, payload: Any) -> bool:
    return name.startswith(_LOOSE) or (name == "events" and payload["event"] in _MODEL_TOKENS)
