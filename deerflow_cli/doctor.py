"""`deerflow doctor`. It only reads, and goes on after a problem to report them all."""

import asyncio
from collections import Counter
from contextlib import closing
from heapq import nlargest

import typer
from langgraph.store.memory import InMemoryStore

from deerflow.errors import DeerflowError, KeyUnavailableError, NotFoundError
from deerflow.langgraph_private import installed, missing_features, server_runtime
from deerflow.maintenance.changes import thread_ids
from deerflow.maintenance.checking import problems_of, problems_of_database
from deerflow.maintenance.databases import ReadOnlyDatabase, disk_bytes, is_absent
from deerflow.maintenance.inspection import Document, Inspector
from deerflow.persistence.thread_keys import require_thread
from deerflow.runtime.encryption import require_encrypted_storage
from deerflow.runtime.graphs.factories import build_graph
from deerflow.runtime.version_check import check_versions
from deerflow.ui.components import Components
from deerflow_cli.context import CommandContext
from deerflow_cli.settings import Settings
from deerflow_cli.terminal import count, paragraph, print_table, progress, say, size
from deerflow_cli.views import print_threads

_PROBLEMS_PER_THREAD = 5
_LARGEST = 5


class Doctor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._context = CommandContext.of(settings.config, settings.project)
        self._errors = 0

    def examine(self) -> None:
        context = self._context
        _ok(f"settings: {context.config.database.checkpoint_channel_mode} mode")
        self._findings()
        self._versions()
        if context.project:
            _ok(f"project {context.project.file}")
            if context.project.serves_ui:
                self._ui(Components(context.config, context.project))
            self._graphs()
        else:
            _warn("there is no langgraph.json here, so no graph was checked")
        try:
            self._database()
        except DeerflowError as error:
            self._error(str(error))
        paragraph(f"{count(self._errors, 'error')}")
        if self._errors:
            raise typer.Exit(1)

    def _findings(self) -> None:
        for finding in self._settings.findings(serves=True):
            {"note": _ok, "warning": _warn, "typo": self._error}[finding.level](finding.text)
        for refusal in self._settings.refusals(serves=True):
            self._error(refusal)

    def _versions(self) -> None:
        _ok(f"langgraph {installed('langgraph')}")
        for problem in missing_features().values():
            _warn(problem)
        try:
            for warning in check_versions(self._context.config):
                _warn(warning)
        except DeerflowError as error:
            self._error(str(error))

    def _ui(self, components: Components) -> None:
        found = components.find()
        for problem in found.problems:
            _warn(problem)
        if found.is_current:
            return _ok("ui: the bundle is up to date")
        try:
            components.bundler.check()
        except DeerflowError as error:
            return self._error(f"ui: {error}")
        return _ok("ui: `deerflow serve` bundles it. `deerflow ui build` shows whether it compiles")

    def _graphs(self) -> None:
        context, mode = self._context, self._context.config.database.checkpoint_channel_mode
        try:
            context.import_graphs(mode)
        except DeerflowError as error:
            return self._error(str(error))

        async def build(graph_id: str) -> None:
            runtime = server_runtime("assistants.read", InMemoryStore())
            config = {"configurable": {"graph_id": graph_id}}
            async with build_graph(context.graphs.factory(graph_id), config, mode, runtime):
                pass

        for graph_id in context.graphs.ids:
            try:
                asyncio.run(build(graph_id))
            except DeerflowError as error:
                self._error(f"graph {graph_id}: {error}")
            else:
                _ok(f"graph {graph_id}")
        return None

    def _database(self) -> None:
        config, project, keys = self._context.config, self._context.project, self._context.keys
        if project:
            require_encrypted_storage(config, project, keys)
        if not config.database.url and project and is_absent(config.database_url):
            return _ok("no database yet: `deerflow serve` makes it")
        with closing(ReadOnlyDatabase(config.database_url)) as database:
            database.require_current_schema()
            database.unlock(keys)
            with database.snapshot() as transaction:
                on_disk, ids = disk_bytes(transaction), thread_ids(transaction)
                _ok(f"database {database.name}: schema {database.revision()}, {size(on_disk)}")
                if database.ring:
                    wrappers = ", ".join(database.ring.wrappers(transaction)) or "nothing yet"
                    _ok(f"encrypted, with keys that are wrapped by {wrappers}")
                elif keys and ids:
                    self._error("a key is set, but the database is clear: run `deerflow encrypt`")
                for problem in problems_of_database(transaction):
                    self._error(problem)
            errors = self._errors
            found = [self._thread(database, thread_id) for thread_id in progress(ids, "Threads")]
        threads = [thread for thread in found if thread]
        if errors == self._errors:
            _ok(f"every reference of {count(len(threads), 'thread')}")
        return self._report(threads)

    def _thread(self, database: ReadOnlyDatabase, thread_id: str) -> Document | None:
        try:
            with database.snapshot() as transaction:
                problems = [*problems_of(transaction, require_thread(transaction, thread_id))]
                overview = Inspector(transaction, thread_id, self._context.serde).overview()
        except NotFoundError:
            return None  # deleted meanwhile
        except KeyUnavailableError as error:
            self._error(f"Thread {thread_id} cannot be read. {error}")
            return None
        for problem in problems[:_PROBLEMS_PER_THREAD]:
            self._error(problem)
        if more := problems[_PROBLEMS_PER_THREAD:]:
            say(f"       and {count(len(more), 'more problem')} in thread {thread_id}")
        return overview | {"metadata": None}

    def _report(self, threads: list[Document]) -> None:
        context, modes = self._context, Counter(thread["mode"] for thread in threads)
        if modes["delta"] and context.config.database.checkpoint_channel_mode == "full":
            _warn(
                f"a server in full mode refuses {count(modes['delta'], 'delta thread')}: "
                "`deerflow convert --to full --all` converts them"
            )
        for graph_id, number in Counter(str(t["graph_id"] or "") for t in threads).items():
            if context.project and graph_id and graph_id not in context.graphs:
                _warn(f"the project lacks graph {graph_id}, of {count(number, 'thread')}")
        rows = []
        for mode in dict.fromkeys(["full", "delta", *modes]):
            own = [thread for thread in threads if thread["mode"] == mode]
            checkpoints, data = (sum(t[key] for t in own) for key in ("checkpoints", "bytes"))
            rows.append((mode, len(own), checkpoints, size(data)))
        say()
        print_table(["MODE", "THREADS", "CHECKPOINTS", "SIZE"], rows)
        if threads:
            paragraph("The largest threads:")
            print_threads(nlargest(_LARGEST, threads, lambda thread: thread["bytes"]))

    def _error(self, message: str) -> None:
        self._errors += 1
        say(f"error  {message}", "red")


def _ok(message: str) -> None:
    say(f"ok     {message}")


def _warn(message: str) -> None:
    say(f"warn   {message}", "yellow")
