"""The response that stays open for a tool call."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack

from starlette.requests import Request

from deerflow import jsonio
from deerflow.runtime.model import RunError

from ..auth.rules import UNTIL_REFUSED_KEY
from ..services import runtime_of
from ..sse import EVENT_STREAM, LastFrame, LiveResponse, heartbeat
from .calls import Call, response_to
from .library import Json

#: Clients try to come back only twice, so this is half the time that a restart may take.
_RETRY_MILLISECONDS = 5000


async def stream_call(request: Request, begin: Callable[[], Awaitable[Call]]) -> LiveResponse:
    """Only calls count against `max_open_streams`, or a full server could not be told to cancel."""
    runtime = runtime_of(request)
    with ExitStack() as stack:
        give_back = stack.callback(runtime.streams.take())
        call = await begin()
        stack.pop_all()
    client = call.runs.client
    # Clients limit the size of an event, and not that of JSON. A session may need its stream.
    sends_events = client.streams and (client.session is not None or call.runs.reports)

    def event_id() -> bytes:
        return b"id: %b\r\n" % call.place.encode().encode() if client.resumes else b""

    def frame(message: Json) -> bytes:
        data = jsonio.dumps(message)
        if not sends_events:
            return data
        if "result" in message:  # with an id, a client would come back for more
            return b"event: message\r\ndata: %b\r\n\r\n" % data
        return b"event: message\r\n%bdata: %b\r\n\r\n" % (event_id(), data)

    async def chunks() -> AsyncGenerator[bytes, None]:
        if client.resumes:
            yield b"%bretry: %d\r\ndata: \r\n\r\n" % (event_id(), _RETRY_MILLISECONDS)
        async for message in call.messages():
            yield LastFrame(frame(message)) if "result" in message else frame(message)

    def refusal(error: RunError) -> bytes:
        return frame(response_to(call.runs, call.unfinished(error["message"])))

    def close(left: bool) -> None:
        give_back()
        call.close(left=left)

    media_type = EVENT_STREAM if sends_events else "application/json"
    response = LiveResponse(chunks(), close, media_type, None, refusal, heartbeat(runtime))
    response.until_refused = request.scope.get(UNTIL_REFUSED_KEY)
    return response
