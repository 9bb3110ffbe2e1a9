"""Putting a run's events in its journal, and deciding when the journal is flushed."""

import asyncio
import concurrent.futures
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from deerflow.persistence.events import Event
from deerflow.persistence.journal import Journal
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.templates import Template, make_template
from deerflow.persistence.values.workspace import Workspace
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.worker.context import emitted_event

#: How long what nobody is waiting for stays queued. A short run then takes one transaction.
_LINGER_SECONDS = 0.05
#: The least time between two flushes for a reader. The first token goes out at once.
_PACE_SECONDS = 0.01
#: How long a step's output waits for the run's ending, which often follows at once.
_STEP_SECONDS = 0.003
#: How long the event loop may stand still for a run's first token.
_FIRST_TOKEN_SECONDS = 0.001
#: A flush that the event loop has not made after this long is made by the watchdog.
_OVERDUE_SECONDS = 0.1
_STEP_EVENTS = ("values", "updates")


class Recorder:
    def __init__(
        self, journal: Journal, log: EventLog, workspace: Workspace, run_id: str, keep: float
    ) -> None:
        self._journal = journal
        self._log = log
        self._workspace = workspace
        self._run_id = run_id
        self._keep = keep
        self.use_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        #: Keeps a flush from another thread out of the transaction that ends the run.
        self._closing = threading.Lock()
        self._due = math.inf
        self._flushed = -math.inf
        self._closed = False
        journal.on_row = self._row_queued

    def use_running_loop(self) -> None:
        """Keep the timers on the loop that runs the graph."""
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def flush_overdue(self) -> None:
        """Store what a node that blocks the loop would keep in memory. It is called on a thread."""
        if time.monotonic() > self._due + _OVERDUE_SECONDS and self._has_queued():
            self._start_flush()

    async def record(self, name: str, payload: Any) -> None:
        """Queue an event. A payload that is `bytes` is its JSON."""
        self.record_last(name, payload)
        if self._journal.is_behind:
            await self._journal.aflush()
        elif not self._log.is_watched(self._journal.thread_id):
            self._flush_within(_LINGER_SECONDS)
        elif name in _STEP_EVENTS:
            self._flush_within(_STEP_SECONDS)
        else:
            self._flush_within(self._flushed + _PACE_SECONDS - time.monotonic())

    def record_last(self, name: str, payload: Any, workspace: Workspace | None = None) -> None:
        """Queue an event and flush nothing. `workspace` is the one that has read the payload."""
        data: Template = [payload]
        if not isinstance(payload, bytes):
            data = make_template(Encoder(workspace or self._workspace), payload)
        self.add(name, data)

    def add(self, name: str, data: Template) -> None:
        self._journal.add_event(
            Event(name, data, self._run_id, self._keep, is_loose=name.startswith("messages"))
        )

    def emit(self, type: str, data: Mapping[str, Any]) -> None:
        """Store an event for good, at once. It may be called on any thread."""
        if not self._closed:
            self._journal.add_event(emitted_event(type, data, self._run_id))
            self._start_flush()

    def close(self) -> None:
        """Leave the rest to the transaction that ends the run."""
        with self._closing:
            self._closed = True
        if self._timer and threading.get_ident() == self._thread:
            self._timer.cancel()

    def _row_queued(self) -> None:
        if threading.get_ident() == self._thread:
            self._flush_within(_LINGER_SECONDS)
        elif self._due == math.inf and not self._closed:
            self._due = time.monotonic() + _LINGER_SECONDS  # for the watchdog
            self._loop.call_soon_threadsafe(self._flush_when_due)

    def _flush_when_due(self) -> None:
        if self._timer is None:
            self._due = math.inf
            self._flush_within(_LINGER_SECONDS)

    def _flush_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        if self._closed or (seconds > 0 and due > self._due - 0.001):
            return
        if self._timer:
            self._timer.cancel()
        if seconds > 0:
            self._due, self._timer = due, self._loop.call_later(seconds, self._flush)
        elif self._flushed == -math.inf:
            self._flush_first_token()
        else:
            self._flush()

    def _flush_first_token(self) -> None:
        """Store it ahead of the checkpoints, and let the writer have the interpreter for that.

        A busy event loop takes the interpreter back at each of the writer's statements.
        """
        self._due, self._timer, self._flushed = math.inf, None, time.monotonic()
        if flush := self._start_flush(rows=False):
            concurrent.futures.wait([flush], _FIRST_TOKEN_SECONDS)
        self._flush_within(_PACE_SECONDS)

    def _flush(self) -> None:
        self._due, self._timer = math.inf, None
        if self._journal.has_events:
            self._flushed = time.monotonic()
        if self._has_queued():
            self._start_flush()

    def _has_queued(self) -> bool:
        return self._journal.has_events or self._journal.has_rows

    def _start_flush(self, *, rows: bool = True) -> "concurrent.futures.Future[None] | None":
        with self._closing:
            return None if self._closed else self._journal.flush(rows=rows)
