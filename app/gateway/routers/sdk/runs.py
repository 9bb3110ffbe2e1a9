"""Runs, on a thread or without one."""

import re
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlencode

from fastapi import Body, Header, Query, Request, Response
from pydantic import model_validator
from pydantic.alias_generators import to_snake

from app.gateway.access import access_of, check_cancel, checks_itself, is_allowed
from app.gateway.fields import AS_A_PAGE, Ids, Limit, Offset, selected, thread_path
from app.gateway.idempotency import key_of
from app.gateway.responses import LiveResponse, json_response
from app.gateway.routing import make_router
from app.gateway.run_requests import CreateRun
from app.gateway.run_streams import closer, run_result, run_stream
from app.gateway.services import runtime_of
from deerflow.errors import InvalidInputError, NotFoundError
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.checkpoint_state import savers
from deerflow.runtime.ids import Id
from deerflow.runtime.model import Cancel, CancelAction, Run, RunStatus, run_payload
from deerflow.runtime.options import Fields, StreamMode
from deerflow.runtime.runs.following import Follower
from deerflow.runtime.runs.launcher import launch_all

router = make_router("Runs")

_FIELDS = (
    "run_id",
    "thread_id",
    "assistant_id",
    "created_at",
    "updated_at",
    "status",
    "metadata",
    "kwargs",
    "multitask_strategy",
    "cancel_reason",
)

LastEventId = Annotated[str | None, Header()]
Modes = Annotated[list[str] | None, Query()]


class BatchRun(CreateRun):
    thread_id: Id | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_camel_case(cls, data: Any) -> Any:
        """In a batch, the JavaScript client sends its options under their names in JavaScript."""
        if not isinstance(data, dict):
            return data
        return {to_snake(key): value for key, value in data.items() if value is not None}


class CancelRuns(Fields):
    status: Literal["pending", "running", "all"] | None = None
    thread_id: Id | None = None
    run_ids: Ids | None = None

    @model_validator(mode="after")
    def _names_runs(self) -> Self:
        if not self.status and not (self.thread_id and self.run_ids):
            raise ValueError("give either `status`, or `thread_id` and `run_ids`")
        return self


@router.post("/threads/{thread_id}/runs")
@checks_itself
async def create_run(request: Request, thread_id: Id, body: CreateRun) -> Response:
    return await _create(request, thread_id, body)


@router.post("/threads/{thread_id}/runs/wait")
@checks_itself
async def wait_run(request: Request, thread_id: Id, body: CreateRun) -> Response:
    return await _wait(request, thread_id, body)


@router.post("/threads/{thread_id}/runs/stream")
@checks_itself
async def stream_run(request: Request, thread_id: Id, body: CreateRun) -> Response:
    return await _stream(request, thread_id, body)


@router.post("/runs")
@checks_itself
async def create_stateless_run(request: Request, body: CreateRun) -> Response:
    return await _create(request, None, body)


@router.post("/runs/wait")
@checks_itself
async def wait_stateless_run(request: Request, body: CreateRun) -> Response:
    return await _wait(request, None, body)


@router.post("/runs/stream")
@checks_itself
async def stream_stateless_run(request: Request, body: CreateRun) -> Response:
    return await _stream(request, None, body)


@router.post("/runs/batch")
@checks_itself
async def create_runs(
    request: Request, body: Annotated[list[BatchRun], Body(min_length=1), AS_A_PAGE]
) -> Response:
    """Create runs in the background. If one is not valid, none is made."""
    runtime = runtime_of(request)
    drafts = [await item.unkeyed_draft(request, item.thread_id) for item in body]
    if key := await key_of(request, None):
        for index, draft in enumerate(drafts):
            draft.key = key.part(index)
    await launch_all(runtime.launcher, drafts, runtime.config.server.max_queued_runs)
    return json_response([run_payload(draft.run) for draft in drafts])


@router.post("/runs/cancel", status_code=204)
@checks_itself
async def cancel_runs(
    request: Request, body: CancelRuns, action: CancelAction = "interrupt"
) -> Response:
    runs = runtime_of(request).runs
    live: list[RunStatus] = ["pending", "running"]
    statuses = [status for status in live if body.status in (None, "all", status)]
    threads = [body.thread_id] if body.thread_id else await runs.store.threads_with_runs(statuses)
    cancel, found = by_client(request, action), False
    for thread_id in threads:
        check = check_cancel(request, thread_id, action)
        if body.thread_id:
            await check
        elif not await is_allowed(check):
            continue
        found |= bool(await runs.cancel(thread_id, cancel, run_ids=body.run_ids, statuses=statuses))
    if body.run_ids and not found:
        raise NotFoundError("A pending or running run among", ", ".join(body.run_ids))
    return Response(status_code=204)


@router.get("/threads/{thread_id}/runs")
async def list_runs(
    request: Request,
    thread_id: Id,
    limit: Limit = 10,
    offset: Offset = 0,
    status: RunStatus | None = None,
    select: Modes = None,
) -> Response:
    fields = listed("select", select, _FIELDS)
    runtime = runtime_of(request)
    runs = await runtime.runs.store.page(thread_id, limit=limit, offset=offset, status=status)
    if not runs:
        await runtime.threads.require(thread_id)
    return json_response([selected(run_payload(run), fields) for run in runs])


@router.get("/threads/{thread_id}/runs/{run_id}")
async def get_run(request: Request, thread_id: Id, run_id: Id) -> Response:
    run, _ = await runtime_of(request).runs.store.get(thread_id, run_id)
    return json_response(run_payload(run))


@router.delete("/threads/{thread_id}/runs/{run_id}", status_code=204)
async def delete_run(request: Request, thread_id: Id, run_id: Id) -> Response:
    """Delete the record of a finished run. Its checkpoints stay."""
    await runtime_of(request).runs.store.delete(thread_id, run_id)
    return Response(status_code=204)


@router.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=202)
@checks_itself
async def cancel_run(
    request: Request,
    thread_id: Id,
    run_id: Id,
    wait: bool = False,
    action: CancelAction = "interrupt",
) -> Response:
    await check_cancel(request, thread_id, action)
    cancel = by_client(request, action)
    if not await runtime_of(request).runs.cancel(thread_id, cancel, run_ids=[run_id], wait=wait):
        raise NotFoundError("Pending or running run", run_id)
    return Response(status_code=204 if wait else 202)


@router.get("/threads/{thread_id}/runs/{run_id}/join")
async def join_run(
    request: Request, thread_id: Id, run_id: Id, cancel_on_disconnect: bool = False
) -> Response:
    runtime = runtime_of(request)
    if cancel_on_disconnect:
        await check_cancel(request, thread_id)
    follower = await Follower.join(runtime.runs, thread_id, run_id, "-1")
    follower.subscription.eager = False
    return _result_response(runtime, follower, cancels=cancel_on_disconnect)


@router.get("/threads/{thread_id}/runs/{run_id}/stream")
async def join_run_stream(
    request: Request,
    thread_id: Id,
    run_id: Id,
    last_event_id: LastEventId = None,
    stream_mode: Modes = None,
    cancel_on_disconnect: bool = False,
) -> Response:
    """Stream a run's events from now, or from after `Last-Event-ID`; -1 is its start."""
    runtime = runtime_of(request)
    modes = listed("stream_mode", stream_mode, get_args(StreamMode))
    if cancel_on_disconnect:
        await check_cancel(request, thread_id)
    follower = await Follower.join(runtime.runs, thread_id, run_id, last_event_id)
    return _stream_response(request, follower, modes, cancels=cancel_on_disconnect)


@router.get("/runs/{run_id}/stream")
@checks_itself
async def join_stateless_run_stream(
    request: Request,
    run_id: Id,
    last_event_id: LastEventId = None,
    stream_mode: Modes = None,
    cancel_on_disconnect: bool = False,
) -> Response:
    run, _ = await runtime_of(request).runs.store.get(None, run_id)
    access = access_of(request)
    if access and not await is_allowed(
        access.thread(run.thread_id, "read", run_id=as_uuid(run_id))
    ):
        raise NotFoundError("Run", run_id)
    return await join_run_stream(
        request, run.thread_id, run_id, last_event_id, stream_mode, cancel_on_disconnect
    )


def by_client(request: Request, action: CancelAction) -> Cancel:
    if action == "rollback":
        savers.require(runtime_of(request).checkpointer, action)
    return Cancel(action=action, reason="Cancelled by a client")


def listed(field: str, given: list[str] | None, allowed: tuple[str, ...]) -> list[str]:
    """Read a list from a query, where clients repeat the key, or send JSON or commas."""
    names: list[str] = []
    for value in given or ():
        names += re.findall(r'[^\s,"\[\]]+', value)
    for name in names:
        if name not in allowed:
            raise InvalidInputError(f"{field}: must be among {', '.join(allowed)}, not {name!r}")
    return names


async def _create(request: Request, thread_id: str | None, body: CreateRun) -> Response:
    runtime, draft = runtime_of(request), await body.draft(request, thread_id)
    await runtime.launcher.launch(draft)
    return json_response(run_payload(draft.run), headers={"Content-Location": _path(draft.run)})


async def _wait(request: Request, thread_id: str | None, body: CreateRun) -> Response:
    runtime, draft = runtime_of(request), await body.draft(request, thread_id)
    follower = await Follower.launch(runtime.launcher, draft, eager=False)
    return _result_response(runtime, follower, cancels=body.on_disconnect == "cancel")


async def _stream(request: Request, thread_id: str | None, body: CreateRun) -> Response:
    runtime, draft = runtime_of(request), await body.draft(request, thread_id)
    follower = await Follower.launch(runtime.launcher, draft, eager=True)
    return _stream_response(request, follower, [], cancels=body.on_disconnect == "cancel")


def _result_response(runtime: Runtime, follower: Follower, *, cancels: bool) -> Response:
    path = _path(follower.run)
    return LiveResponse(
        run_result(runtime, follower, lambda error: {"__error__": error}),
        closer(runtime, follower, cancels=cancels),
        "application/json",
        {"Content-Location": path, "Location": f"{path}/join"},
    )


def _stream_response(
    request: Request, follower: Follower, modes: list[str], *, cancels: bool
) -> Response:
    runtime, path = runtime_of(request), _path(follower.run)
    namespaces = request.query_params.getlist("namespace")
    filters = urlencode({"stream_mode": modes, "namespace": namespaces}, doseq=True)
    query = f"?{filters}" if filters else ""
    return LiveResponse(
        run_stream(runtime, follower, modes, namespaces=namespaces),
        closer(runtime, follower, cancels=cancels),
        headers={"Content-Location": path, "Location": f"{path}/stream{query}"},
    )


def _path(run: Run) -> str:
    return f"{thread_path(run.thread_id)}/runs/{run.run_id}"
