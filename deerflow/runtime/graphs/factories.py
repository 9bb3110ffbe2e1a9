"""Building a graph, from whichever form a project gives it in."""

import asyncio
import inspect
import re
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime

from deerflow import jsonio
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import CANCELLATIONS, GraphUnavailableError, describe
from deerflow.langgraph_private import RUNTIME_KEY
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.auth.users import current_user, stored, user_settings
from deerflow.runtime.checkpoint_mode import inject_checkpoint_mode
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.graphs.context import typed_context
from deerflow.runtime.graphs.signatures import Argument, arguments_of, function_of

#: Returns a graph or a builder: at once, when awaited, or as a context manager of either kind.
Factory = Callable[[RunnableConfig], Any]

_RUNTIME_KEY = "__deerflow_server_runtime"
#: How factories that are older than `ServerRuntime` tell a run from a read.
_FOR_RUN_KEY = "__is_for_execution__"
_MAX_CACHED = 128
_LOOP_USERS = frozenset({"get_running_loop", "get_event_loop", "create_task", "ensure_future"})
#: What runs a loop of its own or waits for one, and so cannot be called on the server's.
_LOOP_RUNNERS = frozenset({"run", "run_until_complete", "Runner", "result"})
_NO_LOOP = re.compile("no (running|current) event loop")


@dataclass(frozen=True, eq=False)
class Prebuilt:
    """The factory of a graph that is built already."""

    graph: Graph

    def __call__(self, config: RunnableConfig) -> Graph:
        return self.graph


class _ConfigAndRuntime(dict[str, Any]):
    """For a lone parameter that is called `runtime`, and may be meant for either."""

    def __init__(self, config: Mapping[str, Any], runtime: Callable[[], Any]) -> None:
        super().__init__(config)
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._runtime(), name)


class _Function:
    """The factory of a function that a project exports."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._arguments = arguments_of(function)
        code = getattr(function_of(function), "__code__", None)
        names = set(code.co_names if code else ())
        #: Whether to call it on the event loop. Otherwise it gets a thread, which it may block.
        self.needs_loop = inspect.iscoroutinefunction(function) or bool(
            names & _LOOP_USERS and not names & _LOOP_RUNNERS
        )
        if inspect.isasyncgenfunction(function):
            function = asynccontextmanager(function)
        elif inspect.isgeneratorfunction(function):
            function = contextmanager(function)
        self._function = function

    def __call__(self, config: RunnableConfig) -> Any:
        runtime, context_keys = config["configurable"].pop(_RUNTIME_KEY, (None, ()))

        def typed(schema: Any) -> Any:
            if not (schema and runtime and runtime.execution_runtime):
                return runtime
            context = typed_context(schema, runtime.context or {}, context_keys)
            return replace(runtime, context=context)

        def value(argument: Argument) -> Any:
            if argument.role == "either":
                return _ConfigAndRuntime(config, cache(partial(typed, argument.context_type)))
            return config if argument.role == "config" else typed(argument.context_type)

        return self._function(
            *(value(each) for each in self._arguments if not each.by_keyword),
            **{each.name: value(each) for each in self._arguments if each.by_keyword},
        )


def as_factory(exported: Any) -> Factory:
    """Adapt what a project exports. A function may take the config and the `ServerRuntime`."""
    if isinstance(exported, Pregel | StateGraph):
        return Prebuilt(_compiled(exported))
    if not callable(exported):
        raise TypeError(f"expected a graph or a function that builds one, not {_kind(exported)}")
    return _Function(exported)


@asynccontextmanager
async def build_graph(
    factory: Factory,
    config: Mapping[str, Any],
    mode: CheckpointMode,
    runtime: Any,
    context_keys: Collection[str] = (),
) -> AsyncIterator[Graph]:
    """Build a graph, and keep what its factory opened for the block."""
    if isinstance(factory, Prebuilt):
        yield factory.graph
        return
    prepared: dict[str, Any] = {"tags": [], "callbacks": None, **config}
    inject_checkpoint_mode(prepared, mode)
    if user := current_user.get():
        runtime = replace(runtime, user=user, store=for_user(runtime.store, user))
        prepared["configurable"] |= user_settings(user)
    is_run = runtime.execution_runtime is not None
    prepared["configurable"] |= {_RUNTIME_KEY: (runtime, context_keys), _FOR_RUN_KEY: is_run}
    async with AsyncExitStack() as stack:
        try:
            with _as_current(prepared, runtime):
                built = await _call(factory, prepared, stack)
            graph = (
                built if isinstance(built, Pregel) else await asyncio.to_thread(_compiled, built)
            )
        except (GraphUnavailableError, *CANCELLATIONS):
            raise
        except BaseException as error:
            raise GraphUnavailableError(
                f"The graph could not be built: {describe(error)}"
            ) from error
        yield graph


async def _call(factory: Factory, config: dict[str, Any], stack: AsyncExitStack) -> Any:
    built = await _invoke(factory, config)
    if inspect.isawaitable(built):
        built = await built
    if isinstance(built, AbstractAsyncContextManager):
        return await stack.enter_async_context(built)
    if isinstance(built, AbstractContextManager):
        # Entered and left on one thread, as a connection or a context variable needs.
        return stack.enter_context(built)
    return built


async def _invoke(factory: Factory, config: dict[str, Any]) -> Any:
    """Call a factory on a thread, unless it needs the event loop."""

    def call() -> Any:
        own = config | {"configurable": dict(config["configurable"])}
        return factory(cast(RunnableConfig, own))

    if isinstance(factory, _Function) and factory.needs_loop:
        return call()
    try:
        return await asyncio.to_thread(call)
    except Exception as error:
        if not (isinstance(factory, _Function) and _lacked_loop(error)):
            raise
    built = call()
    factory.needs_loop = True
    return built


def _lacked_loop(error: BaseException) -> bool:
    """A library that asked for the loop may have wrapped the error in one of its own."""
    return any(
        isinstance(each, RuntimeError) and _NO_LOOP.search(str(each))
        for each in (error, error.__cause__)
    )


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
