"""Making and changing crons, and firing those that are due."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import structlog

from deerflow.errors import DatabaseUnavailableError, InvalidInputError, describe
from deerflow.persistence.columns import now
from deerflow.persistence.crons import Cron, CronStore, advance
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.auth.callers import user_of
from deerflow.runtime.chores import repeating
from deerflow.runtime.crons.schedule import NoTickError, next_tick
from deerflow.runtime.runs.launcher import Draft, RunLauncher
from deerflow.runtime.runs.options import RunOptions

logger = structlog.get_logger(__name__)

_AT_ONCE = 32
#: For how long after a cron's end its last tick may still fire.
_GRACE = timedelta(minutes=1)


class _TickTakenError(Exception):
    """Another scheduler has fired the tick, or its cron has changed."""


class CronService:
    """Any number of these may share a database: a tick is claimed by the write of its run."""

    def __init__(self, database: Database, launcher: RunLauncher) -> None:
        self.store = CronStore(database)
        self.changed = asyncio.Event()
        self._threads = SqlThreadMetaStore(database)
        self._launcher = launcher

    async def create(self, cron: Cron, *, create_thread: bool = False) -> Cron:
        cron.next_run_date = _following(cron, is_new=True)
        draft = await self._check(cron, create_thread=create_thread)
        cron.assistant_id = draft.run.assistant_id
        if cron.thread_id is None:
            cron.on_run_completed = cron.on_run_completed or "delete"
        elif draft.new_thread:
            await self._threads.create(draft.new_thread)
        await self.store.create(cron)
        self.changed.set()
        return cron

    async def update(
        self, cron_id: str, changes: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Cron:
        """Set these fields of the cron, and these options of its runs."""

        def change(old: Cron) -> Cron:
            new = replace(old, **changes, options=_merged(old.options, options))
            if any(
                getattr(new, name) != getattr(old, name)
                for name in ("schedule", "timezone", "end_time", "enabled")
            ):
                new.next_run_date = _following(new, is_new=new.schedule != old.schedule)
            return new

        # A cron whose graph is broken can still be disabled.
        if options or "on_run_completed" in changes:
            await self._check(change(await self.store.get(cron_id)))
        cron = await self.store.update(cron_id, change)
        self.changed.set()
        return cron

    def scheduling(self, poll_seconds: float) -> AbstractAsyncContextManager[None]:
        """Fire crons on time. Another process's changes are seen within `poll_seconds`."""
        return repeating(self.fire_due, poll_seconds, self.changed)

    async def fire_due(self) -> datetime | None:
        """Start a run for crons that are due, and return when the next one is."""
        await asyncio.gather(*map(self._fire, await self.store.due(_AT_ONCE)))
        return await self.store.next_tick()

    async def _fire(self, cron: Cron) -> None:
        following = None

        def claim(transaction: Transaction) -> None:
            if not advance(transaction, cron, following):
                raise _TickTakenError

        try:
            following = _following(cron)  # from now on, so that missed ticks make one run
            if cron.end_time and now() - _GRACE > cron.end_time:
                raise TimeoutError("The cron ended while no server was running")
            draft = await self._draft(cron)

            def admit(transaction: Transaction, thread: ThreadKey) -> None:
                claim(transaction)
                if draft.check:
                    draft.check(transaction, thread)

            await self._launcher.manager.submit(draft.run, draft.new_thread, also=admit)
        except _TickTakenError:
            pass
        except DatabaseUnavailableError:
            raise
        except Exception as error:  # noqa: BLE001 - one cron must not hold up the others
            with suppress(_TickTakenError):
                await self.store.database.awrite(claim)
                logger.warning("cron skips a tick", cron_id=cron.cron_id, cause=describe(error))

    async def _check(self, cron: Cron, *, create_thread: bool = False) -> Draft:
        if cron.thread_id is not None and cron.on_run_completed == "delete":
            raise InvalidInputError("on_run_completed: the thread of a cron is never deleted by it")
        return await self._draft(cron, create_thread=create_thread)

    async def _draft(self, cron: Cron, *, create_thread: bool = False) -> Draft:
        stamp = {"cron_id": cron.cron_id}
        return await self._launcher.draft(
            cron.thread_id,
            cron.assistant_id,
            RunOptions.model_validate(cron.options | {"metadata": cron.metadata | stamp}),
            create_thread=create_thread,
            keep_thread=cron.on_run_completed == "keep",
            from_headers=cron.from_headers | (cron.caller or {}).get("headers", {}) | stamp,
            user=user_of(cron.caller),
        )


def _following(cron: Cron, *, is_new: bool = False) -> datetime | None:
    """A schedule with a year comes to an end, but a new one must have a tick."""
    try:
        tick = next_tick(cron.schedule, cron.timezone, now(), cron.cron_id)
    except NoTickError:
        if is_new:
            raise
        return None
    return None if cron.end_time and tick > cron.end_time else tick


def _merged(old: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Metadata is merged. An option replaces its old value, and that of its alternative."""
    new = {**old, **given}
    if "metadata" in given:
        new["metadata"] = old.get("metadata", {}) | given["metadata"]
    for one, other in [("input", "command"), ("command", "input")]:
        if one in given and other not in given and not old.get(one):
            new.pop(other, None)
    if "context" in given and "config" not in given and "config" in old:
        new["config"] = {k: v for k, v in old["config"].items() if k != "configurable"}
    elif "configurable" in given.get("config", ()) and "context" not in given:
        new.pop("context", None)
    return new
