"""When a cron fires."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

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


def next_tick(schedule: str, timezone: str | None, after: datetime) -> datetime:
    """Return the first tick later than `after`, in UTC."""
    fields = _ALIASES.get(schedule.strip().lower(), schedule).split()
    if len(fields) == 6:
        fields.insert(0, fields.pop())  # Agent Server has the seconds last, and cronsim first
    try:
        for tick in CronSim(" ".join(fields), after.astimezone(_zone(timezone))):
            # In the hour that repeats when clocks go back, cronsim may start with a past tick.
            if (moment := tick.astimezone(UTC)) > after:
                return moment
    except (CronSimError, ValueError) as error:
        raise InvalidInputError(
            f"schedule: {error}. Expected minute, hour, day, month, weekday and perhaps second, "
            f"or one of {', '.join(_ALIASES)}"
        ) from None
    raise InvalidInputError("schedule: no date ever matches it")


def _zone(timezone: str | None) -> ZoneInfo:
    try:
        return ZoneInfo(timezone or "UTC")
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInputError(
            f"timezone: {timezone!r} is not an IANA time zone, such as Europe/Paris"
        ) from None
