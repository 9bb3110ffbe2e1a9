"""Following one run through its thread's log."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from deerflow.persistence.events import Event
from deerflow.runtime.events.log import Subscription
from deerflow.runtime.events.names import GAP, RUN_ENDED, RUN_STARTED, THREAD_DELETED
from deerflow.runtime.model import Run
from deerflow.runtime.runs.launcher import Draft, RunLauncher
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

    run: Run
    subscription: Subscription
    #: Whether the client named an event that the log never had.
    lost: bool = False
    #: Whether the run's last event, or its thread's deletion, has been read.
    ended: bool = False

    def __post_init__(self) -> None:
        self.subscription.follows_run = True

    @classmethod
    async def launch(cls, launcher: RunLauncher, draft: Draft, *, eager: bool) -> "Follower":
        """Launch a run, and follow it from its first event."""
        subscription = launcher.manager.log.subscribe(draft.run.thread_id)
        subscription.eager, draft.run.awaited = eager, not eager
        try:
            admission = await launcher.launch(draft)
        except BaseException:
            subscription.close()
            raise
        if admission.is_repeat:
            subscription.close()
            follower = await cls.join(launcher.manager, draft.run.thread_id, draft.run.run_id, "-1")
            follower.subscription.eager = eager
            return follower
        subscription.seek(admission.after_seq, admission.after_seq)
        return cls(draft.run, subscription)

    @classmethod
    async def join(
        cls, manager: RunManager, thread_id: str, run_id: str, last_event_id: str | None
    ) -> "Follower":
        """Follow a run from after `last_event_id`, or from now."""
        subscription = manager.log.subscribe(thread_id)
        try:
            run, newest = await manager.store.get(thread_id, run_id)
        except BaseException:
            subscription.close()
            raise
        cursor = parse_cursor(last_event_id, newest) if last_event_id else newest
        start = newest if run.first_seq is None else run.first_seq - 1
        subscription.seek(max(start, newest if cursor is None else cursor), newest)
        return cls(run, subscription, lost=cursor is None)

    async def batches(self, patience: float) -> AsyncIterator[list[Event]]:
        """Yield the run's events until its last, and an empty batch after `patience` seconds."""
        run, subscription = self.run, self.subscription
        started = run.first_seq is not None
        while run.is_live or not subscription.is_current:
            if (events := await subscription.read(patience)) is None:
                return
            own: list[Event] = []
            for event in events:
                started = started or (event.name == RUN_STARTED and event.run_id == run.run_id)
                if event.run_id == run.run_id or (event.name == GAP and started):
                    own.append(event)
                if event.name == THREAD_DELETED or (
                    event.name == RUN_ENDED and event.run_id == run.run_id
                ):
                    self.ended = True
                    break
            yield own
            if self.ended:
                return
        self.ended = True

    def close(self) -> None:
        self.subscription.close()
