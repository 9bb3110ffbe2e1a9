"""What a user may do with crons."""

from collections.abc import Mapping
from typing import Any

from deerflow.persistence.crons import Cron, CronQuery
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.auth.users import Caller, caller_of, user_of
from deerflow.runtime.permissions.access import Access, claimed, metadata_in, patched, require

#: The options that a handler may change in `value["payload"]`.
_CHANGEABLE = ("input", "command", "config", "context")


async def claim_cron(access: Access, cron: Cron) -> None:
    """Make `cron` the user's. Its runs are checked like any other, now and at each tick."""
    value: dict[str, Any] = {
        "cron_id": as_uuid(cron.cron_id),
        "thread_id": as_uuid(cron.thread_id),
        "user_id": access.user.identity,
        "schedule": cron.schedule,
        "end_time": cron.end_time,
        "payload": {"assistant_id": cron.assistant_id, "schedule": cron.schedule, **cron.options},
        "metadata": cron.metadata,
    }
    metadata = claimed(await access.ask("crons", "create", value), value)
    cron.options |= _left(value) | ({"metadata": metadata} if metadata else {})


async def check_cron(access: Access, cron: Cron, action: str) -> None:
    scope = await access.ask("crons", action, {"cron_id": as_uuid(cron.cron_id)})
    require(scope, cron.metadata, "Cron", cron.cron_id)


async def cron_patch(
    access: Access, cron: Cron, timing: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options to change."""
    asked = options.get("metadata", {})
    value = {"cron_id": as_uuid(cron.cron_id), "schedule": None, **timing}
    value |= {"payload": {**timing, **options}, "metadata": dict(asked)}
    scope = await access.ask("crons", "update", value)
    patch = patched(scope, require(scope, cron.metadata, "Cron", cron.cron_id), asked, value)
    return {**options, **_left(value)} | ({"metadata": patch} if patch or asked else {})


def patcher(access: Access, cron: Cron, options: Mapping[str, Any]) -> Caller | None:
    """Return the cron's caller after a patch. Nobody gets to run their input as someone else."""
    before: Caller | None = cron.caller
    if before and (owner := user_of(before)) and owner.identity == access.user.identity:
        return caller_of(access.user, before.get("headers", {}))
    return caller_of(access.user, {}) if options.keys() - {"metadata"} else before


async def narrow_crons(access: Access, query: CronQuery) -> None:
    ids = {name: as_uuid(getattr(query, name)) for name in ("assistant_id", "thread_id")}
    value = {**ids, "limit": query.limit, "offset": query.offset, "metadata": dict(query.metadata)}
    query.scope = await access.ask("crons", "search", value)
    query.metadata = metadata_in(value)


def _left(value: Mapping[str, Any]) -> dict[str, Any]:
    payload = value.get("payload") or {}
    return {name: payload[name] for name in _CHANGEABLE if name in payload}
