"""The `@task`s and graphs that a node's code leads to. Nothing is called or imported to find them.

It errs towards finding too much. It cannot find what is imported or looked up only at run time.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel

from deerflow.langgraph_private import TaskFunction
from deerflow.runtime.checkpoint_state.channels import Graph

#: Their objects hold a project's functions, and call its methods by names that we do not see.
_FRAMEWORKS = ("langgraph", "langchain")
_BUILDERS = ("StateGraph", "entrypoint", "create_agent", "create_react_agent")
#: The standard library's types that hold other values for a project.
_HOLDERS = (
    *(dict, list, tuple, set, frozenset, deque, SimpleNamespace),
    *(partial, MethodType, staticmethod, classmethod, property, cached_property),
    type(cache(len)),
)
#: How many of a table's rows are looked into. A factory's graph is walked anew for each thread.
_ROWS = 1000


class Reach(NamedTuple):
    #: Also true if it makes a `@task` as it runs, which `tasks` then does not have.
    calls_tasks: bool
    tasks: list[Any]
    #: Those that its tasks call are included. No graph is looked into.
    graphs: list[Graph]
    builds_graphs: bool

    def has_graph(self, *, checkpointer: bool) -> bool:
        return any(graph.checkpointer is checkpointer for graph in self.graphs)


def reach_of(graph: Graph, name: str) -> Reach:
    """A node also gets objects of the graph's state and context classes."""
    if name not in graph.nodes:
        return Reach(False, [], [], False)
    builder = getattr(graph, "builder", None)
    schemas: list[Any] = [graph.context_schema, *getattr(builder, "schemas", ())]
    return _reach(graph.nodes[name], *schemas)


def calls_graph_in_task(reach: Reach) -> bool:
    return bool(reach.tasks and reach.graphs) and any(
        issubclass(type(value), Pregel) for value in _Walk(reach.tasks)
    )


@lru_cache(maxsize=256)
def _reach(node: Any, *schemas: object) -> Reach:
    found = [*_Walk([node.bound, *schemas])]
    tasks = [value for value in found if type(value) is TaskFunction]
    graphs = [value for value in found if issubclass(type(value), Pregel)]
    makers = {getattr(each, "__name__", "") for each in found if _is_framework_code(each)}
    return Reach(bool(tasks) or "task" in makers, tasks, graphs, not makers.isdisjoint(_BUILDERS))


class _Walk:
    """Yields each value once. A module or a class gives the members that some code has named.

    It tests `type(value)`, since `isinstance` would wake a lazy proxy.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._waiting = [*roots]
        self._names = {"__call__", "__init__", "__enter__", "__aenter__", "__annotations__"}
        self._scopes: list[Mapping[str, object]] = []

    def __iter__(self) -> Iterator[Any]:
        seen: dict[int, object] = {}
        while self._waiting:
            if id(value := self._waiting.pop()) not in seen:
                seen[id(value)] = value
                yield value
                with suppress(Exception):  # from a class or a module with hooks of its own
                    self._waiting += self._parts(value)

    def _parts(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is FunctionType:
            return self._used_by(value)
        if issubclass(kind, ModuleType):
            is_open = _is_read(_package(value.__name__)) or _is_framework(value.__name__)
            return self._named_in(vars(value)) if is_open else ()
        if issubclass(kind, type):
            return self._members(value)
        if issubclass(kind, Pregel):
            return ()
        is_open = _is_framework(kind.__module__) or _is_read(_package(kind.__module__))
        return _held_by(value) if is_open or issubclass(kind, _HOLDERS) else ()

    def _used_by(self, function: FunctionType) -> Iterator[object]:
        """A library's function is not read, but may wrap one of the project's."""
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        yield from gc.get_referents(*function.__closure__ or ())
        if not _is_read(_package(function.__globals__.get("__name__"))):
            return
        names, package = {*_names_in(function.__code__)}, function.__globals__.get("__package__")
        for name in names:
            yield function.__globals__.get(name)
            # What it imports itself, if that is loaded. The name of `from . import` is empty.
            yield from map(sys.modules.get, (name, f"{package}.{name}".rstrip(".")))
        new = names - self._names
        self._names |= new
        yield from (scope[name] for scope in self._scopes for name in new if name in scope)

    def _members(self, kind: type) -> Iterator[object]:
        is_called_back = any(_is_framework(base.__module__) for base in kind.__mro__)
        for base in kind.__mro__:
            if _is_read(_package(base.__module__)):
                yield from vars(base).values() if is_called_back else self._named_in(vars(base))

    def _named_in(self, scope: Mapping[str, object]) -> list[object]:
        self._scopes.append(scope)
        return [scope[name] for name in self._names if name in scope]


def _held_by(value: object) -> list[object]:
    """Leave out texts and numbers, and the data that only repeats the types of the first rows."""
    held = [*filter(gc.is_tracked, gc.get_referents(value))]
    if len(held) <= _ROWS:
        return held
    first = held[:_ROWS]
    data = {type(x) for x in first if not (callable(x) or issubclass(type(x), Runnable))}
    return first + [each for each in held[_ROWS:] if type(each) not in data]


def _names_in(code: CodeType) -> Iterator[str]:
    """A text may be a name too, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_framework(module: object) -> bool:
    return _package(module).partition("_")[0] in _FRAMEWORKS


def _is_framework_code(value: Any) -> bool:
    is_callable = type(value) is FunctionType or issubclass(type(value), type)
    return is_callable and _is_framework(getattr(value, "__module__", ""))


@cache
def _is_read(package: str) -> bool:
    """Whether it is the project's code, or an installed package that builds on the frameworks."""
    if package in sys.stdlib_module_names or _is_framework(package):
        return False
    scopes = [
        getattr(module, "__dict__", {})
        for name, module in [*sys.modules.items()]
        if _package(name) == package
    ]
    if not any("-packages" in str(scope.get("__file__")) for scope in scopes):
        return True
    values = (value for scope in scopes for value in [*scope.values()])
    return any(_is_framework_code(v) or _is_framework_code(type(v)) for v in values)
