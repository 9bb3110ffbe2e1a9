"""From what LangGraph hands to `put`, to the record that is stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)

from deerflow.checkpoint.records import CheckpointRecord, Delta, Place, Saved
from deerflow.errors import DamagedDataError
from deerflow.langgraph_private import COUNTERS_KEY, PLACEHOLDER_STEP, TranscriptWrite
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.encoding import Encoder, sequence
from deerflow.persistence.values.nodes import Kind, Ref, items_of

_FIELDS = ("v", "ts", "channel_versions", "versions_seen", "updated_channels")
_STEP_METADATA = ("source", "step", "parents", COUNTERS_KEY)


@dataclass(slots=True)
class Draft:
    """A checkpoint whose changed values are encoded, and which still needs its parent.

    The changed values come first and at once, because the graph's next step may edit them.
    """

    parent: Place
    checkpoint: Checkpoint
    metadata: dict[str, Any]
    new_versions: ChannelVersions
    encoded: dict[str, Ref]

    @classmethod
    def encode(
        cls,
        encoder: Encoder,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Self:
        encoded = {
            channel: encoder.encode(value, channel)
            for channel, value in checkpoint["channel_values"].items()
            if channel in new_versions and not isinstance(value, TranscriptWrite)
        }
        merged = dict(get_checkpoint_metadata(config, metadata))
        return cls(Place.of(config), checkpoint, merged, new_versions, encoded)

    @property
    def is_copy(self) -> bool:
        """Whether this may be a copy of a sibling, as `update_state(as_node="__copy__")` makes."""
        return self.metadata.get("source") == "fork" and not self.new_versions

    def complete(
        self,
        encoder: Encoder,
        parent: Saved | None,
        siblings: Callable[[], Iterable[CheckpointRecord]],
    ) -> CheckpointRecord:
        record = self._outline(encoder, parent)
        handed = self.checkpoint["channel_values"]
        for channel in dict.fromkeys([*handed, *record.versions]):
            source = parent.record if parent else None
            if channel in self.new_versions or not _has_version(source, record, channel):
                source = None
                if self.is_copy and channel not in handed:
                    source = next((s for s in siblings() if _has_version(s, record, channel)), None)
            if channel in self.encoded:
                record.values[channel] = self.encoded[channel]
            elif source and channel in source.values:
                record.values[channel] = source.values[channel]
            elif channel in handed:
                value = _whole(encoder, handed[channel], channel, parent)
                record.values[channel] = encoder.encode(value, channel)
            elif source and channel in source.deltas:
                record.deltas[channel] = source.deltas[channel]
            elif source is None and channel in (self.metadata.get(COUNTERS_KEY) or ()):
                record.deltas[channel] = self._delta(encoder, channel, parent)
        return record

    def _outline(self, encoder: Encoder, parent: Saved | None) -> CheckpointRecord:
        """Return the record without its channels."""
        fields: dict[str, Any] = dict(self.checkpoint)
        checkpoint_id = fields.pop("id")
        del fields["channel_values"]
        metadata = dict(self.metadata)
        own_fields = {key: fields.pop(key) for key in _FIELDS if key in fields}
        own_metadata = {key: metadata.pop(key) for key in _STEP_METADATA if key in metadata}
        is_first = parent and parent.record.step_metadata.get("step") == PLACEHOLDER_STEP
        return CheckpointRecord(
            place=self.parent.at(checkpoint_id),
            parent_id=None if is_first else self.parent.checkpoint_id,
            run_id=metadata.pop("run_id") if isinstance(metadata.get("run_id"), str) else None,
            fields=own_fields,
            values={},
            deltas={},
            step_metadata=own_metadata,
            other_metadata=encoder.encode(metadata, "metadata") if metadata else None,
            other_fields=encoder.encode(fields, "checkpoint") if fields else None,
        )

    def _delta(self, encoder: Encoder, channel: str, parent: Saved | None) -> Delta:
        """Tie the parent's writes, as they are now, to the version that has merged them."""
        seed: list[Ref] = []
        earlier, items = None, list[Ref]()
        if parent is None and self.parent.checkpoint_id:
            raise DamagedDataError(
                f"Channel {channel} of thread {self.parent.thread_id} builds on checkpoint "
                f"{self.parent.checkpoint_id}, which has been deleted"
            )
        if parent and channel in parent.record.values:
            seed = [parent.record.values[channel]]
        elif parent and channel in parent.record.deltas:
            seed, earlier = parent.record.deltas[channel]
            items = items_of(earlier)
        shared = len(items)
        for write in parent.writes() if parent else ():
            if write.channel == channel:
                items += write.task_id, write.ref
        space = encoder.workspace.space
        return Delta(seed, sequence(space, Kind.LIST, items, earlier=earlier, shared=shared))


def _has_version(other: CheckpointRecord | None, record: CheckpointRecord, channel: str) -> bool:
    version = record.versions.get(channel)
    return other is not None and version is not None and other.versions.get(channel) == version


def _whole(encoder: Encoder, value: Any, channel: str, parent: Saved | None) -> Any:
    """A `TranscriptChannel` hands over its new entries. It is stored, and loads, as a list."""
    if not isinstance(value, TranscriptWrite):
        return value
    kept = []
    if parent and value.base:
        kept = build(parent.record.values[channel], encoder.workspace.serde)[: value.base]
    return kept + [entry.value for entry in value.entries]
