"""What model calls have used."""

import re
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from fastapi import Request, Response

from deerflow.errors import InvalidInputError, NotFoundError
from deerflow.runtime.ids import Name
from deerflow.runtime.permissions.usage import usage_scope
from deerflow.runtime.usage.reports import FIELDS, UsageQuery, report

from ..auth.rules import access_of, checks_itself
from ..fields import Limit, Modes, Offset, listed
from ..responses import json_response
from ..routing import make_router
from ..services import runtime_of

router = make_router("Usage", "/api")

#: The `+` of an offset, which becomes a space in a URL that was typed.
_LOST_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d(?::?\d\d)?)$")


@router.get("/usage")
@checks_itself
async def get_usage(
    request: Request,
    since: str | None = None,
    until: str | None = None,
    timezone: str = "UTC",
    group_by: Modes = None,
    model: Name | None = None,
    assistant_id: Name | None = None,
    graph_id: Name | None = None,
    user: Name | None = None,
    limit: Limit | None = None,
    offset: Offset = 0,
) -> Response:
    """Sum the model calls that began from `since` to before `until`."""
    runtime, zone = runtime_of(request), _zone(timezone)
    start, end = _moment("since", since, zone), _moment("until", until, zone)
    by = [*dict.fromkeys(listed("group_by", group_by, tuple(FIELDS)))]
    if assistant_id:
        with suppress(NotFoundError):  # a deleted one's calls stay
            assistant_id = (await runtime.assistants.get(assistant_id)).assistant_id
    given = {"model": model, "assistant_id": assistant_id, "graph_id": graph_id, "user": user}
    asked = given | {"since": start, "until": end, "group_by": [*by]}
    scope = await usage_scope(access_of(request), asked)
    where = {name: value for name, value in given.items() if value is not None}
    limit = limit or runtime.config.server.max_page_size
    query = UsageQuery(start, end, by, where, scope, limit, offset)
    return json_response(await report(runtime.ledger, query))


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name.strip())
    except (KeyError, ValueError, OSError):
        raise InvalidInputError(
            f"timezone: expected a name such as Europe/Berlin, not {name[:100]!r}"
        ) from None


def _moment(field: str, text: str | None, zone: ZoneInfo) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(_LOST_PLUS.sub(r"\1+\2", text.strip()))
    except ValueError:
        raise InvalidInputError(
            f"{field}: expected a date or a time, as in 2030-01-31 or 2030-01-31T12:00Z, "
            f"not {text[:100]!r}"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)
