"""Runs on a schedule."""

import uuid
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import AfterValidator

from deerflow.errors import NotFoundError
from deerflow.persistence.columns import now
from deerflow.persistence.crons import Cron, CronQuery, CronSortBy
from deerflow.runtime.auth.users import caller_of, harmless, user_of
from deerflow.runtime.crons import settings_of
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields, RunOptions
from deerflow.runtime.permissions.crons import (
    check_cron,
    claim_cron,
    cron_patch,
    narrow_crons,
    patcher,
)

from ...auth.rules import access_of, checks_itself, user_of_request
from ...fields import Limit, Offset, SortOrder, selected
from ...responses import json_response, page_response
from ...routing import make_router
from ...run_requests import CreateRun, settings_from_headers
from ...services import runtime_of

router = make_router("Crons")

CronSelectField = Literal[
    "cron_id",
    "assistant_id",
    "thread_id",
    "end_time",
    "schedule",
    "timezone",
    "created_at",
    "updated_at",
    "user_id",
    "payload",
    "next_run_date",
    "metadata",
    "now",
    "on_run_completed",
    "enabled",
]


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("must be in the years 1 to 9999") from None


class Timing(Fields):
    schedule: Name | None = None
    timezone: Name | None = None
    end_time: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] | None = None

    def timing(self) -> dict[str, Any]:
        return self.model_dump(include=self.model_fields_set & Timing.model_fields.keys())


class CreateCron(CreateRun, Timing):
    schedule: Name


class PatchCron(RunOptions, Timing):
    """An `end_time` of null clears it."""


class CountCrons(Fields):
    assistant_id: Name | None = None
    thread_id: Id | None = None
    enabled: bool | None = None
    metadata: dict[str, Any] = {}


class SearchCrons(CountCrons):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: CronSortBy = "created_at"
    sort_order: SortOrder = "desc"
    select: list[CronSelectField] | None = None


@router.post("/runs/crons")
@checks_itself
async def create_cron(request: Request, body: CreateCron) -> Response:
    return await _create(request, None, body)


@router.post("/threads/{thread_id}/runs/crons")
@checks_itself
async def create_thread_cron(request: Request, thread_id: Id, body: CreateCron) -> Response:
    return await _create(request, thread_id, body)


@router.post("/runs/crons/search")
@checks_itself
async def search_crons(request: Request, body: SearchCrons) -> Response:
    query = await _query(request, body)
    query.sort_by, query.descending = body.sort_by, body.sort_order == "desc"
    query.limit, query.offset = body.limit, body.offset
    if access := access_of(request):
        await narrow_crons(access, query)
    found, total = await runtime_of(request).crons.store.search(query)
    clock = {"now": now()} if "now" in (body.select or ()) else {}
    page = [selected(_cron(request, cron) | clock, body.select) for cron in found]
    return page_response(page, body.offset, more=total > body.offset + body.limit, total=total)


@router.post("/runs/crons/count")
@checks_itself
async def count_crons(request: Request, body: CountCrons) -> Response:
    query = await _query(request, body)
    if access := access_of(request):
        await narrow_crons(access, query)
    _, total = await runtime_of(request).crons.store.search(query)
    return json_response(total)


@router.get("/runs/crons/{cron_id}")
@checks_itself
async def get_cron(request: Request, cron_id: Id) -> Response:
    cron = await runtime_of(request).crons.store.get(cron_id)
    if access := access_of(request):
        await check_cron(access, cron, "read")
    return json_response(_cron(request, cron))


@router.patch("/runs/crons/{cron_id}")
@checks_itself
async def patch_cron(request: Request, cron_id: Id, body: PatchCron) -> Response:
    runtime = runtime_of(request)
    await runtime.webhooks.check(body.webhook)
    changes = body.timing()
    if "end_time" in await request.json():
        changes["end_time"] = body.end_time
    options = _options(body)
    if access := access_of(request):
        cron = await runtime.crons.store.get(cron_id)
        options = runtime.secrets.patched(options, settings_of(cron), "keep")
        options = await cron_patch(access, cron, changes, options)
        changes["caller"] = patcher(access, cron, options)
    return json_response(_cron(request, await runtime.crons.update(cron_id, changes, options)))


@router.delete("/runs/crons/{cron_id}", status_code=204)
@checks_itself
async def delete_cron(request: Request, cron_id: Id) -> Response:
    crons = runtime_of(request).crons.store
    if access := access_of(request):
        await check_cron(access, await crons.get(cron_id, must_read=False), "delete")
    await crons.delete(cron_id)
    return Response(status_code=204)


async def _create(request: Request, thread_id: str | None, body: CreateCron) -> Response:
    runtime = runtime_of(request)
    await runtime.webhooks.check(body.webhook)
    if thread_id is None and body.on_completion == "keep":
        body.on_run_completed = body.on_run_completed or "keep"
    headers = settings_from_headers(request)
    cron = Cron(
        str(uuid.uuid4()),
        body.assistant_id,
        thread_id,
        options=_options(body),
        from_headers=harmless(headers),
        caller=caller_of(user_of_request(request), headers),
        **body.timing(),
    )
    if access := access_of(request):
        await claim_cron(access, cron)
    cron = await runtime.crons.create(cron, create_thread=body.if_not_exists == "create")
    return json_response(_cron(request, cron))


async def _query(request: Request, body: CountCrons) -> CronQuery:
    assistant_id = body.assistant_id
    if assistant_id:
        with suppress(NotFoundError):
            assistant_id = (await runtime_of(request).assistants.get(assistant_id)).assistant_id
    return CronQuery(assistant_id, body.thread_id, body.enabled, body.metadata)


def _options(body: RunOptions) -> dict[str, Any]:
    given = body.model_dump(include=set(RunOptions.model_fields), exclude_unset=True)
    return given | ({"config": body.config.plain()} if "config" in given else {})


def _cron(request: Request, cron: Cron) -> dict[str, Any]:
    options = runtime_of(request).secrets.masked_fields(cron.options)
    user = user_of(cron.caller)
    return {
        "cron_id": cron.cron_id,
        "assistant_id": cron.assistant_id,
        "thread_id": cron.thread_id,
        "user_id": user and user.identity,
        "schedule": cron.schedule,
        "timezone": cron.timezone,
        "end_time": cron.end_time,
        "enabled": cron.enabled,
        "on_run_completed": cron.on_run_completed,
        "next_run_date": cron.next_run_date,
        "payload": {"assistant_id": cron.assistant_id, "schedule": cron.schedule, **options},
        "metadata": cron.metadata,
        "created_at": cron.created_at,
        "updated_at": cron.updated_at,
    }
