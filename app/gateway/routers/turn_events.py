"""The turn events of one thread, and of all."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import Header, Query, Request, Response

from app.gateway.access import access_of, checks_itself, narrowed, stream_permission
from app.gateway.fields import Limit
from app.gateway.responses import (
    EVENT_STREAM,
    LiveResponse,
    ResponseAbandonedError,
    json_response,
    sse_frame,
)
from app.gateway.routing import make_router
from app.gateway.run_streams import gap_frame, with_heartbeats
from app.gateway.services import runtime_of
from deerflow import jsonio
from deerflow.persistence.columns import now
from deerflow.persistence.thread_meta.base import ThreadQuery
from deerflow.runtime.events.names import THREAD_DELETED
from deerflow.runtime.ids import Id
from deerflow.runtime.runs.following import parse_cursor
from deerflow.turns.audience import Audience
from deerflow.turns.events import TurnEvent, before_live_turn, follow, outside_the_log, turn_event
from deerflow.turns.feed import Feed

router = make_router("Turns", "/api")

After = Annotated[
    str,
    Query(
        pattern=r"^([0-9]{1,18}|-1|live)$",
        description="An event's `seq`. `live` starts with the running turn, or else now.",
    ),
]


@router.get("/threads/{thread_id}/events")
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
    store, limit = runtime.runs.store.events, limit or runtime.config.server.max_page_size
    start = await before_live_turn(store, thread_id) if after == "live" else int(after)
    found, _ = await store.read_lasting(thread_id, start, limit + 1)
    events = [event for each in found[:limit] if (event := turn_event(store, thread_id, each))]
    more = {"after": found[limit - 1].seq} if len(found) > limit else {}
    return json_response({"events": events, **more})


@router.get("/events")
@checks_itself
async def stream_all_events(request: Request) -> Response:
    """Stream the turn events of all the caller's threads, from now on."""
    access, runtime = access_of(request), runtime_of(request)
    audience = Audience(access, await narrowed(request, ThreadQuery())) if access else None
    feed: Feed = request.app.state.feed
    seconds, reader = runtime.config.server.heartbeat_seconds, await feed.join()

    async def chunks() -> AsyncIterator[bytes]:
        while reader.waiting or not reader.is_dropped:
            yield b"".join(
                [
                    _frame({**event, "thread_id": news.thread_id})
                    for news in await reader.read(seconds / 4)
                    if audience is None or await audience.admits(news)
                    for event in news.events
                ]
            )
        raise ResponseAbandonedError  # so that a client comes back

    return LiveResponse(with_heartbeats(chunks(), seconds), lambda _: feed.leave(reader))


async def _stream(request: Request, thread_id: str, after: str) -> Response:
    runtime, permission = runtime_of(request), stream_permission(request, thread_id)
    store, seconds = runtime.runs.store.events, runtime.config.server.heartbeat_seconds

    async def chunks() -> AsyncIterator[bytes]:
        if start is None:
            yield gap_frame("unknown_id")
        async for batch in follow(store, subscription, start or 0, seconds / 4):
            frames: list[bytes] = []
            for event in batch:
                if event.name == THREAD_DELETED:
                    yield b"".join([*frames, _frame(outside_the_log("thread.deleted", now()))])
                    return
                if shown := turn_event(store, thread_id, event):
                    verdict = await permission.check(event) if permission else "send"
                    if verdict == "stop":
                        return
                    if verdict == "send":
                        frames.append(_frame(shown, event.seq))
            yield b"".join(frames)
        raise ResponseAbandonedError

    with ExitStack() as stack:
        subscription = stack.enter_context(runtime.runs.log.subscribe(thread_id))
        subscription.eager = False  # what it shows is flushed at once in any case
        start: int | None
        if after == "live":
            start = await before_live_turn(store, thread_id)
        else:
            start = parse_cursor(after, await store.last_seq(thread_id))
        stack.pop_all()
    return LiveResponse(with_heartbeats(chunks(), seconds), lambda _: subscription.close())


def _frame(event: TurnEvent, event_id: int | None = None) -> bytes:
    return sse_frame(event["type"], jsonio.dumps(event), event_id)
