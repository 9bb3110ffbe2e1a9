"""When subgraphs start and end. LangGraph does not say so, but its other events show it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from deerflow.runtime.events.names import Namespace
from deerflow.runtime.model import Ending, RunError, error_of

Status = Literal["started", "completed", "failed", "interrupted"]

#: The modes that a tracker has to be shown.
TRACKED_MODES = frozenset({"tasks", "tools"})
#: What only a graph's loop emits. A function of the functional API has a namespace too.
_LOOP_MODES = frozenset({"tasks", "checkpoints", "values", "updates", "debug"})
#: What a graph emits before its first task.
_OPENING_MODES = frozenset({"checkpoints", "values", "debug"})

#: One part of a graph's stream: its namespace, mode and data.
Part = tuple[Namespace, str, Any]


@dataclass(frozen=True, slots=True)
class Change:
    namespace: Namespace
    status: Status
    #: The tool call that started the subgraph, if that can be told.
    tool_call_id: str | None = None
    error: RunError | None = None
    #: The `name` of `create_agent`, or of a deep agent's subagent.
    agent_name: str | None = None

    @property
    def graph_name(self) -> str:
        return self.agent_name or _calling_task(self.namespace).partition(":")[0]


class SubgraphTracker:
    """A subgraph starts with its first event, and ends with the task that called it."""

    def __init__(self) -> None:
        self._open: dict[Namespace, Change] = {}
        self._seen: set[Namespace] = {()}
        self._inputs: dict[str, Any] = {}
        self._held: dict[Namespace, list[Part]] = {}
        self._agent_names: dict[Namespace, str | None] = {}
        #: The tool calls that have started and not ended, and where.
        self.tool_calls: dict[str, Namespace] = {}

    def admit(self, part: Part) -> list[Part]:
        """Return the parts to observe now. A subgraph's wait for its first task, which names it."""
        namespace, mode, data = part
        if namespace not in self._seen and mode in _OPENING_MODES:
            self._held.setdefault(namespace, []).append(part)
            return []
        ended: list[Namespace] = []
        if mode == "tasks" and "result" in data:
            ended = [path for path in self._held if f"{data['name']}:{data['id']}" in path]
        elif mode == "tasks" and namespace not in self._seen:
            self._agent_names[namespace] = (data.get("metadata") or {}).get("lc_agent_name")
        return [*(held for path in (namespace, *ended) for held in self._held.pop(path, ())), part]

    def release(self) -> list[Part]:
        """Return the parts that still wait, once the graph has stopped."""
        return [held for path in list(self._held) for held in self._held.pop(path)]

    def observe(self, namespace: Namespace, mode: str, data: Any) -> Iterator[Change]:
        """Yield what has happened just before this event."""
        if namespace not in self._seen and mode in _LOOP_MODES:
            self._seen.add(namespace)
            name = self._agent_names.pop(namespace, None)
            change = Change(namespace, "started", self._cause(namespace), agent_name=name)
            self._open[namespace] = change
            yield change
        if mode == "tools":
            if data["event"] == "tool-started":
                self.tool_calls[data["tool_call_id"]] = namespace
            elif data["event"] != "tool-output-delta":
                self.tool_calls.pop(data["tool_call_id"], None)
        elif mode == "tasks" and "result" in data:
            yield from self._task_ended(data)
        elif mode == "tasks":
            self._inputs[f"{data['name']}:{data['id']}"] = data["input"]

    def finish(self, ending: Ending) -> Iterator[Change]:
        status: Status = "failed" if ending.error else "interrupted"
        for change in reversed(self._open.values()):
            yield replace(change, status=status, error=ending.error)

    def _task_ended(self, result: Mapping[str, Any]) -> Iterator[Change]:
        task, failure = f"{result['name']}:{result['id']}", result["error"]
        self._inputs.pop(task, None)
        status: Status = "interrupted" if result["interrupts"] else "completed"
        error: RunError | None = None
        if isinstance(failure, Exception):
            status, error = "failed", error_of(failure)
        elif failure:  # the task was cancelled
            status = "interrupted"
        for namespace in [path for path in reversed(self._open) if task in path]:
            yield replace(self._open.pop(namespace), status=status, error=error)

    def _cause(self, namespace: Namespace) -> str | None:
        asked = _tool_calls_in(self._inputs.get(_calling_task(namespace)))
        running = [call["id"] for call in asked if call.get("id") in self.tool_calls]
        return running[0] if len(running) == 1 else None


def _calling_task(namespace: Namespace) -> str:
    """The second subgraph that one task calls has a number after the task's `name:id`."""
    return next((part for part in reversed(namespace) if not part.isdigit()), "")


def _tool_calls_in(task_input: Any) -> list[Mapping[str, Any]]:
    """Return the calls in any of the inputs that `ToolNode` takes."""
    match task_input:
        case {"tool_call": {"id": str()} as call} | [{"type": "tool_call", "id": str()} as call]:
            return [call]
        case {"messages": [*_, last]} | [*_, last] | object(messages=[*_, last]):
            return getattr(last, "tool_calls", [])
    return []
