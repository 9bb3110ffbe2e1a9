"""The two ways in which a client changes a thread's state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from deerflow.runtime.checkpoint_state.messages import with_plain_messages
from deerflow.runtime.graphs.context import for_edges
from deerflow.runtime.threads import Thread, ThreadService


@dataclass(frozen=True, slots=True)
class StateEditor:
    """Each write holds the thread, and returns the config of the checkpoint that it made."""

    service: ThreadService
    thread: Thread
    as_node: str | None

    async def update(self, config: RunnableConfig, values: Any) -> RunnableConfig:
        """Merge `values` through the graph's reducers, and schedule what follows the node."""
        if graph_id := self.thread.record.get("graph_id"):
            config = {**config, "metadata": {"graph_id": graph_id}}
        async with self.service.edit(self.thread) as accessor:
            config = for_edges(config, accessor.graph, self.thread.record)
            values = with_plain_messages(values, accessor.graph.channels)
            return await accessor.aupdate(config, values, as_node=self.as_node)

    async def replace(self, config: RunnableConfig, values: Mapping[str, Any]) -> RunnableConfig:
        """Set `values`, and schedule nothing. The node need not be one of the graph's."""
        async with self.service.edit(self.thread) as accessor:
            values = with_plain_messages(values, accessor.graph.channels)
            return await accessor.areplace(
                config, values, as_node=self.as_node or "manual_state_update"
            )
