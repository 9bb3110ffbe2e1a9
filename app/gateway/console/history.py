"""What the console's views History and Graph, and its state editor, ask for."""

import asyncio
from typing import Annotated

from fastapi import Request, Response
from pydantic import ConfigDict, Field

from deerflow.console import states, tree
from deerflow.console.tasks import TaskReader
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.editing import StatePatch
from deerflow.runtime.checkpoint_state.editing.patch import Operation
from deerflow.runtime.graphs.inspection import drawing_with_subgraphs
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields
from deerflow.runtime.threads import Thread

from .. import services
from ..auth.rules import access_of
from ..fields import Limit
from ..responses import json_response
from ..routing import make_router

router = make_router("Console", "/api/console/threads/{thread_id}")


class PatchValues(Fields):
    model_config = ConfigDict(extra="forbid")  # a mistyped `dry_run` must not save

    patch: list[Operation] = Field(description="A JSON Patch (RFC 6902) of the `document`.")
    checkpoint_id: Name | None = Field(None, description="By default the latest.")
    version: str | None = Field(None, description="As it was read. Any other is a conflict.")
    as_node: Name | None = Field(None, description="Run what follows it, not what was to run.")
    dry_run: bool = False


@router.get("/checkpoints")
async def list_checkpoints(
    request: Request,
    thread_id: Id,
    ns: Name = "",
    limit: Annotated[Limit, Field(le=200)] = 50,
    before: Name | None = None,
) -> Response:
    """List checkpoints without their values, newest first."""
    reader = await _reader(request, thread_id)
    return json_response(await tree.steps_of(reader, thread_id, ns, limit, before))


@router.get("/checkpoints/{checkpoint_id}")
async def describe_checkpoint(
    request: Request, thread_id: Id, checkpoint_id: Name, ns: Name = ""
) -> Response:
    """Give as much of a checkpoint's state as can be read."""
    config = thread_config(thread_id, checkpoint_id, ns)
    found = await states.describe(await _reader(request, thread_id), config)
    metadata = services.secrets_of(request).masked(found["metadata"] or {})
    return json_response(found | {"metadata": metadata})


@router.get("/checkpoints/{checkpoint_id}/changes")
async def list_changes(
    request: Request, thread_id: Id, checkpoint_id: Name, ns: Name = ""
) -> Response:
    """Compare a checkpoint's state with its parent's."""
    config = thread_config(thread_id, checkpoint_id, ns)
    return json_response(await states.difference(await _reader(request, thread_id), config))


@router.get("/tasks")
async def list_tasks(
    request: Request,
    thread_id: Id,
    ns: Name = "",
    checkpoint_id: Name | None = None,
    task_id: Name | None = None,
) -> Response:
    """List the tasks that run from a checkpoint, by default the latest, with their outcomes."""
    runtime = services.runtime_of(request)
    shows = runtime.config.server.show_tracebacks
    # A traceback has the project's paths and source, which are not its tenants' to see.
    shows = runtime.authorizer is None if shows is None else shows
    tasks = TaskReader(await _reader(request, thread_id), shows)
    return json_response(await tasks.tasks(thread_config(thread_id, checkpoint_id, ns), task_id))


@router.get("/graph")
async def draw_graph(request: Request, thread_id: Id, subgraph: Name = "") -> Response:
    """Give the nodes and edges of the thread's graph, or of a subgraph such as `outer|inner`."""
    thread, reader = await _with_graph(request, thread_id)
    if (access := access_of(request)) and (name := thread.assistant_name):
        await access.draw(await services.runtime_of(request).assistants.get(name))
    return json_response(await asyncio.to_thread(drawing_with_subgraphs, reader.graph, subgraph))


@router.get("/state")
async def open_values(
    request: Request, thread_id: Id, checkpoint_id: Name | None = None
) -> Response:
    """Give the document that a patch applies to, and the thread's version."""
    _, reader = await _with_graph(request, thread_id)
    return json_response(await states.editable(reader, thread_config(thread_id, checkpoint_id)))


@router.post("/state")
async def patch_values(request: Request, thread_id: Id, body: PatchValues) -> Response:
    """Apply a patch to a checkpoint's stored values. Give the changes, and what will run next."""
    limits = services.runtime_of(request).config.server
    patch = StatePatch(body.patch, limits, body.version, body.as_node, body.dry_run)
    config = thread_config(thread_id, body.checkpoint_id)
    edit = await services.thread_service(request).patch_state(config, patch)
    return json_response(await states.outcome_of(edit))


async def _reader(request: Request, thread_id: str) -> CheckpointStateAccessor:
    threads = services.thread_service(request)
    return await threads.reader(await threads.get(thread_id))


async def _with_graph(request: Request, thread_id: str) -> tuple[Thread, CheckpointStateAccessor]:
    """Refuse a thread that has no graph yet. One whose graph is broken fails when it is used."""
    threads = services.thread_service(request)
    thread = await threads.get(thread_id)
    reader = await threads.reader(thread)
    if not reader.has_graph:
        await threads.require_graph(thread)
    return thread, reader
