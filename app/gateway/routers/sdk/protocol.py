"""The thread protocol: commands, and channels of events."""

from typing import Annotated, Any

from fastapi import Body, Header, Request, Response, WebSocket

from deerflow.errors import CheckpointModeMismatchError, DeerflowError, TooManyError
from deerflow.persistence.events import Event, Head
from deerflow.runtime.ids import Id
from deerflow.runtime.runs.following import parse_cursor

from ...auth.middleware import refuse
from ...auth.rules import awaits_thread, stream_permission
from ...errors import status_of
from ...protocol.channels import ChannelReader, Selection
from ...protocol.commands import CommandError, Commands, execute, refusal
from ...protocol.websocket import ProtocolSocket
from ...responses import json_response
from ...routing import make_router, streams
from ...services import runtime_of
from ...sse import sse_frame, thread_stream

router = make_router("Thread protocol", "/threads/{thread_id}")


@router.post("/commands")
@awaits_thread
async def send_command(request: Request, thread_id: Id, body: Annotated[Any, Body()]) -> Response:
    """Carry out `{id, method, params}`. A refusal is a 200 too, of the type `error`."""
    try:
        return json_response(await execute(body, Commands(request, thread_id).handlers))
    except CommandError as error:
        return json_response(refusal(body, error))
    except DeerflowError as error:
        if isinstance(error, CheckpointModeMismatchError | TooManyError) or status_of(error) >= 500:
            raise
        return json_response(refusal(body, error))


@router.post("/stream/events")
@awaits_thread
@streams
async def stream_events(
    request: Request,
    thread_id: Id,
    body: Selection,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """Replay the thread's recent events and stay open. The thread need not exist yet."""
    runtime = runtime_of(request)
    await runtime.threads.gate(thread_id)
    reader = ChannelReader(runtime.runs, thread_id)

    async def frame(event: Event) -> bytes:
        envelope = await reader.envelope(event, [body])
        return sse_frame(envelope.method, envelope.json, envelope.seq) if envelope else b""

    async def start(head: Head) -> int:
        since = parse_cursor(last_event_id, head.highest) if last_event_id else body.since
        return await reader.replay_start(since, head)

    permission = stream_permission(request, thread_id)
    return await thread_stream(runtime, thread_id, start, frame, permission)


@router.websocket("/stream/events")
@awaits_thread
async def open_socket(socket: WebSocket, thread_id: Id) -> None:
    try:
        give_back = runtime_of(socket).streams.take()
    except TooManyError as error:
        return await refuse(error, socket.scope, socket.receive, socket.send)
    try:
        await ProtocolSocket(socket, thread_id).serve()
    finally:
        give_back()
