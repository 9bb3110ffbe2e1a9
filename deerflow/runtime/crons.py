"""Crons: when a schedule is due, and starting its run then.

cronsim reads every schedule that it can, by the rules of Debian's cron. croniter reads the rest of
the dialect of LangChain's Agent Server. The two disagree on a few schedules that both take, so
this order is a part of what a stored schedule means.
"""

import asyncio
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import structlog
from croniter import CroniterBadDateError, croniter  # type: ignore[import-untyped]
from cronsim import CronSim, CronSimError

from deerflow.errors import DatabaseUnavailableError, InvalidInputError
from deerflow.persistence.columns import now
from deerflow.persistence.crons import Cron, CronStore, advance
from deerflow.persistence.database import Database
from deerflow.persistence.encryption import key_context
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.auth.users import user_of
from deerflow.runtime.options import RunOptions
from deerflow.runtime.periodic import repeating
from deerflow.runtime.runs.launcher import PreparedRun, RunLauncher, RunRequest

logger = structlog.get_logger(__name__)

_AT_ONCE = 32
#: For how long after a cron's end its last tick may still fire.
_GRACE = timedelta(minutes=1)

_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_SECOND = timedelta(seconds=1)


class NoTickError(InvalidInputError):
    def __init__(self) -> None:
        super().__init__("schedule: no date ever matches it from now on")


def next_tick(schedule: str, timezone: str | None, after: datetime, seed: str = "-") -> datetime:
    """Return the first tick later than `after`, in UTC. `seed` decides the value of an `R`."""
    fields = _ALIASES.get(schedule.strip().lower(), schedule).split()
    after, zone = after.astimezone(UTC), _zone(timezone)
    try:
        return _by_cronsim(fields, zone, after)
    except NoTickError:
        raise
    except (CronSimError, ValueError) as error:
        problem = error
    try:
        return _by_croniter(fields, zone, after, seed)
    except CroniterBadDateError:
        raise NoTickError from None
    except (CronSimError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        # cronsim names the bad field, but may take a wrapping range or the like for it.
        is_plain = len(fields) != 7 and not re.search(r"[-?RW]", schedule, re.IGNORECASE)
        raise InvalidInputError(
            f"schedule: {problem if is_plain else error}. Expected minute, hour, day, "
            f"month, weekday and perhaps second and year, or one of {', '.join(_ALIASES)}"
        ) from None


def _by_cronsim(fields: list[str], zone: ZoneInfo, after: datetime) -> datetime:
    if len(fields) == 6:
        fields = [fields[5], *fields[:5]]  # Agent Server has the seconds last, and cronsim first
    for tick in CronSim(" ".join(fields), after.astimezone(zone)):
        # In the hour that repeats when clocks go back, cronsim may start with a past tick.
        if (moment := tick.astimezone(UTC)) > after:
            return moment
    raise NoTickError


def _by_croniter(fields: list[str], zone: ZoneInfo, after: datetime, seed: str) -> datetime:
    """croniter picks the day and cronsim the time, so that clock changes follow one rule."""
    # croniter draws an `R` anew on each call, so a daily cron could fire many times a day.
    fields = [re.sub(r"^[Rr](?=$|[(/])", "H", field) for field in fields]
    expanded = croniter(" ".join(fields), hash_id=seed).expanded
    minute, hour, *second = (
        _spelled_out(fields[index], expanded[index]) for index in (0, 1, 5) if index < len(fields)
    )
    days = " ".join(["0", "0", *fields[2:5], *(["0", fields[6]] if len(fields) == 7 else [])])
    day = datetime.combine(after.astimezone(zone).date(), time())
    while True:
        day = croniter(days, day - _SECOND, hash_id=seed).get_next(datetime)
        start = max(after, day.replace(tzinfo=zone).astimezone(UTC) - _SECOND)
        tick = _by_cronsim([minute, hour, "*", "*", "*", *second], zone, start)
        if tick.astimezone(zone).date() == day.date():
            return tick
        day += timedelta(days=1)


def _spelled_out(field: str, values: object) -> str:
    """A field that starts with a star follows the clock when it changes, and a list does not."""
    if re.fullmatch(r"\*(/\d+)?", field):
        return field
    assert isinstance(values, list)
    return ",".join(map(str, values))


def _zone(timezone: str | None) -> ZoneInfo:
    try:
        return ZoneInfo(timezone or "UTC")
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInputError(
            f"timezone: {timezone!r} is not an IANA time zone, such as Europe/Paris"
        ) from None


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
        cron.next_run_date = following_tick(cron, is_new=True)
        prepared = await self._check(cron, create_thread=create_thread)
        cron.assistant_id = prepared.run.assistant_id
        if cron.thread_id is None:
            cron.on_run_completed = cron.on_run_completed or "delete"
        elif prepared.new_thread:
            await self._threads.create(prepared.new_thread)
        await self.store.create(cron)
        self.changed.set()
        return cron

    async def update(
        self, cron_id: str, changes: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Cron:
        """Set these fields of the cron, and these options of its runs."""

        def change(old: Cron) -> Cron:
            given = self._launcher.secrets.patched(options, settings_of(old))
            new = replace(old, **changes, options=_merged(old.options, given))
            if any(
                getattr(new, name) != getattr(old, name)
                for name in ("schedule", "timezone", "end_time", "enabled")
            ):
                new.next_run_date = following_tick(new, is_new=new.schedule != old.schedule)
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
            following = following_tick(cron)  # from now on, so that missed ticks make one run
            if cron.end_time and now() - _GRACE > cron.end_time:
                raise TimeoutError("The cron ended while no server was running")
            if cron.problem:
                raise cron.problem
            prepared = await self._prepare(cron)

            def admit(transaction: Transaction, thread: ThreadKey) -> None:
                claim(transaction)
                if prepared.check:
                    prepared.check(transaction, thread)

            with key_context(cron.key_context):
                await self._launcher.manager.submit(prepared.run, prepared.new_thread, also=admit)
        except _TickTakenError:
            pass
        except DatabaseUnavailableError:
            raise
        except Exception as error:  # noqa: BLE001 - one cron must not hold up the others
            with suppress(_TickTakenError):
                await self.store.database.awrite(claim)
                kind = type(error).__name__
                logger.warning("cron skips a tick", cron_id=cron.cron_id, error=kind, cause=error)

    async def _check(self, cron: Cron, *, create_thread: bool = False) -> PreparedRun:
        if cron.thread_id is not None and cron.on_run_completed == "delete":
            raise InvalidInputError("on_run_completed: the thread of a cron is never deleted by it")
        return await self._prepare(cron, create_thread=create_thread)

    async def _prepare(self, cron: Cron, *, create_thread: bool = False) -> PreparedRun:
        stamp = {"cron_id": cron.cron_id}
        request = RunRequest(
            cron.thread_id,
            cron.assistant_id,
            RunOptions.model_validate(cron.options | {"metadata": cron.metadata | stamp}),
            create_thread=create_thread,
            keep_thread=cron.on_run_completed == "keep",
            from_headers=cron.from_headers | (cron.caller or {}).get("headers", {}) | stamp,
            user=user_of(cron.caller),
        )
        return await self._launcher.prepare(request)


def settings_of(cron: Cron) -> dict[str, Any]:
    """Return the cron's `context`, in whichever of the two forms it was given."""
    configurable = (cron.options.get("config") or {}).get("configurable")
    return {**(configurable or {}), **(cron.options.get("context") or {})}


def following_tick(cron: Cron, *, is_new: bool = False) -> datetime | None:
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
