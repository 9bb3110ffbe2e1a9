"""Building a graph, from whichever form a project gives it in."""

import asyncio
import inspect
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast, get_args, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime

from deerflow import jsonio
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import GraphUnavailableError, describe
from deerflow.langgraph_private import RUNTIME_KEY
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.auth.users import current_user, stored, user_settings
from deerflow.runtime.channels import Graph
from deerflow.runtime.checkpoint_mode import inject_checkpoint_mode
from deerflow.runtime.graphs.context import typed_context

#: Returns a graph or a builder: at once, when awaited, or as a context manager of either kind.
Factory = Callable[[RunnableConfig], Any]

_RUNTIME_KEY = "__deerflow_server_runtime"
#: How factories that are older than `ServerRuntime` tell a run from a read.
_FOR_RUN_KEY = "__is_for_execution__"
_MAX_CACHED = 128


@dataclass(frozen=True, eq=False)
class Prebuilt:
    """The factory of a graph that is built already."""

    graph: Graph

    def __call__(self, config: RunnableConfig) -> Graph:
        return self.graph


def as_factory(exported: Any) -> Factory:
    """Adapt what a project exports. A function may take the config and the `ServerRuntime`."""
    if isinstance(exported, Pregel | StateGraph):
        return Prebuilt(_compiled(exported))
    if not callable(exported):
        raise TypeError(f"expected a graph or a function that builds one, not {_kind(exported)}")
    wants = _wanted_arguments(exported)
    schema = next((_context_type(exported, p) for p, role in wants if role == "runtime"), None)
    if inspect.isasyncgenfunction(exported):
        exported = asynccontextmanager(exported)
    elif inspect.isgeneratorfunction(exported):
        exported = contextmanager(exported)

    def factory(config: RunnableConfig) -> Any:
        runtime = config["configurable"].pop(_RUNTIME_KEY, None)
        if schema and runtime and runtime.execution_runtime:
            runtime = replace(runtime, context=typed_context(schema, runtime.context or {}))
        given = {"config": config, "runtime": runtime}
        return exported(
            *(given[role] for p, role in wants if p.kind is not p.KEYWORD_ONLY),
            **{p.name: given[role] for p, role in wants if p.kind is p.KEYWORD_ONLY},
        )

    return factory


@asynccontextmanager
async def build_graph(
    factory: Factory, config: Mapping[str, Any], mode: CheckpointMode, runtime: Any
) -> AsyncIterator[Graph]:
    """Build a graph off the event loop, and keep what its factory opened for the block."""
    if isinstance(factory, Prebuilt):
        yield factory.graph
        return
    prepared: dict[str, Any] = {"tags": [], "callbacks": None, **config}
    inject_checkpoint_mode(prepared, mode)
    if user := current_user.get():
        runtime = replace(runtime, user=user, store=for_user(runtime.store, user))
        prepared["configurable"] |= user_settings(user)
    is_run = runtime.execution_runtime is not None
    prepared["configurable"] |= {_RUNTIME_KEY: runtime, _FOR_RUN_KEY: is_run}
    async with AsyncExitStack() as stack:
        try:
            with _as_current(prepared, runtime):
                built = await _call(factory, prepared, stack)
            graph = (
                built if isinstance(built, Pregel) else await asyncio.to_thread(_compiled, built)
            )
        except GraphUnavailableError:
            raise
        except Exception as error:
            raise GraphUnavailableError(
                f"The graph could not be built: {describe(error)}"
            ) from error
        yield graph


async def _call(factory: Factory, config: dict[str, Any], stack: AsyncExitStack) -> Any:
    built = await asyncio.to_thread(factory, cast(RunnableConfig, config))
    if inspect.isawaitable(built):
        built = await built
    if isinstance(built, AbstractAsyncContextManager):
        return await stack.enter_async_context(built)
    if isinstance(built, AbstractContextManager):
        # Entered and left on one thread, as a connection or a context variable needs.
        return stack.enter_context(built)
    return built


@contextmanager
def _as_current(config: dict[str, Any], runtime: Any) -> Iterator[None]:
    """Let a factory call LangGraph's `get_config` and `get_store`, as a node does."""
    configurable = config["configurable"] | {RUNTIME_KEY: Runtime(store=runtime.store)}
    del configurable[_RUNTIME_KEY]
    current = {key: value for key, value in config.items() if key != "run_id"}
    token = var_child_runnable_config.set(
        cast(RunnableConfig, current | {"configurable": configurable})
    )
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


class GraphCache:
    """Graphs for reading state, by factory and settings. A read runs no node, so a graph serves
    even after its factory has closed what it opened."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()

    async def get(
        self, factory: Factory, config: Mapping[str, Any], mode: CheckpointMode, runtime: Any
    ) -> Graph:
        if isinstance(factory, Prebuilt):
            return factory.graph
        user = current_user.get()
        key = factory, mode, jsonio.dumps([config, user and stored(user)])
        if key not in self._graphs:
            async with build_graph(factory, config, mode, runtime) as graph:
                pass
            self._graphs[key] = graph
            if len(self._graphs) > _MAX_CACHED:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]


def _compiled(built: Any) -> Graph:
    if isinstance(built, StateGraph):
        return built.compile()
    if not isinstance(built, Pregel):
        raise TypeError(f"expected a graph, not {_kind(built)}")
    return built


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _context_type(function: Callable[..., Any], runtime: inspect.Parameter) -> Any:
    """Return the `X` of `runtime: ServerRuntime[X]`. Other annotations need not be resolvable."""
    alone = SimpleNamespace(__annotations__={"runtime": runtime.annotation})
    try:
        hints = get_type_hints(alone, getattr(inspect.unwrap(function), "__globals__", {}))
    except NameError:  # imported only for type checkers
        return None
    return next(iter(get_args(hints["runtime"])), None)


def _wanted_arguments(function: Callable[..., Any]) -> list[tuple[inspect.Parameter, str]]:
    wants: list[tuple[inspect.Parameter, str]] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation = str(parameter.annotation)
        is_runtime = "ServerRuntime" in annotation or parameter.name == "runtime"
        role = "runtime" if is_runtime else "config"
        is_config = "Config" in annotation or parameter.name == "config"
        is_optional = parameter.default is not parameter.empty
        if is_optional and not (is_runtime or is_config):
            break
        if role in (taken for _, taken in wants):
            if is_optional:
                break
            raise TypeError(f"a factory takes a config and a runtime, but not {parameter.name}")
        wants.append((parameter, role))
    return wants
