"""Following a whole thread."""

from collections.abc import Collection
from functools import partial
from typing import get_args

from fastapi import Request, Response
from langgraph_sdk.schema import ThreadStreamMode

from deerflow import jsonio
from deerflow.errors import DeerflowError, NotFoundError
from deerflow.persistence.events import Event, Head
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.events import names
from deerflow.runtime.events.payloads import state_payload
from deerflow.runtime.events.protocol import INPUT_ANSWERED
from deerflow.runtime.ids import Id
from deerflow.runtime.model import error_of
from deerflow.runtime.runs.following import parse_cursor

from ...auth.rules import stream_permission
from ...fields import LastEventId, Modes, listed, thread_path
from ...routing import make_router, streams
from ...services import runtime_of
from ...sse import LastFrame, frame_of, gap_frame, sse_frame, thread_stream

router = make_router("Thread streams")


@router.get("/threads/{thread_id}/stream")
@streams
async def join_thread_stream(
    request: Request,
    thread_id: Id,
    last_event_id: LastEventId = None,
    stream_mode: Modes = None,
    stream_modes: Modes = None,
) -> Response:
    """Stream a thread's events from now, or from after `Last-Event-ID`; -1 is its start."""
    runtime, allowed = runtime_of(request), get_args(ThreadStreamMode)
    modes = listed("stream_mode", stream_mode, allowed)
    modes = (modes + listed("stream_modes", stream_modes, allowed)) or ["run_modes"]
    await runtime.threads.require(thread_id)
    await runtime.threads.gate(thread_id)

    async def start(head: Head) -> int | None:
        return parse_cursor(last_event_id, head.highest) if last_event_id else head.newest

    frame = partial(_frame, runtime, thread_id, set(modes))
    location = f"{thread_path(thread_id)}/stream?stream_mode={','.join(modes)}"
    permission, headers = stream_permission(request, thread_id), {"Location": location}
    return await thread_stream(runtime, thread_id, start, frame, permission, headers=headers)


async def _frame(runtime: Runtime, thread_id: str, modes: Collection[str], event: Event) -> bytes:
    data = runtime.events.json
    follows_runs = "run_modes" in modes or "lifecycle" in modes
    match event.name:
        case names.THREAD_DELETED:
            return LastFrame()
        case names.GAP:  # the start and the end of a run never expire
            return gap_frame("expired") if "run_modes" in modes or "state_update" in modes else b""
        case names.STATE_UPDATED if "state_update" in modes:
            return await _state_frame(runtime, thread_id, event)
        case names.RUN_STARTED if follows_runs:
            return frame_of(runtime, event)
        case names.RUN_ENDED if follows_runs:
            error = "run_modes" in modes and jsonio.loads(data(event)).get("error")
            done = jsonio.dumps({"status": "run_done", "run_id": event.run_id})
            failure = sse_frame("error", jsonio.dumps(error)) if error else b""
            return failure + sse_frame("metadata", done, event.seq)
    if event.name == INPUT_ANSWERED and "lifecycle" in modes:
        answered = {"run_id": event.run_id, "answered": jsonio.loads(data(event))["interrupt_ids"]}
        return sse_frame("interrupts", jsonio.dumps(answered), event.seq)
    return frame_of(runtime, event) if "run_modes" in modes else b""


async def _state_frame(runtime: Runtime, thread_id: str, event: Event) -> bytes:
    checkpoint_id = jsonio.loads(runtime.events.json(event))["checkpoint_id"]
    try:
        reader = await runtime.threads.reader(await runtime.threads.get(thread_id))
        snapshot = await reader.aget(thread_config(thread_id, checkpoint_id))
        state = state_payload(snapshot, runtime.secrets)
        update = await reader.arender(thread_id, {"state": state, "thread_id": thread_id})
    except NotFoundError:  # it has been pruned since
        return gap_frame("expired")
    except DeerflowError as error:
        return sse_frame("error", jsonio.dumps(error_of(error)), event.seq)
    return sse_frame("state_update", jsonio.dumps(update), event.seq)
