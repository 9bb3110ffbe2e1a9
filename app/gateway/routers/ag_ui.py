"""Each assistant as an agent of AG-UI, the protocol of CopilotKit and other front ends."""

from typing import Annotated, Any

from fastapi import Body, Request, Response

from deerflow.runtime.ids import Name

from ..auth.rules import checks_itself
from ..extras import load_extra
from ..routing import make_router, streams

router = make_router("AG-UI")


@router.post("/ag-ui/{assistant_id}")
@checks_itself
@streams
async def run_agent(
    request: Request, assistant_id: Name, body: Annotated[dict[str, Any], Body()]
) -> Response:
    """Take AG-UI's `RunAgentInput`, and stream the run as AG-UI's events."""
    await load_extra("ag_ui.endpoint", "AG-UI", "ag-ui")
    from ..ag_ui.endpoint import respond

    return await respond(request, assistant_id, body)
