"""Where a move goes."""

from dataclasses import dataclass, field
from functools import cached_property

from deerflow.config.files import split_import_path
from deerflow.config.project import Project
from deerflow.moving.owners import Owners
from deerflow.moving.report import Report
from deerflow.persistence.database import Database
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.importing import import_location
from deerflow.runtime.threads import ThreadService


@dataclass(frozen=True)
class Target:
    database: Database
    service: ThreadService
    project: Project | None
    graphs: GraphRegistry
    owners: Owners
    secrets: ContextSecrets
    report: Report
    #: The keys to try on what a stock saver has encrypted.
    keys: list[bytes] = field(repr=False)
    #: The graph of the threads that name none.
    graph_id: str | None = None
    dry_run: bool = False

    @cached_property
    def modules(self) -> dict[str, str]:
        """Return the name of each graph's module."""
        entries = self.project.graphs if self.project else {}
        return {
            graph_id: import_location(self.project, split_import_path(entry.path)[0]).__name__
            for graph_id, entry in entries.items()
            if self.project and graph_id not in self.graphs.failures
        }

    def lacks_graph(self, graph_id: str) -> bool:
        return self.project is not None and graph_id not in self.graphs
