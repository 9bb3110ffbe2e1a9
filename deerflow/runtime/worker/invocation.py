"""Calling a graph for a run."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, NamedTuple, cast
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_HIDDEN
from langgraph.types import Durability

from deerflow.langgraph_private import COPIES_CONFIGURABLE, STRICT_RESUME_KEY
from deerflow.runtime.auth.users import REQUEST_ID, with_caller
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.gate import GIVEN_METADATA_KEY
from deerflow.runtime.context_secrets import metadata_masks, real_configurable, real_context
from deerflow.runtime.events.names import Outgoing
from deerflow.runtime.events.translation import Translator
from deerflow.runtime.graphs.context import typed_context
from deerflow.runtime.model import Run
from deerflow.runtime.tracing import graph_callbacks

#: What LangGraph calls a graph that was compiled without a name. Traces show its id instead.
_UNNAMED = "LangGraph"
#: In `configurable`: a compaction needs the checkpoint before it, which `exit` would not store.
KEEP_SNAPSHOTS = "__deerflow_keep_snapshots"


class Start(NamedTuple):
    """What to call the graph with, and where."""

    given: Any
    #: In place of the run's own `checkpoint`. Empty for the thread's latest.
    checkpoint_id: str | None = None


def run_config(run: Run, checkpoint_id: str | None = None) -> RunnableConfig:
    """Return an attempt's config. `checkpoint_id` replaces the run's. Empty is the latest."""
    options, config = run.options, run.options.config.plain()
    ids = {name: getattr(run, name) for name in ("thread_id", "run_id", "assistant_id", "graph_id")}
    configurable = real_configurable(options, run.caller) | ids
    configurable[REQUEST_ID] = (run.caller or {}).get("request_id", run.run_id)
    if run.caller:
        configurable = with_caller(configurable, run.caller)
    if checkpoint_id:
        configurable["checkpoint_id"] = checkpoint_id
    elif options.checkpoint and checkpoint_id is None:
        configurable |= options.checkpoint.configurable()
    if options.strict_resume:
        configurable[STRICT_RESUME_KEY] = True
    metadata = config.get("metadata", {}) | options.metadata | ids
    if COPIES_CONFIGURABLE:
        configurable[GIVEN_METADATA_KEY] = [*metadata]
    metadata |= metadata_masks(options, run.caller)
    config |= {"configurable": configurable, "metadata": metadata}
    if run.attempt == 1:  # a tracer takes each id once
        config["run_id"] = UUID(run.run_id)
    return cast(RunnableConfig, config)


async def stream_graph(
    graph: Graph, run: Run, start: Start, translator: Translator
) -> AsyncIterator[Outgoing]:
    options = run.options
    config = run_config(run, start.checkpoint_id)
    if graph.name == _UNNAMED and "run_name" not in (graph.config or ()):
        config.setdefault("run_name", run.graph_id)
    if callbacks := [*graph_callbacks(), *translator.callbacks()]:
        config["callbacks"] = callbacks
    context = real_context(options, run.caller)
    arguments: dict[str, Any] = {
        "input": start.given,
        "config": config,
        "context": typed_context(graph.context_schema, context, run.context_keys),
        "stream_mode": translator.graph_modes,
        "subgraphs": translator.subgraphs,
        "output_keys": graph.output_channels,
        "interrupt_before": options.interrupt_before,
        "interrupt_after": options.interrupt_after,
        "durability": _durability(graph, options.durability),
    }
    root = () if translator.subgraphs else ((),)
    if "events" not in options.stream_mode:
        async with aclosing(cast(Any, graph.astream(**arguments))) as parts:
            async for part in parts:
                for outgoing in translator.translate(*root, *part):
                    yield outgoing
        return
    async with aclosing(cast(Any, graph.astream_events(version="v2", **arguments))) as events:
        async for event in events:
            if event["event"] == "on_chain_stream" and not event["parent_ids"]:
                for outgoing in translator.translate(*root, *event["data"]["chunk"]):
                    yield outgoing
            elif TAG_HIDDEN not in event.get("tags", ()):
                yield translator.callback(event)


def _durability(graph: Graph, asked: Durability) -> Durability:
    is_needed = (graph.config or {}).get("configurable", {}).get(KEEP_SNAPSHOTS)
    return "async" if asked == "exit" and is_needed else asked
