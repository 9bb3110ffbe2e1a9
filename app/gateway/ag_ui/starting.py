"""Starting the run that a `RunAgentInput` asks for."""

import asyncio
from dataclasses import replace

from ag_ui.core import RunAgentInput
from starlette.requests import Request

from deerflow.errors import ConflictError, GraphUnavailableError, NotFoundError, ThreadBusyError
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.idempotency import IdempotencyKey
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.runs.following import Follower

from ..assistants import graph_of, interface_of, runnable_assistant
from ..auth.rules import user_of_request
from ..prompts import is_soon_free, start_unless_changed
from ..run_requests import CreateRun, key_of, run_request
from ..services import runtime_of
from .history import last_given
from .planning import Planner, Properties
from .translation import STREAM_OPTIONS
from .view import View, check_read, view_of


async def start(
    request: Request, name: str, body: RunAgentInput, properties: Properties
) -> Follower | View:
    """Return a follower of the run or, if the request needs none, the thread."""
    runtime, thread_id = runtime_of(request), body.thread_id
    assistant = await runnable_assistant(request, name)
    await check_read(request, thread_id)
    key = await _key(request, assistant, body)
    if follower := await _repeated(runtime, thread_id, key):
        return follower
    if not await is_soon_free(runtime, thread_id):
        if follower := await _repeated(runtime, thread_id, key):  # its twin has come meanwhile
            return follower
        raise ThreadBusyError(thread_id)
    seq = await runtime.events.last_seq(thread_id)
    view = await view_of(request, thread_id)
    try:
        graph, interface = (
            await graph_of(request, assistant),
            await interface_of(request, assistant),
        )
    except GraphUnavailableError:  # its factory may need a run. If not, the run says what is wrong.
        graph, interface = None, None
    if (options := await Planner(body, view, graph, interface).options(properties)) is None:
        return view
    fixed = {
        "assistant_id": assistant.assistant_id,
        "if_not_exists": "create",
        "multitask_strategy": "reject",
        "keep_stopped_turn": True,
    }
    run = CreateRun.model_validate(options | STREAM_OPTIONS | fixed)
    asked = await run_request(request, thread_id, run, with_key=False)
    return await start_unless_changed(runtime, replace(asked, key=key), seq)


async def _key(request: Request, assistant: Assistant, body: RunAgentInput) -> IdempotencyKey:
    """A `runId` alone makes no repeat, since some clients use one for several requests."""
    if key := await key_of(request, body.thread_id):
        return key
    user = user_of_request(request)
    scope = ["ag-ui", user and user.identity, assistant.assistant_id, body.thread_id]
    properties = runtime_of(request).secrets.masked_fields(body.forwarded_props)
    asked = [last_given(body.messages) or body.state, body.resume, properties]
    return await asyncio.to_thread(IdempotencyKey.of, body.run_id, [*scope, *asked], None)


async def _repeated(runtime: Runtime, thread_id: str, key: IdempotencyKey) -> Follower | None:
    if not (run_id := await runtime.runs.store.database.alookup(key.run_made)):
        return None
    try:
        return await Follower.join(runtime.runs, thread_id, run_id)
    except NotFoundError:
        raise ConflictError("runId: it has made a run that has been deleted") from None
