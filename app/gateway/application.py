"""The application: the routers, on a runtime."""

from fastapi import FastAPI, Request, Response
from fastapi_swagger import patch_fastapi

from app.gateway import services
from app.gateway.responses import json_response
from app.gateway.routers import conversion, meta, thread_runs, threads
from app.gateway.routers.sdk import assistants, crons, protocol, runs, state, store, thread_streams
from app.gateway.routers.sdk import threads as sdk_threads
from deerflow import __version__
from deerflow.runtime.assembly import Runtime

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
    conversion,
    meta,
)


def create_app() -> FastAPI:
    """Return the application. It serves once `attach` has given it a runtime."""
    app = FastAPI(
        title="deerflow-threads",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers={Exception: _unexpected},
    )
    for module in _ROUTERS:
        app.include_router(module.router)
    # Swagger UI comes from the wheel. Its validator badge would call out to the internet.
    patch_fastapi(app, swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None})
    return app


def attach(app: FastAPI, runtime: Runtime) -> None:
    services.use_graphs(runtime.graphs)
    app.state.runtime = runtime
    app.state.checkpointer = runtime.checkpointer
    app.state.store = runtime.store
    app.state.thread_store = runtime.thread_store
    app.state.checkpoint_channel_mode = runtime.threads.mode
    app.state.run_manager = runtime.runs
    app.state.run_event_store = runtime.runs.store.events
    app.state.graph_cache = runtime.threads.graph_cache


async def _unexpected(request: Request, error: Exception) -> Response:
    return json_response({"detail": f"Internal error ({type(error).__name__}); see the log"}, 500)
