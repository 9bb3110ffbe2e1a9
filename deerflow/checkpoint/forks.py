"""Copying a step as it was when it asked, so that another answer has a branch of its own.

A task's id is a hash of its checkpoint's, and is part of its subgraph's namespace. So the copy has
other tasks and namespaces. Its interrupts keep their ids, which clients know.
"""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import INTERRUPT, TASKS

from deerflow.checkpoint import rows
from deerflow.checkpoint.questions import Question, Step, Undoing
from deerflow.checkpoint.records import NULL_TASK_ID, CheckpointRecord, Place, Saved, WriteBatch
from deerflow.langgraph_private import branch_channel, interrupt_id, parse_task_path, task_id_at
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.space import SpaceCache


class _UnknownTaskError(Exception):
    """The id of a task cannot be made from what is stored, as with a `@task` call."""


@dataclass(slots=True)
class Fork:
    """The checkpoints to store, the root graph's first."""

    serde: SerializerProtocol
    run_id: str
    copies: list[Saved] = field(default_factory=list)
    #: By the id of each task, its id in the copy, and the namespace that it had.
    _tasks: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: By the new namespace, the id of its checkpoint.
    _heads: dict[str, str] = field(default_factory=dict)

    def add(self, saved: Saved) -> None:
        old = saved.record
        if (ns := self.namespace(old.place.ns)) is None:
            raise _UnknownTaskError
        metadata = dict(old.step_metadata)
        if ns:
            parents = map(self.namespace, metadata.get("parents") or ())
            metadata["parents"] = {at: self._heads[at] for at in parents if at in self._heads}
        else:
            metadata |= {"source": "fork", "step": metadata["step"] + 1}
        self._heads[ns] = str(uuid6(clock_seq=metadata["step"]))
        new = replace(
            old,
            place=Place(old.place.thread_id, ns, self._heads[ns]),
            parent_id=old.place.checkpoint_id if ns == old.place.ns else None,
            run_id=self.run_id,
            fields=old.fields | {"ts": datetime.now(UTC).isoformat()},
            step_metadata=metadata,
        )
        given = [(w.channel, w.ref) for w in saved.writes() if w.task_id == NULL_TASK_ID]
        update = [write for write in given if write[0] not in WRITES_IDX_MAP]
        batches = [WriteBatch(NULL_TASK_ID, "", update)] if update else []
        for batch in saved.batches:
            # Not a command, nor the input or the state update that has led to a later checkpoint.
            if batch.task_path and not batch.task_path.startswith(f"~{INTERRUPT}"):
                batches.append(batch._replace(task_id=self._task_id(batch, old, new)))
        self.copies.append(Saved(new, batches))

    def namespace(self, old: str) -> str | None:
        """Return None for that of a task which is not in the copy."""
        parts = [part.partition(":") for part in old.split("|")]
        if any(task_id and task_id not in self._tasks for *_, task_id in parts):
            return None
        return "|".join(f"{name}:{self._tasks[at][0]}" if at else name for name, _, at in parts)

    def can_answer(self, question: Question) -> bool:
        """Whether the task that called `interrupt` is in the copy, and not only its caller."""
        pause = question.pauses[-1].write
        if pause.task_id not in self._tasks:
            return False
        ns = self._tasks[pause.task_id][1]
        ids = {interrupt_id(ns, answered) for answered in (0, len(pause.answers or ()))}
        return question.is_copy or question.id in ids

    def _task_id(self, batch: WriteBatch, old: CheckpointRecord, new: CheckpointRecord) -> str:
        start: Any = parse_task_path(batch.task_path)[-1:]
        match start:
            case [str(node)]:
                joins = (
                    c for c in old.versions if c.startswith("join:") and c.endswith(f":{node}")
                )
                start = sorted([branch_channel(node), *joins])
            case [int(start)] if start < len(
                sends := build(old.values.get(TASKS), self.serde) or ()
            ):
                node = sends[start].node
            case _:
                raise _UnknownTaskError
        before, after = (
            task_id_at(each.place.ns, str(each.place[2]), each.step_metadata["step"], node, start)
            for each in (old, new)
        )
        if before != batch.task_id:
            raise _UnknownTaskError
        self._tasks[before] = after, f"{old.place.ns}|{node}:{before}".removeprefix("|")
        return after


def fork_of(
    transaction: Transaction, spaces: SpaceCache, fork: Fork, step: Step, undoing: Undoing
) -> list[Saved]:
    """Return copies of the step's checkpoints as `undoing` leaves them, or none if it cannot."""
    view = undoing.view(transaction, spaces, step.place.thread_id)
    asking = {pause.place.ns for question in step.questions.values() for pause in question.pauses}
    try:
        for place in step.heads(undoing):
            # A subgraph that keeps its own history has one namespace in all steps.
            is_own = fork.namespace(place.ns) not in (None, place.ns) or place.ns in asking
            if is_own and (saved := view.get(place) or rows.read(transaction, spaces, place)):
                fork.add(saved)
    except _UnknownTaskError:
        return []
    return fork.copies if all(map(fork.can_answer, step.questions.values())) else []
