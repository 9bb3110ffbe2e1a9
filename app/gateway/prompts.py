"""Runs whose input is made from their thread as it is, for every protocol."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

from starlette.requests import Request

from deerflow.persistence.assistants import Assistant
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.runs.following import Follower
from deerflow.runtime.runs.launcher import RunRequest
from deerflow.turns.closing import appends
from deerflow.turns.prompting import plan_addition, unchanged_since
from deerflow.turns.reading import CHANNEL, MessageReader

from .assistants import graph_of
from .auth.rules import access_of
from .services import runtime_of

#: How long a request waits for the thread's run to be told to stop, and then for it to do so.
_NOTICE_SECONDS, _STOP_SECONDS = 0.5, 6
_POLL_SECONDS = 0.02


async def continuation(
    request: Request, assistant: Assistant, thread_id: str, given: dict[str, Any], *, queues: bool
) -> tuple[dict[str, Any], int | None]:
    """Return the input that adds the messages of `given` to a thread's conversation.

    With it comes the thread's last event, if the input is right only until its next. `queues`
    is whether the run will wait for a busy thread by itself.
    """
    runtime = runtime_of(request)
    if access := access_of(request):
        await access.thread(thread_id, "read", may_be_new=True)
    if not queues:
        await is_soon_free(runtime, thread_id)
    seq, graph = await runtime.events.last_seq(thread_id), await graph_of(request, assistant)
    thread = await runtime.threads.find(thread_id)
    if thread is None or CHANNEL not in graph.channels:  # an entrypoint keeps its own history
        return given, None
    if thread.record["status"] == "busy" and appends(graph):
        return given, None
    plan = await plan_addition(MessageReader(runtime.threads, thread), graph, given[CHANNEL])
    return given | plan.input, seq if plan.depends_on_state else None


async def start_unless_changed(
    runtime: Runtime, asked: RunRequest, seq: int | None, *, streams: bool = True
) -> Follower:
    """Start a run and follow it. With `seq`, a thread that has had a later event refuses it."""
    if seq is None:
        return await runtime.launcher.start(asked, streams=streams)
    prepared = await runtime.launcher.prepare(asked)
    prepared.check, thread_id = unchanged_since(seq, prepared.check), prepared.run.thread_id
    with ExitStack() as stack:
        subscription = stack.enter_context(runtime.runs.log.subscribe(thread_id))
        subscription.eager, prepared.run.awaited = streams, not streams
        admission = await runtime.launcher.launch(prepared)
        if admission.is_repeat:
            return await Follower.join(
                runtime.runs, thread_id, prepared.run.run_id, streams=streams
            )
        stack.pop_all()
    subscription.seek(admission.after_seq, admission.after_seq)
    return Follower(runtime.runs, prepared.run, subscription)


async def is_soon_free(runtime: Runtime, thread_id: str) -> bool:
    """A client that stops a run is not told when it has, and may send its next request at once."""
    began = time.monotonic()
    while (record := await runtime.threads.threads.get(thread_id)) and record["status"] == "busy":
        if (waited := time.monotonic() - began) > _NOTICE_SECONDS:
            newest = await runtime.runs.store.page(thread_id, limit=1)
            if waited > _STOP_SECONDS or any(run.is_live and not run.cancel for run in newest):
                return False
        await asyncio.sleep(_POLL_SECONDS)
    return True
