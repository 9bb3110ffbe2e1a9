"""The channels that say which nodes run next. An API shows only the tasks that they lead to.

So they are worked out again, from the tasks of one step and the next, and from the graph's edges.
The edges may be called for that, and a node never is.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import TASKS
from langgraph.graph import END, START
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send

from deerflow.errors import DeerflowError, describe
from deerflow.langgraph_private import MISSING, branch_channel, empty_checkpoint, is_control_channel
from deerflow.moving.records import ThreadGraph
from deerflow.moving.sources.nodes import may_return_command
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Ref
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.channels import Graph

Writes = list[tuple[str, Any]]


class UnknownStepError(DeerflowError):
    """What a step was to run cannot be worked out."""


@dataclass(slots=True)
class Task:
    task_id: str
    name: str
    #: Whether a `Send` has started it.
    is_sent: bool
    #: What it has written to the state. None unless it has finished.
    result: list[tuple[str, Ref]] | None
    interrupts: list[dict[str, Any]]
    error: Any
    #: The namespace of its subgraph's checkpoints.
    subgraph: str | None

    def namespace_in(self, namespace: str) -> str:
        return f"{namespace}|{self.name}:{self.task_id}".removeprefix("|")


@dataclass(slots=True)
class Step:
    """A state of the history, with its values stored once."""

    checkpoint_id: str
    parent_id: str | None
    created_at: str
    metadata: dict[str, Any]
    values: dict[str, Ref]
    digests: dict[str, bytes]
    tasks: list[Task]
    #: The channels that outlast a step: those of joins and of deferred nodes.
    waiting: dict[str, Any] = field(default_factory=dict)
    #: Whether every step since its run's input is known, and so `waiting` is.
    is_traced: bool = True

    def follows(self, parent: "Step") -> bool:
        """Whether it is what the parent's tasks have made. `exit` durability leaves steps out."""
        step, before = self.metadata.get("step"), parent.metadata.get("step", 0)
        return self.metadata.get("source") == "loop" and step == before + 1


class Scheduler:
    def __init__(self, graph: Graph, root: ThreadGraph, serde: SerializerProtocol) -> None:
        self._graph, self._root, self._serde = graph, root, serde
        self._builder: Any = getattr(graph, "builder", None)
        nodes = self._builder.nodes if self._builder else {}
        self._deferred = {branch_channel(name) for name, node in nodes.items() if node.defer}
        self._joins = {
            name: channel.names
            for name, channel in graph.channels.items()
            if hasattr(channel, "names")
        }

    @property
    def has_waiting_channels(self) -> bool:
        return bool(self._joins or self._deferred)

    def may_go_to(self, task: Task, *, has_escaped: bool) -> set[str]:
        """Return the nodes to which its `Command` may have led. No result shows a `goto`.

        `has_escaped` says that its subgraph has not ended, as after a `Command` to the parent.
        """
        node = self._builder.nodes.get(task.name) if self._builder else None
        if node is None:
            return set()
        if node.ends:
            return {*node.ends} - {END}
        return {*self._builder.nodes} if has_escaped or may_return_command(node.runnable) else set()

    def idle_deferred(self, step: Step) -> set[str]:
        """Return the deferred nodes that no edge has started."""
        channels = {name: branch_channel(name) for name in self._graph.nodes}
        return {
            name
            for name, channel in channels.items()
            if channel in self._deferred and step.waiting.get(channel, MISSING) is MISSING
        }

    def runs_deferred(self, step: Step) -> bool:
        """Whether all else has ended, so that no deferred node waits beyond this step."""
        return all(branch_channel(t.name) in self._deferred and not t.is_sent for t in step.tasks)

    async def channels_of(self, step: Step, parent: Step | None) -> dict[str, Any]:
        """Return the stored form of the channels that make the graph run the step's tasks."""
        channels = await self._advance(step, parent)
        for task in step.tasks:
            if task.name not in self._graph.nodes or not self._builder:
                raise UnknownStepError("its next task is no node of the project's `StateGraph`")
            if task.is_sent:
                continue
            triggers = [channels[t] for t in self._graph.nodes[task.name].triggers if t in channels]
            for channel in triggers:
                channel.finish()
            if not any(channel.is_available() for channel in triggers):
                name = START if task.name == START else branch_channel(task.name)
                channels[name] = self._channel(name, MISSING)
                channels[name].update([self._input_of(task) if task.name == START else None])
                channels[name].finish()
        stored = {name: channel.checkpoint() for name, channel in channels.items()}
        step.waiting = {name: stored[name] for name in (*self._joins, *self._deferred)}
        if sent := [task.name for task in step.tasks if task.is_sent]:
            stored[TASKS] = await self._sends(sent, step, parent)
        return {name: value for name, value in stored.items() if value is not MISSING}

    async def edges_of(self, step: Step, node: str, result: Iterable[tuple[str, Ref]]) -> Writes:
        """Return what the node's edges write when it has given this result."""
        saver = InMemorySaver(serde=self._serde)
        graph = CheckpointStateAccessor.bind(self._graph, saver, store=InMemoryStore()).graph
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = dict(self._built(step.values.items()))
        versions = dict.fromkeys(step.values, saver.get_next_version(None, None))
        checkpoint["channel_versions"] = versions
        at = await saver.aput(thread_config("edges"), checkpoint, {"step": 0}, {**versions})
        update: Command[Any] = Command(update=self._built(result))
        try:
            at = await graph.aupdate_state(self._root.for_edges(at, graph), update, as_node=node)
        except Exception as error:  # from the project's edges and reducers
            raise UnknownStepError(f"the edges of {node} raised {describe(error)}") from error
        saved = await saver.aget_tuple(at)
        assert saved
        writes: Writes = []
        for name, value in saved.checkpoint["channel_values"].items():
            if name == TASKS:
                writes += [(TASKS, send) for send in value]
            elif name in self._joins:
                writes += [(name, node)] if node in self._joins[name] else []
            elif is_control_channel(name) and name.startswith(branch_channel("")):
                writes.append((name, None))
        return writes

    async def _advance(self, step: Step, parent: Step | None) -> dict[str, Any]:
        """Return the waiting channels, as the step from `parent` has left them."""
        before = parent.waiting if parent else {}
        channels = {
            name: self._channel(name, before.get(name, MISSING))
            for name in (*self._joins, *self._deferred)
        }
        source = step.metadata.get("source")
        if parent is None:
            step.is_traced = source != "loop"
            return channels
        step.is_traced = False  # as it stays if an edge fails
        pulled = [task.name for task in step.tasks if not task.is_sent]
        for name, channel in channels.items():
            if source == "loop" or self._graph.trigger_to_nodes[name][0] not in pulled:
                channel.consume()
        for task in parent.tasks if step.follows(parent) else ():
            for name, starts in self._joins.items():
                if task.name in starts:
                    channels[name].update([task.name])
            if self._deferred:
                for name, value in await self.edges_of(parent, task.name, task.result or ()):
                    if name in self._deferred:
                        channels[name].update([value])
        step.is_traced = source == "input" or (
            parent.is_traced and (source != "loop" or step.follows(parent))
        )
        return channels

    async def _sends(self, names: Sequence[str], step: Step, parent: Step | None) -> list[Send]:
        """Return `Send`s to these nodes, from the conditional edges that must have made them."""

        async def sent_by(at: Step, node: str, result: Iterable[tuple[str, Ref]]) -> list[Send]:
            if not self._builder.branches.get(node):
                return []
            return [send for name, send in await self.edges_of(at, node, result) if name == TASKS]

        if parent and step.follows(parent):
            in_order = sorted(parent.tasks, key=lambda t: (t.is_sent, "" if t.is_sent else t.name))
            found = [s for t in in_order for s in await sent_by(parent, t.name, t.result or ())]
            candidates = [found]
        else:
            candidates = [await sent_by(step, node, ()) for node in list(self._builder.branches)]
        fitting = [sends for sends in candidates if [send.node for send in sends] == names]
        if not fitting or any(sends != fitting[0] for sends in fitting):
            raise UnknownStepError(
                "the API does not show a `Send`'s input, and no conditional edge gives it again"
            )
        return fitting[0]

    def _channel(self, name: str, stored: Any) -> Any:
        spec: Any = self._graph.channels[name]
        return spec.from_checkpoint(_copied(stored))

    def _input_of(self, task: Task) -> dict[str, Any]:
        return dict(self._built(task.result or ()))

    def _built(self, refs: Iterable[tuple[str, Ref]]) -> Writes:
        return [(name, build(ref, self._serde)) for name, ref in refs]


def _copied(stored: Any) -> Any:
    """A join's channel adds to the very set that it is loaded from."""
    if isinstance(stored, tuple):
        return tuple(map(_copied, stored))
    return set(stored) if isinstance(stored, set) else stored


def versions_of(
    step: Step, values: Mapping[str, Ref], before: Mapping[str, Ref], known: Mapping[str, str]
) -> dict[str, str]:
    """Give a new version to each channel that has changed, or that starts a node."""
    number = max((int(version.partition(".")[0]) for version in known.values()), default=0)
    new = f"{number + 1:032}.{step.checkpoint_id.replace('-', '')[-8:]}"
    return {
        name: known[name]
        if name in known
        and values.get(name, MISSING) == before.get(name, MISSING)
        and not (name in values and is_control_channel(name))
        else new
        for name in {**known, **values}
    }
