"""A run's events and result, on the wire."""

import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import ExitStack
from typing import Any

from app.gateway.responses import HEARTBEAT, LiveResponse, ResponseAbandonedError, sse_frame
from deerflow import jsonio
from deerflow.errors import DeerflowError
from deerflow.pacing import Pacer
from deerflow.persistence.events import Event
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.stored import output_of
from deerflow.runtime.events import names
from deerflow.runtime.events.translation import mode_of
from deerflow.runtime.model import Run, RunError, error_of
from deerflow.runtime.permissions.streams import StreamPermission
from deerflow.runtime.runs.following import Follower

_CHUNK_BYTES = 64 * 1024


def closer(runtime: Runtime, follower: Follower, *, cancels: bool) -> Callable[[bool], None]:
    """Return what ends a response. If `cancels`, a client that leaves takes its run with it."""

    def close(client_left: bool) -> None:
        follower.close()
        if cancels and client_left and not follower.ended:
            reason = "The client disconnected"
            runtime.runs.cancel_soon(follower.run, {"action": "interrupt", "reason": reason})

    return close


def frame_of(runtime: Runtime, event: Event, modes: Collection[str] = ()) -> bytes:
    """Return what a client of a run's stream sees of `event`, which may be nothing."""
    data = runtime.runs.store.events.json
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


def joined(frames: Iterable[bytes]) -> Iterator[bytes]:
    """Join small frames, for fewer writes. Yields at least once, if only b""."""
    chunk: list[bytes] = []
    size = 0
    for frame in frames:
        if chunk and size + len(frame) > _CHUNK_BYTES:
            yield b"".join(chunk)  # which does not copy a large frame, as that is alone
            chunk, size = [], 0
        chunk.append(frame)
        size += len(frame)
    yield b"".join(chunk)


def gap_frame(reason: str) -> bytes:
    return sse_frame("gap", jsonio.dumps({"reason": reason}))


async def with_heartbeats(
    chunks: AsyncIterator[bytes], seconds: float, beat: bytes = HEARTBEAT
) -> AsyncGenerator[bytes, None]:
    """Pass on `chunks`, which must yield, if only b"", four times in `seconds`."""
    last, was_large, pacer = time.monotonic(), False, Pacer()
    async for chunk in chunks:
        if was_large and chunk:  # as in a long replay
            await pacer.pause()
        if chunk or time.monotonic() - last >= seconds * 0.75:
            last, was_large = time.monotonic(), len(chunk) > _CHUNK_BYTES // 2
            yield chunk or beat


def run_stream(
    runtime: Runtime,
    follower: Follower,
    modes: Collection[str] = (),
    last: bytes = b"",
    namespaces: Collection[str] = (),
) -> AsyncGenerator[bytes, None]:
    """Return a run's events as SSE. `last` is sent once the run has ended."""
    seconds = runtime.config.server.heartbeat_seconds

    async def chunks() -> AsyncIterator[bytes]:
        if follower.lost:
            yield gap_frame("unknown_id")
        if follower.run.error and follower.subscription.is_current:
            yield sse_frame("error", jsonio.dumps(follower.run.error))
        async for batch in follower.batches(seconds / 4):
            wanted = (event for event in batch if _is_within(event.name, namespaces))
            for chunk in joined(frame_of(runtime, event, modes) for event in wanted):
                yield chunk
        if follower.ended:
            yield last

    return with_heartbeats(chunks(), seconds)


async def endless_response(
    runtime: Runtime,
    thread_id: str,
    start: Callable[[int], Awaitable[int | None]],
    frame: Callable[[Event], Awaitable[bytes | None]],
    headers: Mapping[str, str] | None = None,
    *,
    permission: StreamPermission | None,
) -> LiveResponse:
    """Send the frame of each event of a thread, until one is None or `permission` has had enough.

    `start` is told the newest event's number. It returns the cursor, or None if that is unknown.
    """
    seconds = runtime.config.server.heartbeat_seconds

    async def chunks() -> AsyncIterator[bytes]:
        if after is None:
            yield gap_frame("unknown_id")
        while (events := await subscription.read(seconds / 4)) is not None:
            chunk = bytearray()
            for event in events:
                verdict = await permission.check(event) if permission else "send"
                if verdict == "skip":
                    continue
                if verdict == "stop" or (data := await frame(event)) is None:
                    yield bytes(chunk)
                    return
                chunk += data
                if len(chunk) > _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
            yield bytes(chunk)
        raise ResponseAbandonedError  # the SDKs come back only to a stream that broke off

    with ExitStack() as stack:
        subscription = stack.enter_context(runtime.runs.log.subscribe(thread_id))
        newest = await runtime.runs.store.events.last_seq(thread_id)
        after = await start(newest)
        subscription.seek(newest if after is None else after, newest)
        stack.pop_all()
    body = with_heartbeats(chunks(), seconds)
    return LiveResponse(body, lambda _: subscription.close(), headers=headers)


def run_result(
    runtime: Runtime, follower: Follower, failure: Callable[[RunError], Any]
) -> AsyncGenerator[bytes, None]:
    """Return the run's output as JSON, after newlines for as long as that takes.

    `failure` gives the body for a run that ends in an error.
    """
    seconds, events = runtime.config.server.heartbeat_seconds, runtime.runs.store.events

    async def chunks() -> AsyncIterator[bytes]:
        result, feedback, error = None, None, follower.run.error
        async for batch in follower.batches(seconds / 4):
            for event in batch:
                if event.name == names.RUN_RESULT:
                    result = event
                elif event.name == names.FEEDBACK:
                    feedback = events.json(event)
                elif event.name == names.RUN_ENDED:
                    error = jsonio.loads(events.json(event)).get("error")
            yield b""
        if not follower.ended:
            # Breaking the response off makes the SDKs come back to its `Location`.
            raise ResponseAbandonedError
        try:
            if error is None:
                output = (
                    events.json(result) if result else await _latest_output(runtime, follower.run)
                )
                yield _with_feedback(output, feedback) if feedback else output
                return
        except DeerflowError as problem:
            error = error_of(problem)
        yield jsonio.dumps(failure(error))

    return with_heartbeats(chunks(), seconds, b"\n")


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


async def _latest_output(runtime: Runtime, run: Run) -> bytes:
    """Return the thread's output, for a run that has left none, or whose own has expired."""
    accessor = await runtime.threads.reader(await runtime.threads.get(run.thread_id))
    state = await accessor.aget(thread_config(run.thread_id))
    output = output_of(accessor.graph if accessor.has_graph else None, state)
    return jsonio.dumps(await accessor.arender(run.thread_id, output))
