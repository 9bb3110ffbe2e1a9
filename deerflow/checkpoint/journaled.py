"""The checkpointer as a thread's one writer sees it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR

from deerflow.checkpoint import rows
from deerflow.checkpoint.clocks import outlast
from deerflow.checkpoint.drafts import Draft
from deerflow.checkpoint.forks import Fork, fork_of
from deerflow.checkpoint.questions import Step, Undoing
from deerflow.checkpoint.records import CheckpointRecord, Place, Saved, WriteBatch
from deerflow.checkpoint.saver import SqlSaver, run_id_of
from deerflow.errors import CANCELLATIONS, traceback_of
from deerflow.langgraph_private import COUNTERS_KEY, DeltaChannelHistory, DeltaSnapshot
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.encoding import Encoder, encode_soon
from deerflow.persistence.values.nodes import Kind, Node, Ref
from deerflow.persistence.values.space import Space
from deerflow.persistence.values.workspace import Mirrors, Workspace

_MAX_RECENT = 256
_MAX_RECENT_BYTES = 32 * 2**20


class _Recent:
    """The checkpoints that the writer has lately read or written. Nobody else changes them."""

    def __init__(self, space: Space) -> None:
        self._space, self._made = space, space.made
        self._lock = threading.Lock()
        self._saved: dict[Place, Saved] = {}
        self._latest: dict[str, Place | None] = {}
        #: The newest checkpoint of each graph that may still be running. These are never dropped.
        self._heads: dict[str, Saved] = {}
        #: Writes on checkpoints that are not here. LangGraph may put writes before a checkpoint.
        self._early: dict[Place, list[WriteBatch]] = {}
        self.written_namespaces: set[str] = set()
        #: What to show in place of what is stored: a checkpoint, or the latest of a namespace.
        self.replaced: dict[Place, Saved | None] = {}

    def get(self, place: Place) -> tuple[bool, Saved | None]:
        """Return whether the answer is known, and the answer."""
        if place in self.replaced:
            return True, self.replaced[place]
        exact = place if place.checkpoint_id else self._latest.get(place.ns, place)
        saved = self._find(exact) if exact else None
        return exact is None or saved is not None, saved

    def add(self, asked: Place, saved: Saved | None) -> Saved | None:
        with self._lock:
            self.replaced.pop(asked, None)
            if saved is not None:
                place = saved.record.place
                saved.batches += self._early.pop(place, ())  # merging ignores any repeats
                saved = self._find(place) or saved
                if self._space.made - self._made > _MAX_RECENT_BYTES:  # they keep their nodes
                    self._saved, self._made = {}, self._space.made
                self._saved[place] = saved
                if not asked.checkpoint_id:
                    if not place.ns:  # the root's step is over, and so are those of its subgraphs
                        self._heads = {}
                    self._heads[place.ns] = saved
                if len(self._saved) > _MAX_RECENT:
                    del self._saved[next(iter(self._saved))]
            if not asked.checkpoint_id:
                self._latest[asked.ns] = saved.record.place if saved else None
            return saved

    def add_writes(self, place: Place, batch: WriteBatch) -> None:
        with self._lock:
            saved = self._find(place)
            (saved.batches if saved else self._early.setdefault(place, [])).append(batch)

    def clear(self) -> None:
        with self._lock:
            self._saved, self._latest, self._heads, self._early = {}, {}, {}, {}
            self.replaced = {}

    def _find(self, place: Place) -> Saved | None:
        head = self._heads.get(place.ns)
        is_head = head and head.record.place == place
        return self.replaced.get(place) or (head if is_head else self._saved.get(place))


class JournaledSaver(SqlSaver):
    """Writes through the journal of a hold, and reads its own writes from memory.

    It also lends the graph the objects that the thread's last writer was given, as far as they
    are unchanged. Other threads, which a node may use, are left to `SqlSaver`.
    """

    def __init__(self, saver: SqlSaver, journal: Journal, *, wait: bool = False) -> None:
        self.database, self.serde, self._serdes = saver.database, saver.serde, saver._serdes
        self._reader = None
        self._journal = journal
        #: Whether a write is on disk when it returns, as `sync` durability asks.
        self._wait = wait
        self._recent = _Recent(journal.space)
        self._workspaces: dict[object, Workspace] = {}

    def workspace(self, thread_id: str) -> Workspace:
        if self._reader or thread_id != self._journal.thread_id:
            return super().workspace(thread_id)
        if self.serde not in self._workspaces:
            space = self._journal.space
            mirrors: Mirrors | None = space.derived.pop(("write", self.serde), None)
            self._workspaces[self.serde] = Workspace(space, self.serde, mirrors)
        return self._workspaces[self.serde]

    def return_objects(self) -> None:
        """Offer the lent objects to the next writer. No node may be running any more."""
        for serde, workspace in self._workspaces.items():
            workspace.space.derived["write", serde] = workspace.mirrors

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (saved := await super().aget_tuple(config)) and not self._reader:
            await outlast(saved.checkpoint["id"])
        return saved

    async def aget_metadata(self, config: RunnableConfig) -> CheckpointMetadata | None:
        saved = await self._aread(Place.of(config))
        return saved.record.metadata(self.serde) if saved else None

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        place = Place.of(config)
        if self._holds(place) and (await self._at_hand(place))[0]:
            return self.get_delta_channel_history(config=config, channels=channels)
        return await super().aget_delta_channel_history(config=config, channels=channels)

    async def latest(self) -> Saved | None:
        """Return the held thread's latest checkpoint as it is stored."""
        return await self.stored(None)

    async def stored(self, checkpoint_id: str | None) -> Saved | None:
        return await self._aread(Place(self._journal.thread_id, "", checkpoint_id))

    async def unmerged_channels(self, config: RunnableConfig) -> list[str]:
        """Return the channels of a checkpoint that are stored as writes to replay."""
        saved = await self._aread(Place.of(config))
        return [*saved.record.deltas] if saved else []

    async def keep_values(self, config: RunnableConfig, values: Mapping[str, Any]) -> None:
        """Store the whole `values` of a checkpoint's `DeltaChannel`s in place of their writes."""
        if not (saved := await self._aread(Place.of(config))):
            return
        refs = await encode_soon(
            self.workspace(self._journal.thread_id),
            lambda encoder: {k: encoder.encode(DeltaSnapshot(v), k) for k, v in values.items()},
        )
        self._keep(saved, refs)

    async def keep_merged(self, config: RunnableConfig) -> None:
        """Like `keep_values`, with the values that this writer has been handed."""
        if (saved := await self._aread(Place.of(config))) and (merged := saved.record.merged):
            make = self._journal.space.make
            self._keep(saved, {name: make([Kind.SNAPSHOT, ref]) for name, ref in merged.items()})

    def _keep(self, saved: Saved, refs: Mapping[str, Ref]) -> None:
        record, metadata = saved.record, dict(saved.record.step_metadata)
        counters = {k: v for k, v in metadata.pop(COUNTERS_KEY, {}).items() if k not in refs}
        saved.record = replace(
            record,
            values={**record.values, **refs},
            merged={k: v for k, v in record.merged.items() if k not in refs},
            deltas={k: v for k, v in record.deltas.items() if k not in refs},
            step_metadata=metadata | ({COUNTERS_KEY: counters} if counters else {}),
        )
        self._journal.add_row(rows.checkpoint_row(saved.record))

    async def step(self, config: RunnableConfig) -> Step:
        """Return the interrupts at a checkpoint of the root graph, and what has become of them."""
        spaces, place = self.database.spaces, Place.of(config)
        return await self.database.aread(lambda t: Step(t, spaces, self.serde, place))

    async def undo(self, undoing: Undoing) -> None:
        await self._change(undoing.delete)

    async def fork(self, step: Step, undoing: Undoing, run_id: str) -> str | None:
        """Make a copy of `step`, as `undoing` leaves it, the latest. None if it cannot be made."""
        spaces = self.database.spaces
        if latest := await self.latest():
            await outlast(str(latest.record.place.checkpoint_id))
        copies = await self.database.aread(
            lambda t: fork_of(t, spaces, Fork(self.serde, run_id), step, undoing)
        )
        for saved in copies:
            place = saved.record.place
            self._recent.written_namespaces.add(place.ns)
            self._journal.add_row(rows.checkpoint_row(saved.record))
            for batch in saved.batches:  # without a run, by which a copy is told from a new row
                self._journal.add_row(rows.writes_row(place, None, batch))
            self._recent.add(place.at(None), saved)
        await self._journal.aflush()
        return copies[0].record.place.checkpoint_id if copies else None

    async def overlook(self, undoing: Undoing) -> None:
        """Like `undo` for this writer alone, where the rows are those of another branch."""

        def read(transaction: Transaction) -> dict[Place, Saved | None]:
            return undoing.view(transaction, self.database.spaces, self._journal.thread_id)

        self._recent.replaced = await self.database.aread(read)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete what these runs stored in the held thread."""
        await self._change(partial(rows.delete_runs, run_ids=run_ids))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if [*thread_ids] != [self._journal.thread_id]:
            return await super().aprune(thread_ids, strategy=strategy)
        return await self._change(self._pruning(strategy))

    async def _change(self, step: Callable[[Transaction, ThreadKey], None]) -> None:
        await self._journal.apply(step)
        self._recent.clear()
        self._workspaces.clear()
        self.database.spaces.discard(self._journal.thread_id)

    def _holds(self, place: Place) -> bool:
        return place.thread_id == self._journal.thread_id

    async def _at_hand(self, place: Place, *, decoding: bool = True) -> tuple[bool, Saved | None]:
        if not self._holds(place):
            return await super()._at_hand(place, decoding=decoding)
        known, saved = self._recent.get(place)
        if known:
            return saved is None or not decoding or self._decodes_quickly(place), saved
        if place.ns in self._recent.written_namespaces:
            return False, None
        at_hand, saved = await super()._at_hand(place, decoding=decoding)
        return at_hand, self._recent.add(place, saved) if at_hand else None

    def _decodes_quickly(self, place: Place) -> bool:
        return self.workspace(place.thread_id).is_warm

    def _read(self, place: Place) -> Saved | None:
        if not self._holds(place):
            return super()._read(place)
        known, saved = self._recent.get(place)
        if known:
            return saved
        if place.ns in self._recent.written_namespaces:
            self._journal.flush().result()
        return self._recent.add(place, super()._read(place))

    async def _aread(self, place: Place) -> Saved | None:
        known, saved = self._recent.get(place) if self._holds(place) else (False, None)
        if not known:
            known, saved = await self._at_hand(place)
        return saved if known else await self.database.offload(partial(self._read, place))

    def _next_page(self, listing: rows.Listing) -> list[CheckpointTuple]:
        self._journal.flush().result()
        return super()._next_page(listing)

    def _workspace_for_load(self, place: Place) -> Workspace:
        if self._holds(place):
            return self.workspace(place.thread_id)
        return super()._workspace_for_load(place)

    def _store_checkpoint(self, draft: Draft) -> None:
        if not self._holds(draft.parent):
            return super()._store_checkpoint(draft)
        self._queue_checkpoint(draft)
        return self._journal.flush().result() if self._must_wait() else None

    async def _astore_checkpoint(self, draft: Draft) -> None:
        place = draft.parent
        if not self._holds(place):
            return await super()._astore_checkpoint(draft)
        # LangGraph hands over the next checkpoint when this returns, and runs on meanwhile. So any
        # wait here would let a later step's edits into that checkpoint.
        known, parent = self._recent.get(place) if place.checkpoint_id else (True, None)
        if known and not draft.needs_siblings(parent):
            self._queue_checkpoint(draft)
        else:
            await self.database.offload(partial(self._queue_checkpoint, draft))
        if self._wait or self._journal.is_broken:
            return await self._journal.aflush()
        return self._journal.let_catch_up()

    def _batch(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> WriteBatch:
        batch = super()._batch(config, writes, task_id, path)
        for channel, error in writes:
            is_raised = channel == ERROR and isinstance(error, BaseException)
            if is_raised and not isinstance(error, CANCELLATIONS):
                return batch._replace(traceback=traceback_of(error))
        return batch

    def _store_writes(self, config: RunnableConfig, batch: WriteBatch) -> None:
        if not self._holds(Place.of(config)):
            return super()._store_writes(config, batch)
        self._queue_writes(config, batch)
        return self._journal.flush().result() if self._must_wait() else None

    async def _astore_writes(self, config: RunnableConfig, batch: WriteBatch) -> None:
        if not self._holds(Place.of(config)):
            return await super()._astore_writes(config, batch)
        self._queue_writes(config, batch)
        return await self._journal.aflush() if self._must_wait() else None

    def _must_wait(self) -> bool:
        return self._wait or self._journal.is_behind

    def _queue_checkpoint(self, draft: Draft) -> None:
        place = draft.parent
        parent = self._read(place) if place.checkpoint_id else None
        encoder = Encoder(self.workspace(place.thread_id))
        record = draft.complete(encoder, parent, partial(self._children, place))
        self._recent.written_namespaces.add(place.ns)
        row = rows.checkpoint_row(record)
        merged = (ref for ref in record.merged.values() if isinstance(ref, Node))
        self._journal.space.note_current(place.ns, [*row.record.nodes, *merged])
        self._journal.add_row(row)
        self._recent.add(place.at(None), Saved(record))

    def _queue_writes(self, config: RunnableConfig, batch: WriteBatch) -> None:
        place = Place.of(config)
        self._recent.written_namespaces.add(place.ns)
        self._journal.add_row(rows.writes_row(place, run_id_of(config), batch))
        self._recent.add_writes(place, batch)

    def _children(self, place: Place) -> list[CheckpointRecord]:
        self._journal.flush().result()
        return self.database.read(lambda t: rows.children(t, self.database.spaces, place))
