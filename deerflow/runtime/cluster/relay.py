"""Passing events that are not stored yet to the processes that have readers for them.

They travel in notifications, which Postgres does not write to its log. Each has its number, so one
that is lost or repeated costs time and nothing else: its reader finds it in the table later.
"""

import asyncio
import base64
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from operator import attrgetter

import ormsgpack

from deerflow.persistence.events import Event
from deerflow.persistence.values.compression import compress, decompress
from deerflow.runtime.cluster.notifications import Notifications

#: How long events wait for others, unless a notification takes them along. Sending is a
#: transaction, for Postgres and for each listener.
_PACE_SECONDS = 0.11
#: A larger event goes through the table.
_MAX_EVENT_BYTES = 32 * 1024
_FIELDS = attrgetter(*(field.name for field in fields(Event)))


class Relay:
    def __init__(
        self,
        notifications: Notifications,
        on_events: Callable[[str, list[Event]], None],
        *,
        is_on: bool = True,
    ) -> None:
        """Postgres may keep notifications in a file, so it is off if the database is encrypted."""
        self._is_on = is_on
        self._notifications = notifications
        self._on_events = on_events
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        #: By process, and then by thread.
        self._waiting: dict[str, dict[str, list[Event]]] = {}
        self._sent_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        notifications.on("message", self._receive)
        notifications.before_sending = self._send

    def add(self, processes: Iterable[str], thread_id: str, batch: Sequence[Event]) -> bool:
        """Send `batch` soon, from any thread. Returns False if it has to be read from the table."""
        if not self._is_on or any(len(e.data) > 1 or e.size > _MAX_EVENT_BYTES for e in batch):
            return False
        with self._lock:
            is_first = not self._waiting
            for process in processes:
                self._waiting.setdefault(process, {}).setdefault(thread_id, []).extend(batch)
        if is_first and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._send_when_due)
        return True

    def _send_when_due(self) -> None:
        if self._waiting and not self._timer:
            left = self._sent_at + _PACE_SECONDS - time.monotonic()
            self._timer = self._loop.call_later(left, self._send)

    def _send(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if any(event.is_loose for part in waiting.values() for e in part.values() for event in e):
            self._sent_at = time.monotonic()
        for process, by_thread in waiting.items():
            plain = {thread_id: [*map(_FIELDS, events)] for thread_id, events in by_thread.items()}
            message = base64.b64encode(compress(ormsgpack.packb(plain))).decode()
            self._notifications.send_to(process, message)

    def _receive(self, message: str) -> None:
        by_thread = ormsgpack.unpackb(decompress(base64.b64decode(message)))
        for thread_id, entries in by_thread.items():
            self._on_events(thread_id, [Event(*entry) for entry in entries])
