"""Runs under `/api/threads`, in the shapes of DeerFlow's gateway."""

from typing import Annotated, Any, Literal

from fastapi import Header, Request, Response
from pydantic import BeforeValidator, ConfigDict, field_validator

from app.gateway.access import access_of, check_cancel, checks_itself, reads_thread
from app.gateway.fields import Limit, Offset, thread_path
from app.gateway.responses import LiveResponse, json_response, page_response, sse_frame
from app.gateway.routers.sdk.runs import by_client
from app.gateway.routers.threads import without_owner
from app.gateway.routing import make_router
from app.gateway.run_requests import CreateRun
from app.gateway.run_streams import closer, run_result, run_stream
from app.gateway.services import runtime_of
from deerflow.errors import ConflictError, InvalidInputError
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.model import CancelAction, Run, run_payload
from deerflow.runtime.options import as_list
from deerflow.runtime.runs import usage
from deerflow.runtime.runs.following import Follower
from deerflow.runtime.runs.launcher import Draft

router = make_router("Gateway runs", "/api/threads/{thread_id}/runs")

StreamMode = Literal[
    "values", "messages-tuple", "updates", "debug", "tasks", "checkpoints", "custom"
]
LastEventId = Annotated[str, Header()]

_END = sse_frame("end", b"null")
_ONLY_AT_THE_ROOT = (
    "webhook",
    "after_seconds",
    "on_completion",
    "stream_resumable",
    "feedback_keys",
)


class StartRun(CreateRun):
    """The SDK's body, narrowed. An unknown key is refused."""

    model_config = ConfigDict(extra="forbid")

    assistant_id: Name = ""
    multitask_strategy: Literal["reject", "interrupt", "rollback"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "cancel"
    stream_mode: Annotated[list[StreamMode], BeforeValidator(as_list)] = ["values"]  # type: ignore[assignment]

    @field_validator(*_ONLY_AT_THE_ROOT, mode="before")
    @classmethod
    def _is_unset(cls, value: Any) -> Any:
        if value:
            raise ValueError("is not taken under /api/threads; use /threads/{thread_id}/runs")
        return value

    @field_validator("if_not_exists")
    @classmethod
    def _is_create(cls, value: str) -> str:
        if value != "create":
            raise ValueError("must be 'create' or left out")
        return value


@router.post("")
@checks_itself
async def create_run(request: Request, thread_id: Id, body: StartRun) -> Response:
    draft = await draft_run(request, thread_id, body)
    await runtime_of(request).launcher.launch(draft)
    return json_response(_run(draft.run), headers=run_headers(draft.run))


@router.post("/stream")
@checks_itself
async def stream_run(request: Request, thread_id: Id, body: StartRun) -> Response:
    runtime, draft = runtime_of(request), await draft_run(request, thread_id, body)
    follower = await Follower.launch(runtime.launcher, draft, eager=True)
    return _stream(runtime, follower, cancels=body.on_disconnect == "cancel")


@router.post("/wait")
@checks_itself
async def wait_run(request: Request, thread_id: Id, body: StartRun) -> Response:
    """Return the final values, or `{status, error}`."""
    runtime, draft = runtime_of(request), await draft_run(request, thread_id, body)
    follower = await Follower.launch(runtime.launcher, draft, eager=False)
    return LiveResponse(
        run_result(runtime, follower, lambda error: {"status": "error", "error": error["message"]}),
        closer(runtime, follower, cancels=body.on_disconnect == "cancel"),
        "application/json",
        run_headers(draft.run),
    )


@router.get("")
async def list_runs(
    request: Request, thread_id: Id, limit: Limit | None = None, offset: Offset = 0
) -> Response:
    """Return the thread's runs, newest first: by default as many as a page may have."""
    runtime = runtime_of(request)
    limit = limit or runtime.config.server.max_page_size
    runs = await runtime.runs.store.page(thread_id, limit=limit + 1, offset=offset)
    page = [_run(run) for run in runs[:limit]]
    return page_response(page, offset, more=len(runs) > limit, total=None)


@router.get("/{run_id}")
async def get_run(request: Request, thread_id: Id, run_id: Id) -> Response:
    run, _ = await runtime_of(request).runs.store.get(thread_id, run_id)
    return json_response(_run(run))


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


async def draft_run(request: Request, thread_id: str, body: StartRun) -> Draft:
    if not body.assistant_id and (access := access_of(request)):
        await access.thread(thread_id, "read", may_be_new=True)
    body.assistant_id = body.assistant_id or await assistant_of(runtime_of(request), thread_id)
    draft = await body.draft(request, thread_id)
    if draft.new_thread and not access_of(request):  # with auth, its handlers say whose it is
        draft.new_thread.metadata = without_owner(draft.new_thread.metadata)
    draft.run.survives_rollback, draft.run.usage = True, usage.count()
    return draft


async def assistant_of(runtime: Runtime, thread_id: str) -> str:
    """Return the assistant for a run that names none: its thread's, or else the project's."""
    thread = await runtime.threads.find(thread_id)
    if name := (thread and thread.assistant_name) or runtime.graphs.default_id:
        return name
    raise InvalidInputError(
        "assistant_id: is required, as the thread has none and the project has several graphs: "
        + ", ".join(runtime.graphs.ids)
    )


def _stream(runtime: Runtime, follower: Follower, *, cancels: bool) -> Response:
    return LiveResponse(
        run_stream(runtime, follower, last=_END),
        closer(runtime, follower, cancels=cancels),
        headers=run_headers(follower.run),
    )


def run_headers(run: Run) -> dict[str, str]:
    return {"Content-Location": f"{thread_path(run.thread_id, '/api')}/runs/{run.run_id}"}


def _run(run: Run) -> dict[str, Any]:
    payload, counters = run_payload(run), run.usage or usage.count()
    payload["stop_reason"] = payload.pop("cancel_reason")
    if run.assistant_id == default_assistant_id(run.graph_id):
        payload["assistant_id"] = run.graph_id
    # Only the thread's own messages are counted, and those are the lead agent's.
    shares = {"lead_agent_tokens": counters["total_tokens"], "subagent_tokens": 0}
    return payload | counters | shares | {"middleware_tokens": 0}
