"""What has become of an answer: whether it can be given again, and what it did to a tool call."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.types import Interrupt, StateSnapshot

from deerflow import jsonio
from deerflow.checkpoint.records import Place
from deerflow.errors import InvalidInputError, NotFoundError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.approved_calls import Progress, progress_of
from deerflow.turns.closing import missing_results
from deerflow.turns.reading import as_message, items_in

#: `HumanInTheLoopMiddleware` leaves the model's call as it is, and begins the result with this.
_EDIT_NOTICE = re.compile(r".{1,500}? Executed instead: (\S{1,200}) with arguments (\{.*\})\.")


@dataclass(frozen=True, slots=True)
class Reopened:
    interrupts: list[Interrupt]
    #: By the id of each.
    progress: dict[str, Progress]
    #: Where to answer, if a part of the next step has finished that would then run again.
    checkpoint_id: str | None


async def reopened(
    reader: CheckpointStateAccessor, state: StateSnapshot, run: Run
) -> Reopened | None:
    """Return what `run` has answered, if it broke off at `state`, before that was carried out."""
    command, items = run.options.command, items_in(state.values)
    is_own = (state.metadata or {}).get("run_id") == run.run_id
    if not (is_own and command and command.resume is not None and state.parent_config):
        return None
    has_results = items and isinstance(as_message(items[-1]), ToolMessage)
    if not state.tasks or (has_results and not missing_results(items)):
        return None  # all that was asked about has been done
    asked, later = state, list[str]()
    # Other middleware may have a step between the question and the calls.
    while not later or (not asked.interrupts and _is_before_calls(asked, run)):
        if asked.parent_config is None:
            return None
        later.insert(0, asked.config["configurable"]["checkpoint_id"])
        try:
            asked = await reader.aget(asked.parent_config)
        except NotFoundError:  # it has been pruned
            return None
    ids, place = command.answered_ids, Place.of(asked.config)
    interrupts = [each for each in asked.interrupts if not ids or each.id in ids]
    progress = {
        each.id: await progress_of(
            reader.checkpointer,
            each.value,
            command.resume[each.id] if ids else command.resume,
            place,
            later,
        )
        for each in interrupts
    }
    if any(each.is_at_calls for each in progress.values()):
        return Reopened(interrupts, progress, None)
    at = place.checkpoint_id if any(task.result for task in state.tasks) else None
    return Reopened(interrupts, progress, at) if interrupts and len(later) == 1 else None


async def reopened_by_failure(
    reader: CheckpointStateAccessor, state: StateSnapshot, runs: SqlRunStore
) -> Reopened | None:
    """The same for the run that has left `state`, if it has failed or was stopped."""
    if not (state.tasks and (run_id := (state.metadata or {}).get("run_id"))):
        return None
    run = await runs.find(Place.of(state.config).thread_id, str(run_id))
    return await reopened(reader, state, run) if run and (run.error or run.cancel) else None


async def answerable(
    reader: CheckpointStateAccessor, state: StateSnapshot, runs: SqlRunStore
) -> tuple[Interrupt, ...]:
    """Return the interrupts that the latest state shows, or else those that are reopened."""
    again = None if state.interrupts else await reopened_by_failure(reader, state, runs)
    return tuple(again.interrupts) if again else state.interrupts


def _is_before_calls(state: StateSnapshot, run: Run) -> bool:
    is_own = (state.metadata or {}).get("run_id") == run.run_id
    return is_own and bool(missing_results(items_in(state.values)))


def review_of(result: ToolMessage) -> dict[str, Any] | None:
    """Return the decision that `HumanInTheLoopMiddleware` has noted on a result, if any."""
    match result.additional_kwargs:
        case {"lc_source": "hitl_interrupt_decision", "lc_data": {"decision": str(decision)}}:
            return {"decision": decision}
    if notice := _EDIT_NOTICE.match(result.text):
        with suppress(InvalidInputError):
            return {"decision": "edit", "name": notice[1], "args": jsonio.loads(notice[2])}
    return None
