"""What the server is."""

from importlib.metadata import version

from fastapi import Request, Response

from app.gateway.access import signed_in
from app.gateway.responses import json_response
from app.gateway.routing import make_router
from app.gateway.services import runtime_of
from deerflow import __version__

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
            "langgraph_py_version": version("langgraph"),
            "flags": {
                "assistants": True,
                "crons": True,
                "langsmith": False,
                "strict_resume": True,
                "stream_lifecycle": True,
            },
            "host": {"kind": "self-hosted"},
            "server": {"name": "deerflow-threads", "version": __version__},
            "graphs": runtime.graphs.ids,
        }
    )
