"""Where a thread's subgraphs may have checkpoints. An API names only a few of these namespaces.

It names the first call that a task makes of a subgraph which LangGraph can find. The others follow
from the task's name and id, and have to be asked for one by one.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from langgraph.pregel import Pregel

from deerflow.moving.sources.reach import reach_of
from deerflow.moving.sources.reviving import Reviver
from deerflow.moving.sources.scheduling import Step, Task
from deerflow.runtime.checkpoint_state.channels import Graph

#: A call of a `checkpointer=False` graph takes a number, and stores nothing under it. So where a
#: node has one, this many numbers are tried.
_NUMBERS_WITH_GAPS = 4


class Level(NamedTuple):
    """The root graph, or one call of a subgraph."""

    graph: Graph
    reviver: Reviver
    #: Newest first.
    steps: list[Step]

    @property
    def task_names(self) -> set[str]:
        return {task.name for step in self.steps for task in step.tasks}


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
        return self._numbered(_without_ids(self.task_namespace))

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
        # Their memory may be from a task that the history lacks, as after `exit` durability.
        for path, graph in root.get_subgraphs(recurse=True):
            if isinstance(graph, Pregel) and graph.checkpointer is True:
                above, _, node = path.rpartition("|")
                self._add_calls(self.graph_of(above) or root, node, path, is_found=True)

    def graphs(self) -> list[Graph]:
        """Return the root graph, and each subgraph that LangGraph finds."""
        found = (graph for _, graph in self._root.get_subgraphs(recurse=True))
        return [self._root, *(graph for graph in found if isinstance(graph, Pregel))]

    def graph_of(self, namespace: str) -> Graph | None:
        if not namespace:
            return self._root
        found = self._root.get_subgraphs(namespace=path_of(namespace), recurse=True)
        return next((graph for _, graph in found if isinstance(graph, Pregel)), None)

    def add_task(self, namespace: str, graph: Graph, task: Task) -> None:
        own = task.namespace_in(namespace)
        self._add_calls(graph, task.name, own, is_found=bool(task.subgraph))
        if (reach := reach_of(graph, task.name)).has_graph(checkpointer=True):
            # The id of a `@task`'s call is not shown, but such a graph's namespace has none.
            for name in filter(None, (getattr(each, "__name__", "") for each in reach.tasks)):
                self._add(_Call(f"{_without_ids(own)}|{name}", is_found=False))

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

    def _add_calls(self, graph: Graph, node: str, task_namespace: str, *, is_found: bool) -> None:
        has_gaps = reach_of(graph, node).has_graph(checkpointer=False)
        for number in range(_NUMBERS_WITH_GAPS if has_gaps else 1):
            self._add(_Call(task_namespace, is_found, number))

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
    return "|".join(part for part in _without_ids(namespace).split("|") if not part.isdigit())


def _without_ids(namespace: str) -> str:
    return "|".join(part.partition(":")[0] for part in namespace.split("|"))


def is_later_call(namespace: str) -> bool:
    return namespace.rpartition("|")[2].isdigit()


def is_in_later_call(namespace: str) -> bool:
    return any(map(str.isdigit, namespace.split("|")))


def is_shared(namespace: str) -> bool:
    return ":" not in namespace
