"""Fitting a graph's channels to the checkpoint mode."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from types import FunctionType
from typing import Any

from langchain_core.runnables import RunnableBinding
from langgraph.pregel import Pregel

from deerflow.config.app_config import CheckpointMode
from deerflow.langgraph_private import DeltaChannel
from deerflow.runtime.twins import DeltaTwin, WholeTwin

Graph = Pregel[Any, Any, Any, Any]

_DELTA = (DeltaChannel, WholeTwin)
#: A longer dict or list is taken for data, and is not searched for graphs.
_MAX_GRAPHS = 256


def has_delta_channel(graph: Graph) -> bool:
    """Whether `graph`, fitted or not, or one of its subgraphs declares a `DeltaChannel`."""
    return any(_declared(part) for part in _with_subgraphs(graph))


def fit_to_mode(graph: Graph, mode: CheckpointMode, *, takes_writes: bool = False) -> Graph:
    """Return a copy of `graph` for `mode`. A plain channel is never replaced.

    `takes_writes` says that the saver is ours. On any other, delta mode runs a graph as declared.

    Subgraphs store whole values in both modes: they are given whole values and return them, so
    replay would save nothing. Nodes hold their subgraphs themselves, so those change in place.
    """
    graph = copy.copy(graph)  # `Pregel.copy` would lose the graph's output mappers and allowlist
    if not has_delta_channel(graph):
        return graph
    if mode == "delta" and not takes_writes:
        graph.channels = graph.channels | _declared(graph)
        return graph
    for part in _with_subgraphs(graph, hidden=True):
        twin = DeltaTwin if part is graph and mode == "delta" else WholeTwin
        if twins := {
            name: twin(channel, name)
            for name, channel in _declared(part).items()
            if type(part.channels[name]) is not twin
        }:
            part.channels = part.channels | twins
    return graph


def subgraph_with(graph: Graph, namespace: str, channels: Iterable[str]) -> Graph | None:
    """Return the subgraph that has written `channels` in `namespace`, if it can be found."""
    path = "|".join(part.partition(":")[0] for part in namespace.split("|"))
    named = (part for _, part in graph.get_subgraphs(namespace=path, recurse=True))
    for part in chain(named, _with_subgraphs(graph, hidden=True)):
        if isinstance(part, Pregel) and all(name in part.channels for name in channels):
            return part
    return None


def _declared(graph: Graph) -> dict[str, DeltaChannel[Any]]:
    return {
        name: channel.declared if isinstance(channel, WholeTwin) else channel
        for name, channel in graph.channels.items()
        if isinstance(channel, _DELTA)
    }


def _with_subgraphs(graph: Graph, *, hidden: bool = False) -> Iterator[Graph]:
    seen, waiting = {id(graph)}, [graph]
    while waiting:
        yield (part := waiting.pop())
        for node in part.nodes.values():
            for subgraph in [*node.subgraphs, *_in_reach(node.bound)] if hidden else node.subgraphs:
                if isinstance(subgraph, Pregel) and id(subgraph) not in seen:
                    seen.add(id(subgraph))
                    waiting.append(subgraph)


def _in_reach(node: object) -> Iterator[object]:
    """Yield what the function or the tools of a node name. LangGraph looks into no tool."""
    for owner in [node, *getattr(node, "tools_by_name", {}).values()]:
        for attribute in ("func", "afunc", "coroutine"):
            if isinstance(function := getattr(owner, attribute, None), FunctionType):
                for value in _named_by(function):
                    for item in _items(value):
                        yield item.bound if isinstance(item, RunnableBinding) else item


def _named_by(function: FunctionType) -> Iterator[object]:
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has not been assigned
            continue


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict | list | tuple) and len(value) <= _MAX_GRAPHS:
        return [*value.values()] if isinstance(value, dict) else [*value]
    return [value]
