"""What has become of each task of a step, as the writes on its checkpoint tell."""

from dataclasses import dataclass, field
from typing import Any, Literal

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from deerflow.checkpoint import SqlSaver, rows
from deerflow.checkpoint.records import NULL_TASK_ID, Place, WriteBatch
from deerflow.langgraph_private import is_cancellation, parse_task_path
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.checkpoint_state.gate import Saver

Status = Literal["pending", "done", "failed", "cancelled", "waiting"]


@dataclass(slots=True)
class Outcome:
    status: Status = "pending"
    #: Its writes to channels, in their order.
    output: list[tuple[str, Any]] = field(default_factory=list)
    #: The last one. The task may have run again since.
    error: Any = None
    interrupts: Any = ()
    #: Only our own checkpointer keeps these two.
    traceback: str | None = None
    path: tuple[str | int, ...] = ()


async def outcomes_at(saver: Saver, saved: CheckpointTuple) -> dict[str, Outcome]:
    """Return those of the tasks that have stored something, by their ids."""
    outcomes: dict[str, Outcome] = {}
    #: The channels that each task has written last. Another checkpointer keeps no order.
    last: dict[str, set[str]] = {}
    for task_id, channel, value in saved.pending_writes or ():
        if task_id == NULL_TASK_ID:
            continue
        outcome = outcomes.setdefault(task_id, Outcome())
        last.setdefault(task_id, set()).add(channel)
        if channel == ERROR:
            outcome.error = value
        elif channel == INTERRUPT:
            outcome.interrupts = value
        elif channel not in WRITES_IDX_MAP:
            outcome.output.append((channel, value))
    for batch in await _batches(saver, Place.of(saved.config)) if outcomes else ():
        if found := outcomes.get(batch.task_id):
            last[batch.task_id] = {channel for channel, _ in batch.writes}
            found.path = found.path or parse_task_path(batch.task_path)
            if ERROR in last[batch.task_id]:
                found.traceback = batch.traceback
    for task_id, outcome in outcomes.items():
        outcome.status = _status(outcome, last[task_id])
    return outcomes


def _status(outcome: Outcome, last: set[str]) -> Status:
    if outcome.error and ERROR in last:
        return "cancelled" if is_cancellation(outcome.error) else "failed"
    if outcome.output and not last <= WRITES_IDX_MAP.keys():
        return "done"
    return "waiting" if INTERRUPT in last else "pending"


async def _batches(saver: Saver, place: Place) -> list[WriteBatch]:
    if not isinstance(saver, SqlSaver):
        return []

    def read(transaction: Transaction) -> list[WriteBatch]:
        found = rows.find(transaction, saver.database.spaces, place)
        return found.batches() if found else []

    return await saver.database.aread(read)
