"""What a command on a database works with: settings, and a project if there is one."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NoReturn, Self

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.memory import InMemoryStore

from deerflow.checkpoint import SqlSaver
from deerflow.config.app_config import AppConfig, CheckpointMode, set_app_config
from deerflow.config.project import Project
from deerflow.errors import ConfigError, GraphUnavailableError, NotFoundError
from deerflow.langgraph_private import HAS_DELTA_CHANNEL
from deerflow.maintenance.databases import ReadOnlyDatabase, is_absent
from deerflow.maintenance.encrypting import Tenants
from deerflow.persistence.assistants import Assistant, AssistantStore
from deerflow.persistence.database import Database
from deerflow.persistence.encryption import Keys
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.encryption import load_keys
from deerflow.runtime.graphs.factories import Factory, GraphCache
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.threads import ThreadService
from deerflow_cli.listener import local_url
from deerflow_cli.logs import configure_logging
from deerflow_cli.settings import require_own_package

#: A delta server reads every thread, so commands work as one where LangGraph can.
_WIDEST_MODE: CheckpointMode = "delta" if HAS_DELTA_CHANNEL else "full"


@dataclass(slots=True)
class CommandContext:
    config: AppConfig
    project: Project | None
    serde: JsonPlusSerializer
    graphs: GraphRegistry
    _keys: Keys | None = None

    @classmethod
    def of(cls, config: AppConfig, project: Project | None) -> Self:
        set_app_config(config)
        serde = project.checkpointer.build_serde() if project else JsonPlusSerializer()
        return cls(config, project, serde, GraphRegistry())

    @property
    def keys(self) -> Keys:
        if self._keys is None:
            if self.project and self.project.encryption:
                require_own_package(self.project)
                configure_logging()
            self._keys = load_keys(self.config, self.project)
        return self._keys

    def import_graphs(self, mode: CheckpointMode = _WIDEST_MODE) -> None:
        if self.project:
            require_own_package(self.project)
            configure_logging()
            config = self.config.model_copy(deep=True)
            config.database.checkpoint_channel_mode = mode
            set_app_config(config)
            os.chdir(self.project.working_folder)  # a project opens its files by relative paths
            self.project.describe_server(local_url(config.server.host, config.server.port))
            self.graphs = GraphRegistry.load(self.project)

    @contextmanager
    def read_only(self) -> Iterator[ReadOnlyDatabase]:
        self.require_own_checkpointer()
        with closing(ReadOnlyDatabase(self.config.database_url)) as database:
            database.require_current_schema()
            database.unlock(self.keys)
            yield database

    def existing_database(self, *, writes: bool) -> Database:
        """A mistyped URL must not make a new database, and report that all is well with it."""
        with self.read_only():
            url = self.config.database_url
            return Database(url, serde=self.serde, migrates=writes, keys=self.keys)

    def target_database(self, *, dry_run: bool) -> Database:
        """Open, and create or migrate, the database. A dry run does neither."""
        self.require_own_checkpointer()
        url = self.config.database_url
        if not dry_run:
            return Database(url, serde=self.serde, keys=self.keys)
        if not is_absent(url):
            with closing(ReadOnlyDatabase(url)) as database:
                if database.revision():
                    return self.existing_database(writes=False)
        return Database("sqlite://", serde=self.serde, keys=self.keys)

    def check_tenants(self, tenants: Tenants) -> None:
        if tenants != Tenants() and not self.keys.has_handlers:
            raise ConfigError("An encryption context is for a project's `encryption` handlers")

    def require_own_checkpointer(self) -> None:
        if self.project and self.project.checkpointer.path:
            raise ConfigError(
                f"{self.project.file}: checkpointer.path: this command works on the server's own "
                "checkpoints, and the project keeps them elsewhere"
            )

    def threads(self, database: Database) -> ThreadService:
        """Return a service that finds each thread's graph, and reads only."""
        assistants = AssistantStore(database)

        async def lookup_assistant(name: str) -> Assistant:
            assistant_id = default_assistant_id(name) if name in self.graphs else name
            if not (found := await assistants.get(assistant_id)):
                raise NotFoundError("Assistant", name)
            return found

        return ThreadService(
            threads=SqlThreadMetaStore(database),
            checkpointer=SqlSaver(database),
            store=InMemoryStore(),
            mode=_WIDEST_MODE,
            resolve_factory=self._factory,
            graph_cache=GraphCache(),
            runs=_no_runs,
            lookup_assistant=lookup_assistant,
        )

    def _factory(self, graph_id: str | None) -> Factory:
        if self.project is None:
            raise GraphUnavailableError("There is no langgraph.json here: name one with --project.")
        return self.graphs.factory(graph_id)


def _no_runs() -> NoReturn:
    raise RuntimeError("A command takes no hold on a thread, as it may be killed at any moment")
