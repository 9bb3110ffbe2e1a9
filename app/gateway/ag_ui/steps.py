"""A graph's tasks as steps, and the graphs that its tools call as subagents."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ag_ui import core

from deerflow.runtime.events.names import Namespace

from .replies import Events


class StepStream:
    def __init__(self) -> None:
        self._subagents: dict[Namespace, str] = {}
        self._starts: Counter[Namespace] = Counter()
        #: The subagent and the name of each running task. Tasks of one name are one step.
        self._tasks: dict[str, tuple[str | None, str]] = {}
        self._running: Counter[tuple[str | None, str]] = Counter()
        #: The subagent in which each interrupt was raised.
        self.askers: dict[str, str] = {}

    def subagent_at(self, namespace: Namespace) -> str | None:
        paths = (namespace[:size] for size in range(len(namespace), 0, -1))
        return next((self._subagents[path] for path in paths if path in self._subagents), None)

    def task(self, namespace: Namespace, data: Mapping[str, Any]) -> Events:
        """Take an event of `outline/tasks`."""
        subagent_id = self.subagent_at(namespace)
        if "failed" in data:
            for interrupt_id in data["interrupt_ids"] if subagent_id else ():
                self.askers.setdefault(interrupt_id, str(subagent_id))
            yield from self._end_task(data["id"])
        elif data["id"] not in self._tasks:
            step = self._tasks[data["id"]] = subagent_id, data["name"]
            self._running[step] += 1
            if self._running[step] == 1:
                yield core.StepStartedEvent(step_name=data["name"], subagent_run_id=subagent_id)

    def subgraph(self, data: Mapping[str, Any], *, is_call_known: bool) -> Events:
        """Take an event of `lifecycle`. A subgraph that is a node is a part of its agent."""
        namespace: Namespace = tuple(data["namespace"])
        if data["event"] != "started":
            problem = data.get("error") or {}
            yield from self._end_subagent(namespace, data["event"], problem.get("message"))
            return
        caller = next(part for part in reversed(namespace) if not part.isdigit())
        if namespace in self._subagents or not ("tool_call_id" in data or caller[:6] == "tools:"):
            return
        parent, starts = self.subagent_at(namespace), self._starts[namespace]
        self._starts[namespace] += 1
        # No id may start twice in a run, and a new attempt starts a subagent again.
        self._subagents[namespace] = "|".join(namespace) + (f"#{starts + 1}" if starts else "")
        yield core.SubagentStartedEvent(
            subagent_run_id=self._subagents[namespace],
            name=data.get("graph_name") or caller.partition(":")[0],
            parent_subagent_run_id=parent,
            parent_tool_call_id=data.get("tool_call_id") if is_call_known else None,
        )

    def close(self, reason: str) -> Events:
        for task_id in reversed(list(self._tasks)):
            yield from self._end_task(task_id)
        for namespace in reversed(list(self._subagents)):
            yield from self._end_subagent(namespace, "failed", reason)

    def _end_task(self, task_id: str) -> Events:
        if step := self._tasks.pop(task_id, None):
            self._running[step] -= 1
            if not self._running[step]:
                yield core.StepFinishedEvent(step_name=step[1], subagent_run_id=step[0])

    def _end_subagent(self, namespace: Namespace, status: str, error: str | None) -> Events:
        if (subagent_id := self._subagents.pop(namespace, None)) is None:
            return
        for task_id in [key for key, step in self._tasks.items() if step[0] == subagent_id]:
            yield from self._end_task(task_id)
        own = "|".join(namespace)
        asked = [key for key, asker in self.askers.items() if asker.startswith(own)]
        if status == "completed":
            yield core.SubagentFinishedEvent(subagent_run_id=subagent_id)
        elif status == "interrupted" and asked:
            outcome = core.SubagentFinishedSuspendedOutcome(interrupt_ids=asked)
            yield core.SubagentFinishedEvent(subagent_run_id=subagent_id, outcome=outcome)
        else:
            message = error or "The subagent was stopped"
            yield core.SubagentErrorEvent(subagent_run_id=subagent_id, message=message)
