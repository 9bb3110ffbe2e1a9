"""The gate for a LangGraph that replays stored writes only into a `DeltaChannel`.

Any other channel would start empty, and ours take the place of every `DeltaChannel`. So this gate
hands LangGraph checkpoints in which they have their whole values.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.base import CheckpointTuple

from deerflow.config.app_config import CheckpointMode
from deerflow.errors import CANCELLATIONS, describe
from deerflow.langgraph_private import (
    COUNTERS_KEY,
    HAS_DELTA_CHANNEL,
    MISSING,
    REPLAYS_PLAIN_CHANNELS,
    DeltaChannelHistory,
    DeltaSnapshot,
    replayed,
    unwrapped,
)
from deerflow.runtime.checkpoint_state.channels import DeltaWritesChannel, Graph, subgraph_with
from deerflow.runtime.checkpoint_state.gate import GatedSaver, Saver, cannot_rebuild

Specs = dict[str, BinaryOperatorAggregate[Any]]


def gate_for(
    graph: Graph, saver: Saver, mode: CheckpointMode, *, marks: bool = False
) -> GatedSaver:
    """Return the checkpointer through which `graph` reads whole states from `saver`."""
    if REPLAYS_PLAIN_CHANNELS or not HAS_DELTA_CHANNEL:
        return GatedSaver(saver, mode, marks=marks, channels=graph.channels)
    return _ReplayingSaver(graph, saver, mode, marks=marks)


class _ReplayingSaver(GatedSaver):
    def __init__(self, graph: Graph, inner: Saver, mode: CheckpointMode, *, marks: bool) -> None:
        super().__init__(inner, mode, marks=marks, channels=graph.channels)
        self._graph = graph

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = super().get_tuple(config)
        return saved and self._whole(saved)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await super().aget_tuple(config)
        return saved and await self._awhole(saved)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return map(self._whole, [*super().list(config, **options)])

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        # All rows first, since a stock saver holds its lock for as long as it lists.
        for saved in [saved async for saved in super().alist(config, **options)]:
            yield await self._awhole(saved)

    def _whole(self, saved: CheckpointTuple) -> CheckpointTuple:
        if specs := self._to_replay(saved):
            found = self.inner.get_delta_channel_history(config=saved.config, channels=[*specs])
            _replay(saved, specs, found)
        return saved

    async def _awhole(self, saved: CheckpointTuple) -> CheckpointTuple:
        if specs := self._to_replay(saved):
            read = self.inner.aget_delta_channel_history
            _replay(saved, specs, await read(config=saved.config, channels=[*specs]))
        return saved

    def _to_replay(self, saved: CheckpointTuple) -> Specs:
        """Unwrap the snapshots of plain channels, and return those that have no value."""
        versions, values = saved.checkpoint["channel_versions"], saved.checkpoint["channel_values"]
        graph: Graph | None = self._graph
        if namespace := saved.config["configurable"].get("checkpoint_ns"):
            is_delta = COUNTERS_KEY in saved.metadata or DeltaSnapshot in map(type, values.values())
            graph = subgraph_with(self._graph, namespace, versions) if is_delta else None
        specs: Specs = {}
        for name, spec in graph.channels.items() if graph else ():
            if isinstance(spec, BinaryOperatorAggregate) and name in versions:
                if name in values:
                    values[name] = unwrapped(values[name])
                else:
                    specs[name] = spec
        return specs


def _replay(saved: CheckpointTuple, specs: Specs, found: Mapping[str, DeltaChannelHistory]) -> None:
    try:
        values = {name: replayed(spec, found[name]) for name, spec in specs.items()}
    except CANCELLATIONS:
        raise
    except BaseException as error:  # from the graph's reducer, which may raise anything
        raise cannot_rebuild(saved.config, specs, f"It raised {describe(error)}") from error
    for name, value in values.items():
        if value is not MISSING:
            is_delta = isinstance(
                specs[name], DeltaWritesChannel
            )  # it has to know that this is not stored
            saved.checkpoint["channel_values"][name] = DeltaSnapshot(value) if is_delta else value
