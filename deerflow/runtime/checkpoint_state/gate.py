"""The gate between the modes. It wraps the checkpointer, so no read or write can go round it."""

import copy
import inspect
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from deerflow.checkpoint import SqlSaver
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import (
    CANCELLATIONS,
    CheckpointModeMismatchError,
    DeerflowError,
    GraphUnavailableError,
    describe,
)
from deerflow.langgraph_private import (
    COPIES_CONFIGURABLE,
    COUNTERS_KEY,
    DELTA_MODE,
    HAS_DELTA_CHANNEL,
    HIDES_ANSWERED_INTERRUPTS,
    DeltaChannel,
    DeltaChannelHistory,
    DeltaSnapshot,
    holds_messages,
    replay_channels,
    without_answers,
)
from deerflow.runtime.checkpoint_mode import (
    MARKER_KEY,
    checkpoint_metadata_uses_delta,
    without_marker,
)

Saver = BaseCheckpointSaver[Any]

#: In `configurable`: the keys that the config's `metadata` was given, and are no copies.
GIVEN_METADATA_KEY = "__deerflow_given_metadata"
_ADDRESS_KEYS = ("thread_id", "checkpoint_ns", "checkpoint_id")


def unmerged_channels(checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> list[str]:
    """Return the `DeltaChannel`s that have been written, and whose value is not in `checkpoint`."""
    return [
        channel
        for channel in metadata.get(COUNTERS_KEY) or ()
        if channel in checkpoint["channel_versions"] and channel not in checkpoint["channel_values"]
    ]


def cannot_rebuild(
    config: RunnableConfig, channels: Collection[str], cause: str
) -> GraphUnavailableError:
    at = config["configurable"]
    return GraphUnavailableError(
        f"Checkpoint {at['checkpoint_id']} of thread {at['thread_id']} needs the graph's "
        f"reducer to rebuild {', '.join(channels)}. {cause}"
    )


async def read_metadata(saver: Saver, config: RunnableConfig) -> CheckpointMetadata | None:
    if isinstance(saver, SqlSaver):
        return await saver.aget_metadata(config)
    saved = await saver.aget_tuple(config)
    return saved.metadata if saved else None


class GatedSaver(BaseCheckpointSaver[Any]):
    """Refuses delta checkpoints in full mode, and decides what metadata a new checkpoint gets."""

    def __init__(
        self,
        inner: Saver,
        mode: CheckpointMode,
        *,
        marks: bool = False,
        channels: Mapping[str, Any] | None = None,
    ) -> None:
        self.inner = inner
        self.serde = inner.serde
        self._mode = mode
        self._marks = marks
        #: Those of the root graph.
        self._channels = channels or {}
        self._last_replay: tuple[RunnableConfig, Sequence[str]] | None = None
        self._hides_answers = False

    def showing_open_interrupts(self) -> Self:
        """Return a view that only reads states, in which the latest has no answered interrupt."""
        view = copy.copy(self)
        view._hides_answers = not HIDES_ANSWERED_INTERRUPTS
        return view

    def check(self, config: RunnableConfig, metadata: Mapping[str, Any] | None) -> None:
        if not checkpoint_metadata_uses_delta(metadata):
            return
        if not HAS_DELTA_CHANNEL:
            raise CheckpointModeMismatchError(
                config["configurable"]["thread_id"], DELTA_MODE.problem
            )
        if self._mode == "delta":
            return
        # A subgraph that a tool hides cannot be fitted to full mode, and replays by itself.
        at = config["configurable"]
        if not at.get("checkpoint_ns") or MARKER_KEY in (metadata or {}):
            raise CheckpointModeMismatchError(at["thread_id"])

    @asynccontextmanager
    async def explaining_replay(self) -> AsyncIterator[None]:
        """If the block fails because a reducer refuses the stored writes, say so."""
        try:
            yield
        except (DeerflowError, *CANCELLATIONS):
            raise
        except BaseException:
            config, names = self._last_replay or (None, ())
            if config and (saved := await self.inner.aget_tuple(config)):
                try:
                    await replay_channels(self._channels, names, saved, self.inner)
                except CANCELLATIONS:
                    raise
                except BaseException as error:  # from the graph's reducer, which may raise anything
                    raise cannot_rebuild(config, names, f"It raised {describe(error)}") from error
            raise

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        inner = self.inner.with_allowlist(extra_allowlist)
        if inner is self.inner:
            return self
        gate = copy.copy(self)
        gate.inner, gate.serde = inner, inner.serde
        return gate

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self.inner.get_tuple(config)
        return saved and self._checked(saved)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self.inner.aget_tuple(config)
        if saved and self._hides_answers and not config["configurable"].get("checkpoint_id"):
            saved = without_answers(saved)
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

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        if not config["configurable"].get("checkpoint_ns"):
            self._last_replay = config, channels
        return await self.inner.aget_delta_channel_history(config=config, channels=channels)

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
        if self._channels and not saved.config["configurable"].get("checkpoint_ns"):
            self._fit_lost_reducers(saved)
        return saved

    def _fit_lost_reducers(self, saved: CheckpointTuple) -> None:
        """Where a key no longer has a reducer, LangGraph would omit it, or show the wrapper."""
        values = saved.checkpoint["channel_values"]
        for name, value in values.items():
            if type(value) is DeltaSnapshot and self._has_no_reducer(name):
                values[name] = value.value
        if COUNTERS_KEY in saved.metadata:
            unmerged = unmerged_channels(saved.checkpoint, saved.metadata)
            if lost := [name for name in unmerged if self._has_no_reducer(name)]:
                raise cannot_rebuild(saved.config, lost, "The graph no longer has one for it.")

    def _has_no_reducer(self, name: str) -> bool:
        channel = self._channels.get(name)
        merges = isinstance(channel, BinaryOperatorAggregate | DeltaChannel)
        return channel is not None and not merges and not holds_messages(channel)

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


# LangGraph inspects this for every run.
vars(GatedSaver.aput_writes)["__signature__"] = inspect.signature(GatedSaver.aput_writes)


def _address(config: RunnableConfig) -> RunnableConfig:
    """Savers copy `configurable` into metadata, and that may hold a run's credentials.

    An older LangGraph has made such a copy already.
    """
    at, metadata = config["configurable"], without_marker(config.get("metadata") or {})
    if COPIES_CONFIGURABLE:
        given = ("thread_id", "graph_id", *at.get(GIVEN_METADATA_KEY, ()))
        metadata = {k: v for k, v in metadata.items() if k in given or k not in at}
    return {
        "configurable": {"checkpoint_ns": ""}
        | {key: at[key] for key in _ADDRESS_KEYS if key in at},
        "metadata": metadata,
    }
