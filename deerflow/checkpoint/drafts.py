"""From what LangGraph hands to `put`, to the record that is stored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)

from deerflow.checkpoint.records import CheckpointRecord, Delta, Place, Saved
from deerflow.errors import DamagedDataError
from deerflow.langgraph_private import COUNTERS_KEY, TranscriptWrite
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.nodes import Kind, Node, Ref, items_of, unwrapped_ref
from deerflow.persistence.values.ropes import sequence

_FIELDS = ("v", "ts", "channel_versions", "versions_seen", "updated_channels")
_STEP_METADATA = ("source", "step", "parents", COUNTERS_KEY)


@dataclass(frozen=True, slots=True)
class Merged:
    """What a channel may hand over in place of its value: the writes that it has merged."""

    #: Stored only if the writes would not rebuild it from what the parent has.
    value: Any
    writes: tuple[Any, ...]
    #: The value that the writes were merged into. A node may have edited it in place.
    base: Any
    #: Whether `writes` follow the parent's. If not, they begin at the last whole value.
    continues: bool


class _EncodedMerged(NamedTuple):
    base: Ref
    value: Ref
    writes: list[Ref]
    continues: bool
    began_empty: bool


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
    merged: dict[str, _EncodedMerged]

    @classmethod
    def encode(
        cls,
        encoder: Encoder,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Self:
        encoded, merged = {}, {}
        for channel, value in checkpoint["channel_values"].items():
            if channel not in new_versions or isinstance(value, TranscriptWrite):
                continue
            if isinstance(value, Merged):
                base, whole, *writes = (
                    encoder.encode(part, channel)
                    for part in (value.base, value.value, *value.writes)
                )
                is_empty = isinstance(value.base, list | dict | str | int | None) and not value.base
                merged[channel] = _EncodedMerged(base, whole, writes, value.continues, is_empty)
            else:
                encoded[channel] = encoder.encode(value, channel)
        described = dict(get_checkpoint_metadata(config, metadata))
        return cls(Place.of(config), checkpoint, described, new_versions, encoded, merged)

    @property
    def is_copy(self) -> bool:
        """Whether this may be a copy of a sibling, as `update_state(as_node="__copy__")` makes."""
        return self.metadata.get("source") == "fork" and not self.new_versions

    def needs_siblings(self, parent: Saved | None) -> bool:
        """Whether it is a copy that has a channel in another version than its parent has."""
        versions = parent.record.versions if parent else {}
        return self.is_copy and not self.checkpoint["channel_versions"].items() <= versions.items()

    def complete(
        self,
        encoder: Encoder,
        parent: Saved | None,
        siblings: Callable[[], Iterable[CheckpointRecord]],
    ) -> CheckpointRecord:
        record = self._outline(encoder, parent)
        handed = self.checkpoint["channel_values"]
        if is_copy := self.is_copy:
            siblings = cache(siblings)
        for channel in dict.fromkeys([*handed, *record.versions]):
            source = parent.record if parent else None
            if channel in self.new_versions or not _has_version(source, record, channel):
                source = None
                if is_copy and channel not in handed:
                    source = next((s for s in siblings() if _has_version(s, record, channel)), None)
            if channel in self.encoded:
                record.values[channel] = self.encoded[channel]
            elif source and channel in source.values:
                record.values[channel] = source.values[channel]
            elif channel in self.merged and self._can_build_on(parent, channel):
                record.deltas[channel] = self._handed_delta(encoder, channel, parent)
                record.merged[channel] = self.merged[channel].value
            elif channel in self.merged:
                record.values[channel] = self.merged[channel].value
            elif source and channel in source.deltas and not _is_value(handed, channel):
                record.deltas[channel] = source.deltas[channel]
                if channel in source.merged:
                    record.merged[channel] = source.merged[channel]
            elif channel in handed:
                value = _whole(encoder, handed[channel], channel, parent)
                record.values[channel] = encoder.encode(value, channel)
            elif source is None and channel in (self.metadata.get(COUNTERS_KEY) or ()):
                record.deltas[channel] = self._pinned_delta(encoder, channel, parent)
        if record.deltas:
            _count_writes(record)
        return record

    def _outline(self, encoder: Encoder, parent: Saved | None) -> CheckpointRecord:
        """Return the record without its channels."""
        fields: dict[str, Any] = dict(self.checkpoint)
        checkpoint_id = fields.pop("id")
        del fields["channel_values"]
        metadata = dict(self.metadata)
        own_fields = {key: fields.pop(key) for key in _FIELDS if key in fields}
        own_metadata = {key: metadata.pop(key) for key in _STEP_METADATA if key in metadata}
        is_first = parent and parent.record.is_placeholder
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

    def _can_build_on(self, parent: Saved | None, channel: str) -> bool:
        """Whether the writes were merged into the very value that the parent has."""
        merged = self.merged[channel]
        if parent is None:
            return merged.began_empty and not self.parent.checkpoint_id
        known = parent.record.values | parent.record.merged
        if channel in known:
            return unwrapped_ref(known[channel]) == merged.base
        return merged.began_empty and channel not in parent.record.versions

    def _handed_delta(self, encoder: Encoder, channel: str, parent: Saved | None) -> Delta:
        seed, earlier = _base(parent, channel)
        merged = self.merged[channel]
        added = [("", ref) for ref in merged.writes]
        return _delta(encoder, seed, earlier if merged.continues else None, added)

    def _pinned_delta(self, encoder: Encoder, channel: str, parent: Saved | None) -> Delta:
        """Tie the parent's writes, as they are now, to the version that has merged them."""
        if parent is None and self.parent.checkpoint_id:
            raise DamagedDataError(
                f"Channel {channel} of thread {self.parent.thread_id} builds on checkpoint "
                f"{self.parent.checkpoint_id}, which has been deleted"
            )
        writes = parent.writes() if parent else []
        added = [(write.task_id, write.ref) for write in writes if write.channel == channel]
        return _delta(encoder, *_base(parent, channel), added)


def _base(parent: Saved | None, channel: str) -> tuple[list[Ref], Node | None]:
    """Return the last whole value of a channel at `parent`, and the writes since."""
    if parent and channel in parent.record.values:
        return [parent.record.values[channel]], None
    return parent.record.deltas.get(channel, ([], None)) if parent else ([], None)


def _delta(
    encoder: Encoder, seed: list[Ref], earlier: Node | None, added: list[tuple[str, Ref]]
) -> Delta:
    kept = items_of(earlier) if earlier else []
    items = [*kept, *(item for write in added for item in write)]
    space = encoder.workspace.space
    return Delta(seed, sequence(space, Kind.LIST, items, earlier=earlier, shared=len(kept)))


def _count_writes(record: CheckpointRecord) -> None:
    """Name the channels that need replay in LangGraph's counters, where readers look for them."""
    counts = {name: delta.writes.parts[1] // 2 for name, delta in record.deltas.items()}
    counters = {name: [count, count] for name, count in counts.items()}
    record.step_metadata[COUNTERS_KEY] = counters | (record.step_metadata.get(COUNTERS_KEY) or {})


def _is_value(handed: Mapping[str, Any], channel: str) -> bool:
    return channel in handed and not isinstance(handed[channel], Merged)


def _has_version(other: CheckpointRecord | None, record: CheckpointRecord, channel: str) -> bool:
    version = record.versions.get(channel)
    return other is not None and version is not None and other.versions.get(channel) == version


def _whole(encoder: Encoder, value: Any, channel: str, parent: Saved | None) -> Any:
    """A `TranscriptChannel` hands over its new entries. It is stored, and loads, as a list."""
    if isinstance(value, Merged):
        return value.value
    if not isinstance(value, TranscriptWrite):
        return value
    kept = []
    if parent and value.base:
        kept = build(parent.record.values[channel], encoder.workspace.serde)[: value.base]
    return kept + [entry.value for entry in value.entries]
