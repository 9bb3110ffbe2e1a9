"""Moving a thread between the checkpoint modes."""

from fastapi import Request, Response

from deerflow.config.app_config import CheckpointMode
from deerflow.maintenance.conversion import convert_thread
from deerflow.runtime.ids import Id
from deerflow.runtime.options import Fields

from .. import services
from ..responses import json_response
from ..routing import make_router

router = make_router("Gateway threads", "/api/threads")


class Convert(Fields):
    to: CheckpointMode
    dry_run: bool = False


@router.post("/{thread_id}/convert")
async def convert(thread_id: Id, body: Convert, request: Request) -> Response:
    """Convert a thread, in a server of either mode. Every checkpoint keeps its id and state."""
    service = services.thread_service(request)
    outcome = await convert_thread(service, thread_id, body.to, dry_run=body.dry_run)
    return json_response(
        {
            "thread_id": thread_id,
            "to": body.to,
            "dry_run": body.dry_run,
            "changed": outcome.changed,
            "checkpoints": outcome.checkpoints,
            "note": outcome.note or None,
        }
    )
