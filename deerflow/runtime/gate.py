"""The gate between the modes. It wraps the checkpointer, so no read or write can go round it."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from deerflow.checkpoint import SqlSaver
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import CheckpointModeMismatchError
from deerflow.langgraph_private import COUNTERS_KEY
from deerflow.runtime.checkpoint_mode import (
    MARKER_KEY,
    checkpoint_metadata_uses_delta,
    without_marker,
)

Saver = BaseCheckpointSaver[Any]

_ADDRESS_KEYS = ("thread_id", "checkpoint_ns", "checkpoint_id")


def unmerged_channels(checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> list[str]:
    """Return the `DeltaChannel`s that have been written, and whose value is not in `checkpoint`."""
    return [
        channel
        for channel in metadata.get(COUNTERS_KEY) or ()
        if channel in checkpoint["channel_versions"] and channel not in checkpoint["channel_values"]
    ]


async def read_metadata(saver: Saver, config: RunnableConfig) -> CheckpointMetadata | None:
    if isinstance(saver, SqlSaver):
        return await saver.aget_metadata(config)
    saved = await saver.aget_tuple(config)
    return saved.metadata if saved else None


class GatedSaver(BaseCheckpointSaver[Any]):
    """Refuses delta checkpoints in full mode, and decides what metadata a new checkpoint gets."""

    def __init__(self, inner: Saver, mode: CheckpointMode, *, marks: bool = False) -> None:
        self.inner = inner
        self.serde = inner.serde
        self._mode = mode
        self._marks = marks

    def check(self, config: RunnableConfig, metadata: Mapping[str, Any] | None) -> None:
        if self._mode == "delta" or not checkpoint_metadata_uses_delta(metadata):
            return
        # A subgraph that a tool hides cannot be fitted to full mode, and replays by itself.
        at = config["configurable"]
        if not at.get("checkpoint_ns") or MARKER_KEY in (metadata or {}):
            raise CheckpointModeMismatchError(at["thread_id"])

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        return type(self)(self.inner.with_allowlist(extra_allowlist), self._mode, marks=self._marks)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self.inner.get_tuple(config)
        return saved and self._checked(saved)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self.inner.aget_tuple(config)
        return saved and self._checked(saved)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return map(self._checked, self.inner.list(config, **options))

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        async for saved in self.inner.alist(config, **options):
            yield self._checked(saved)

    def get_delta_channel_history(self, **options: Any) -> Mapping[str, DeltaChannelHistory]:
        return self.inner.get_delta_channel_history(**options)

    async def aget_delta_channel_history(self, **options: Any) -> Mapping[str, DeltaChannelHistory]:
        return await self.inner.aget_delta_channel_history(**options)

    def get_transcript(self, **options: Any) -> Any:
        return self.inner.get_transcript(**options)

    async def aget_transcript(self, **options: Any) -> Any:
        return await self.inner.aget_transcript(**options)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stamped = self._stamped(checkpoint, metadata)
        return self.inner.put(_address(config), checkpoint, stamped, new_versions)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stamped = self._stamped(checkpoint, metadata)
        return await self.inner.aput(_address(config), checkpoint, stamped, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self.inner.put_writes(config, writes, task_id, task_path)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self.inner.aput_writes(config, writes, task_id, task_path)

    def _checked(self, saved: CheckpointTuple) -> CheckpointTuple:
        self.check(saved.config, saved.metadata)
        return saved

    def _stamped(self, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> CheckpointMetadata:
        stamped: dict[str, Any] = dict(metadata)
        if self._marks:
            stamped[MARKER_KEY] = "delta"
        elif self._mode == "full" and COUNTERS_KEY in stamped:
            # LangGraph also counts for channels that hand over their whole value.
            counters = stamped.pop(COUNTERS_KEY)
            if unmerged := unmerged_channels(checkpoint, metadata):
                stamped[COUNTERS_KEY] = {channel: counters[channel] for channel in unmerged}
        return cast(CheckpointMetadata, stamped)


def _address(config: RunnableConfig) -> RunnableConfig:
    """Savers copy `configurable` into metadata, and that may hold a run's credentials."""
    at = config["configurable"]
    return {
        "configurable": {"checkpoint_ns": ""}
        | {key: at[key] for key in _ADDRESS_KEYS if key in at},
        "metadata": without_marker(config.get("metadata") or {}),
    }
