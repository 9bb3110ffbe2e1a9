"""What a thread's writer leaves behind: whole latest values, and a summary for search."""

from typing import Any

from langgraph.types import StateSnapshot

from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.langgraph_private import has_failed
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_meta.base import Summary, ThreadStatus, by_key
from deerflow.persistence.values.encoding import Encoder, encode_soon
from deerflow.persistence.values.templates import Template, make_template
from deerflow.runtime.checkpoint_mode import checkpoint_metadata_uses_delta
from deerflow.runtime.checkpoint_state.accessor import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.gate import read_metadata
from deerflow.runtime.checkpoint_state.savers import workspace_for
from deerflow.runtime.checkpoint_state.stored import stored_values


def status_of(snapshot: StateSnapshot) -> ThreadStatus:
    if any(map(has_failed, snapshot.tasks)):
        return "error"
    return "interrupted" if snapshot.next or snapshot.interrupts else "idle"


def interrupts_of(snapshot: StateSnapshot) -> dict[str, Any]:
    return {task.id: list(task.interrupts) for task in snapshot.tasks if task.interrupts}


async def latest_state(reader: CheckpointStateAccessor, thread_id: str) -> StateSnapshot:
    """Store whole values in the latest checkpoint of a held thread, and return its state."""
    await reader.reading(thread_id).amaterialize(thread_id)
    return await reader.aget(thread_config(thread_id))


async def summarize(
    reader: CheckpointStateAccessor, snapshot: StateSnapshot, journal: Journal
) -> Summary:
    """Describe the latest state of the held thread, which `reader` has read."""
    config = thread_config(journal.thread_id)
    if snapshot.created_at is None:
        return Summary("idle", None, {}, uses_delta=False)
    values = by_key(snapshot.values)
    is_held = isinstance(reader.checkpointer, JournaledSaver)

    def templates(encoder: Encoder) -> dict[str, Template]:
        return {key: make_template(encoder, value, key) for key, value in values.items()}

    return Summary(
        status_of(snapshot),
        await encode_soon(workspace_for(reader.checkpointer, journal), templates),
        interrupts_of(snapshot),
        checkpoint_metadata_uses_delta(await read_metadata(reader.checkpointer, config)),
        snapshot.config["configurable"]["checkpoint_id"] if is_held else None,
    )


async def stored_summary(accessor: CheckpointStateAccessor, thread_id: str) -> Summary | None:
    """Describe a held thread that has nothing left to run, without decoding its state."""
    saver = accessor.checkpointer
    if not isinstance(saver, JournaledSaver) or not (saved := await saver.latest()):
        return None
    if saved.record.deltas:
        await accessor.reading(thread_id).amaterialize(thread_id)
    if (values := stored_values(accessor.graph, saved)) is None:
        return None
    uses_delta = checkpoint_metadata_uses_delta(saved.record.metadata(saver.serde))
    return Summary("idle", values, {}, uses_delta, saved.record.place.checkpoint_id)
