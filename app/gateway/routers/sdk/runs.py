"""Runs, on a thread or without one."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlencode

from fastapi import Body, Request, Response
from pydantic import model_validator
from pydantic.alias_generators import to_snake

from deerflow.errors import NotFoundError
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.ids import Id
from deerflow.runtime.model import CancelAction, Run, RunStatus
from deerflow.runtime.options import Fields, StreamMode
from deerflow.runtime.runs.following import Follower

from ...auth.rules import access_of, check_cancel, checks_itself, is_allowed
from ...fields import (
    AS_A_PAGE,
    Ids,
    LastEventId,
    Limit,
    Modes,
    Offset,
    listed,
    selected,
    thread_path,
)
from ...responses import json_response
from ...routing import make_router, streams
from ...run_requests import CreateRun, by_client, key_of, run_request
from ...services import runtime_of
from ...sse import run_result, run_stream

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
    "usage",
)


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
@streams
async def wait_run(request: Request, thread_id: Id, body: CreateRun) -> Response:
    return await _wait(request, thread_id, body)


@router.post("/threads/{thread_id}/runs/stream")
@checks_itself
@streams
async def stream_run(request: Request, thread_id: Id, body: CreateRun) -> Response:
    return await _stream(request, thread_id, body)


@router.post("/runs")
@checks_itself
async def create_stateless_run(request: Request, body: CreateRun) -> Response:
    return await _create(request, None, body)


@router.post("/runs/wait")
@checks_itself
@streams
async def wait_stateless_run(request: Request, body: CreateRun) -> Response:
    return await _wait(request, None, body)


@router.post("/runs/stream")
@checks_itself
@streams
async def stream_stateless_run(request: Request, body: CreateRun) -> Response:
    return await _stream(request, None, body)


@router.post("/runs/batch")
@checks_itself
async def create_runs(
    request: Request, body: Annotated[list[BatchRun], Body(min_length=1), AS_A_PAGE]
) -> Response:
    """Create runs in the background. If one is not valid, none is made."""
    launcher, key, batch = runtime_of(request).launcher, await key_of(request, None), []
    for index, item in enumerate(body):
        asked = await run_request(request, item.thread_id, item, with_key=False)
        batch.append(await launcher.prepare(replace(asked, key=key and key.part(index))))
    await launcher.launch_all(batch)
    return json_response([runtime_of(request).run_payload(prepared.run) for prepared in batch])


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
    return json_response([selected(runtime_of(request).run_payload(run), fields) for run in runs])


@router.get("/threads/{thread_id}/runs/{run_id}")
async def get_run(request: Request, thread_id: Id, run_id: Id) -> Response:
    run, _ = await runtime_of(request).runs.store.get(thread_id, run_id)
    return json_response(runtime_of(request).run_payload(run))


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
@streams
async def join_run(
    request: Request, thread_id: Id, run_id: Id, cancel_on_disconnect: bool = False
) -> Response:
    runtime = runtime_of(request)
    if cancel_on_disconnect:
        await check_cancel(request, thread_id)
    follower = await Follower.join(runtime.runs, thread_id, run_id, streams=False)
    return _result_response(runtime, follower, cancels=cancel_on_disconnect)


@router.get("/threads/{thread_id}/runs/{run_id}/stream")
@streams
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
@streams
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


async def _create(request: Request, thread_id: str | None, body: CreateRun) -> Response:
    launcher = runtime_of(request).launcher
    prepared = await launcher.prepare(await run_request(request, thread_id, body))
    await launcher.launch(prepared)
    run = prepared.run
    return json_response(
        runtime_of(request).run_payload(run), headers={"Content-Location": _path(run)}
    )


async def _wait(request: Request, thread_id: str | None, body: CreateRun) -> Response:
    runtime, asked = runtime_of(request), await run_request(request, thread_id, body)
    follower = await runtime.launcher.start(asked, streams=False)
    return _result_response(runtime, follower, cancels=body.on_disconnect == "cancel")


async def _stream(request: Request, thread_id: str | None, body: CreateRun) -> Response:
    follower = await runtime_of(request).launcher.start(await run_request(request, thread_id, body))
    return _stream_response(request, follower, [], cancels=body.on_disconnect == "cancel")


def _result_response(runtime: Runtime, follower: Follower, *, cancels: bool) -> Response:
    path = _path(follower.run)
    headers = {"Content-Location": path, "Location": f"{path}/join"}
    return run_result(
        runtime, follower, headers, cancels=cancels, failure=lambda error: {"__error__": error}
    )


def _stream_response(
    request: Request, follower: Follower, modes: list[str], *, cancels: bool
) -> Response:
    path, namespaces = _path(follower.run), request.query_params.getlist("namespace")
    filters = urlencode({"stream_mode": modes, "namespace": namespaces}, doseq=True)
    query = f"?{filters}" if filters else ""
    headers = {"Content-Location": path, "Location": f"{path}/stream{query}"}
    return run_stream(
        runtime_of(request), follower, headers, cancels=cancels, modes=modes, namespaces=namespaces
    )


def _path(run: Run) -> str:
    return f"{thread_path(run.thread_id)}/runs/{run.run_id}"
