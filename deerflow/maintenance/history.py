"""A whole thread in memory, where it takes about the space of its text."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import sqlalchemy as sa
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import RESUME

from deerflow.checkpoint import rows
from deerflow.checkpoint.records import NULL_TASK_ID, Place, Saved
from deerflow.errors import DamagedDataError
from deerflow.langgraph_private import DeltaChannelHistory
from deerflow.persistence.journal import Row
from deerflow.persistence.tables import checkpoints
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.nodes import Kind, Node, Ref, items_of
from deerflow.persistence.values.space import SpaceCache
from deerflow.persistence.values.workspace import Workspace
from deerflow.runtime.checkpoint_mode import MARKER_KEY

T = TypeVar("T")

_CHECKPOINTS_PER_WORKSPACE = 32

#: A namespace and a checkpoint's id; for a write, also its task's id and its channel; for
#: an answer to an interrupt, also its number. Placeholders hold no state, and do not count.
Inventory = set[tuple[str | int | None, ...]]


class History:
    """Checkpoints, oldest first. They share no node with the cache of a server in this process."""

    def __init__(self, thread_id: str, serde: SerializerProtocol) -> None:
        self.thread_id = thread_id
        self.serde = serde
        self.spaces = SpaceCache(sys.maxsize)
        self.space = self.spaces[thread_id]
        self.saved: dict[Place, Saved] = {}
        self._forget_objects()

    def __iter__(self) -> Iterator[Saved]:
        return self.paced(self.saved.values())

    def paced(self, items: Iterable[T]) -> Iterator[T]:
        """Yield an item for each checkpoint, and now and then let go of the decoded objects.

        A workspace keeps all that it meets, which over a history is the square of its length.
        """
        for number, item in enumerate(items, 1):
            yield item
            if number % _CHECKPOINTS_PER_WORKSPACE == 0:
                self._forget_objects()

    def add(self, saved: Saved) -> None:
        self.saved[saved.record.place] = saved

    def load(self, transaction: Transaction, thread: ThreadKey) -> "History":
        """Read every checkpoint and write, checking each object against its hash."""
        rows.find(transaction, self.spaces, Place(self.thread_id))  # notices a lost latest one
        for place in places_of(transaction, thread):
            if saved := rows.read(transaction, self.spaces, place):
                self.add(saved)
        return self

    def latest(self, ns: str = "") -> Saved | None:
        return next((s for s in reversed(self.saved.values()) if s.record.place.ns == ns), None)

    def rows(self) -> list[Row]:
        found = []
        for saved in self:
            found.append(rows.checkpoint_row(saved.record))
            found += (rows.writes_row(saved.record.place, None, batch) for batch in saved.batches)
        return found

    def inventory(self) -> Inventory:
        found: Inventory = set()
        for saved in self:
            if saved.record.is_placeholder:
                continue
            at = saved.record.place[1:]
            found.add(at)
            for task_id, channel, ref in saved.writes():
                found.add((*at, task_id, channel))
                if holds_answers(task_id, channel):
                    found |= answers(saved.record.place, task_id, _items(ref, self.serde))
        return found

    def check_stored(self, transaction: Transaction, thread: ThreadKey) -> None:
        """Read the thread back with no cache. Equal references prove equal values."""
        stored = History(self.thread_id, self.serde).load(transaction, thread)
        for place in sorted(self.saved.keys() | stored.saved.keys()):
            if _outline(self.saved.get(place)) != _outline(stored.saved.get(place)):
                raise differs(place)

    def mark(self, saved: Saved, *, delta: bool) -> None:
        """Set or remove the marker that keeps a full-mode server from reading a checkpoint."""
        metadata = build(saved.record.other_metadata, self.serde) or {}
        if (metadata.pop(MARKER_KEY, None) == "delta") != delta:
            metadata |= {MARKER_KEY: "delta"} if delta else {}
            ref = self.encoder.encode(metadata, "metadata") if metadata else None
            saved.record = replace(saved.record, other_metadata=ref)

    def _forget_objects(self) -> None:
        self.workspace = Workspace(self.space, self.serde, read_only=True)
        self.encoder = Encoder(self.workspace)


class HistorySaver(BaseCheckpointSaver[str]):
    """Lets a graph read a history that need not be stored."""

    def __init__(self, history: History) -> None:
        super().__init__(serde=history.serde)
        self._history = history

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self._find(config)
        return saved.to_tuple(self._workspace()) if saved else None

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        saved = self._find(config)
        return {
            channel: saved.record.delta_history(self._workspace(), channel)
            if saved and channel in saved.record.deltas
            else {"writes": []}
            for channel in channels
        }

    def _find(self, config: RunnableConfig) -> Saved | None:
        place, history = Place.of(config), self._history
        return history.saved.get(place) if place.checkpoint_id else history.latest(place.ns)

    def _workspace(self) -> Workspace:
        """A graph's allowlist gives this saver another serializer."""
        history = self._history
        same = self.serde is history.serde
        return history.workspace if same else Workspace(history.space, self.serde)


def places_of(transaction: Transaction, thread: ThreadKey) -> list[Place]:
    query = sa.select(checkpoints.c.ns, checkpoints.c.checkpoint_id).filter_by(
        thread_key=thread.key
    )
    found = transaction.execute(query.order_by(checkpoints.c.checkpoint_id, checkpoints.c.ns))
    with rows.naming_thread(thread.thread_id):
        return [Place(thread.thread_id, ns, checkpoint_id) for ns, checkpoint_id in found]


def holds_answers(task_id: str, channel: str) -> bool:
    """A task that asks several times has one write for all its answers, which grows."""
    return channel == RESUME and task_id != NULL_TASK_ID


def answers(place: Place, task_id: str, given: object) -> Inventory:
    count = len(given) if isinstance(given, list) else 0
    return {(*place[1:], task_id, RESUME, number) for number in range(count)}


def differs(place: Place) -> DamagedDataError:
    return DamagedDataError(
        f"Checkpoint {place.checkpoint_id} of thread {place.thread_id} would not read as the "
        "original does, so the thread was left as it is"
    )


def _items(ref: Ref, serde: SerializerProtocol) -> object:
    if isinstance(ref, Node) and ref.parts[0] == Kind.LIST:
        return items_of(ref)
    return build(ref, serde)  # it may be flat


def _outline(saved: Saved | None) -> Any:
    if saved is None:
        return None
    record = saved.record
    writes = [rows.writes_row(record.place, None, batch).record.body for batch in saved.batches]
    return record.parent_id, record.run_id, rows.checkpoint_row(record).record.body, writes
