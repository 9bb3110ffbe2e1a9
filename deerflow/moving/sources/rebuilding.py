"""Checkpoints made from the states that an API shows, and read back through the graph."""

import copy
import dataclasses
from datetime import datetime
from typing import Any, cast

from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.graph import START
from langgraph.types import Interrupt, StateSnapshot

from deerflow.checkpoint.drafts import Draft
from deerflow.checkpoint.records import CheckpointRecord, Place, Saved, WriteBatch
from deerflow.errors import DamagedDataError, DeerflowError, GraphUnavailableError, describe
from deerflow.langgraph_private import (
    CURRENT_FORMAT,
    NO_WRITES,
    PLACEHOLDER_STEP,
    PREVIOUS,
    PUSH,
    interrupt_id,
    task_path,
)
from deerflow.maintenance.history import History, HistorySaver
from deerflow.moving.records import SourceChangedError, SourceRun, ThreadGraph
from deerflow.moving.sources.namespaces import Level, Namespaces, is_later_call, is_shared, path_of
from deerflow.moving.sources.omissions import Omissions
from deerflow.moving.sources.reviving import Reviver
from deerflow.moving.sources.scheduling import Scheduler, Step, Task, UnknownStepError, versions_of
from deerflow.persistence.values.nodes import Ref
from deerflow.runtime.checkpoint_mode import without_marker
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.replaying import gate_for
from deerflow.runtime.options import RunCommand

Json = dict[str, Any]

_INTERRUPT_FIELDS = {field.name for field in dataclasses.fields(Interrupt)}
_DIFFERS = "the project's graph reads another state from it than the source shows"


class Rebuilder:
    """Takes the states of each namespace, newest first, and then fills the history."""

    def __init__(self, history: History, graph: ThreadGraph, runs: list[SourceRun]) -> None:
        self._history, self._root, self._runs = history, graph, runs
        self._latest: Json | None = None
        self._reader = copy.copy(graph.reader.graph)
        self._reader.checkpointer = gate_for(self._reader, HistorySaver(history), "delta")
        self._revivers: dict[int, Reviver] = {}
        self._levels: dict[str, Level] = {}
        self.namespaces = Namespaces(self._reader)
        self.omissions = Omissions(self._levels, self.namespaces, runs)
        self.notes: list[str] = []

    def next_namespace(self) -> str | None:
        """Return a namespace whose states are still wanted."""
        while self.namespaces.readable:
            namespace = self.namespaces.readable.popleft()
            if graph := self.namespaces.graph_of(namespace):
                if id(graph) not in self._revivers:
                    self._revivers[id(graph)] = Reviver(graph)
                self._levels[namespace] = Level(graph, self._revivers[id(graph)], [])
                return namespace
            self.omissions.drop("they are a subgraph's that the project's graph does not have")
        return None

    def take(self, state: Json, namespace: str) -> None:
        level = self._levels[namespace]
        if (state["metadata"] or {}).get("step") == PLACEHOLDER_STEP:
            return
        level.steps.append(step := self._step(level, state, is_head=not level.steps))
        self.namespaces.mark_filled(namespace)
        for task in step.tasks:
            if task.name != START:
                self.namespaces.add_task(namespace, level.graph, task)

    def forget(self, namespace: str) -> None:
        del self._levels[namespace]

    async def finish(self, latest: Json | None) -> None:
        """`latest` is the thread's state, in which the results of finished tasks are merged."""
        self._latest, root = latest, self._levels[""]
        if latest and root.steps:
            step = self._step(root, latest, is_head=True)
            if _progress(step) != _progress(root.steps[0]):
                raise SourceChangedError(self._history.thread_id)
        # Subgraphs come first: whether an interrupt can be answered depends on theirs.
        for namespace in sorted(self._levels, key=lambda each: -len(path_of(each))):
            if _is_misread(namespace, (level := self._levels[namespace]).steps):
                self.omissions.hide(namespace, len(level.steps))
            else:
                await self._rebuild(namespace, level)
        if PREVIOUS in root.graph.channels and root.steps:
            self.notes.append(
                "the API shows no `entrypoint.final`, so `previous` is its last result"
            )
        if misfits := sorted({key for each in self._revivers.values() for key in each.misfits}):
            self.notes.append(f"{', '.join(misfits)} does not fit its type, and stays plain JSON")

    # Reading states

    def _step(self, level: Level, state: Json, *, is_head: bool) -> Step:
        values = {
            key: level.reviver.revived(key, value)
            for key, value in _by_channel(level.graph, state["values"]).items()
        }
        return Step(
            state["checkpoint"]["checkpoint_id"],
            (state.get("parent_checkpoint") or {}).get("checkpoint_id"),
            state["created_at"],
            without_marker(state["metadata"] or {}),
            {key: self._encode(value, key) for key, value in values.items()},
            {key: level.reviver.digest(key, value) for key, value in values.items()},
            [self._task(level, task, is_head=is_head) for task in state["tasks"]],
        )

    def _task(self, level: Level, task: Json, *, is_head: bool) -> Task:
        result, interrupts = task.get("result"), task.get("interrupts") or []
        if is_head and result == {} and (interrupts or task.get("error")):
            result = None  # an older LangGraph takes an answer that a task has got for a result
        writes = []
        for key, value in _by_channel(level.graph, result).items():
            is_several = isinstance(value, dict) and value.keys() == {"$writes"}
            for each in value["$writes"] if is_several else [value]:
                writes.append(
                    (key, self._encode(level.reviver.revived(key, each, is_update=True), key))
                )
        return Task(
            task["id"],
            task["name"],
            (task.get("path") or [None])[0] == PUSH,
            None if result is None else writes,
            interrupts,
            task.get("error"),
            (task.get("checkpoint") or {}).get("checkpoint_ns"),
        )

    def _encode(self, value: Any, channel: str) -> Ref:
        return self._history.encoder.encode(value, channel)

    # Making checkpoints

    async def _rebuild(self, namespace: str, level: Level) -> None:
        history, steps = self._history, {step.checkpoint_id: step for step in level.steps}
        scheduler = Scheduler(level.graph, self._root, history.serde)
        #: For each step, its own record, or else that of its nearest ancestor that has one.
        records: dict[str | None, CheckpointRecord | None] = {}
        for step in history.paced(reversed(level.steps)):
            place = Place(history.thread_id, namespace, step.checkpoint_id)
            parent, base = steps.get(step.parent_id or ""), records.get(step.parent_id)
            is_head = step is level.steps[0]
            try:
                steering = await scheduler.channels_of(step, parent)
                saved = self._saved(place, step, steering, base, parent, level.graph)
                history.add(saved)
                restarted = await self._add_pending(saved, step, scheduler) if is_head else []
                await self._check(place, step, level, is_latest=is_head and not namespace)
                if is_head:
                    self.omissions.check_head(namespace, scheduler, restarted)
            except UnknownStepError as error:
                history.saved.pop(place, None)
                if not is_head:
                    self.omissions.drop(str(error))
                elif namespace:  # or it would go on from an earlier step
                    places = (place.at(each.checkpoint_id) for each in level.steps)
                    earlier = [history.saved.pop(at) for at in places if at in history.saved]
                    self.omissions.drop(str(error), len(earlier) + 1)
                else:
                    await self._keep_values(place, level, base, error)
            records[step.checkpoint_id] = (
                history.saved[place].record if place in history.saved else base
            )

    def _saved(
        self,
        place: Place,
        step: Step,
        steering: Json,
        base: CheckpointRecord | None,
        parent: Step | None,
        graph: Graph,
    ) -> Saved:
        values = step.values | {name: self._encode(value, name) for name, value in steering.items()}
        if PREVIOUS in graph.channels and step.values:  # an entrypoint saves what it returns
            values[PREVIOUS] = next(iter(step.values.values()))
        known = base.versions if base else {}
        seen = dict(base.fields["versions_seen"]) if base else {}
        # From these LangGraph tells which node ran last, when an update does not name one.
        for task in parent.tasks if parent and step.follows(parent) else ():
            triggers = graph.nodes[task.name].triggers if task.name in graph.nodes else ()
            seen[task.name] = {t: known[t] for t in triggers if t in known and not task.is_sent}
        checkpoint = {
            "v": CURRENT_FORMAT,
            "id": step.checkpoint_id,
            "ts": step.created_at,
            "channel_values": {},
            "channel_versions": versions_of(step, values, base.values if base else {}, known),
            "versions_seen": seen,
            "updated_channels": None,
        }
        parent_place = place.at(base.place.checkpoint_id if base else None)
        draft = Draft(parent_place, cast(Checkpoint, checkpoint), step.metadata, {}, {}, {})
        record = dataclasses.replace(
            draft.complete(self._history.encoder, None, list), values=values
        )
        batches = []
        for index, task in enumerate(step.tasks):
            path = task_path(index if task.is_sent else task.name)
            outcomes: list[tuple[str, Any]] = []
            if task.interrupts:
                outcomes.append((INTERRUPT, [*map(_interrupt, task.interrupts)]))
            if task.error:
                outcomes.append((ERROR, task.error))
            if outcomes:
                batches.append(
                    WriteBatch.encode(self._history.encoder, outcomes, task.task_id, path)
                )
            if task.result is not None:
                batches.append(
                    WriteBatch(task.task_id, path, [*task.result] or [(NO_WRITES, None)])
                )
        return Saved(record, batches)

    async def _add_pending(self, saved: Saved, step: Step, scheduler: Scheduler) -> list[Task]:
        """Add what the latest step needs: where finished tasks lead, and earlier answers.

        Returns the waiting tasks whose progress is unknown.
        """
        restarted = []
        last = {batch.task_id: batch for batch in saved.batches}
        waiting = [task for task in step.tasks if task.result is None and task.interrupts]
        for task in step.tasks:
            if task.result is not None:
                edges = await scheduler.edges_of(step, task.name, task.result)
                last[task.task_id].writes.extend((k, self._encode(v, k)) for k, v in edges)
        for task in waiting:
            calls = self.namespaces.calls_of(saved.record.place.ns, task)
            if any(self._waits_in(call, task) for call in calls):
                continue
            namespace = task.namespace_in(saved.record.place.ns)
            answers = self._answers(step, namespace, is_alone=len(waiting) == 1)
            expected = interrupt_id(namespace, 0), interrupt_id(namespace, len(answers))
            if task.interrupts[0].get("id") not in expected:
                for call in calls[-1:]:
                    self._start_over(call)
                restarted.append(task)
            elif answers:
                last[task.task_id].writes.append((RESUME, self._encode(answers, RESUME)))
        return restarted

    def _waits_in(self, namespace: str, task: Task) -> bool:
        """Whether the task's interrupt is that of a subgraph which has come."""
        if not self._history.latest(namespace):
            return False
        # It is not at the latest step if the subgraph's state has been edited since.
        inner = (each for step in self._levels[namespace].steps for each in step.tasks)
        asked = {each.get("id") for waiting in inner for each in waiting.interrupts}
        return task.interrupts[0].get("id") in asked

    def _start_over(self, namespace: str) -> None:
        """Drop a call that seems to have ended, though it may be another graph's that waits.

        Under `exit` durability it has one step, so `_is_misread` cannot tell.
        """
        if (saved := self._history.latest(namespace)) and not is_shared(namespace):
            head, *earlier = self._levels[namespace].steps
            if not head.tasks and not earlier:
                del self._history.saved[saved.record.place]
                self.omissions.hide(namespace, 1)

    def _answers(self, step: Step, namespace: str, *, is_alone: bool) -> list[Any]:
        """Return the answers that a waiting task has got, which only the runs show."""
        answers: list[Any] = []
        since = datetime.fromisoformat(step.created_at)
        for run in self._runs:
            if run.created_at < since or run.status != "success" or not run.options.get("command"):
                continue
            command = RunCommand(resume=run.options["command"].get("resume"))
            ids = interrupt_id(namespace, len(answers)), interrupt_id(namespace, 0)
            if command.answered_ids:
                answers += [command.resume[each] for each in ids if each in command.resume][:1]
            elif is_alone and command.resume is not None:
                answers.append(command.resume)
        return answers

    async def _keep_values(
        self, place: Place, level: Level, base: CheckpointRecord | None, cause: UnknownStepError
    ) -> None:
        """Store the latest values with nothing to run next, so that the thread takes new input."""
        step = self._step(level, self._latest, is_head=True) if self._latest else level.steps[0]
        step.tasks = []
        self._history.add(self._saved(place, step, {}, base, None, level.graph))
        try:
            await self._check(place, step, level, is_latest=False)
        except UnknownStepError:
            raise DamagedDataError(f"Its latest state cannot be rebuilt: {_DIFFERS}") from None
        self.omissions.keep_values_only(cause)

    # Comparing them with the source

    async def _check(self, place: Place, step: Step, level: Level, *, is_latest: bool) -> None:
        reviver, state = level.reviver, await self._read(place)
        values = _by_channel(level.graph, state.values)
        digests = {key: reviver.digest(key, values[key]) for key in step.digests if key in values}
        is_same = digests == step.digests
        is_same &= sorted(task.id for task in state.tasks) == sorted(t.task_id for t in step.tasks)
        if is_same and is_latest and self._latest:
            ours = _by_channel(level.graph, (await self._read(place.at(None))).values)
            theirs = _by_channel(level.graph, self._latest["values"])
            is_same = all(reviver.covers(key, ours.get(key), theirs[key]) for key in theirs)
        if not is_same:
            raise UnknownStepError(_DIFFERS)

    async def _read(self, place: Place) -> StateSnapshot:
        try:
            return await self._reader.aget_state(
                thread_config(place.thread_id, place.checkpoint_id, place.ns)
            )
        except DeerflowError:
            raise
        except Exception as error:  # from the graph's own reducers and models
            raise UnknownStepError(
                f"the project's graph cannot read it: {describe(error)}"
            ) from error


def _by_channel(graph: Graph, values: Any) -> Json:
    """A state that is not a mapping is the value of the graph's one channel."""
    if isinstance(channel := graph.stream_channels_asis, str):
        return {} if values is None else {channel: values}
    if values and not isinstance(values, dict):
        raise GraphUnavailableError("Its state is not that of the project's graph")
    return values or {}


def _is_misread(namespace: str, steps: list[Step]) -> bool:
    """Whether they are another graph's than the one that LangGraph has found in the node.

    The source then knows none of its nodes, so it shows no task at a step that had one.
    """
    if is_shared(namespace) and not is_later_call(namespace):
        return False  # a history over many runs may have nodes that were renamed
    idle = {step.checkpoint_id: step for step in steps if not step.tasks}
    if any(step.parent_id in idle and step.follows(idle[step.parent_id]) for step in steps):
        return True
    return bool(steps) and not steps[0].tasks and steps[0].metadata.get("step") == 0


def _progress(step: Step) -> tuple[str, list[tuple[str, bool]]]:
    return step.checkpoint_id, [(task.task_id, task.result is None) for task in step.tasks]


def _interrupt(given: Json) -> Interrupt:
    return Interrupt(**{name: given[name] for name in given.keys() & _INTERRUPT_FIELDS})
