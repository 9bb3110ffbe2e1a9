"""A checkpoint and its writes as they are stored: small records of references to values."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.errors import CheckpointModeMismatchError, DamagedDataError
from deerflow.langgraph_private import (
    DELTA_MODE,
    HAS_DELTA_CHANNEL,
    PLACEHOLDER_STEP,
    DeltaChannelHistory,
    writes_sort_key,
)
from deerflow.persistence.values.copies import clone
from deerflow.persistence.values.decoding import build, decode
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.ids import short
from deerflow.persistence.values.nodes import Node, Ref, items_of
from deerflow.persistence.values.workspace import Workspace

#: The task of the writes that a `Command` makes.
NULL_TASK_ID = str(uuid.UUID(int=0))


class Place(NamedTuple):
    """What a config points at. Without `checkpoint_id`, that is the namespace's latest."""

    thread_id: str
    ns: str = ""
    checkpoint_id: str | None = None

    @classmethod
    def of(cls, config: RunnableConfig) -> Self:
        at = config["configurable"]
        return cls(str(at["thread_id"]), at.get("checkpoint_ns") or "", at.get("checkpoint_id"))

    def at(self, checkpoint_id: str | None) -> Self:
        return type(self)(self.thread_id, self.ns, checkpoint_id)

    def config(self) -> RunnableConfig:
        return {
            "configurable": {
                "thread_id": self.thread_id,
                "checkpoint_ns": self.ns,
                "checkpoint_id": self.checkpoint_id,
            }
        }


def damaged(place: Place, cause: str) -> DamagedDataError:
    return DamagedDataError(
        f"Checkpoint {place.checkpoint_id} of thread {place.thread_id} is damaged: {cause}"
    )


class Delta(NamedTuple):
    """A `DeltaChannel` without a snapshot: the last whole value, and the writes merged since.

    The writes are fixed when the checkpoint is stored. So what is written to an ancestor later
    cannot reach this checkpoint, and deleting an ancestor takes nothing from it.
    """

    #: The whole value as the only item, or no item if the channel started empty.
    seed: list[Ref]
    #: A LIST of task ids and values in turn, oldest first.
    writes: Node


@dataclass(slots=True)
class CheckpointRecord:
    place: Place
    parent_id: str | None
    run_id: str | None
    #: The checkpoint's own small fields: its time and versions.
    fields: dict[str, Any]
    values: dict[str, Ref]
    deltas: dict[str, Delta]
    #: The metadata that differs at each step. The rest is a value, and so is stored once.
    step_metadata: dict[str, Any]
    other_metadata: Ref
    #: Fields of the checkpoint that this version of LangGraph does not write.
    other_fields: Ref
    #: The values of the `deltas`, as far as their writer knows them. They are not stored.
    merged: dict[str, Ref] = field(default_factory=dict)

    @property
    def versions(self) -> Mapping[str, Any]:
        return cast(Mapping[str, Any], self.fields.get("channel_versions") or {})

    @property
    def is_placeholder(self) -> bool:
        """Whether LangGraph stored this only to hang writes on. It holds no state."""
        return self.step_metadata.get("step") == PLACEHOLDER_STEP

    def structure(self) -> list[Any]:
        deltas = {channel: list(delta) for channel, delta in self.deltas.items()}
        fields, step = dict(self.fields), dict(self.step_metadata)
        for part, key in (fields, "channel_versions"), (fields, "versions_seen"), (step, "parents"):
            if key in part:
                part[key] = _shortened(part[key])
        return [fields, self.values, deltas, step, self.other_metadata, self.other_fields]

    @classmethod
    def from_structure(
        cls, place: Place, parent_id: str | None, run_id: str | None, structure: list[Any]
    ) -> Self:
        fields, values, deltas, *rest = structure
        deltas = {channel: Delta(*delta) for channel, delta in deltas.items()}
        return cls(place, parent_id, run_id, fields, values, deltas, *rest)

    def metadata(self, serde: SerializerProtocol) -> CheckpointMetadata:
        metadata = clone(self.step_metadata) | (build(self.other_metadata, serde) or {})
        if self.run_id is not None:
            metadata["run_id"] = self.run_id
        return cast(CheckpointMetadata, metadata)

    def delta_history(self, workspace: Workspace, channel: str) -> DeltaChannelHistory:
        seed, writes = self.deltas[channel]
        items = items_of(writes)
        history: DeltaChannelHistory = {
            "writes": [
                (str(task_id), channel, _decode_write(workspace, ref, channel))
                for task_id, ref in zip(items[::2], items[1::2], strict=True)
            ]
        }
        if seed:
            history["seed"] = decode(workspace, seed[0], (self.place.ns, channel))
        return history


class WriteBatch(NamedTuple):
    """One call of `put_writes`."""

    task_id: str
    task_path: str
    writes: list[tuple[str, Ref]]
    #: Of the task's error, which LangGraph stores only as its `repr`. It never gets this back.
    traceback: str | None = None

    @classmethod
    def encode(
        cls, encoder: Encoder, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Self:
        refs = [(channel, encoder.encode(value, channel)) for channel, value in writes]
        return cls(task_id, task_path, refs)


class Write(NamedTuple):
    task_id: str
    channel: str
    ref: Ref


@dataclass(slots=True)
class Saved:
    """A checkpoint with the writes that were made on it, oldest batch first."""

    record: CheckpointRecord
    batches: list[WriteBatch] = field(default_factory=list)

    def writes(self) -> list[Write]:
        """Merge the batches: a task's first output stays, and its last error or interrupt."""
        slots: dict[tuple[str, int], tuple[str, Write]] = {}
        for task_id, path, writes, _ in self.batches:
            # Each command repeats the earlier updates, which an older LangGraph puts after answers.
            is_command = task_id == NULL_TASK_ID
            ordered = sorted(writes, key=lambda w: w[0] in WRITES_IDX_MAP) if is_command else writes
            for position, (channel, ref) in enumerate(ordered):
                slot = task_id, WRITES_IDX_MAP.get(channel, position)
                if slot[1] < 0 or slot not in slots:
                    slots[slot] = path, Write(task_id, channel, ref)
        order = sorted(slots, key=lambda slot: writes_sort_key(slots[slot][0], *slot))
        return [slots[slot][1] for slot in order]

    def to_tuple(self, workspace: Workspace, *, latest: bool = False) -> CheckpointTuple:
        record, place = self.record, self.record.place
        if record.deltas and not HAS_DELTA_CHANNEL:  # LangGraph would take the channels for empty
            raise CheckpointModeMismatchError(place.thread_id, DELTA_MODE.problem)
        # Reading runs reducers: to replay, for a Command's update, and for the latest's writes.
        if record.deltas or any(latest or b.task_id == NULL_TASK_ID for b in self.batches):
            workspace.exposed = True
        checkpoint = {
            **clone(record.fields),
            **(build(record.other_fields, workspace.serde) or {}),
            "id": place.checkpoint_id,
            "channel_values": {
                channel: decode(workspace, ref, (place.ns, channel))
                for channel, ref in record.values.items()
            },
        }
        return CheckpointTuple(
            config=place.config(),
            checkpoint=cast(Checkpoint, checkpoint),
            metadata=record.metadata(workspace.serde),
            parent_config=place.at(record.parent_id).config() if record.parent_id else None,
            pending_writes=[
                (task_id, channel, _decode_write(workspace, ref, channel))
                for task_id, channel, ref in self.writes()
            ],
        )


def _shortened(ids: Any) -> Any:
    if type(ids) is dict:
        return {key: _shortened(each) for key, each in ids.items()}
    return short(ids)


def _decode_write(workspace: Workspace, ref: Ref, channel: str) -> Any:
    """A subgraph writes back whole lists, so writes have a slot too, apart from the channel's."""
    return decode(workspace, ref, (None, channel))
