"""What a thread has in the source and cannot have here, because the API does not show it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from deerflow.langgraph_private import is_control_channel
from deerflow.moving.records import SourceRun
from deerflow.moving.report import (
    CHECKPOINT,
    DOUBT,
    HIDDEN_SUBGRAPHS,
    PENDING_STEP,
    STATE_KEY,
    SUBGRAPH_LIST,
    Omission,
)
from deerflow.moving.sources.client import RefusedError
from deerflow.moving.sources.namespaces import Level, Namespaces, is_shared, path_of
from deerflow.moving.sources.reach import calls_graph_in_task, reach_of
from deerflow.moving.sources.scheduling import Scheduler, Task

_WITHOUT = f"To go without the checkpoints of any such graph, add --without {HIDDEN_SUBGRAPHS}"
_UNLISTED = f"the source does not tell whether a node or a tool has called a graph. {_WITHOUT}"
_UNREACHED = (
    "the source counts them and does not show them, as for a graph that was called in a `@task`, "
    "or in a step that the history lacks. If that has `checkpointer=True`, it forgets those calls"
)
_UNCOUNTED = (
    "the source does not count its checkpoints, so a subgraph may go unnoticed if it is built at "
    "run time, or was called in a step that the history does not have"
)
_UNSEEN_KEYS = (
    "a node of it has a subgraph, and can also build one as it runs. If that has the same nodes, "
    "the API shows only the keys that both have"
)
_UNSEEN_TASKS = (
    "it has stopped inside a node, and the API does not show the results of `@task`s. The node's "
    "code leads to none, but one that is imported or looked up only at run time would run again"
)


class Storage(NamedTuple):
    """What the source says that it stores for a thread, in all namespaces together."""

    checkpoints: int
    #: Those that have held a value.
    channels: set[str]


class Omissions:
    def __init__(
        self, levels: Mapping[str, Level], namespaces: Namespaces, runs: list[SourceRun]
    ) -> None:
        self._levels, self._namespaces, self._runs = levels, namespaces, runs
        self._numbers: Counter[Omission] = Counter()
        self._has_hidden = False
        self._due: set[str] = set()

    def listed(self) -> list[Omission]:
        return [each._replace(number=number) for each, number in self._numbers.items()]

    def _add(self, kind: str, reason: str, number: int = 1, *, is_final: bool = False) -> None:
        self._numbers[Omission(kind, reason, is_final=is_final)] += number

    def _doubt(self, reason: str) -> None:
        self._numbers[Omission(DOUBT, reason, is_final=True)] = 1

    # Checkpoints

    def drop(self, reason: str, checkpoints: int = 1) -> None:
        self._add(CHECKPOINT, reason, checkpoints)

    def hide(self, namespace: str, checkpoints: int) -> None:
        """The source reads these through another graph, so their values and tasks are wrong."""
        reason = f"the API does not show the states of a subgraph inside {path_of(namespace)}"
        forgets = ", which forgets its earlier calls" if is_shared(namespace) else ""
        self._add(CHECKPOINT, reason + forgets, checkpoints, is_final=True)
        self._has_hidden = True

    def refused(self, error: RefusedError) -> None:
        """A source with an older LangGraph answers 400, whether there are any or not."""
        if error.status == 400:
            self._add(SUBGRAPH_LIST, _UNLISTED, is_final=True)
        else:
            self._add(SUBGRAPH_LIST, f"{error}, when asked for hidden subgraphs")

    def compare(self, storage: Storage, shown: int) -> None:
        """Name what the source stores beyond the `shown` checkpoints, and beyond their keys."""
        explained = self._lookalikes(storage.channels)
        if storage.checkpoints > shown:
            self._add(CHECKPOINT, _UNREACHED, storage.checkpoints - shown, is_final=True)
        elif shown and not self._has_hidden:  # or the keys may be a hidden subgraph's
            # Also those that have no checkpoint: a run that is rolled back leaves its values.
            graphs = self._namespaces.graphs()
            # An older format has a channel for each node.
            known = {name for graph in graphs for name in (*graph.channels, *graph.nodes)}
            for key in sorted(storage.channels - known - explained):
                if not is_control_channel(key):
                    reason = f"the source stores `{key}`, and reads it through a graph without it"
                    self._add(STATE_KEY, reason, is_final=True)

    def estimate(self) -> None:
        """Name what the code makes likely, for a source that does not tell what it stores."""
        self._lookalikes(None)
        for level in self._levels.values():
            for name in sorted(level.task_names):
                if calls_graph_in_task(reach_of(level.graph, name)):
                    reason = f"a `@task` of {name} may have called a graph. {_WITHOUT}"
                    self._numbers[Omission(SUBGRAPH_LIST, reason, is_final=True)] = 1
        self._doubt(_UNCOUNTED)

    def _lookalikes(self, stored: set[str] | None) -> set[str]:
        """Name and return the keys of each graph that may have run in place of a found one."""
        lost: set[tuple[str, str]] = set()
        for namespace, level in self._levels.items():
            if not (namespace and level.steps):
                continue
            path, ran = path_of(namespace), level.task_names
            above, _, node = path.rpartition("|")
            reach = reach_of(self._namespaces.graph_of(above) or level.graph, node)
            if reach.builds_graphs:
                self._doubt(_UNSEEN_KEYS)
            for other in reach.graphs:
                is_alike = other.checkpointer is not False and ran <= other.nodes.keys()
                if is_alike and (other.checkpointer is True) == is_shared(namespace):
                    keys = other.channels.keys() - level.graph.channels.keys()
                    lost |= {(path, key) for key in keys if stored is None or key in stored}
        for path, key in sorted(lost):
            if not is_control_channel(key):
                reason = (
                    f"{path} can call a second graph with the same nodes, whose `{key}` is lost"
                )
                self._add(STATE_KEY, reason, is_final=True)
        return {key for _, key in lost}

    # What the latest step of a namespace was about to do

    def keep_values_only(self, cause: Exception) -> None:
        self._add(PENDING_STEP, f"{cause}. The thread has its values, and waits for nothing")

    def check_head(self, namespace: str, scheduler: Scheduler, restarted: list[Task]) -> None:
        self._due = self._due or {*self._unfinished("")}
        if namespace not in self._due:
            return  # the thread has gone on without this call
        level = self._levels[namespace]
        head = level.steps[0]
        # A run that was killed has left no sign on its tasks.
        is_cut_off = bool(self._runs) and self._runs[-1].status != "success"
        reasons = []
        for task in head.tasks:
            if task.result is not None or not (task.interrupts or task.error or is_cut_off):
                continue
            if reach_of(level.graph, task.name).calls_tasks:
                reasons.append(
                    f"the API does not show the results of the `@task`s that {task.name} has "
                    "called, so they run again"
                )
            else:
                self._doubt(_UNSEEN_TASKS)
        reasons += [
            f"the API does not show how far {task.name} had got before its interrupt, so it starts "
            "over when that is answered"
            for task in restarted
        ]
        if head.tasks and scheduler.has_waiting_channels and not head.is_traced:
            reasons.append(
                "its history has gaps, so what a join or a deferred node waits for is unknown"
            )
        reasons += [
            f"the API does not show whether {name} has returned a `goto` that is due"
            for name in sorted(self._steering(namespace, scheduler))
        ]
        if not namespace and head.tasks:
            since = datetime.fromisoformat(head.created_at)
            commands = (run.options.get("command") for run in self._runs if run.created_at >= since)
            if any(command and command.get("goto") for command in commands):
                reasons.append("the `goto` in a run's `command` is still due, and is not followed")
        for reason in reasons:
            self._add(PENDING_STEP, reason)

    def _unfinished(self, namespace: str) -> Iterator[str]:
        """Yield it, and the calls of subgraphs that go on when it does."""
        yield namespace
        level = self._levels.get(namespace)
        for task in level.steps[0].tasks if level and level.steps else ():
            for call in self._namespaces.calls_of(namespace, task) if task.result is None else ():
                yield from self._unfinished(call)

    def _steering(self, namespace: str, scheduler: Scheduler) -> set[str]:
        """Return the nodes whose `goto` may still be due. One that was followed shows as a task."""

        def targets(task: Task) -> set[str]:
            levels = map(self._levels.get, self._namespaces.calls_of(namespace, task))
            has_escaped = any(level is None or level.steps[0].tasks for level in levels)
            return scheduler.may_go_to(task, has_escaped=has_escaped)

        steps = {step.checkpoint_id: step for step in self._levels[namespace].steps}
        step = self._levels[namespace].steps[0]
        names = {task.name for task in step.tasks if task.result is not None and targets(task)}
        deferred = scheduler.idle_deferred(step)
        while deferred and not scheduler.runs_deferred(step) and step.parent_id in steps:
            step = steps[step.parent_id]
            names |= {t.name for t in step.tasks if t.result is not None and targets(t) & deferred}
        return names
