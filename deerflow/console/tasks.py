"""The tasks that run from a checkpoint: what each was given, and what has become of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import TASKS
from langgraph.graph import START
from langgraph.types import PregelTask

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.records import Place
from deerflow.console.states import readable
from deerflow.console.tree import namespaces_of
from deerflow.errors import NotFoundError
from deerflow.langgraph_private import is_cancellation, send_index
from deerflow.maintenance.inspection import Document
from deerflow.pacing import Pacer
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.editing.schema import is_steering
from deerflow.runtime.checkpoint_state.outcomes import Outcome, outcomes_at

#: A longer input or result is left out of a list. Each `Send` may carry the whole conversation.
_MAX_LISTED_BYTES = 10_000


@dataclass(frozen=True, slots=True)
class TaskReader:
    reader: CheckpointStateAccessor
    shows_tracebacks: bool

    async def tasks(self, config: RunnableConfig, only: str | None = None) -> list[Document]:
        """List a step's tasks, or give `only` one of them with its whole input and result."""
        state = (await readable(self.reader, config)).state
        saver = self.reader.checkpointer
        saved = await saver.aget_tuple(state.config) if state.created_at else None
        if saved is None:
            return []
        outcomes = await outcomes_at(saver, saved)
        tasks = [task for task in state.tasks if task.name] or _stored_tasks(saved, outcomes)
        has_failure = any(outcome.status == "failed" for outcome in outcomes.values())
        place, found, pacer = Place.of(saved.config), [], Pacer()
        namespaces = await self._namespaces(place, tasks)
        for task in tasks:
            if only in (None, task.id):
                # A sibling that had not begun when a task failed has stored nothing.
                outcome = outcomes.get(task.id) or Outcome(
                    "cancelled" if has_failure else "pending"
                )
                values = _input(saved, task) | _result(outcome)
                found.append(
                    self._described(task, outcome)
                    | (values | {"is_whole": True} if only else _listed(values))
                    | {"subgraphs": await self._inner(place, namespaces[task.id], outcome)}
                )
                await pacer.pause()
        if only and not found:
            raise NotFoundError("Task", only)
        return found

    def _described(self, task: PregelTask, outcome: Outcome) -> Document:
        has_error = outcome.error and not is_cancellation(outcome.error)
        return {
            "id": task.id,
            "name": task.name,
            "index": send_index(task.path),
            "status": outcome.status,
            # LangGraph takes such a task for finished, even if its edge has then failed.
            "has_output": bool(outcome.output),
            "error": str(outcome.error) if has_error else None,
            "traceback": outcome.traceback if self.shows_tracebacks else None,
            "hides_traceback": bool(outcome.traceback) and not self.shows_tracebacks,
            "interrupts": outcome.interrupts,
        }

    async def _namespaces(self, place: Place, tasks: list[PregelTask]) -> dict[str, list[str]]:
        saver = self.reader.checkpointer
        if isinstance(saver, SqlSaver):  # which also has those that LangGraph cannot find
            names = {task.id: task.name for task in tasks}
            return await saver.database.aread(lambda t: namespaces_of(t, place, names))
        return {
            task.id: [Place.of(task.state).ns] if isinstance(task.state, dict) else []
            for task in tasks
        }

    async def _inner(self, place: Place, namespaces: list[str], outcome: Outcome) -> list[Document]:
        """Say where each subgraph of a task stands, unless the task is done."""
        configs = {ns: thread_config(place.thread_id, None, ns) for ns in namespaces}
        return [
            {"ns": ns, "tasks": [] if outcome.status == "done" else await self.tasks(config)}
            for ns, config in configs.items()
        ]


def _stored_tasks(saved: CheckpointTuple, outcomes: Mapping[str, Outcome]) -> list[PregelTask]:
    """Without the graph, the tasks are those that have stored something."""
    sends, tasks = saved.checkpoint["channel_values"].get(TASKS) or (), []
    for task_id, outcome in outcomes.items():
        path, index = outcome.path, send_index(outcome.path)
        if path or outcome.status != "done":
            name = str(path[1] if path else "task") if index is None else sends[index].node
            tasks.append(PregelTask(task_id, name, path))
    return tasks


def _input(saved: CheckpointTuple, task: PregelTask) -> Document:
    """A task that an edge has led to has none but the state."""
    stored = saved.checkpoint["channel_values"]
    if (index := send_index(task.path)) is not None:
        return {"input": stored[TASKS][index].arg}
    return {"input": stored[START]} if START in stored else {}


def _result(outcome: Outcome) -> Document:
    written: dict[str, list[Any]] = {}
    for key, value in outcome.output:
        if not is_steering(key):
            written.setdefault(key, []).append(value)
    result = {key: each[0] if len(each) == 1 else each for key, each in written.items()}
    return {"result": result} if outcome.status == "done" else {}


def _listed(values: Document) -> Document:
    texts = {name: jsonio.dumps(value) for name, value in values.items()}
    short = {k: jsonio.Rendered(v) for k, v in texts.items() if len(v) <= _MAX_LISTED_BYTES}
    return short | {"is_whole": len(short) == len(values)}
