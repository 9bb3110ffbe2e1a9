"""What the server is."""

from fastapi import Request, Response

from deerflow import __version__
from deerflow.langgraph_private import installed, missing_features
from deerflow.runtime.worker.langsmith import is_tracing

from ..auth.rules import signed_in
from ..responses import json_response
from ..routing import make_router
from ..services import runtime_of

#: The version of LangChain's Agent Server whose protocol this is. Clients compare against it.
PROTOCOL_VERSION = "0.16.7"

router = make_router("Server")


@router.get("/info")
@signed_in
async def info(request: Request) -> Response:
    runtime = runtime_of(request)
    return json_response(
        {
            "version": PROTOCOL_VERSION,
            "langgraph_py_version": str(installed("langgraph")),
            "flags": {
                "assistants": True,
                "crons": True,
                "langsmith": is_tracing(),
                "langsmith_tracing_replicas": True,
                "strict_resume": True,
                "stream_lifecycle": True,
            },
            "host": {"kind": "self-hosted"},
            "server": {"name": "deerflow-threads", "version": __version__},
            "unavailable": missing_features(),
            "graphs": runtime.graphs.ids,
        }
    )
