"""Where a thread's subgraphs may have checkpoints. An API names only a few of these namespaces.

It names the first call that a task makes of a subgraph which LangGraph can find. The others follow
from the task's name and id, and have to be asked for one by one.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from langgraph.pregel import Pregel

from deerflow.moving.sources.scheduling import Task
from deerflow.runtime.checkpoint_state.channels import Graph


class _Call(NamedTuple):
    """A task's first or later call of a graph."""

    task_namespace: str
    #: Whether the source has found a subgraph in the task's node.
    is_found: bool
    number: int = 0

    @property
    def own(self) -> str:
        return self._numbered(self.task_namespace)

    @property
    def shared(self) -> str:
        """A subgraph with `checkpointer=True` has one namespace for all of its node's tasks."""
        return self._numbered(path_of(self.task_namespace))

    def _numbered(self, namespace: str) -> str:
        return f"{namespace}|{self.number}" if self.number else namespace


class Namespaces:
    """Those that are still to be asked for. Each task that is read adds some."""

    def __init__(self, root: Graph) -> None:
        self._root = root
        #: Those whose states the source reads through a graph that it has found.
        self.readable = deque([""])
        #: Those of subgraphs that it has not found, whose checkpoints can only be counted.
        self.hidden: deque[str] = deque()
        self._calls: defaultdict[str, set[_Call]] = defaultdict(set)
        self._filled: set[str] = set()
        self._of_task: defaultdict[str, list[str]] = defaultdict(list)

    def graph_of(self, namespace: str) -> Graph | None:
        if not namespace:
            return self._root
        found = self._root.get_subgraphs(namespace=path_of(namespace), recurse=True)
        return next((graph for _, graph in found if isinstance(graph, Pregel)), None)

    def add_task(self, namespace: str, task: Task) -> None:
        self._add(_Call(task.namespace_in(namespace), bool(task.subgraph)))

    def mark_filled(self, namespace: str) -> None:
        """It has checkpoints, so each task that has led to it may have made another call."""
        if namespace not in self._filled:
            self._filled.add(namespace)
            for call in self._calls.get(namespace, ()):
                self._add(call._replace(number=call.number + 1))

    def calls_of(self, namespace: str, task: Task) -> list[str]:
        """Return the readable namespaces of the task that have checkpoints, in order."""
        found = self._of_task.get(task.namespace_in(namespace), ())
        return [each for each in found if each in self._filled]

    def _add(self, call: _Call) -> None:
        if not call.is_found:
            places = {call.own: self.hidden, call.shared: self.hidden}
        elif (graph := self.graph_of(call.own)) and graph.checkpointer is True:
            places = {call.shared: self.readable}
        else:
            places = {call.own: self.readable, call.shared: self.hidden}
        for namespace, queue in places.items():
            if namespace not in self._calls:
                queue.append(namespace)
            elif call in self._calls[namespace]:
                continue
            self._calls[namespace].add(call)
            if queue is self.readable:
                self._of_task[call.task_namespace].append(namespace)
            if namespace in self._filled:
                self._add(call._replace(number=call.number + 1))


def path_of(namespace: str) -> str:
    """Return the names of its nodes, without the ids of tasks and the numbers of calls."""
    return "|".join(part.partition(":")[0] for part in namespace.split("|") if not part.isdigit())


def is_later_call(namespace: str) -> bool:
    return namespace.rpartition("|")[2].isdigit()


def is_shared(namespace: str) -> bool:
    return ":" not in namespace
