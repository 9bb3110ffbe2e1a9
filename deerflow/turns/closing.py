"""Closing a turn that was left unfinished, so that the next can follow it."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import EphemeralValue, LastValue
from langgraph.graph import END
from langgraph.types import StateSnapshot

from deerflow.errors import ImpossibleRequestError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.turns.messages import unanswered
from deerflow.turns.reading import CHANNEL, as_message, items_in


def require_messages(graph: Graph, name: str | None) -> None:
    if CHANNEL not in graph.channels:
        raise ImpossibleRequestError(
            f"Graph {name or graph.name} has no `{CHANNEL}` in its state, so it has no turns"
        )


def appends(graph: Graph) -> bool:
    """Whether a write adds to the graph's messages. Without a reducer it replaces them."""
    return not isinstance(graph.channels[CHANNEL], LastValue | EphemeralValue)


def missing_results(
    items: Sequence[Any], known: Mapping[str, ToolMessage] | None = None, *, invalid: bool = False
) -> list[BaseMessage]:
    """Return a result for each call at the end of `items` that has none: the known, or an error.

    An `invalid` call, whose arguments are no JSON, never runs. Providers want its result even so.
    """
    answered = set()
    for message in map(as_message, reversed(items)):
        if not isinstance(message, ToolMessage):
            if not isinstance(message, AIMessage):
                return []
            calls = [*message.tool_calls, *(message.invalid_tool_calls if invalid else ())]
            waiting = [call for call in calls if call["id"] and call["id"] not in answered]
            return [(known or {}).get(str(call["id"])) or unanswered(call) for call in waiting]
        answered.add(message.tool_call_id)
    return []


async def close_and_add(
    accessor: CheckpointStateAccessor,
    config: RunnableConfig,
    state: StateSnapshot,
    messages: Sequence[BaseMessage],
    *,
    as_node: str,
    results: Mapping[str, ToolMessage] | None = None,
) -> None:
    """Keep what the tasks of the latest `state` have finished, drop the rest, add `messages`."""
    if any(task.result for task in state.tasks):
        await accessor.aupdate(config, None, as_node=END)
    items = items_in(state.values)
    added = [*missing_results(items, results, invalid=True), *messages]
    value = added if appends(accessor.graph) else [*items, *added]
    await accessor.amerge(config, {CHANNEL: value} if added else {}, as_node=as_node)
