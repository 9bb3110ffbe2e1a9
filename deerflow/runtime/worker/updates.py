"""The updates that commands have left on a step. One that came with an answer goes with it."""

from collections.abc import Set
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP

from deerflow.checkpoint.questions import Step, Undoing, Update
from deerflow.checkpoint.records import NULL_TASK_ID, Place
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.runs.store.sql import SqlRunStore

Writes = list[tuple[str, Any]]


async def drop_updates(
    saver: Saver, runs: SqlRunStore, step: Step, replaced: Set[str], undoing: Undoing
) -> Writes:
    """Leave out those of the `replaced` answers, and return the later ones, to be added again."""
    dropped = [each for each in step.updates if await _came_with(runs, step, each, replaced)]
    if not dropped:
        return []
    step.drop_updates(dropped[0], undoing)
    kept = [u for u in step.updates if u.position > dropped[0].position and u not in dropped]
    writes = (await _stored(saver, step.place))[1] if kept else []
    return [write for each in kept for write in writes[each.added]]


async def add_update(saver: Saver, place: Place, writes: Writes) -> None:
    """Have the graph apply `writes` before it runs the step, as it does a command's."""
    if writes:
        place, earlier = await _stored(saver, place)
        await saver.aput_writes(place.config(), [*earlier, *writes], NULL_TASK_ID)


async def _came_with(runs: SqlRunStore, step: Step, update: Update, replaced: Set[str]) -> bool:
    """Whether its run has answered no question but these."""
    pauses = {name: question.pauses[0].write for name, question in step.questions.items()}
    open_then = {
        name
        for name, pause in pauses.items()
        if pause.position < update.position and pause.run_id != update.run_id
    }
    if not (update.run_id and open_then & replaced):
        return False
    if not (run := await runs.find(step.place.thread_id, update.run_id)):
        return open_then <= replaced
    command = run.options.command
    if command is None or command.resume is None:
        return False
    return open_then.intersection(command.answered_ids) <= replaced


async def _stored(saver: Saver, place: Place) -> tuple[Place, Writes]:
    saved = await saver.aget_tuple(place.config())
    assert saved is not None  # its step has just been read
    given = (write[1:] for write in saved.pending_writes or () if write[0] == NULL_TASK_ID)
    return Place.of(saved.config), [write for write in given if write[0] not in WRITES_IDX_MAP]
