"""Assistants as tools of the Model Context Protocol, over streamable HTTP."""

from fastapi import Request, Response

from ..auth.rules import checks_itself
from ..extras import load_extra
from ..fields import LastEventId
from ..responses import json_response
from ..routing import make_router

router = make_router("MCP")


@router.post("/mcp")
@checks_itself
async def send_mcp_message(request: Request) -> Response:
    """Take one JSON-RPC message of MCP. A tool call is answered with an event stream."""
    await load_extra("mcp.endpoint", "MCP", "mcp")
    from ..mcp import endpoint

    return await endpoint.receive(request)


@router.get("/mcp")
@checks_itself
async def rejoin_mcp_call(request: Request, last_event_id: LastEventId = None) -> Response:
    """Go on with the stream of a tool call, from after `Last-Event-ID`."""
    await load_extra("mcp.endpoint", "MCP", "mcp")
    from ..mcp import endpoint

    if not last_event_id:
        detail = "There is no stream but that of a tool call. Send MCP's messages with POST."
        return json_response({"detail": detail}, 405, {"Allow": "POST"})
    return await endpoint.rejoin(request, last_event_id)
