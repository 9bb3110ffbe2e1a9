"""The checkpointer that any LangGraph program can use."""

import builtins
import copy
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import sqlalchemy as sa
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.checkpoint import rows
from deerflow.checkpoint.drafts import Draft
from deerflow.checkpoint.records import CheckpointRecord, Place, Saved, WriteBatch
from deerflow.langgraph_private import DeltaChannelHistory
from deerflow.persistence.database import DEFAULT_CACHE_BYTES, Database, Work
from deerflow.persistence.encryption import Keys
from deerflow.persistence.erasure import erase_thread
from deerflow.persistence.journal import Step, insert_rows
from deerflow.persistence.tables import threads
from deerflow.persistence.thread_keys import ThreadKey, lock_existing_thread, lock_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.workspace import Workspace

T = TypeVar("T")


class SqlSaver(BaseCheckpointSaver[str]):
    """Checkpoints on SQLite or Postgres, where a thread takes about the space of its text.

        with SqlSaver.from_conn_string("sqlite:///threads.db") as saver:
            graph = builder.compile(checkpointer=saver)

    One saver serves sync and async code, from any thread. A write is on disk when it returns.
    """

    def __init__(self, database: Database) -> None:
        super().__init__(serde=database.serde)
        self.database = database
        self._serdes: dict[frozenset[tuple[str, ...]], SerializerProtocol] = {}
        self._reader: Workspace | None = None

    @classmethod
    def from_conn_string(
        cls,
        url: str,
        *,
        serde: SerializerProtocol | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        keys: Keys | None = None,
    ) -> Self:
        """Open, and create or migrate, the database. Leaving a `with` block closes it.

        Without `keys`, it is encrypted with those of the environment, if there are any.
        """
        return cls(Database(url, serde=serde, cache_bytes=cache_bytes, keys=keys))

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def reading(self, thread_id: str) -> Self:
        """Return a view for one request that only looks at the thread's values.

        Such views share decoded objects among themselves, where this saver would make copies.
        """
        view = copy.copy(self)
        space = self.database.spaces[thread_id]
        mirrors = space.derived.setdefault(("read", self.serde), {})
        view._reader = Workspace(space, self.serde, mirrors, read_only=True)
        return view

    def workspace(self, thread_id: str) -> Workspace:
        """Return the workspace that knows the objects of the thread's latest load."""
        if self._reader and self._reader.space.thread_id == thread_id:
            return self._reader
        space = self.database.spaces[thread_id]
        known: Workspace | None = space.derived.get(("put", self.serde))
        if known is None:
            known = space.derived["put", self.serde] = Workspace(space, self.serde)
        return known

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        # What is decoded is cached for each serializer, so an allowlist keeps its serializer.
        key = frozenset(extra_allowlist)
        if key not in self._serdes:
            self._serdes[key] = super().with_allowlist(extra_allowlist).serde
        view = copy.copy(self)
        view.serde = self._serdes[key]
        return view.reading(self._reader.space.thread_id) if self._reader else view

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Versions sort as those of the stock savers do, and differ between branches."""
        if isinstance(current, int | float):
            return current + 1
        number = int(current.partition(".")[0]) if current else 0
        return f"{number + 1:032}.{os.urandom(4).hex()}"

    # Reading

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = Place.of(config)
        return self._decode(place, self._read(place))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = Place.of(config)
        at_hand, saved = await self._at_hand(place)
        if not at_hand:
            return await self.database.offload(partial(self.get_tuple, config))
        return self._decode(place, saved)

    async def aget_metadata(self, config: RunnableConfig) -> CheckpointMetadata | None:
        """Return a checkpoint's metadata without reading its values."""

        def work(transaction: Transaction) -> CheckpointMetadata | None:
            found = rows.find(transaction, self.database.spaces, Place.of(config))
            return found.record.metadata(self.serde) if found else None

        return await self.database.alookup(work)

    async def with_latest(self, thread_id: str, use: Callable[[Saved], T]) -> T | None:
        """Apply `use` to the latest checkpoint as stored. If it is not cached, on a thread."""
        place = Place(thread_id)

        def read() -> T | None:
            saved = self._read(place)
            return use(saved) if saved else None

        at_hand, saved = await self._at_hand(place, decoding=False)
        if not at_hand:
            return await self.database.offload(read)
        return use(saved) if saved else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        listing = self._listing(config, filter, before, limit)
        while not listing.done:
            yield from self._next_page(listing)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = self._listing(config, filter, before, limit)
        while not listing.done:
            for row in await self.database.offload(partial(self._next_page, listing)):
                yield row

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        place = Place.of(config)
        saved = self._read(place)
        found = {
            channel: saved.record.delta_history(self.workspace(place.thread_id), channel)
            for channel in channels
            if saved and channel in saved.record.deltas
        }
        # Without LangGraph's counters nothing marks a DeltaChannel, so the ancestors must tell.
        others = [channel for channel in channels if channel not in found]
        return {**found, **super().get_delta_channel_history(config=config, channels=others)}

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        read = partial(self.get_delta_channel_history, config=config, channels=channels)
        return await self.database.offload(read)

    def _read(self, place: Place) -> Saved | None:
        return self.database.read(lambda t: rows.read(t, self.database.spaces, place))

    def _decode(self, asked: Place, saved: Saved | None) -> CheckpointTuple | None:
        latest = not asked.checkpoint_id
        return saved.to_tuple(self._workspace_for_load(asked), latest=latest) if saved else None

    async def _at_hand(self, place: Place, *, decoding: bool = True) -> tuple[bool, Saved | None]:
        """Return whether `place` can be read and decoded without keeping the event loop, and it."""

        def work(transaction: Transaction) -> tuple[bool, Saved | None]:
            found = rows.find(transaction, self.database.spaces, place)
            if found and found.is_in_memory and (not decoding or self._decodes_quickly(place)):
                return True, found.load()
            return found is None, None

        inline = await self.database.atry_inline(work)
        return inline[0] if inline else (False, None)

    def _decodes_quickly(self, place: Place) -> bool:
        workspace = self._reader
        if workspace is None:
            return self.database.spaces[place.thread_id].is_small
        return workspace.is_warm

    def _workspace_for_load(self, place: Place) -> Workspace:
        """A load at the root begins a run, which has no use for the objects of the last one."""
        if not place.ns and not self._reader:
            self.database.spaces[place.thread_id].derived.pop(("put", self.serde), None)
        return self.workspace(place.thread_id)

    def _listing(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> rows.Listing:
        def wanted(record: CheckpointRecord) -> bool:
            if record.is_placeholder:
                return False
            metadata = record.metadata(self.serde) if filter else {}
            return all(metadata.get(key) == value for key, value in (filter or {}).items())

        at = config["configurable"] if config else {}
        return rows.Listing(
            thread_id=str(at["thread_id"]) if "thread_id" in at else None,
            ns=at.get("checkpoint_ns"),
            checkpoint_id=at.get("checkpoint_id") or None,
            before=before["configurable"].get("checkpoint_id") if before else None,
            wanted=wanted,
            remaining=limit,
        )

    def _next_page(self, listing: rows.Listing) -> builtins.list[CheckpointTuple]:
        spaces = self.database.spaces
        return [
            saved.to_tuple(
                self._reader or Workspace(spaces[saved.record.place.thread_id], self.serde)
            )
            for saved in self.database.read(lambda t: listing.next_page(t, spaces))
        ]

    # Writing

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        encoder = Encoder(self.workspace(Place.of(config).thread_id))
        draft = Draft.encode(encoder, config, checkpoint, metadata, new_versions)
        self._store_checkpoint(draft)
        return draft.parent.at(checkpoint["id"]).config()

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        # Before the first `await`, where the graph's next step may begin to edit the values.
        encoder = Encoder(self.workspace(Place.of(config).thread_id))
        draft = Draft.encode(encoder, config, checkpoint, metadata, new_versions)
        await self._astore_checkpoint(draft)
        return draft.parent.at(checkpoint["id"]).config()

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._store_writes(config, self._batch(config, writes, task_id, task_path))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self._astore_writes(config, self._batch(config, writes, task_id, task_path))

    def _batch(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> WriteBatch:
        encoder = Encoder(self.workspace(Place.of(config).thread_id))
        return WriteBatch.encode(encoder, writes, task_id, path)

    def _store_checkpoint(self, draft: Draft) -> None:
        self.database.write(partial(self._insert_checkpoint, draft))

    async def _astore_checkpoint(self, draft: Draft) -> None:
        await self.database.awrite(partial(self._insert_checkpoint, draft))

    def _store_writes(self, config: RunnableConfig, batch: WriteBatch) -> None:
        self.database.write(partial(self._insert_writes, config, batch))

    async def _astore_writes(self, config: RunnableConfig, batch: WriteBatch) -> None:
        await self.database.awrite(partial(self._insert_writes, config, batch))

    def _insert_checkpoint(self, draft: Draft, transaction: Transaction) -> None:
        spaces, place = self.database.spaces, draft.parent
        thread = lock_thread(transaction, place.thread_id)
        parent = rows.read(transaction, spaces, place) if place.checkpoint_id else None
        siblings = partial(rows.children, transaction, spaces, place)
        record = draft.complete(Encoder(self.workspace(place.thread_id)), parent, siblings)
        space, row = spaces[place.thread_id], rows.checkpoint_row(record)
        space.note_current(place.ns, row.record.nodes)
        insert_rows(transaction, thread, space, [row])

    def _insert_writes(
        self, config: RunnableConfig, batch: WriteBatch, transaction: Transaction
    ) -> None:
        place = Place.of(config)
        thread = lock_thread(transaction, place.thread_id)
        row = rows.writes_row(place, run_id_of(config), batch)
        insert_rows(transaction, thread, self.database.spaces[place.thread_id], [row])

    # Deleting and copying

    def delete_thread(self, thread_id: str) -> None:
        self.prune([thread_id], strategy="delete")

    async def adelete_thread(self, thread_id: str) -> None:
        await self.aprune([thread_id], strategy="delete")

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete all checkpoints, or all but each namespace's latest and compaction's snapshots."""
        self.database.write(self._for_threads(lambda _: thread_ids, self._pruning(strategy)))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self.database.awrite(self._for_threads(lambda _: thread_ids, self._pruning(strategy)))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete what these runs stored. It looks through every thread to find them."""
        self.database.write(self._deleting_runs(run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self.database.awrite(self._deleting_runs(run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.database.write(partial(_copy, str(source_thread_id), str(target_thread_id)))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self.database.awrite(partial(_copy, str(source_thread_id), str(target_thread_id)))

    def _pruning(self, strategy: str) -> Step:
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}")
        if strategy == "delete":
            return self._delete_checkpoints
        return partial(rows.keep_latest, serde=self.serde)

    def _delete_checkpoints(self, transaction: Transaction, thread: ThreadKey) -> None:
        served = sa.select(threads.c.thread_key).where(threads.c.thread_key == thread.key)
        if thread.holder or transaction.execute(served).first():
            rows.delete_all(transaction, thread)
        else:
            erase_thread(self.database, transaction, thread)

    def _deleting_runs(self, run_ids: Sequence[str]) -> Work[None]:
        ids = [str(run_id) for run_id in run_ids]
        return self._for_threads(
            lambda transaction: rows.threads_of_runs(transaction, ids),
            lambda transaction, thread: rows.delete_runs(transaction, thread, ids),
        )

    def _for_threads(self, which: Callable[[Transaction], Sequence[str]], step: Step) -> Work[None]:
        def work(transaction: Transaction) -> None:
            for thread_id in sorted(map(str, which(transaction))):  # one order, so no deadlock
                if thread := lock_existing_thread(transaction, thread_id):
                    step(transaction, thread)
                    transaction.on_commit(partial(self.database.spaces.discard, thread_id))

        return work


def run_id_of(config: RunnableConfig) -> str | None:
    run_id = (config.get("metadata") or {}).get("run_id") or config["configurable"].get("run_id")
    return run_id if isinstance(run_id, str) else None


def _copy(source_id: str, target_id: str, transaction: Transaction) -> None:
    source = lock_existing_thread(transaction, source_id)
    if source and source_id != target_id:
        rows.copy_thread(transaction, source, lock_thread(transaction, target_id))
