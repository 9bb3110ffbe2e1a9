"""What a graph factory is given, and where it runs."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps
from typing import Annotated, Any, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph_sdk.runtime import ServerRuntime
from langgraph_sdk.runtime import ServerRuntime as Renamed

from deerflow.errors import GraphUnavailableError
from deerflow.langgraph_private import server_runtime
from deerflow.runtime.graphs.factories import as_factory, build_graph


class State(TypedDict, total=False):
    seen: Any


def showing(seen):
    builder = StateGraph(State).add_node("show", lambda _: {"seen": seen})
    return builder.add_edge(START, "show").compile()


def kinds(*arguments):
    def kind(value):
        if isinstance(value, dict) and "configurable" in value:
            return value["configurable"]["voice"]
        return getattr(value, "access_context", value)

    return showing([kind(value) for value in arguments])


def seen(function, times=1):
    async def main():
        factory = as_factory(function)
        for _ in range(times):
            runtime = server_runtime("threads.create_run", InMemoryStore())
            config = {"configurable": {"voice": CONFIG}}
            async with build_graph(factory, config, "full", runtime) as graph:
                result = await graph.ainvoke({"seen": None})
        return result["seen"]

    return asyncio.run(main())


CONFIG, RUNTIME = "the config", "threads.create_run"
NAMES = {"kinds": kinds, "Annotated": Annotated, "Runtime": Runtime}
NAMES |= {"ServerRuntime": ServerRuntime, "Renamed": Renamed}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        *((each, [CONFIG]) for each in ["x", "x, /", "*, x", "store", "x: 'Missing'", "x: '3 +'"]),
        *((each, [CONFIG]) for each in ["x=None", "x={}", "*, x=None", "x: dict | None = None"]),
        *((each, [CONFIG]) for each in ["runtime", "runtime: Runtime", "x: Runtime = None"]),
        *((each, [CONFIG]) for each in ["x: 'Missing' = None", "x, *args, **kwargs"]),
        *((each, [RUNTIME]) for each in ["config: ServerRuntime", "x: 'Renamed'", "*, x: Renamed"]),
        ("x: 'missing.ServerRuntime'", [RUNTIME]),
        ("x: 'Annotated[Renamed[dict], 1] | None' = None", [RUNTIME]),
        ("x: ServerRuntime, y=None", [RUNTIME, CONFIG]),
        ("x=None, y: 'Renamed' = None", [CONFIG, RUNTIME]),
        ("x='own', y: Renamed = None", ["own", RUNTIME]),
        ("runtime, config", [RUNTIME, CONFIG]),
        ("config, runtime, x=1", [CONFIG, RUNTIME, 1]),
        ("x, y=None", [CONFIG, None]),
        *((each, [None]) for each in ["checkpointer=None", "x: str | None = None"]),
        ("x='own'", ["own"]),
        ("*args, **kwargs", []),
    ],
)
def test_the_arguments(parameters, expected):
    given = "*(v for k, v in locals().items() if k not in ('args', 'kwargs'))"
    exec(f"def factory({parameters}): return kinds({given})", names := dict(NAMES))
    assert seen(names["factory"]) == expected


def test_a_lone_parameter_called_runtime_serves_as_either():
    def factory(runtime):
        return showing([runtime["configurable"]["voice"], runtime.access_context])

    assert seen(factory) == [CONFIG, RUNTIME]


def test_a_third_required_parameter_is_refused_by_name():
    with pytest.raises(TypeError, match="but not third"):
        as_factory(lambda config, runtime, third: None)


def test_the_arguments_of_wrapped_functions():
    def plain(first, second: "Renamed"):
        return kinds(first, second)

    @contextmanager
    def managed(x: "Renamed"):
        yield kinds(x)

    @asynccontextmanager
    async def awaited(settings=None):
        yield kinds(settings)

    class Builder:
        def __call__(self, x: "Renamed"):
            return kinds(x)

    assert seen(partial(plain, "own")) == ["own", RUNTIME]
    assert seen(partial(lambda parts: kinds(parts), parts={})) == [{}]
    assert seen(wraps(plain)(lambda **named: plain(**named))) == [CONFIG, RUNTIME]
    assert seen(wraps(plain)(lambda a, b: plain(a, b))) == [CONFIG, RUNTIME]
    assert [seen(each) for each in (managed, awaited, Builder())] == [
        [RUNTIME],
        [CONFIG],
        [RUNTIME],
    ]


def test_a_sync_factory_can_reach_the_event_loop():
    calls, tasks = [], []

    def direct():
        calls.append("direct")
        tasks.append(asyncio.get_event_loop().create_task(asyncio.sleep(0)))
        return showing(True)

    def connect():
        try:
            tasks.append(asyncio.get_running_loop().create_task(asyncio.sleep(0)))
        except RuntimeError as error:
            raise ConnectionError("no client") from error

    def through_a_library(config):
        calls.append("library")
        connect()
        return kinds(config)

    assert (seen(direct, times=2), seen(through_a_library, times=2)) == (True, [CONFIG])
    assert calls == ["direct"] * 2 + ["library"] * 3  # only the first call is made again
    assert all(task.done() for task in tasks)


def test_any_other_sync_factory_has_a_thread_on_which_to_block_or_run_a_loop():
    def runs_a_loop():
        asyncio.run(asyncio.sleep(0))
        return showing(threading.current_thread() is threading.main_thread())

    def makes_a_loop():
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = asyncio.new_event_loop()
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        return showing(False)

    assert (seen(runs_a_loop), seen(makes_a_loop)) == (False, False)


def test_a_factory_that_fails_for_another_reason_is_called_once():
    calls = []

    def factory():
        calls.append(1)
        raise RuntimeError("no model key")

    with pytest.raises(GraphUnavailableError, match="no model key"):
        seen(factory)
    assert calls == [1]
