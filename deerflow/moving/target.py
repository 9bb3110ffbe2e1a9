"""Where a move goes."""

from dataclasses import dataclass, field

from deerflow.config.project import Project
from deerflow.moving.owners import Owners
from deerflow.moving.report import Report
from deerflow.persistence.database import Database
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.threads import ThreadService


@dataclass(frozen=True, slots=True)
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

    def lacks_graph(self, graph_id: str) -> bool:
        return self.project is not None and graph_id not in self.graphs
