"""Reading what a run leaves behind: the thread's summary, the run's usage and its result."""

from langgraph.types import StateSnapshot

from deerflow.checkpoint.held import HeldSaver
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_meta.base import Summary
from deerflow.runtime.at_rest import output_at_rest, values_at_rest
from deerflow.runtime.checkpoint_mode import checkpoint_metadata_uses_delta
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.events.names import RUN_RESULT
from deerflow.runtime.runs.invocation import output_of
from deerflow.runtime.runs.model import Ending, Run
from deerflow.runtime.runs.recorder import Recorder
from deerflow.runtime.runs.usage import usage_of
from deerflow.runtime.summaries import latest_state, summarize, workspace_for


async def conclude(
    run: Run, ending: Ending, accessor: CheckpointStateAccessor, hold: Journal, recorder: Recorder
) -> StateSnapshot | None:
    """Complete `ending` and queue the run's result. Returns the state, if it had to be read."""
    needs_state = run.usage is not None or run.options.stream_protocol
    if ending.status == "success" and not needs_state:
        ending.summary = await _summary_at_rest(accessor, run.thread_id)
        if ending.summary:
            recorder.add(RUN_RESULT, output_at_rest(accessor.graph, ending.summary.values or {}))
            return None
    reader = accessor.reading(run.thread_id)
    state = await latest_state(reader, run.thread_id)
    ending.summary = await summarize(reader, state, hold)
    if run.usage is not None:
        run.usage = await usage_of(reader, state, run.run_id)
    if ending.error is None:
        workspace = workspace_for(reader.checkpointer, hold)
        await recorder.record_last(RUN_RESULT, output_of(reader.graph, state), workspace)
    return state


async def _summary_at_rest(accessor: CheckpointStateAccessor, thread_id: str) -> Summary | None:
    saver = accessor.checkpointer
    if not isinstance(saver, HeldSaver) or not (saved := await saver.latest()):
        return None
    if saved.record.deltas:
        await accessor.reading(thread_id).asettle(thread_id)
    if (values := values_at_rest(accessor.graph, saved)) is None:
        return None
    uses_delta = checkpoint_metadata_uses_delta(saved.record.metadata(saver.serde))
    return Summary("idle", values, {}, uses_delta, saved.record.place.checkpoint_id)
