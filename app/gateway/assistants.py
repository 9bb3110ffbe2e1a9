"""The assistants that a caller may use, and their graphs, for every protocol."""

import asyncio
from weakref import WeakKeyDictionary

from starlette.requests import HTTPConnection

from deerflow.langgraph_private import server_runtime
from deerflow.persistence.assistants import Assistant
from deerflow.runtime.assistants import AssistantQuery
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.graphs import inspection
from deerflow.runtime.graphs.inspection import Interface
from deerflow.runtime.permissions.assistants import narrow_assistants
from deerflow.runtime.runs.launcher import callers_settings

from .auth.rules import access_of
from .services import runtime_of

_interfaces: WeakKeyDictionary[Graph, Interface] = WeakKeyDictionary()


async def runnable_assistant(request: HTTPConnection, name: str) -> Assistant:
    """Return the assistant with this id, or that of the graph with this id."""
    assistant = await runtime_of(request).assistants.get(name)
    if access := access_of(request):
        await access.use_assistant(assistant)
    return assistant


async def runnable_assistants(request: HTTPConnection) -> list[Assistant]:
    """Return the graphs' own assistants, which anyone may run, and then those that the caller's
    search finds, oldest first."""
    runtime, query = runtime_of(request), AssistantQuery(descending=False)
    if access := access_of(request):
        await narrow_assistants(access, query, 0, 0)
    own = [await runtime.assistants.get(graph_id) for graph_id in runtime.graphs.ids]
    found = [*own, *await runtime.assistants.search(query)]
    return list({assistant.assistant_id: assistant for assistant in found}.values())


async def graph_of(request: HTTPConnection, assistant: Assistant) -> Graph:
    """Return a graph to look at, and not to run. Raises `GraphUnavailableError`."""
    runtime, definition = runtime_of(request), assistant.definition
    ids = {"assistant_id": assistant.assistant_id, "graph_id": definition.graph_id}
    return await runtime.threads.graph_cache.get(
        runtime.graphs.factory(definition.graph_id),
        definition.config | {"configurable": callers_settings(definition.context) | ids},
        runtime.threads.mode,
        server_runtime("assistants.read", runtime.store),
    )


async def interface_of(request: HTTPConnection, assistant: Assistant) -> Interface:
    graph = await graph_of(request, assistant)
    if graph not in _interfaces:
        graph_id = assistant.definition.graph_id
        _interfaces[graph] = await asyncio.to_thread(inspection.interface_of, graph, graph_id)
    return _interfaces[graph]
