"""Putting a run's events in its journal, and deciding when the journal is flushed."""

import asyncio
from typing import Any

from deerflow.persistence.events import Event
from deerflow.persistence.journal import Journal
from deerflow.persistence.values.encoding import encode_soon
from deerflow.persistence.values.templates import Template, make_template
from deerflow.persistence.values.workspace import Workspace
from deerflow.runtime.events.log import EventLog

#: How long what nobody is waiting for stays queued. A short run then takes one transaction.
_LINGER_SECONDS = 0.02


class Recorder:
    def __init__(
        self, journal: Journal, log: EventLog, workspace: Workspace, run_id: str, keep: float
    ) -> None:
        self._journal = journal
        self._log = log
        self._workspace = workspace
        self._run_id = run_id
        self._keep = keep
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._lingering = False
        self._closed = False
        journal.on_row = self._flush_later

    async def record(self, name: str, payload: Any) -> None:
        """Queue an event. A payload that is `bytes` is its JSON."""
        await self.record_last(name, payload)
        if self._journal.is_behind:
            await self._journal.aflush()
        elif self._log.is_watched(self._journal.thread_id):
            self._journal.flush()
        else:
            self._flush_later()

    async def record_last(
        self, name: str, payload: Any, workspace: Workspace | None = None
    ) -> None:
        """Queue an event and flush nothing. `workspace` is the one that has read the payload."""
        data: Template = [payload]
        if not isinstance(payload, bytes):
            workspace = workspace or self._workspace
            data = await encode_soon(workspace, lambda encoder: make_template(encoder, payload))
        self._journal.add_event(Event(name, data, self._run_id, self._keep))

    def close(self) -> None:
        """Leave the rest to the transaction that ends the run."""
        self._closed = True
        if self._timer:
            self._timer.cancel()

    def _flush_later(self) -> None:
        if not self._lingering:
            self._lingering = True
            self._loop.call_soon_threadsafe(self._set_timer)

    def _set_timer(self) -> None:
        if not self._closed:
            self._timer = self._loop.call_later(_LINGER_SECONDS, self._flush)

    def _flush(self) -> None:
        self._lingering = False
        self._journal.flush()
