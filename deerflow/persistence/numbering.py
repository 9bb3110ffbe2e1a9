"""Events, and the numbers that an attempt gives them by itself, to send a token at once.

While a run holds a thread, the `RESERVED` numbers after the newest stored event are its own.
Another writer numbers its events beyond them. The holder then declares the rest of its numbers
unused, as does whoever takes the hold away. So no number is ever given to two events.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import time_ns

from deerflow.persistence.values.templates import Template

#: It is part of the stored format. The last of these numbers is kept for an `UNUSED` event.
RESERVED = 4096
#: The event that stands for unused numbers. Its data is the last number that was used before it.
UNUSED = "log.unused"


@dataclass(slots=True)
class Event:
    name: str
    data: Template
    run_id: str | None = None
    #: For how many seconds the event is kept. None keeps it as long as its thread.
    keep: float | None = None
    #: Milliseconds since 1970.
    time: int = field(default_factory=lambda: time_ns() // 1_000_000)
    seq: int = 0
    #: Whether it promises nothing of the state, and so may be sent before it is stored.
    is_loose: bool = False
    #: The key of the thread that has numbered it. A thread that is made again has another.
    thread_key: int | None = None

    @property
    def previous(self) -> int:
        """The number of the event before it."""
        return int(self.data[0]) if self.name == UNUSED else self.seq - 1  # type: ignore[arg-type]

    @property
    def size(self) -> int:
        """About how many bytes it has that are not shared with the state."""
        return len(first) if isinstance(first := self.data[0], bytes) else 0


class Reservation:
    """An attempt's numbers, and the events that it has sent and not stored. Any thread may call."""

    def __init__(
        self, thread_key: int | None, holder: str, newest: int, is_held: Callable[[], bool]
    ) -> None:
        """`is_held` says whether the hold is sure not to have been taken away."""
        self.thread_key, self.holder = thread_key, holder
        #: The last number that is known to be stored, and the last that was given out.
        self.stored = self.last = newest
        self.unstored: list[Event] = []
        self.unstored_bytes = 0
        #: False while a transaction may be giving out the next numbers.
        self.is_open = True
        #: Has the holder store what it has sent, and look for the events of other writers.
        self.on_demand: Callable[[], object] = lambda: None
        self._is_held = is_held
        self._lock = threading.Lock()

    def number(self, event: Event) -> bool:
        """Give `event` the next number. Returns False if it has to get one as it is stored."""
        with self._lock:
            if not (self.is_open and self.last + 1 < self.stored + RESERVED and self._is_held()):
                return False
            event.seq = self.last = self.last + 1
            event.thread_key = self.thread_key
            self.unstored.append(event)
            self.unstored_bytes += event.size
            return True

    def close(self) -> None:
        with self._lock:
            self.is_open = False

    def sent_after(self, seq: int) -> tuple[list[Event], int]:
        """Return the unstored events after `seq`, and the last number that was given out."""
        with self._lock:
            return [event for event in self.unstored if event.seq > seq], self.last

    def note_stored(self, newest: int) -> None:
        with self._lock:
            self.stored, self.last = max(self.stored, newest), max(self.last, newest)
            self.unstored = [event for event in self.unstored if event.seq > newest]
            self.unstored_bytes = sum(event.size for event in self.unstored)

    def discard(self) -> None:
        with self._lock:
            self.unstored, self.unstored_bytes = [], 0
