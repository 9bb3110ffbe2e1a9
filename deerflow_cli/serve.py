"""`deerflow serve` and `deerflow worker`."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Literal

import typer
import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from deerflow import __version__
from deerflow.config.app_config import AppConfig
from deerflow.config.data_folder import keep_out_of_git
from deerflow.config.project import Project
from deerflow.mailbox.waking import mailbox_layer
from deerflow.runtime.assembly import Runtime, open_runtime
from deerflow.runtime.auth.policy import load_policy
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.importing import add_import_paths
from deerflow.runtime.version_check import check_versions
from deerflow.runtime.worker.loops import outlive_exits
from deerflow.runtime.worker.pool import NodePool
from deerflow.turns.hooks import TurnHooks
from deerflow.ui.components import Components
from deerflow_cli.collector import tune_collector
from deerflow_cli.connections import BoundedHttp, allow_open_files
from deerflow_cli.lifespan import Lifespan
from deerflow_cli.listener import local_url, url_of
from deerflow_cli.logs import configure_logging, configure_tracing, hide_error_messages
from deerflow_cli.loopback import Loopback
from deerflow_cli.settings import warn

if TYPE_CHECKING:  # which cannot follow the second name
    from app.gateway.application import attach, create_app
    from app.gateway.auth.credentials import Authenticator
    from app.gateway.custom_app import load_custom_app
    from app.gateway.responses import json_response
    from app.gateway.routers.operations import PATHS
    from app.gateway.site import create_site
else:
    from deerflow_gateway.application import attach, create_app
    from deerflow_gateway.custom_app import load_custom_app
    from deerflow_gateway.responses import json_response
    from deerflow_gateway.routers.operations import PATHS
    from deerflow_gateway.site import create_site

#: One that is `reloading` leaves its port to a successor.
Role = Literal["server", "reloading", "worker"]

_FILES_PER_LOOP = 12
_CLOSE_SECONDS = 3
#: How long exit handlers, such as a tracer's last upload, may take.
_EXIT_SECONDS = 5


class ServeHooks:
    """Where the server of a project's tests differs. No command or setting can give these."""

    def before_import(self) -> None:
        """The project's code can be imported now, and none of it has been."""

    def authenticator(self, runtime: Runtime) -> "Authenticator | None":
        """Return what replaces the usual check of credentials, if anything."""
        return None

    def ready(self, runtime: Runtime) -> None:
        """Called on the event loop, once the server answers."""


class _Server(uvicorn.Server):
    """Drains the runs before it waits for connections, which are waiting for those runs."""

    def __init__(
        self,
        config: uvicorn.Config,
        runtime: Runtime,
        state: dict[str, Any],
        role: Role,
        on_ready: Callable[[Runtime], None],
    ) -> None:
        super().__init__(config)
        self._on_ready = on_ready
        self._runtime, self._state, self._role = runtime, state, role
        self._signals: set[int] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.lifespan.state = self._state
        await super().startup(sockets)
        if self.started:
            tune_collector(self._runtime.database.spaces)
            self._on_ready(self._runtime)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Others go on answering, so that /ready can say why. What they accept is stored.
        if self._role == "reloading":
            for server in self.servers:
                server.close()
        await self._runtime.drain()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: object) -> None:
        """Stop at a signal, and at once when it is repeated. Runs resume either way."""
        if sig in self._signals:
            os._exit(128 + sig)
        self._signals.add(sig)
        self.should_exit = True


def serve_project(
    config: AppConfig,
    project: Project,
    listener: socket.socket | None,
    role: Role = "server",
    announces: bool = True,
    on_ready: Callable[[], None] = lambda: None,
    hooks: ServeHooks | None = None,
) -> None:
    """Of the processes of one command, only one `announces` the server and its warnings."""
    hooks = hooks or ServeHooks()

    def ready(runtime: Runtime) -> None:
        on_ready()
        if announces:
            _announce(runtime, listener, role)
        hooks.ready(runtime)

    configure_logging(config.log)
    for warning in check_versions(config):
        if announces:
            warn(warning)
    configure_tracing(config.telemetry)
    if not config.database.url:
        keep_out_of_git(config.data_folder)
    loops = config.server.max_concurrent_runs if config.server.isolated_loops else 0
    allow_open_files(config.server.max_open_streams + _FILES_PER_LOOP * loops)
    os.chdir(project.working_folder)  # a project opens its files by relative paths
    address = listener.getsockname()[:2] if listener and role != "worker" else None
    project.describe_server(local_url(*address) if address else None)
    add_import_paths(project)
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.get_loop().set_default_executor(NodePool())
        loopback = Loopback(runner.get_loop(), project.http.mount_prefix)
        loopback.offer_to_sdk()
        hooks.before_import()
        # No loop is running yet, so a module may call `asyncio.run` as it is imported.
        graphs = GraphRegistry.load(project)
        if announces and (policy := load_policy(project)):
            for problem in policy.warnings():
                warn(f"{project.file}: {problem}")
        custom = load_custom_app(project)
        serving = _serve(config, project, graphs, custom, loopback, listener, role, ready, hooks)
        _run(runner, serving)
        # A thread cannot be cancelled, and the run of a node that still blocks is handed back.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()


def _run(runner: asyncio.Runner, serving: Coroutine[Any, Any, None]) -> None:
    task = runner.get_loop().create_task(serving)

    async def wait() -> None:
        await task

    outlive_exits(lambda: runner.run(wait()), lambda: task.done() or bool(task.cancelling()))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


async def _serve(
    config: AppConfig,
    project: Project,
    graphs: GraphRegistry,
    custom: Starlette | None,
    loopback: Loopback,
    listener: socket.socket | None,
    role: Role,
    on_ready: Callable[[Runtime], None],
    hooks: ServeHooks,
) -> None:
    api = create_app(project.http)
    site = create_site(api, custom, project.http, config.server)
    settings = uvicorn.Config(
        _only_probes(site, project) if role == "worker" else site,
        http=BoundedHttp,
        ws_max_size=config.server.max_body_bytes,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=custom is not None,  # only a project's routes ask for the client's address
        timeout_keep_alive=75,  # longer than a client's, which then never reuses a closed one
        timeout_graceful_shutdown=_CLOSE_SECONDS,
    )
    lifespan = Lifespan(custom, project)
    ui = api.state.ui = Components(config, project, follows_changes=role == "reloading")
    try:
        if project.serves_ui and role != "worker":
            ui.start()
        # Resumed runs may need what the lifespan sets up, so it goes first, until it needs us.
        await lifespan.started(unless=loopback.wanted)
        hide_error_messages(bool(project.encryption or config.encryption.master_keys()))
        async with open_runtime(config, project, graphs, mailbox_layer, hooks=TurnHooks) as runtime:
            attach(api, runtime, hooks.authenticator(runtime))
            runtime.webhooks.own_app = loopback
            loopback.open(site, lifespan.state)
            await lifespan.started()
            await _Server(settings, runtime, lifespan.state, role, on_ready).serve(
                [listener] if listener else []
            )
            await lifespan.end()
    finally:
        await ui.close()
        await lifespan.end()


def _only_probes(site: ASGIApp, project: Project) -> ASGIApp:
    """A worker's graphs and webhooks reach the whole site from within, and nobody else does."""
    paths = {prefix + path for path in PATHS for prefix in ("", project.http.mount_prefix)}
    refusal = json_response({"detail": f"This is a worker, with only {', '.join(PATHS)}"}, 404)

    async def probes(scope: Scope, receive: Receive, send: Send) -> None:
        await (site if scope["path"] in paths else refusal)(scope, receive, send)

    return probes


def _announce(runtime: Runtime, listener: socket.socket | None, role: Role) -> None:
    project, http, failed = runtime.project, runtime.project.http, runtime.graphs.failures
    url = listener and url_of(listener) + http.mount_prefix
    graphs = [
        f"{name} (failed to import)" if name in failed else name for name in runtime.graphs.ids
    ]
    answering = None if runtime.config.server.worker else "answers only, and executes no runs"
    keyed = "by API key" if runtime.config.server.api_keys else None
    facts = {
        "URL": url,
        "Console": f"{url}/console" if http.has_console and role != "worker" else None,
        "API docs": None if http.disable_meta or role == "worker" else f"{url}/docs",
        "Graphs": ", ".join(graphs),
        "UI": ", ".join(project.ui) if project.serves_ui and role != "worker" else None,
        "Role": "worker" if role == "worker" else answering,
        "Processes": processes if (processes := runtime.config.server.processes) > 1 else None,
        "Access": "by the project's auth" if runtime.authorizer else keyed,
        "Mode": runtime.threads.mode,
        "Database": runtime.database.name + (" (encrypted)" if runtime.database.ring else ""),
    }
    lines = [f"  {name:<10}{fact}" for name, fact in facts.items() if fact]
    typer.echo("\n".join([f"deerflow-threads {__version__}", *lines]))
