"""Whether the installed LangGraph will do. One that is newer than any tested is tried out."""

import asyncio
import operator
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Annotated, Any

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph, add_messages
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Overwrite, Send, interrupt
from langgraph_sdk import Auth
from langsmith import tracing_context
from typing_extensions import TypedDict

from deerflow import jsonio
from deerflow import langgraph_private as private
from deerflow.checkpoint import SqlSaver
from deerflow.config.app_config import AppConfig, CheckpointMode
from deerflow.errors import describe
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.channels import Graph


def check_versions(config: AppConfig) -> Iterator[str]:
    """Yield warnings, and raise if the server would not work as it is set up."""
    if config.database.checkpoint_channel_mode == "delta":
        private.DELTA_MODE.require()
    is_strict = os.environ.get("LANGGRAPH_STRICT_MSGPACK", "").lower() in ("1", "true", "yes")
    if is_strict and (problem := private.MSGPACK_ALLOWLIST.problem):
        yield f"LANGGRAPH_STRICT_MSGPACK has no effect. {problem}"
    if untested := private.untested_versions():
        if broken := asyncio.run(broken_assumptions()):
            raise private.incompatible("it is no longer true that " + "; nor that ".join(broken))
        yield (
            f"this release was not tested with {' and '.join(untested)}. "
            "A quick check of what it relies on has passed."
        )


async def broken_assumptions() -> list[str]:
    """Describe each assumption that does not hold. Nothing leaves the process's memory."""
    with SqlSaver.from_conn_string("sqlite://") as saver, tracing_context(enabled=False):
        checks: dict[str, Callable[[], Awaitable[bool]]] = {
            "a thread in full mode reads as it does in memory": partial(_same, saver, "full"),
            "a thread in delta mode reads as it does in memory": partial(_same, saver, "delta"),
            "a checkpoint's counters name the channels that need replay": _counts_unmerged,
            "a strict resume refuses an unknown interrupt": _resumes_strictly,
            "a message is serialized as its fields": _stores_fields,
            "only a run has an execution runtime": _tells_runs_from_reads,
            "an Auth object shows its handlers": _shows_handlers,
        }
        broken = []
        for assumption, holds in checks.items():
            try:
                if not await holds():
                    broken.append(assumption)
            except Exception as error:  # noqa: BLE001 - whatever it is, it names what has changed
                broken.append(f"{assumption} ({describe(error)})")
    return broken


def _graph(*, delta: bool) -> StateGraph[Any, Any, Any, Any]:
    """Return a graph with messages, parallel tasks, an `Overwrite` and a subgraph that asks."""

    def merging(reducer: Callable[[Any, Any], Any]) -> Any:
        def fold(value: Any, writes: Sequence[Any]) -> Any:
            return reduce(reducer, writes, value)

        return private.DeltaChannel(fold, snapshot_frequency=3) if delta else reducer

    class State(TypedDict, total=False):
        messages: Annotated[list[Any], merging(add_messages)]
        log: Annotated[list[Any], merging(operator.add)]

    async def ask(state: State) -> State:
        return {"log": [interrupt("sure?")]}

    async def work(number: Any) -> State:
        return {"log": [number], "messages": [AIMessage(f"part {number}", id=str(number))]}

    async def reset(state: Any) -> Any:
        return {"log": Overwrite([len(state["log"])])}

    async def fan_out(_: Any) -> list[Send]:
        return [Send("work", 1), Send("work", 2)]

    inner = StateGraph(State).add_node(ask).add_edge(START, "ask").compile()
    nodes: list[Any] = [work, ("inner", inner), reset]
    return StateGraph(State).add_sequence(nodes).add_conditional_edges(START, fan_out)


_INPUT = {"messages": [{"role": "user", "content": "Hello", "id": "0"}], "log": ["in"]}


async def _same(saver: SqlSaver, mode: CheckpointMode) -> bool:
    plain: Graph = _graph(delta=False).compile(InMemorySaver())
    ours = CheckpointStateAccessor.bind(_graph(delta=True).compile(), saver, mode=mode)
    config = thread_config(mode)

    def seen(state: Any) -> Any:
        asked = [each.value for each in state.interrupts]
        return jsonio.loads(jsonio.dumps([state.values, state.next, asked]))

    inputs: list[Any] = [_INPUT, Command(resume="yes")]
    for given in inputs:
        await plain.ainvoke(given, config)
        await ours.graph.ainvoke(given, config)
        if seen(await ours.aget_to_render(config)) != seen(await plain.aget_state(config)):
            return False
    expected = [seen(state) async for state in plain.aget_state_history(config)]
    return [*map(seen, await ours.ahistory(config))] == expected


async def _paused() -> tuple[Graph, InMemorySaver, RunnableConfig]:
    saver, config = InMemorySaver(), thread_config("paused")
    graph: Graph = _graph(delta=True).compile(saver)
    await graph.ainvoke(_INPUT, config)
    return graph, saver, config


async def _counts_unmerged() -> bool:
    graph, saver, config = await _paused()
    saved = await saver.aget_tuple(config)
    if saved is None or "log" not in dict[str, Any](saved.metadata).get(private.COUNTERS_KEY, ()):
        return False
    values = await private.replay_channels(graph.channels, ["log"], saved, saver)
    return values == {"log": ["in", 1, 2]}


async def _resumes_strictly() -> bool:
    graph, _, config = await _paused()
    config["configurable"][private.STRICT_RESUME_KEY] = True
    try:
        await graph.ainvoke(Command(resume={"0" * 32: "yes"}), config)
    except private.UnknownInterruptError:
        return True
    return not private.HAS_STRICT_RESUME


async def _stores_fields() -> bool:
    message = AIMessage("Hello", id="0")
    fields = private.message_fields(*JsonPlusSerializer().dumps_typed(message))
    return fields in (None, message.model_dump())  # without them, the message is built


async def _tells_runs_from_reads() -> bool:
    run = private.server_runtime("threads.create_run", InMemoryStore(), "context")
    read = private.server_runtime("threads.read", InMemoryStore())
    return run.execution_runtime.context == "context" and read.execution_runtime is None


async def _shows_handlers() -> bool:
    async def handler(ctx: Any, value: Any) -> None:
        return None

    auth = Auth()
    auth.on(handler)
    auth.on.threads.read(handler)
    return private.auth_handlers(auth)[1] == {("*", "*"): handler, ("threads", "read"): handler}
