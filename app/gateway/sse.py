"""Responses that stay open: streams of events, and waits for a result."""

import asyncio
import math
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, aclosing
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deerflow import jsonio
from deerflow.errors import DeerflowError
from deerflow.pacing import Pacer
from deerflow.persistence.events import Event, Head
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.events import names
from deerflow.runtime.events.translation import mode_of
from deerflow.runtime.model import RunError, error_of
from deerflow.runtime.permissions.streams import StreamPermission, Verdict
from deerflow.runtime.runs.following import Follower
from deerflow.turns.events import lasting_events

T = TypeVar("T")

_CHUNK_BYTES = 64 * 1024
_HEARTBEAT = b": heartbeat\r\n\r\n"
#: Heartbeats go out at this many moments in their interval. Waking for each would cost far more.
_STEPS = 10
_REFUSED = "The credentials of this request are no longer accepted, and the run goes on"
EVENT_STREAM = "text/event-stream"


class ResponseAbandonedError(Exception):
    """Raised by the chunks of a `LiveResponse` to close its connection without an ending."""


class LastFrame(bytes):
    """A frame after which its stream ends."""


class LiveResponse(Response):
    """Sends each chunk as it comes. `on_close` is always called, and told if the client left."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        on_close: Callable[[bool], None],
        media_type: str = EVENT_STREAM,
        headers: Mapping[str, str] | None = None,
        refusal: Callable[[RunError], bytes] | None = None,
        heartbeat: float | None = None,
    ) -> None:
        """`refusal` is its ending if its credentials run out. Without one it is broken off.

        It is never silent for longer than `heartbeat` seconds.
        """
        self._refusal, self._heartbeat = refusal, heartbeat
        #: When the last chunk went out. It is infinite while one is on its way.
        self._sent_at = math.inf
        self._beating: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self.until_refused: Callable[[], Awaitable[DeerflowError]] | None = None
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(
            {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})}
        )
        self._chunks = chunks
        self.on_close = [on_close]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, left, refused = asyncio.current_task(), False, None
        assert sending

        async def watch() -> None:
            nonlocal left
            while (await receive())["type"] != "http.disconnect":
                pass
            left = True
            stop_watching()
            sending.cancel()

        async def recheck(until_refused: Callable[[], Awaitable[DeerflowError]]) -> None:
            nonlocal refused
            refused = await until_refused()
            stop_watching()
            sending.cancel()

        def stop_watching() -> None:
            for watcher in watchers:
                watcher.cancel()
            if self._beating:
                self._beating.cancel()

        watchers = [asyncio.create_task(watch())]
        if self.until_refused:
            watchers.append(asyncio.create_task(recheck(self.until_refused)))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            # In a task of its own, or each token would resume every middleware above this call.
            await asyncio.create_task(self._send_chunks(send, stop_watching))
        except ResponseAbandonedError:
            pass
        except asyncio.CancelledError:
            if not ((left or refused) and sending.uncancel() == 0):
                raise
            if refused and self._refusal:
                error = RunError(error="UnauthenticatedError", message=f"{_REFUSED}: {refused}")
                await send({"type": "http.response.body", "body": self._refusal(error)})
        finally:
            stop_watching()
            for close in self.on_close:
                close(left)

    async def _send_chunks(self, send: Send, before_end: Callable[[], None]) -> None:
        last = b""
        self._sent_at, was_large, pacer = time.monotonic(), False, Pacer()
        self._beat_when_due(send)
        async with aclosing(self._chunks) as chunks:
            async for chunk in chunks:
                if not chunk:
                    continue
                self._sent_at = math.inf
                if was_large:  # as in a long replay
                    await pacer.pause()
                if isinstance(self._beating, asyncio.Task):
                    await self._beating
                if type(chunk) is LastFrame:
                    last = bytes(chunk)  # it goes out in one write with the response's end
                    break
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                self._sent_at, was_large = time.monotonic(), len(chunk) > _CHUNK_BYTES // 2
        before_end()
        await send({"type": "http.response.body", "body": last})

    def _beat_when_due(self, send: Send) -> None:
        """One timer that is set again when it rings costs a token nothing."""
        if self._heartbeat is None:
            return
        at, step = time.monotonic(), self._heartbeat / _STEPS
        due = (min(self._sent_at, at) + self._heartbeat) // step * step
        if due - at > step / 2:
            loop = asyncio.get_running_loop()
            self._beating = loop.call_later(due - at, self._beat_when_due, send)
        else:
            self._beating = asyncio.create_task(self._beat(send))

    async def _beat(self, send: Send) -> None:
        if self._sent_at < math.inf:
            beat = _HEARTBEAT if self.media_type == EVENT_STREAM else b"\n"
            await send({"type": "http.response.body", "body": beat, "more_body": True})
        if self._sent_at < math.inf:
            self._sent_at = time.monotonic()
        self._beat_when_due(send)


def sse_frame(name: str, data: bytes, event_id: int | None = None) -> bytes:
    if not name.isprintable():  # a node's name is part of its events' names
        name = " ".join(name.splitlines())
    end = b"\r\nid: %d\r\n\r\n" % event_id if event_id else b"\r\n\r\n"
    return b"".join([b"event: ", name.encode(errors="replace"), b"\r\ndata: ", data, end])


def gap_frame(reason: str) -> bytes:
    return sse_frame("gap", jsonio.dumps({"reason": reason}))


async def event_stream(
    batches: AsyncIterator[Sequence[T]],
    frame: Callable[[T], Awaitable[bytes]],
    *,
    first: bytes = b"",
    last: Callable[[], bytes] | None = None,
    check: Callable[[T], Awaitable[Verdict]] | None = None,
) -> AsyncGenerator[bytes, None]:
    """Yield the frame of each item that `check` lets through, with those of a batch in one chunk.

    When `batches` end, a stream without a `last` frame is broken off, since only then do the SDKs
    come back.
    """
    yield first
    async for batch in batches:
        frames: list[bytes] = []
        size = 0
        for item in batch:
            verdict = await check(item) if check else "send"
            if verdict == "skip":
                continue
            data = LastFrame() if verdict == "stop" else await frame(item)
            if frames and size + len(data) > _CHUNK_BYTES:
                yield b"".join(frames)  # which does not copy a large frame, as that is alone
                frames, size = [], 0
            frames.append(data)
            size += len(data)
            if type(data) is LastFrame:
                yield b"".join(frames)
                return
        yield b"".join(frames)
    if last is None:
        raise ResponseAbandonedError
    yield last()


async def thread_stream(
    runtime: Runtime,
    thread_id: str,
    start: Callable[[Head], Awaitable[int | None]],
    frame: Callable[[Event], Awaitable[bytes]],
    permission: StreamPermission | None,
    *,
    headers: Mapping[str, str] | None = None,
    only_lasting: bool = False,
) -> LiveResponse:
    """Stream a thread's events for as long as `permission` allows.

    `start` is told how far the log reaches. It returns the cursor, or None if that is unknown.
    """
    with ExitStack() as stack:
        subscription = stack.enter_context(runtime.runs.log.subscribe(thread_id))
        subscription.eager = not only_lasting  # those are flushed at once in any case
        head = await runtime.events.head(thread_id)
        subscription.thread_key = head.thread_key
        after = await start(head)
        stack.pop_all()
    if only_lasting:
        batches = lasting_events(runtime.events, subscription, after or 0)
    else:
        subscription.seek(head.newest if after is None else after, head.newest)
        batches = subscription.batches()
    first = gap_frame("unknown_id") if after is None else b""
    check = permission.check if permission else None
    body = event_stream(batches, frame, first=first, check=check)
    return LiveResponse(
        body, lambda _: subscription.close(), headers=headers, heartbeat=heartbeat(runtime)
    )


def run_stream(
    runtime: Runtime,
    follower: Follower,
    headers: Mapping[str, str],
    *,
    cancels: bool,
    modes: Collection[str] = (),
    namespaces: Collection[str] = (),
    last: bytes = b"",
) -> LiveResponse:
    """Stream a run's events. If it `cancels`, a client that leaves takes the run with it."""

    async def frame(event: Event) -> bytes:
        return frame_of(runtime, event, modes) if _is_within(event.name, namespaces) else b""

    first = gap_frame("unknown_id") if follower.lost else b""
    if follower.run.error and follower.subscription.is_current:
        first += sse_frame("error", jsonio.dumps(follower.run.error))
    body = event_stream(
        follower.batches(), frame, first=first, last=lambda: last if follower.ended else b""
    )
    return LiveResponse(
        body,
        lambda left: follower.close(cancel=cancels and left),
        headers=headers,
        refusal=lambda error: sse_frame("error", jsonio.dumps(error)),
        heartbeat=heartbeat(runtime),
    )


def run_result(
    runtime: Runtime,
    follower: Follower,
    headers: Mapping[str, str],
    *,
    cancels: bool,
    failure: Callable[[RunError], Any],
) -> LiveResponse:
    """Answer with the run's output, or the `failure` of its error. Newlines fill the wait."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        async for _ in follower.batches():
            pass
        if not follower.ended:
            raise ResponseAbandonedError  # the SDKs then come back to its `Location`
        if follower.error:
            yield jsonio.dumps(failure(follower.error))
            return
        try:
            output = await runtime.output(follower)
        except DeerflowError as problem:
            yield jsonio.dumps(failure(error_of(problem)))
        else:
            urls = follower.feedback and runtime.events.json(follower.feedback)
            output = _with_feedback(output, urls) if urls else output
            yield LastFrame(output) if len(output) < _CHUNK_BYTES else output  # which copies it

    return LiveResponse(
        chunks(),
        lambda left: follower.close(cancel=cancels and left),
        "application/json",
        headers,
        lambda error: jsonio.dumps(failure(error)),
        heartbeat(runtime),
    )


def frame_of(runtime: Runtime, event: Event, modes: Collection[str] = ()) -> bytes:
    """Return what a client of a run's stream sees of `event`, which may be nothing."""
    data = runtime.events.json
    if names.is_stream_event(event.name):
        is_wanted = (
            not modes or event.name == names.FEEDBACK or not mode_of(event.name).isdisjoint(modes)
        )
        return sse_frame(event.name, data(event), event.seq) if is_wanted else b""
    if event.name == names.RUN_STARTED:
        metadata = {"run_id": event.run_id, **jsonio.loads(data(event))}
        return sse_frame("metadata", jsonio.dumps(metadata), event.seq)
    if event.name == names.RUN_ENDED and (error := jsonio.loads(data(event)).get("error")):
        return sse_frame("error", jsonio.dumps(error), event.seq)
    if event.name == names.GAP:
        return gap_frame("expired")
    return b""


def heartbeat(runtime: Runtime) -> float:
    return runtime.config.server.heartbeat_seconds


def _with_feedback(output: bytes, urls: bytes) -> bytes:
    """An output that is no object has no place for them."""
    if not output.startswith(b"{"):
        return output
    return b'%b%b"__feedback__":%b}' % (output[:-1], b"" if output == b"{}" else b",", urls)


def _is_within(name: str, namespaces: Collection[str]) -> bool:
    """Whether an event is at or below one of `namespaces`, and not from a subagent of it.

    A subagent is a subgraph that a tool calls. Its lifecycle shows in every namespace above it.
    """
    if not namespaces or not names.is_stream_event(name):
        return True
    mode, *path = name.split("|")
    for prefix in (namespace.split("|") if namespace else [] for namespace in namespaces):
        if path[: len(prefix)] == prefix:
            below = path[len(prefix) :]
            in_subagent = any(part.startswith("tools:") for part in below)
            if below if mode == "lifecycle" else not in_subagent:
                return True
    return False
