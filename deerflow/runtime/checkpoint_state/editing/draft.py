"""The checkpoint that an edit makes.

LangGraph's own update ends the step: it drops what was to run, and schedules what follows some
node. This checkpoint is a copy of the old one with other values, so the step can go on.
"""

import copy
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    copy_checkpoint,
)
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import PregelTask, StateUpdate

from deerflow.checkpoint.records import NULL_TASK_ID
from deerflow.langgraph_private import (
    DeltaChannel,
    DeltaSnapshot,
    task_path_str,
    with_graph_allowlist,
)
from deerflow.runtime.checkpoint_state.accessor import thread_config, update_graph
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.editing.schema import is_steering, keys_of
from deerflow.runtime.checkpoint_state.gate import Saver

TaskWrites = tuple[PregelTask, list[tuple[str, Any]]]


def saver_of(graph: Graph) -> Saver:
    """Return the graph's saver. Under strict msgpack only this one loads the graph's classes."""
    return with_graph_allowlist(graph, cast(Saver, graph.checkpointer))


class Draft(Saver):
    """A checkpoint that is not stored yet, and a saver in which LangGraph finds only that."""

    def __init__(
        self, graph: Graph, base: CheckpointTuple, values: Mapping[str, Any], changed: Sequence[str]
    ) -> None:
        self._real, self._base = saver_of(graph), base
        super().__init__(serde=self._real.serde)
        self._graph = copy.copy(graph)
        self._graph.checkpointer = self
        self._step = base.metadata.get("step", -1) + 1
        self._checkpoint = copy_checkpoint(base.checkpoint)
        self._checkpoint.update(
            {"id": str(uuid6(clock_seq=self._step)), "ts": datetime.now(UTC).isoformat()}
        )
        self._checkpoint["updated_channels"] = None
        #: Whole, where the checkpoint may only refer to the writes that make them.
        self._values = {
            name: DeltaSnapshot(value) if isinstance(graph.channels[name], DeltaChannel) else value
            for name, value in values.items()
        }
        if TASKS in values:
            sends = map(copy.copy, base.checkpoint["channel_values"][TASKS])
            self._values[TASKS] = [*map(_with_input, sends, values[TASKS])]
        # A `Command` leaves its update and its `goto` as writes, of which the state has the first.
        given = [w[1:] for w in base.pending_writes or () if w[0] == NULL_TASK_ID]
        self._goto = [w for w in given if w[0] not in keys_of(graph) and w[0] not in WRITES_IDX_MAP]
        updated = [name for name, _ in given if name in keys_of(graph)]
        # Another checkpointer would replay the writes of the step's finished tasks into these.
        replayed = [name for name, value in self._values.items() if type(value) is DeltaSnapshot]
        self._set([*changed, *updated, *replayed], self._values)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._real.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        return self  # it decodes nothing

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple:
        checkpoint = copy_checkpoint(self._checkpoint)
        checkpoint["channel_values"] |= self._values
        at = thread_config(self._base.config["configurable"]["thread_id"], checkpoint["id"])
        return CheckpointTuple(at, checkpoint, self._metadata, None, [])

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Take what is to run from LangGraph's update, which has no values."""
        self._values.pop(TASKS, None)
        self._set([*filter(is_steering, new_versions)], checkpoint["channel_values"])
        self._checkpoint["versions_seen"] = checkpoint["versions_seen"]
        return config

    async def aput_writes(self, *_: Any, **__: Any) -> None:
        """They are in the checkpoint that follows."""

    async def end_step(self, config: RunnableConfig, node: str) -> None:
        """Drop what was to run, and let the edges of `node` choose by the new values."""
        self._goto = []
        await update_graph(self._graph, config, [[StateUpdate(None, node)]])

    async def tasks(self) -> Sequence[PregelTask]:
        return (await self._graph.aget_state(self._base.config)).tasks

    async def store(self, metadata: dict[str, Any], kept: Sequence[TaskWrites]) -> str:
        """Store it with the writes of the tasks that have finished, and return its id."""
        before, versions = (
            c["channel_versions"] for c in (self._base.checkpoint, self._checkpoint)
        )
        new = {name: version for name, version in versions.items() if before.get(name) != version}
        parent: RunnableConfig = {**self._base.config, "metadata": metadata}
        written = await self._real.aput(parent, self._checkpoint, self._metadata, new)
        if self._goto:
            await self._real.aput_writes(written, self._goto, NULL_TASK_ID)
        for task, writes in kept:
            await self._real.aput_writes(written, writes, task.id, task_path_str(task.path))
        return self._checkpoint["id"]

    @property
    def _metadata(self) -> CheckpointMetadata:
        return {"source": "update", "step": self._step, "parents": {}}

    def _set(self, names: Sequence[str], values: Mapping[str, Any]) -> None:
        versions, stored = self._checkpoint["channel_versions"], self._checkpoint["channel_values"]
        version = self.get_next_version(max(versions.values(), default=None), None)
        for name in names:
            versions[name] = version
            stored.pop(name, None)
            stored |= {name: values[name]} if name in values else {}


def _with_input(send: Any, value: Any) -> Any:
    send.arg = value
    return send
