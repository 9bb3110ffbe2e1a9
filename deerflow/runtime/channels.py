"""Fitting a graph's channels to the checkpoint mode."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any

from langgraph.channels import DeltaChannel
from langgraph.pregel import Pregel

from deerflow.config.app_config import CheckpointMode
from deerflow.langgraph_private import DeltaSnapshot

Graph = Pregel[Any, Any, Any, Any]


class _Whole(DeltaChannel[Any]):
    """Merges as declared, but hands its whole value to the saver, so nothing is replayed."""

    __slots__ = ()

    def checkpoint(self) -> Any:
        return DeltaSnapshot(self.value) if self.is_available() else super().checkpoint()


@cache
def _whole_class(declared: type[DeltaChannel[Any]]) -> type[DeltaChannel[Any]]:
    if declared is DeltaChannel:
        return _Whole
    return type(f"Whole{declared.__name__}", (_Whole, declared), {"__slots__": ()})


def has_delta_channel(graph: Graph) -> bool:
    return any(_replayed(part) for part in _with_subgraphs(graph))


def fit_to_mode(graph: Graph, mode: CheckpointMode) -> Graph:
    """Return a copy of `graph` for `mode`. A plain channel is never replaced.

    Nodes hold their subgraphs themselves, so those are changed in place. That is safe because a
    process has one mode.
    """
    graph = copy.copy(graph)  # `Pregel.copy` would lose the graph's output mappers and allowlist
    if mode == "full":
        for part in _with_subgraphs(graph):
            if whole := {name: _whole(channel) for name, channel in _replayed(part).items()}:
                part.channels = part.channels | whole
    return graph


def _whole(channel: DeltaChannel[Any]) -> DeltaChannel[Any]:
    twin = copy.copy(channel)
    twin.__class__ = _whole_class(type(channel))
    return twin


def _replayed(graph: Graph) -> dict[str, DeltaChannel[Any]]:
    return {
        name: channel
        for name, channel in graph.channels.items()
        if isinstance(channel, DeltaChannel) and not isinstance(channel, _Whole)
    }


def _with_subgraphs(graph: Graph) -> Iterator[Graph]:
    seen, waiting = {id(graph)}, [graph]
    while waiting:
        yield (part := waiting.pop())
        for node in part.nodes.values():
            for subgraph in node.subgraphs:
                if isinstance(subgraph, Pregel) and id(subgraph) not in seen:
                    seen.add(id(subgraph))
                    waiting.append(subgraph)
