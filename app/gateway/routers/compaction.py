"""Summarising a thread's older messages."""

from fastapi import Request, Response
from pydantic import ConfigDict, Field

from deerflow.agents.context import estimate
from deerflow.agents.manual_compaction import Keep, compact_thread
from deerflow.errors import ImpossibleRequestError
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields

from .. import services
from ..responses import json_response
from ..routing import make_router

router = make_router("Gateway threads", "/api/threads")


class Compact(Fields):
    model_config = ConfigDict(protected_namespaces=())  # an older pydantic warns of `model_name`

    force: bool = Field(True, description="If false, only a thread near the limit is compacted.")
    keep: Keep | None = Field(None, description="By default, the last turn.")
    agent_name: Name | None = Field(None, description="If given, it must be the thread's graph.")
    model_name: Name | None = Field(None, description="If given, it must be `model.name`.")


@router.post("/{thread_id}/compact")
async def compact(thread_id: Id, body: Compact, request: Request) -> Response:
    """Replace the older messages with a summary. The checkpoint from before stays as a snapshot."""
    service, settings = services.thread_service(request), services.runtime_of(request).config.model
    thread = await service.get(thread_id)
    graph = thread.graph_name
    if body.agent_name not in (None, graph):
        raise ImpossibleRequestError(f"agent_name: the thread's graph is {graph or 'not known'}")
    if body.model_name not in (None, settings.name):
        raise ImpossibleRequestError(f"model_name: the model is {settings.name or 'not set'}")
    async with service.metering(thread):
        outcome = await compact_thread(
            service, thread_id, settings, keep=body.keep, force=body.force
        )
    done = outcome.compaction.event() if outcome.compaction else {}
    return json_response(
        {
            "thread_id": thread_id,
            "compacted": bool(done),
            "reason": outcome.reason,
            "removed_message_count": done.get("removed_message_count", 0),
            "preserved_message_count": done.get("preserved_message_count", len(outcome.messages)),
            "summary_updated": bool(done),
            "checkpoint_id": outcome.checkpoint_id,
            "snapshot_checkpoint_id": done.get("snapshot_checkpoint_id"),
            "total_tokens": estimate(outcome.messages),
        }
    )
