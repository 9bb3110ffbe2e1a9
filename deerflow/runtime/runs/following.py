"""Following one run through its thread's log."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from deerflow import jsonio
from deerflow.persistence.events import Event
from deerflow.runtime.events.log import Subscription
from deerflow.runtime.events.names import (
    FEEDBACK,
    GAP,
    RUN_ENDED,
    RUN_RESULT,
    RUN_STARTED,
    THREAD_DELETED,
)
from deerflow.runtime.model import Run, RunError
from deerflow.runtime.runs.manager import RunManager

#: The cursors that ask for a stream from its start.
FROM_THE_START = ("-1", "-", "0")


def parse_cursor(last_event_id: str, newest: int) -> int | None:
    """Return the number of the last event that a client has, or None if the log never had it."""
    if last_event_id in FROM_THE_START:
        return 0
    is_number = last_event_id.isascii() and last_event_id.isdigit() and len(last_event_id) < 20
    return int(last_event_id) if is_number and int(last_event_id) <= newest else None


@dataclass(slots=True)
class Follower:
    """A reader of one run. Whoever makes it must close it."""

    manager: RunManager
    run: Run
    subscription: Subscription
    #: Whether the client named an event that the log never had.
    lost: bool = False
    #: Whether the run's last event, or its thread's deletion, has been read.
    ended: bool = False
    #: What `batches` has read of the outcome. `result` and `feedback` may have expired.
    error: RunError | None = None
    result: Event | None = None
    feedback: Event | None = None

    def __post_init__(self) -> None:
        self.subscription.follows_run = True
        self.subscription.thread_key = self.run.thread_key
        self.error = self.run.error

    @classmethod
    async def join(
        cls,
        manager: RunManager,
        thread_id: str,
        run_id: str,
        last_event_id: str | None = "-1",
        *,
        streams: bool = True,
    ) -> Self:
        """Follow a run from its start, from after `last_event_id` or, if that is None, from now."""
        with ExitStack() as stack:
            subscription = stack.enter_context(manager.log.subscribe(thread_id))
            subscription.eager = streams
            run, newest = await manager.store.get(thread_id, run_id)
            cursor = parse_cursor(last_event_id, newest) if last_event_id else newest
            if last_event_id and cursor is None:
                head = await manager.store.events.head(thread_id)
                cursor = parse_cursor(last_event_id, head.highest)
            stack.pop_all()
        start = newest if run.first_seq is None else run.first_seq - 1
        subscription.seek(max(start, newest if cursor is None else cursor), newest)
        return cls(manager, run, subscription, lost=cursor is None)

    async def batches(self, patience: float | None = None) -> AsyncIterator[list[Event]]:
        """Yield the run's events until its last, and an empty batch after `patience` seconds."""
        run, subscription = self.run, self.subscription
        started = run.first_seq is not None
        while run.is_live or not subscription.is_current:
            if (events := await subscription.read(patience)) is None:
                return
            own: list[Event] = []
            for event in events:
                started = started or (event.name == RUN_STARTED and event.run_id == run.run_id)
                if event.run_id == run.run_id:
                    own.append(event)
                    self._note(event)
                elif event.name == GAP and started:
                    own.append(event)
                self.ended |= event.name == THREAD_DELETED
                if self.ended:
                    break
            yield own
            if self.ended:
                return
        self.ended = True

    def close(self, *, cancel: bool = False) -> None:
        """Stop following. With `cancel`, a run that has not ended is stopped too."""
        self.subscription.close()
        if cancel and not self.ended:
            reason = "The client disconnected"
            self.manager.cancel_soon(self.run, {"action": "interrupt", "reason": reason})

    def _note(self, event: Event) -> None:
        if event.name == RUN_RESULT:
            self.result = event
        elif event.name == FEEDBACK:
            self.feedback = event
        elif event.name == RUN_ENDED:
            self.ended = True
            self.error = jsonio.loads(self.manager.store.events.json(event)).get("error")
