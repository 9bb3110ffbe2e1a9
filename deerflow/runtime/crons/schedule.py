"""When a cron fires.

cronsim reads every schedule that it can, by the rules of Debian's cron. croniter reads the rest of
the dialect of LangChain's Agent Server. The two disagree on a few schedules that both take, so
this order is a part of what a stored schedule means.
"""

import re
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from croniter import CroniterBadDateError, croniter  # type: ignore[import-untyped]
from cronsim import CronSim, CronSimError

from deerflow.errors import InvalidInputError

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
