"""The application: the routers, on a runtime."""

from functools import partial

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from deerflow import __version__
from deerflow.config.http import HttpConfig
from deerflow.runtime.assembly import Runtime
from deerflow.turns.feed import Feed

from . import services
from .auth.credentials import Authenticator
from .auth.key_context import install_key_context
from .auth.middleware import install_guard
from .auth.rules import flat_routes
from .console import data as console_data
from .console import history as console_history
from .console import page as console_page
from .middleware.request_log import RequestLogMiddleware, RequestSpans
from .routers import (
    a2a,
    ag_ui,
    api_docs,
    compaction,
    conversion,
    mailbox,
    mcp,
    meta,
    operations,
    thread_runs,
    threads,
    turn_events,
    turns,
    ui,
    usage,
)
from .routers.sdk import assistants, crons, protocol, runs, state, store, thread_streams
from .routers.sdk import threads as sdk_threads

# The first match wins, and the busiest routes come first.
_ROUTERS = (
    runs,
    state,
    sdk_threads,
    thread_streams,
    protocol,
    assistants,
    store,
    crons,
    threads,
    thread_runs,
    turns,
    turn_events,
    compaction,
    conversion,
    usage,
    mailbox,
    mcp,
    a2a,
    ag_ui,
    ui,
    operations,
    meta,
    api_docs,
    console_data,
    console_history,
    console_page,
)


def create_app(http: HttpConfig | None = None) -> FastAPI:
    """Return the application. It serves once `attach` has given it a runtime."""
    http = http or HttpConfig.model_validate({})
    app = FastAPI(
        title="deerflow-threads",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,  # the redirect's URL would lack a proxy's prefix
        telemetry={"operation_spans": False, "exclude": operations.is_probe},
    )
    app.state.home = "console" if http.has_console else "docs"
    app.add_middleware(RequestLogMiddleware)
    if "telemetry" in getattr(app, "extra", ()):  # where FastAPI keeps unknown arguments
        app.add_middleware(RequestSpans, exclude=operations.is_probe)
    app.router.routes += [
        route
        for module in _ROUTERS
        for route in module.router.routes
        if not any(_is_disabled(each.path or "", http) for each in flat_routes([route]))
    ]

    async def without_slash(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/")
        if path != scope["path"]:
            scope["path"] = path
            await app.router(scope, receive, send)
        else:
            await app.router.not_found(scope, receive, send)

    app.router.default = without_slash
    return app


def _is_disabled(path: str, http: HttpConfig) -> bool:
    """Go by the path, so that a switch covers both families of routes, and every new route."""
    match path.removeprefix("/api").split("/")[1:]:
        case ["ok" | "ready"]:
            return False
        case ["assistants", *_]:
            return http.disable_assistants
        case ["store", *_]:
            return http.disable_store
        case ["runs" | "usage", *_] | ["threads", _, "runs", *_]:
            return http.disable_runs
        case ["threads", _, "commands" | "turns" | "retry"] | ["threads", _, "stream", "events"]:
            return http.disable_threads or http.disable_runs  # these start runs
        case ["mailbox", *_] | ["threads", _, "mailbox", *_]:
            return http.disable_threads or http.disable_runs
        case ["mcp"]:
            return http.disable_mcp or http.disable_runs
        case ["a2a", *_] | [".well-known", _]:
            return http.disable_a2a or http.disable_threads or http.disable_runs
        case ["ag-ui", *_]:
            return http.disable_ag_ui or http.disable_threads or http.disable_runs
        case ["ui", *_]:
            return http.disable_ui
        case ["threads" | "events", *_]:
            return http.disable_threads
        case ["console", *_]:
            return not http.has_console
        case ["" | "info" | "metrics" | "docs" | "openapi.json", *_]:
            return http.disable_meta
    return False


def attach(app: FastAPI, runtime: Runtime, authenticate: Authenticator | None = None) -> None:
    """`authenticate` replaces the check of credentials that the project and the settings give."""
    services.use_graphs(runtime.graphs)
    app.state.runtime = runtime
    app.state.checkpointer = runtime.checkpointer
    app.state.store = runtime.store
    app.state.thread_store = runtime.thread_store
    app.state.checkpoint_channel_mode = runtime.threads.mode
    app.state.run_manager = runtime.runs
    app.state.run_event_store = runtime.events
    app.state.feed = Feed(runtime.runs.log)
    runtime.webhooks.render_push = partial(a2a.render_push, runtime)
    install_guard(app, runtime, authenticate)
    install_key_context(app, runtime)
