"""The turn events of one thread, and of all."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from fastapi import Header, Query, Request, Response

from deerflow import jsonio
from deerflow.persistence.columns import now
from deerflow.persistence.events import Event, Head
from deerflow.persistence.thread_meta.base import ThreadQuery
from deerflow.runtime.events.names import THREAD_DELETED
from deerflow.runtime.ids import Id
from deerflow.runtime.runs.following import parse_cursor
from deerflow.turns.audience import Audience
from deerflow.turns.events import TurnEvent, before_live_turn, outside_the_log, turn_event
from deerflow.turns.feed import Feed, News

from ..auth.rules import access_of, checks_itself, narrowed, stream_permission
from ..fields import Limit
from ..responses import json_response
from ..routing import make_router, streams
from ..services import runtime_of
from ..sse import (
    EVENT_STREAM,
    LastFrame,
    LiveResponse,
    event_stream,
    heartbeat,
    sse_frame,
    thread_stream,
)

router = make_router("Turns", "/api")

After = Annotated[
    str,
    Query(
        pattern=r"^([0-9]{1,18}|-1|live)$",
        description="An event's `seq`. `live` starts with the running turn, or else now.",
    ),
]


@router.get("/threads/{thread_id}/events")
@streams
async def get_events(
    request: Request,
    thread_id: Id,
    after: After = "0",
    limit: Limit | None = None,
    last_event_id: Annotated[str, Header()] = "",
) -> Response:
    """Return a thread's turn events. With `Accept: text/event-stream`, go on as they happen."""
    runtime = runtime_of(request)
    await runtime.threads.require(thread_id)
    if EVENT_STREAM in request.headers.get("accept", ""):
        return await _stream(request, thread_id, last_event_id or after)
    store, limit = runtime.events, limit or runtime.config.server.max_page_size
    start = await before_live_turn(store, thread_id) if after == "live" else int(after)
    found, _ = await store.read_lasting(thread_id, start, limit + 1)
    events = [event for each in found[:limit] if (event := turn_event(store, thread_id, each))]
    more = {"after": found[limit - 1].seq} if len(found) > limit else {}
    return json_response({"events": events, **more})


@router.get("/events")
@checks_itself
@streams
async def stream_all_events(request: Request) -> Response:
    """Stream the turn events of all the caller's threads, from now on."""
    access, runtime = access_of(request), runtime_of(request)
    audience = Audience(access, await narrowed(request, ThreadQuery())) if access else None
    feed: Feed = request.app.state.feed
    reader = await feed.join()

    async def batches() -> AsyncIterator[Sequence[News]]:
        while reader.waiting or not reader.is_dropped:
            yield await reader.read()

    async def frames(news: News) -> bytes:
        if audience and not await audience.admits(news):
            return b""
        return b"".join(_frame({**event, "thread_id": news.thread_id}) for event in news.events)

    return LiveResponse(
        event_stream(batches(), frames), lambda _: feed.leave(reader), heartbeat=heartbeat(runtime)
    )


async def _stream(request: Request, thread_id: str, after: str) -> Response:
    runtime, permission = runtime_of(request), stream_permission(request, thread_id)

    async def start(head: Head) -> int | None:
        if after == "live":
            return await before_live_turn(runtime.events, thread_id)
        return parse_cursor(after, head.highest)

    async def frame(event: Event) -> bytes:
        if event.name == THREAD_DELETED:
            return LastFrame(_frame(outside_the_log("thread.deleted", now())))
        shown = turn_event(runtime.events, thread_id, event)
        return _frame(shown, event.seq) if shown else b""

    return await thread_stream(runtime, thread_id, start, frame, permission, only_lasting=True)


def _frame(event: TurnEvent, event_id: int | None = None) -> bytes:
    return sse_frame(event["type"], jsonio.dumps(event), event_id)
