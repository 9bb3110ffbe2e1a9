"""`deerflow serve`."""

import asyncio
import gc
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import typer
import uvicorn

from deerflow import __version__
from deerflow.config.app_config import AppConfig, ServerConfig
from deerflow.config.project import Project
from deerflow.errors import ConfigError
from deerflow.runtime.assembly import Runtime, open_runtime
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow_cli.logs import configure_logging
from deerflow_cli.own_app import own_app_package

with own_app_package():
    from app.gateway.application import attach, create_app

_CLOSE_SECONDS = 3


class _Server(uvicorn.Server):
    """Drains the runs before it waits for connections, which are waiting for those runs."""

    def __init__(self, config: uvicorn.Config, runtime: Runtime) -> None:
        super().__init__(config)
        self._runtime = runtime

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and sockets:
            # What the imports made never becomes garbage, so the collector need not look at it.
            gc.collect()
            gc.freeze()
            _announce(self._runtime, sockets[0])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._runtime.drain()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: object) -> None:
        """Stop at the first signal, and at once at the second. Runs resume either way."""
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True


def serve_project(config: AppConfig, project: Project) -> None:
    configure_logging()
    app = create_app()
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a client's, which then never reuses a closed one
        timeout_graceful_shutdown=_CLOSE_SECONDS,
    )
    with _bind(config.server) as listener:
        os.chdir(project.folder)  # a project opens its files by relative paths
        graphs = GraphRegistry.load(project)

        async def serve() -> None:
            # Each blocking node takes one of these threads.
            workers = ThreadPoolExecutor(2 * config.server.max_concurrent_runs, "deerflow-node")
            asyncio.get_running_loop().set_default_executor(workers)
            async with open_runtime(config, project, graphs) as runtime:
                attach(app, runtime)
                await _Server(settings, runtime).serve([listener])

        with asyncio.Runner(loop_factory=settings.get_loop_factory()) as runner:
            runner.run(serve())


def _bind(server: ServerConfig) -> socket.socket:
    """Take the port first, so that a clash shows before any run is resumed."""
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    try:
        listener = socket.create_server((server.host, server.port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {server.host} port {server.port}: {error}. "
            "Choose another with --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce(runtime: Runtime, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    failed = runtime.graphs.failures
    graphs = [
        f"{name} (failed to import)" if name in failed else name for name in runtime.graphs.ids
    ]
    typer.echo(
        f"deerflow-threads {__version__}\n"
        f"  URL       {url}\n"
        f"  API docs  {url}/docs\n"
        f"  Graphs    {', '.join(graphs)}\n"
        f"  Mode      {runtime.threads.mode}\n"
        f"  Database  {runtime.database.name}"
    )
