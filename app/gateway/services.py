"""From a request to the services that it needs.

The state routes use only what an embedding application puts on `app.state`: `checkpointer`,
`store`, `thread_store`, `checkpoint_channel_mode` and, for writes, `run_manager`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

from langchain_core.runnables import RunnableConfig
from langgraph.types import StateUpdate

from deerflow.config.app_config import get_app_config
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.graphs import registry
from deerflow.runtime.graphs.factories import Factory, GraphCache
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.threads import Thread, ThreadService
from deerflow.turns.titles import Titles


class HasApp(Protocol):
    """A request or a WebSocket."""

    @property
    def app(self) -> Any: ...


def use_graphs(graphs: GraphRegistry) -> None:
    """Set the graphs that `resolve_agent_factory` knows. A process serves one project."""
    registry.in_use = graphs


def resolve_agent_factory(assistant_id: str | None = None) -> Factory:
    """Return `factory(config) -> graph` for a graph's id, or for the project's default graph."""
    return registry.in_use.factory(assistant_id)


def runtime_of(request: HasApp) -> Runtime:
    return cast(Runtime, request.app.state.runtime)


def thread_service(request: HasApp) -> ThreadService:
    """Return the runtime's service or, for an application that embeds us, one over its state."""
    state = request.app.state
    if hasattr(state, "runtime"):
        return runtime_of(request).threads
    if not hasattr(state, "graph_cache"):
        state.graph_cache = GraphCache()
    return ThreadService(
        threads=state.thread_store,
        checkpointer=state.checkpointer,
        store=state.store,
        mode=state.checkpoint_channel_mode,
        resolve_factory=resolve_agent_factory,
        graph_cache=state.graph_cache,
        runs=lambda: state.run_manager,
        secrets=secrets_of(request),
    )


def secrets_of(request: HasApp) -> ContextSecrets:
    state = request.app.state
    if hasattr(state, "runtime"):
        return runtime_of(request).secrets
    if not hasattr(state, "context_secrets"):
        state.context_secrets = ContextSecrets(get_app_config().server.context_secrets)
    return cast(ContextSecrets, state.context_secrets)


def titles_of(request: HasApp) -> Titles:
    state = request.app.state
    if not hasattr(state, "titles"):
        state.titles = Titles()
    return cast(Titles, state.titles)


async def read_thread(request: HasApp, *, thread_id: str) -> tuple[CheckpointStateAccessor, Thread]:
    """Return a thread, and an accessor for reading it that degrades if its graph is broken."""
    service = thread_service(request)
    thread = await service.get(thread_id)
    return await service.reader(thread), thread


@dataclass(frozen=True, slots=True)
class StateEditor:
    """`ThreadService`'s two ways to change state, bound to one node."""

    service: ThreadService
    thread: Thread
    as_node: str | None

    async def update(self, config: RunnableConfig, values: Any) -> RunnableConfig:
        return await self.service.update_state(config, [StateUpdate(values, self.as_node)])

    async def replace(self, config: RunnableConfig, values: Mapping[str, Any]) -> RunnableConfig:
        return await self.service.replace_state(config, values, self.as_node)


async def build_thread_checkpoint_state_mutation_accessor(
    request: HasApp, *, thread_id: str, as_node: str | None = None
) -> StateEditor:
    """For an application that embeds us. It fails if the thread's row cannot be read."""
    record = await request.app.state.thread_store.get(thread_id)
    service = thread_service(request)
    return StateEditor(service, await service.get(thread_id, record), as_node)


build_thread_checkpoint_state_accessor = read_thread  # its name in the first release
