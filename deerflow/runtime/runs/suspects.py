"""Finding the run that kills the process, without failing those that ran beside it."""

import asyncio
import math
import time
from collections.abc import Callable

import structlog

from deerflow.runtime.model import SUSPECT_AFTER, Suspect

logger = structlog.get_logger(__name__)

#: How long the suspects of one crash take to be found, after a start or a takeover.
_GATHER_SECONDS = 0.25
#: The next suspect starts when this one has ended, or has run for this long.
_TRIAL_SECONDS = 15
_LONGER_AFTER_EACH_DEATH = 8
#: For how long after a culprit has failed the suspects that turn up are taken to be its victims.
_VICTIM_SECONDS = 5


class Suspects:
    """Starts, one at a time, the runs that have been going at several deaths of a process.

    Other runs go on beside them. Those lose an attempt too if the culprit strikes again, and so
    become suspects long before they have none left.
    """

    def __init__(self, start: Callable[[str], "asyncio.Future[None]"]) -> None:
        """`start` is given a thread. Its future is done when the thread's run has ended."""
        self._start = start
        self._waiting: dict[str, Suspect] = {}
        self._task: asyncio.Task[None] | None = None
        self._victims_until = -math.inf

    def add(self, suspect: Suspect) -> None:
        self._waiting[suspect.run_id] = suspect
        self._start_victims()
        if self._waiting and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._try_each())

    def start_now(self, run_id: str) -> None:
        """For a run that is cancelled, and whose graph will not run."""
        if suspect := self._waiting.pop(run_id, None):
            self._start(suspect.thread_id)

    def note_culprit(self) -> None:
        self._victims_until = time.monotonic() + _VICTIM_SECONDS
        self._start_victims()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _start_victims(self) -> None:
        """Only once: if there is a second culprit, they are all tried apart after all."""
        if time.monotonic() < self._victims_until:
            for suspect in [*self._waiting.values()]:
                if suspect.deaths == SUSPECT_AFTER and not suspect.is_last_attempt:
                    self.start_now(suspect.run_id)

    async def _try_each(self) -> None:
        await asyncio.sleep(_GATHER_SECONDS)
        while self._waiting:
            # The likeliest first: a run that kills its process tends to do so soon.
            suspect = max(self._waiting.values(), key=lambda each: (each.deaths, each.started_at))
            del self._waiting[suspect.run_id]
            logger.warning(
                "run is tried apart from others that were going when a process died",
                thread_id=suspect.thread_id,
                run_id=suspect.run_id,
                lost_attempts=suspect.deaths,
                waiting=len(self._waiting),
            )
            seconds = _TRIAL_SECONDS * _LONGER_AFTER_EACH_DEATH ** min(
                suspect.deaths - SUSPECT_AFTER, 4
            )
            ended = self._start(suspect.thread_id)
            await asyncio.wait([ended], timeout=None if suspect.is_last_attempt else seconds)
