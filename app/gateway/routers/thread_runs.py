"""Runs under `/api/threads`, in the shapes of DeerFlow's gateway."""

from typing import Annotated, Any

from fastapi import Header, Request, Response

from deerflow.errors import ConflictError
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.ids import Id
from deerflow.runtime.model import CancelAction, Run
from deerflow.runtime.runs import usage
from deerflow.runtime.runs.following import Follower

from ..auth.rules import check_cancel, checks_itself, reads_thread
from ..fields import Limit, Offset
from ..responses import json_response, page_response
from ..routing import make_router, streams
from ..run_requests import StartRun, by_client, gateway_run_headers, gateway_run_request
from ..services import runtime_of
from ..sse import run_result, run_stream, sse_frame

router = make_router("Gateway runs", "/api/threads/{thread_id}/runs")

LastEventId = Annotated[str, Header()]

_END = sse_frame("end", b"null")


@router.post("")
@checks_itself
async def create_run(request: Request, thread_id: Id, body: StartRun) -> Response:
    launcher = runtime_of(request).launcher
    prepared = await launcher.prepare(await gateway_run_request(request, thread_id, body))
    await launcher.launch(prepared)
    return json_response(_run(request, prepared.run), headers=gateway_run_headers(prepared.run))


@router.post("/stream")
@checks_itself
@streams
async def stream_run(request: Request, thread_id: Id, body: StartRun) -> Response:
    runtime, asked = runtime_of(request), await gateway_run_request(request, thread_id, body)
    follower = await runtime.launcher.start(asked)
    return _stream(runtime, follower, cancels=body.on_disconnect == "cancel")


@router.post("/wait")
@checks_itself
@streams
async def wait_run(request: Request, thread_id: Id, body: StartRun) -> Response:
    """Return the final values, or `{status, error}`."""
    runtime, asked = runtime_of(request), await gateway_run_request(request, thread_id, body)
    follower = await runtime.launcher.start(asked, streams=False)
    return run_result(
        runtime,
        follower,
        gateway_run_headers(follower.run),
        cancels=body.on_disconnect == "cancel",
        failure=lambda error: {"status": "error", "error": error["message"]},
    )


@router.get("")
async def list_runs(
    request: Request, thread_id: Id, limit: Limit | None = None, offset: Offset = 0
) -> Response:
    """Return the thread's runs, newest first: by default as many as a page may have."""
    runtime = runtime_of(request)
    limit = limit or runtime.config.server.max_page_size
    runs = await runtime.runs.store.page(thread_id, limit=limit + 1, offset=offset)
    page = [_run(request, run) for run in runs[:limit]]
    return page_response(page, offset, more=len(runs) > limit, total=None)


@router.get("/{run_id}")
async def get_run(request: Request, thread_id: Id, run_id: Id) -> Response:
    run, _ = await runtime_of(request).runs.store.get(thread_id, run_id)
    return json_response(_run(request, run))


@router.post("/{run_id}/cancel", status_code=202)
@checks_itself
async def cancel_run(
    request: Request,
    thread_id: Id,
    run_id: Id,
    action: CancelAction = "interrupt",
    wait: bool = False,
) -> Response:
    await check_cancel(request, thread_id, action)
    runs, cancel = runtime_of(request).runs, by_client(request, action)
    if not await runs.cancel(thread_id, cancel, run_ids=[run_id], wait=wait):
        run, _ = await runs.store.get(thread_id, run_id)
        raise ConflictError(f"Run {run_id} cannot be cancelled: it has ended as {run.status}")
    return Response(status_code=204 if wait else 202)


@router.get("/{run_id}/join")
@streams
async def join_run(
    request: Request, thread_id: Id, run_id: Id, last_event_id: LastEventId = "-1"
) -> Response:
    """Stream a run's events from its start, or from after `Last-Event-ID`."""
    runtime = runtime_of(request)
    follower = await Follower.join(runtime.runs, thread_id, run_id, last_event_id or "-1")
    return _stream(runtime, follower, cancels=False)


@router.get("/{run_id}/stream")
@router.post("/{run_id}/stream")
@reads_thread
@streams
async def cancel_and_join_run(
    request: Request,
    thread_id: Id,
    run_id: Id,
    last_event_id: LastEventId = "-1",
    action: CancelAction | None = None,
    wait: bool = False,
) -> Response:
    """Like `join`. With `action` the run is cancelled first, and with `wait` that is all."""
    if action:
        await check_cancel(request, thread_id, action)
        cancel = by_client(request, action)
        runs = runtime_of(request).runs
        if await runs.cancel(thread_id, cancel, run_ids=[run_id], wait=wait) and wait:
            return Response(status_code=204)
    return await join_run(request, thread_id, run_id, last_event_id)


def _stream(runtime: Runtime, follower: Follower, *, cancels: bool) -> Response:
    headers = gateway_run_headers(follower.run)
    return run_stream(runtime, follower, headers, cancels=cancels, last=_END)


def _run(request: Request, run: Run) -> dict[str, Any]:
    payload, counters = runtime_of(request).run_payload(run), usage.counters_of(run)
    payload["stop_reason"] = payload.pop("cancel_reason")
    if run.assistant_id == default_assistant_id(run.graph_id):
        payload["assistant_id"] = run.graph_id
    shares = {"lead_agent_tokens": counters["total_tokens"], "subagent_tokens": 0}
    return payload | counters | shares | {"middleware_tokens": 0}
