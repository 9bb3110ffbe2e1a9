"""Following a thread for longer than one check of its owner can vouch for."""

from typing import Literal

from deerflow.errors import DeerflowError
from deerflow.persistence.events import Event
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.events.names import STATE_UPDATED, THREAD_DELETED
from deerflow.runtime.permissions.access import Access

Verdict = Literal["send", "skip", "stop"]


class StreamPermission:
    """A stream may open before its thread exists, and outlast it, or the right to read it."""

    def __init__(self, access: Access, thread_id: str) -> None:
        self._access = access
        self._thread_id = thread_id
        self._verdict: Verdict = "skip"
        self._run_id: str | None = None

    async def check(self, event: Event) -> Verdict:
        """Check at the first event, at each run and edit, and after the thread was deleted."""
        if event.name == THREAD_DELETED:
            self._verdict = "skip"
            return "send"
        if self._verdict == "skip" or event.run_id != self._run_id or event.name == STATE_UPDATED:
            self._run_id = event.run_id
            try:
                self._verdict = await self._check()
            except DeerflowError:
                self._verdict = "stop"
        return self._verdict

    async def _check(self) -> Verdict:
        scope = await self._access.ask("threads", "read", {"thread_id": as_uuid(self._thread_id)})
        if scope is None:
            return "send"
        if (metadata := await self._access.authorizer.metadata_of(self._thread_id)) is None:
            return "skip"
        return "send" if scope.admits(metadata) else "stop"
