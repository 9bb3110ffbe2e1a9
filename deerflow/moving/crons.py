"""Crons, which come disabled: the source may still be firing them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deerflow import jsonio
from deerflow.errors import DamagedDataError
from deerflow.maintenance.changes import write_or_rehearse
from deerflow.moving.records import SourceCron
from deerflow.moving.report import CRON
from deerflow.moving.runs import options_of
from deerflow.moving.target import Target
from deerflow.persistence import crons
from deerflow.persistence.crons import Cron, CronStore
from deerflow.persistence.database import Database
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.auth.users import caller_of
from deerflow.runtime.crons import following_tick, settings_of


async def move_cron(target: Target, offered: SourceCron) -> bool:
    """Return whether anything was written. One that was enabled here stays so."""
    cron, user = replace(offered.cron, options=_options(offered.cron)), offered.owner
    if metadata := await target.owners.of_cron(user, cron):
        cron.options["metadata"] = metadata
    user = user or offered.creator
    cron.caller = caller_of(user, {}) if target.owners.policy else None
    cron.next_run_date = following_tick(cron)
    cron.on_run_completed = None if cron.thread_id else cron.on_run_completed or "delete"

    def write(transaction: Transaction) -> tuple[bool, bool]:
        here = crons.find(transaction, cron.cron_id)
        new = replace(cron, enabled=bool(here and here.enabled and cron.enabled))
        if here and (here.updated_at > cron.updated_at or _is_same(here, new)):
            return False, here.enabled
        crons.restore(transaction, new)
        if not ((stored := crons.find(transaction, cron.cron_id)) and _is_same(stored, new)):
            raise DamagedDataError(f"The copy of cron {cron.cron_id} differs from the original")
        return True, new.enabled

    changed, is_enabled = await write_or_rehearse(target.database, write, dry_run=target.dry_run)
    if cron.enabled and not is_enabled:
        target.report.to_enable.append(cron.cron_id)
    if changed and cron.caller and user and not user.permissions:
        text = "the source shows no permissions of its user, so it has none until they patch it"
        target.report.note(CRON, cron.cron_id, text)
    return changed


async def enable_crons(database: Database, cron_ids: Sequence[str]) -> list[Cron]:
    """Enable all of them, or none if one is unknown. Ticks that they have missed make no runs."""
    store = CronStore(database)
    for cron_id in cron_ids:
        await store.get(cron_id)

    def enabled(cron: Cron) -> Cron:
        if cron.enabled:
            return cron
        return replace(cron, enabled=True, next_run_date=following_tick(cron))

    return [await store.update(cron_id, enabled) for cron_id in cron_ids]


def _options(cron: Cron) -> dict[str, Any]:
    """A run takes its settings in one of their two forms, and gets `cron_id` at each tick."""
    options = options_of(cron.options)
    settings = settings_of(replace(cron, options=options))
    settings.pop("cron_id", None)
    config = {k: v for k, v in options.pop("config", {}).items() if k != "configurable"}
    form = {"context": settings} if options.pop("context", None) else {}
    config |= {"configurable": settings} if settings and not form else {}
    return options | form | ({"config": config} if config else {})


def _is_same(left: Cron, right: Cron) -> bool:
    """A user's other fields are whatever their latest run had, and are no change to the cron."""

    def compared(cron: Cron) -> bytes:
        user = cron.caller and cron.caller.get("user", {}).get("identity")
        return jsonio.dumps(replace(cron, next_run_date=None, key_context=None, caller=user))

    return compared(left) == compared(right)
