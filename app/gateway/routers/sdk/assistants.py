"""Assistants, and what their graphs look like."""

import asyncio
import uuid
from dataclasses import asdict
from typing import Any, Literal

from fastapi import Request, Response
from langgraph_sdk.schema import AssistantSelectField
from pydantic import Field, TypeAdapter

from deerflow.errors import InvalidInputError, NotFoundError
from deerflow.persistence.assistants import Assistant, Definition
from deerflow.persistence.thread_meta.base import ThreadQuery
from deerflow.runtime.assistants import AssistantQuery, AssistantSortKey
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.graphs import inspection
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields, GraphConfig
from deerflow.runtime.permissions.access import require
from deerflow.runtime.permissions.assistants import (
    assistant_patch,
    check_existing,
    claim_assistant,
    narrow_assistants,
)

from ... import services
from ...assistants import graph_of
from ...auth.rules import access_of, checks_itself, is_allowed
from ...fields import Limit, Offset, SortOrder, selected
from ...responses import json_response, page_response
from ...routing import make_router

router = make_router("Assistants", "/assistants")


class PatchAssistant(Fields):
    graph_id: Name | None = None
    name: str | None = None
    description: str | None = None
    config: GraphConfig | None = None
    context: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None

    def changes(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in PatchAssistant.model_fields}
        given["config"] = self.config and self.config.plain()
        return {name: value for name, value in given.items() if value is not None}


class CreateAssistant(PatchAssistant):
    graph_id: Name
    assistant_id: Id | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


class CountAssistants(Fields):
    metadata: dict[str, Any] = {}
    graph_id: str | None = None
    name: str | None = None


class SearchAssistants(CountAssistants):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: AssistantSortKey = "created_at"
    sort_order: SortOrder = "desc"
    select: list[AssistantSelectField] | None = None


class ListVersions(Fields):
    metadata: dict[str, Any] = {}
    limit: Limit = 10
    offset: Offset = 0


class SetLatest(Fields):
    version: int = Field(ge=1, lt=2**31)


@router.post("")
@checks_itself
async def create_assistant(request: Request, body: CreateAssistant) -> Response:
    definition, access = Definition(**body.changes()), access_of(request)
    assistant_id = body.assistant_id or str(uuid.uuid4())
    if access:
        await claim_assistant(access, assistant_id, definition, body.if_exists)
    assistant = await services.runtime_of(request).assistants.create(
        definition, assistant_id, exist_ok=body.if_exists == "do_nothing"
    )
    if access and assistant.definition is not definition:
        await check_existing(access, assistant)
    return json_response(_assistant(request, assistant))


@router.post("/search")
@checks_itself
async def search_assistants(request: Request, body: SearchAssistants) -> Response:
    descending, end = body.sort_order == "desc", body.offset + body.limit
    query = AssistantQuery(body.metadata, body.graph_id, body.name, body.sort_by, descending)
    if access := access_of(request):
        await narrow_assistants(access, query, body.limit, body.offset)
    found = await services.runtime_of(request).assistants.search(query)
    page = [
        selected(_assistant(request, assistant), body.select)
        for assistant in found[body.offset : end]
    ]
    return page_response(page, body.offset, more=len(found) > end, total=len(found))


@router.post("/count")
@checks_itself
async def count_assistants(request: Request, body: CountAssistants) -> Response:
    query = AssistantQuery(body.metadata, body.graph_id, body.name)
    if access := access_of(request):
        await narrow_assistants(access, query, 0, 0)
    return json_response(len(await services.runtime_of(request).assistants.search(query)))


@router.get("/{assistant_id}")
@checks_itself
async def get_assistant(request: Request, assistant_id: Name) -> Response:
    return json_response(_assistant(request, await _allowed(request, assistant_id, "read")))


@router.patch("/{assistant_id}")
@checks_itself
async def patch_assistant(request: Request, assistant_id: Name, body: PatchAssistant) -> Response:
    assistants, changes = services.runtime_of(request).assistants, body.changes()
    if access := access_of(request):
        current = await assistants.get(assistant_id)
        changes = services.secrets_of(request).patched(changes, current.definition.context, "keep")
        changes = await assistant_patch(access, current, assistant_id, changes)
    assistant = await assistants.update(assistant_id, changes)
    return json_response(_assistant(request, assistant))


@router.delete("/{assistant_id}", status_code=204)
@checks_itself
async def delete_assistant(
    request: Request, assistant_id: Name, delete_threads: bool = False
) -> Response:
    runtime = services.runtime_of(request)
    assistant_id = (await _allowed(request, assistant_id, "delete")).assistant_id
    query = ThreadQuery(metadata={"assistant_id": assistant_id}, limit=1000)
    access = access_of(request)
    while delete_threads and (page := (await runtime.thread_store.search(query)).threads):
        for record in page:
            if access and not await is_allowed(access.thread(record["thread_id"], "delete")):
                query.offset += 1
            else:
                await runtime.threads.delete(record["thread_id"], cancel_runs=True)
    await runtime.assistants.delete(assistant_id)
    return Response(status_code=204)


@router.post("/{assistant_id}/versions")
@checks_itself
async def list_versions(request: Request, assistant_id: Name, body: ListVersions) -> Response:
    await _allowed(request, assistant_id, "read")
    versions = await services.runtime_of(request).assistants.versions(assistant_id, body.metadata)
    return json_response(
        [_assistant(request, v) for v in versions[body.offset : body.offset + body.limit]]
    )


@router.post("/{assistant_id}/latest")
@checks_itself
async def set_latest(request: Request, assistant_id: Name, body: SetLatest) -> Response:
    assistants = services.runtime_of(request).assistants
    if access := access_of(request):
        current = await assistants.get(assistant_id)
        scope = await access.assistant(current, "update", assistant_id, version=body.version)
        for older in await assistants.versions(assistant_id, {}):
            if older.version == body.version:  # it may have been someone else's
                require(scope, older.definition.metadata, "Version", str(body.version))
    assistant = await assistants.set_latest(assistant_id, body.version)
    return json_response(_assistant(request, assistant))


@router.get("/{assistant_id}/graph")
@checks_itself
async def get_graph(request: Request, assistant_id: Name, xray: str = "false") -> Response:
    try:
        depth = int(xray) if xray.isdecimal() else TypeAdapter(bool).validate_python(xray)
    except ValueError:
        raise InvalidInputError("xray: must be true, false or a depth") from None
    graph, _ = await _graph_of(request, assistant_id)
    return json_response(await asyncio.to_thread(inspection.drawing_of, graph, depth))


@router.get("/{assistant_id}/schemas")
@checks_itself
async def get_schemas(request: Request, assistant_id: Name) -> Response:
    graph, graph_id = await _graph_of(request, assistant_id)
    return json_response(await asyncio.to_thread(inspection.schemas_of, graph, graph_id))


@router.get("/{assistant_id}/subgraphs")
@checks_itself
async def get_subgraphs(request: Request, assistant_id: Name, recurse: bool = False) -> Response:
    graph, _ = await _graph_of(request, assistant_id)
    found = await asyncio.to_thread(inspection.subgraphs_of, graph, recurse=recurse)
    return json_response(found)


@router.get("/{assistant_id}/subgraphs/{namespace}")
@checks_itself
async def get_subgraph(
    request: Request, assistant_id: Name, namespace: Name, recurse: bool = False
) -> Response:
    graph, _ = await _graph_of(request, assistant_id)
    everything = await asyncio.to_thread(inspection.subgraphs_of, graph, recurse=True)
    if namespace not in everything:
        raise NotFoundError("Subgraph", namespace)
    return json_response(
        {
            name: schemas
            for name, schemas in everything.items()
            if name == namespace or (recurse and name.startswith(f"{namespace}|"))
        }
    )


async def _allowed(request: Request, name: str, action: str) -> Assistant:
    assistants = services.runtime_of(request).assistants
    assistant = await (assistants.for_deletion if action == "delete" else assistants.get)(name)
    if access := access_of(request):
        await access.assistant(assistant, action, name)
    return assistant


async def _graph_of(request: Request, assistant_id: str) -> tuple[Graph, str]:
    assistant = await _allowed(request, assistant_id, "read")
    return await graph_of(request, assistant), assistant.definition.graph_id


def _assistant(request: Request, assistant: Assistant) -> dict[str, Any]:
    fields = asdict(assistant)
    definition: dict[str, Any] = services.secrets_of(request).masked_fields(
        fields.pop("definition")
    )
    return fields | definition
