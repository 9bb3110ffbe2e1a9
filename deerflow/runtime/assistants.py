"""Assistants: a graph with a name and settings."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from deerflow import jsonio
from deerflow.errors import (
    ConflictError,
    DamagedDataError,
    ImpossibleRequestError,
    InvalidInputError,
    KeyUnavailableError,
    NotFoundError,
)
from deerflow.persistence.assistants import Assistant, AssistantStore, Definition
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.graphs.registry import GraphRegistry

AssistantSortKey = Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"]

# With this namespace a graph's assistant has the id that it has on LangChain's Agent Server.
_NAMESPACE = uuid.UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")
_SYSTEMS = {"created_by": "system"}


@lru_cache
def default_assistant_id(graph_id: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, graph_id))


def mirrored(
    config: Mapping[str, Any], context: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `config` and `context`, with `context` and `config.configurable` made equal."""
    configurable = config.get("configurable")
    if configurable and context and configurable != context:
        raise ImpossibleRequestError(
            "Give either `context` or `config.configurable`, not both: each mirrors the other"
        )
    settings = dict(configurable or context)
    return {**config, "configurable": settings} if settings else dict(config), settings


@dataclass(slots=True)
class AssistantQuery:
    metadata: dict[str, Any] = field(default_factory=dict)
    graph_id: str | None = None
    #: A part of the name, in any case.
    name: str | None = None
    sort_by: AssistantSortKey = "created_at"
    descending: bool = True
    #: The assistants that the caller may find at all.
    scope: MetadataFilter | None = None


class AssistantService:
    def __init__(
        self, store: AssistantStore, graphs: GraphRegistry, secrets: ContextSecrets | None = None
    ) -> None:
        self._secrets = secrets or ContextSecrets()
        self._store = store
        self._graphs = graphs

    async def register_graphs(self) -> None:
        """Give each graph its assistant. Until that is edited, it follows `langgraph.json`."""
        for graph_id in self._graphs.ids:
            description = self._graphs.descriptions.get(graph_id)
            definition = Definition(graph_id, graph_id, description, {}, {}, {**_SYSTEMS})
            with suppress(KeyUnavailableError):  # a tenant has edited it, and lost their key
                await self._register(definition)

    async def get(self, name: str) -> Assistant:
        """Return an assistant by its id, or a graph's own by the graph's id."""
        is_graph = name in self._graphs
        assistant = await self._store.get(default_assistant_id(name) if is_graph else name)
        if assistant is None and is_graph:
            await self.register_graphs()
            return await self.get(name)
        if assistant is None:
            raise NotFoundError("Assistant", name)
        return assistant

    async def for_deletion(self, name: str) -> Assistant:
        """Like `get`, and it also finds one that cannot be decrypted."""
        try:
            return await self.get(name)
        except (KeyUnavailableError, DamagedDataError):
            assistant_id = default_assistant_id(name) if name in self._graphs else name
            if found := await self._store.get_unreadable(assistant_id):
                return found
            raise

    async def for_run(self, name: str) -> Assistant:
        """Like `get`, where a name that cannot be an id is most likely a mistyped graph."""
        try:
            return await self.get(name)
        except NotFoundError:
            if _is_uuid(name):
                raise
            raise InvalidInputError(
                f"assistant_id: {name!r} is neither an assistant's id nor one of the graphs: "
                + ", ".join(self._graphs.ids)
            ) from None

    async def create(
        self, definition: Definition, assistant_id: str | None = None, *, exist_ok: bool = False
    ) -> Assistant:
        self._require_graph(definition.graph_id)
        if assistant_id in self._graphs:
            raise ConflictError(f"assistant_id: {assistant_id} is the id of a graph")
        self._secrets.refuse_masks({"context": definition.context, "config": definition.config})
        definition.config, definition.context = mirrored(definition.config, definition.context)
        assistant, is_new = await self._store.create(assistant_id or str(uuid.uuid4()), definition)
        if not is_new and not exist_ok:
            raise ConflictError(f"Assistant {assistant_id} exists already")
        return assistant

    async def update(self, name: str, changes: Mapping[str, Any]) -> Assistant:
        """Make a new version. `metadata` is merged; each other field given is replaced."""
        if "graph_id" in changes:
            self._require_graph(changes["graph_id"])

        def change(current: Definition) -> Definition:
            new = replace(current, **self._secrets.patched(changes, current.context))
            new.metadata = current.metadata | changes.get("metadata", {})
            if "context" in changes and "config" not in changes:
                new.config = {k: v for k, v in current.config.items() if k != "configurable"}
            elif "configurable" in changes.get("config", ()) and "context" not in changes:
                new.context = {}
            new.config, new.context = mirrored(new.config, new.context)
            return new

        if assistant := await self._store.revise((await self.get(name)).assistant_id, change):
            return assistant
        raise NotFoundError("Assistant", name)

    async def set_latest(self, name: str, version: int) -> Assistant:
        if assistant := await self._store.set_latest((await self.get(name)).assistant_id, version):
            return assistant
        raise NotFoundError("Version", f"{version} of assistant {name}")

    async def versions(self, name: str, metadata: Mapping[str, Any]) -> list[Assistant]:
        versions = await self._store.versions((await self.get(name)).assistant_id)
        return [v for v in versions if jsonio.contains(v.definition.metadata, metadata)]

    async def delete(self, name: str) -> None:
        await self._store.delete((await self.for_deletion(name)).assistant_id)

    async def search(self, query: AssistantQuery) -> list[Assistant]:
        def matches(definition: Definition) -> bool:
            return (
                query.graph_id in (None, definition.graph_id)
                and (query.name or "").casefold() in definition.name.casefold()
                and jsonio.contains(definition.metadata, query.metadata)
            )

        def order(assistant: Assistant) -> tuple[Any, str]:
            owner = assistant.definition if query.sort_by in ("graph_id", "name") else assistant
            return getattr(owner, query.sort_by), assistant.assistant_id

        found = [
            assistant
            for assistant in await self._store.all(query.scope)
            if matches(assistant.definition) and not self._is_left_over(assistant)
        ]
        return sorted(found, key=order, reverse=query.descending)

    async def _register(self, definition: Definition) -> None:
        assistant_id = default_assistant_id(definition.graph_id)
        assistant, _ = await self._store.create(assistant_id, definition)
        if assistant.definition == definition:
            return
        versions = await self._store.versions(assistant_id)
        if all(version.definition.metadata != _SYSTEMS for version in versions):
            # A client took the id before the graph came, and would set up everyone's runs.
            await self._store.revise(assistant_id, lambda _: definition)
        elif assistant.version == 1:
            await self._store.redefine(assistant, definition)

    def _is_left_over(self, assistant: Assistant) -> bool:
        """Whether this is the own assistant of a graph that the project no longer has."""
        graph_id = assistant.definition.graph_id
        is_own = assistant.assistant_id == default_assistant_id(graph_id)
        return is_own and graph_id not in self._graphs

    def _require_graph(self, graph_id: str) -> None:
        if graph_id not in self._graphs:
            raise NotFoundError("Graph", graph_id)


def _is_uuid(name: str) -> bool:
    try:
        uuid.UUID(name)
    except ValueError:
        return False
    return True
