"""The questions that can be answered again, after a run that failed or was stopped."""

from langgraph.types import StateSnapshot

from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.questions import Step
from deerflow.checkpoint.records import Place
from deerflow.maintenance.inspection import Document
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.approved_calls import Progress, progress_in
from deerflow.turns.approvals import reopened_by_failure


async def asked_again(
    reader: CheckpointStateAccessor, state: StateSnapshot, runs: SqlRunStore
) -> Document:
    """Return the `interrupts`, and by their ids and indexes the calls that have `finished`."""
    if state.interrupts:
        progress = await _in_subgraphs(reader, state)
        interrupts, answer_at = [*state.interrupts], None
    elif again := await reopened_by_failure(reader, state, runs):
        interrupts, progress, answer_at = again.interrupts, again.progress, again.checkpoint_id
    else:
        return {}
    settled = {name for name, each in progress.items() if each.is_settled}
    return {
        "interrupts": [each for each in interrupts if each.id not in settled],
        "finished": {
            name: {str(index): each.as_run(index) for index in each.finished}
            for name, each in progress.items()
        },
        "answer_at": answer_at,
    }


async def _in_subgraphs(
    reader: CheckpointStateAccessor, state: StateSnapshot
) -> dict[str, Progress]:
    """The state shows a subgraph's question until the whole subgraph has finished."""
    saver, place = reader.checkpointer, Place.of(state.config)
    if not (isinstance(saver, SqlSaver) and any(task.error for task in state.tasks)):
        return {}
    step = await saver.database.aread(lambda t: Step(t, saver.database.spaces, saver.serde, place))
    return {
        name: await progress_in(saver, step, question, answer)
        for name, question in step.questions.items()
        for answer in question.answer
    }
