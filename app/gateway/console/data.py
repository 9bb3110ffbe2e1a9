"""What the console asks for beyond the API. These routes change with the page."""

import asyncio
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from deerflow.console import growth, markdown
from deerflow.console.edits import edits_of
from deerflow.console.threads import Catalogue, graph_choices
from deerflow.console.usage import usage_of_turns
from deerflow.persistence.thread_meta.base import ThreadQuery, ThreadStatus
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields
from deerflow.turns.reading import MessageReader

from .. import services
from ..auth.rules import checks_itself, narrowed, signed_in, user_of_request
from ..fields import Ids, Limit, Offset
from ..responses import json_response
from ..routing import make_router

router = make_router("Console", "/api/console")

SmallLimit = Annotated[Limit, Field(le=200)]


class FindThreads(Fields):
    text: str = Field("", max_length=200, description="Words of a title or an id.")
    status: ThreadStatus | None = None
    ids: Ids | None = None
    limit: SmallLimit = 30
    offset: Offset = 0


class RenderMarkdown(Fields):
    texts: list[str] = Field(max_length=100)


@router.get("/user")
@signed_in
async def describe_user(request: Request) -> Response:
    """Say who the caller is. Without a project's `auth` there are no users."""
    user = user_of_request(request)
    return json_response({"identity": user.identity if user else None})


@router.get("/graphs")
@signed_in
async def list_graphs(request: Request) -> Response:
    """List the project's graphs, and whether each can run."""
    return json_response(await graph_choices(services.runtime_of(request).graphs))


@router.post("/threads")
@checks_itself
async def find_threads(request: Request, body: FindThreads) -> Response:
    """List threads, last changed first, with their titles, modes and sizes."""
    query = ThreadQuery(
        ids=body.ids, status=body.status, sort_by="updated_at", limit=body.limit, offset=body.offset
    )
    found, offset = await _catalogue(request).search(await narrowed(request, query), body.text)
    return json_response({"threads": found, "next": offset})


@router.get("/threads/{thread_id}")
async def describe_thread(request: Request, thread_id: Id) -> Response:
    """Say what a thread is doing, and what keeps it from being read or run."""
    overview = await _catalogue(request).overview(thread_id)
    usage = await services.runtime_of(request).ledger.of_threads([thread_id])
    return json_response(overview | {"usage": usage[thread_id]})


@router.get("/threads/{thread_id}/usage")
async def list_usage(request: Request, thread_id: Id, oldest: Name = "") -> Response:
    """Give the usage of each turn by the id of its prompt, back to the prompt `oldest`."""
    runtime = services.runtime_of(request)
    reader = MessageReader(runtime.threads, await runtime.threads.get(thread_id))
    return json_response(await usage_of_turns(reader, runtime.ledger, oldest))


@router.get("/threads/{thread_id}/edits")
async def list_edits(request: Request, thread_id: Id) -> Response:
    """Give the arguments that people have put in place of the model's, by tool call."""
    await services.thread_service(request).require(thread_id)
    return json_response(await edits_of(services.runtime_of(request), thread_id))


@router.get("/threads/{thread_id}/prompt")
async def get_last_prompt(request: Request, thread_id: Id) -> Response:
    """Return the prompt that a retry would replace, or null."""
    threads = services.thread_service(request)
    entry = await MessageReader(threads, await threads.get(thread_id)).last_prompt()
    return json_response(entry and {"id": entry.id, "text": str(entry.message.text)})


@router.get("/threads/{thread_id}/storage")
async def measure_storage(request: Request, thread_id: Id) -> Response:
    """Give the bytes stored up to each checkpoint, and what whole snapshots would take."""
    threads = services.thread_service(request)
    await threads.require(thread_id)
    return json_response(await growth.growth_of(threads.checkpointer, thread_id))


@router.post("/markdown")
@signed_in
async def render_markdown(body: RenderMarkdown) -> Response:
    """Turn each text into a tree of elements."""
    return json_response(await asyncio.to_thread(markdown.trees_of, body.texts))


def _catalogue(request: Request) -> Catalogue:
    return Catalogue(services.runtime_of(request), services.titles_of(request))
