"""The graphs of one project, by id."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self, TypeVar

import structlog

from deerflow.config.project import Project
from deerflow.errors import GraphUnavailableError, MissingFeatureError, describe
from deerflow.runtime.graphs.factories import Factory, as_factory
from deerflow.runtime.importing import add_import_paths, import_object

logger = structlog.get_logger(__name__)

#: The graph of a thread that names none, in a project that has several.
DEFAULT_GRAPH = "lead_agent"

F = TypeVar("F", bound=Callable[..., Any])


def before_run(check: Callable[[], Awaitable[None]]) -> Callable[[F], F]:
    """Mark a factory with a quick `check`, which refuses a run by raising before it is stored."""

    def mark(factory: F) -> F:
        vars(factory)["deerflow_before_run"] = check
        return factory

    return mark


class GraphRegistry:
    def __init__(
        self,
        factories: Mapping[str, Factory] | None = None,
        failures: Mapping[str, str] | None = None,
        descriptions: Mapping[str, str | None] | None = None,
        checks: Mapping[str, Callable[[], Awaitable[None]]] | None = None,
    ) -> None:
        self._checks = dict(checks or {})
        self._factories = dict(factories or {})
        #: Why each of these graphs could not be imported.
        self.failures = dict(failures or {})
        self.descriptions = dict(descriptions or {})

    @classmethod
    def load(cls, project: Project) -> Self:
        """Import every graph. One that fails is logged and remembered, and stops nothing."""
        add_import_paths(project)
        factories, failures, checks = {}, {}, {}
        for graph_id, entry in project.graphs.items():
            try:
                exported = import_object(project, entry.path)
                factories[graph_id] = as_factory(exported)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - it stops only this graph
                is_plain = isinstance(error, MissingFeatureError)  # its traceback would add nothing
                failures[graph_id] = str(error) if is_plain else describe(error)
                detail = {"cause": str(error)} if is_plain else {"exc_info": True}
                logger.error("graph failed to import", graph_id=graph_id, path=entry.path, **detail)
                continue
            if check := getattr(exported, "deerflow_before_run", None):
                checks[graph_id] = check
            for part in ("checkpointer", "store"):
                if getattr(exported, part, None) not in (None, True, False):
                    logger.warning(f"the server's {part} replaces the graph's", graph_id=graph_id)
        descriptions = {graph_id: entry.description for graph_id, entry in project.graphs.items()}
        return cls(factories, failures, descriptions, checks)

    @property
    def ids(self) -> list[str]:
        return [*self._factories, *self.failures]

    @property
    def default_id(self) -> str | None:
        ids = self.ids
        return ids[0] if len(ids) == 1 else DEFAULT_GRAPH if DEFAULT_GRAPH in ids else None

    def __contains__(self, graph_id: object) -> bool:
        return graph_id in self._factories or graph_id in self.failures

    async def require_runnable(self, graph_id: str) -> None:
        self.factory(graph_id)
        if check := self._checks.get(graph_id):
            await check()

    def factory(self, graph_id: str | None) -> Factory:
        graph_id = graph_id or self.default_id
        if graph_id is None:
            raise GraphUnavailableError("The thread names no graph.")
        if graph_id in self.failures:
            cause = self.failures[graph_id]
            raise GraphUnavailableError(f"Graph {graph_id} failed to import: {cause}")
        if graph_id not in self._factories:
            raise GraphUnavailableError(f"Graph {graph_id} is not in this project.")
        return self._factories[graph_id]


#: The graphs of the gateway's `use_graphs`. It is here because the gateway has two module names.
in_use = GraphRegistry()
