"""A thread's messages, read in parts, and followed back through its compactions."""

import zlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, SystemMessage, convert_to_messages

from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.records import Place
from deerflow.checkpoint.slices import Slice, read_slice
from deerflow.errors import NOT_A_MESSAGE, ConflictError, NotFoundError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.gate import read_metadata
from deerflow.runtime.threads import Thread, ThreadService
from deerflow.turns.messages import is_compaction_marker, is_prompt, marks_of

CHANNEL = "messages"

_FEW = 16


class Position(NamedTuple):
    """The end of a part of a list: that of a snapshot or, without one, of the latest state."""

    snapshot_id: str | None = None
    end: int | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    #: The item as the graph keeps it, which may be a dict.
    item: Any
    message: BaseMessage
    index: int
    snapshot_id: str | None = None
    #: For a compaction marker, whether what it stands for cannot be read.
    is_dead_end: bool = False

    @property
    def id(self) -> str:
        """Only `add_messages` gives every message an id."""
        if self.message.id:
            return self.message.id
        return f"{self.index}-{zlib.crc32(self.message.text.encode(errors='replace')):08x}"


def as_message(item: Any) -> BaseMessage:
    """What is no message counts as a system message, which no transcript shows."""
    try:
        return item if isinstance(item, BaseMessage) else convert_to_messages([item])[0]
    except NOT_A_MESSAGE:
        return SystemMessage("")


def items_in(values: Any) -> list[Any]:
    items = values.get(CHANNEL) if isinstance(values, Mapping) else None
    return list(items) if isinstance(items, list | tuple) else []


class MessageReader:
    """Reads for one request. Where the saver alone cannot tell, it reads a whole state."""

    def __init__(self, threads: ThreadService, thread: Thread) -> None:
        self.threads = threads
        self.thread = thread
        #: The id of the checkpoint that was the latest when it was first asked for.
        self.latest_id: str | None = None
        self._accessor: CheckpointStateAccessor | None = None
        self._whole: dict[str | None, Slice] = {}
        self._is_gated = False

    @property
    def has_degraded(self) -> bool:
        return self._accessor is not None and self._accessor.has_degraded

    async def accessor(self) -> CheckpointStateAccessor:
        self._accessor = self._accessor or await self.threads.reader(self.thread)
        return self._accessor

    async def part(self, checkpoint_id: str | None, part: slice = slice(None)) -> Slice:
        """Return a part of the messages at a checkpoint, by default the latest."""
        if checkpoint_id not in self._whole:
            try:
                found = await self._read(checkpoint_id, part)
            except NotFoundError:
                raise ConflictError(
                    f"Thread {self.thread.thread_id} has changed while it was read. Try again."
                ) from None
            if checkpoint_id is None:
                self.latest_id = found.checkpoint_id or None
            if checkpoint_id not in self._whole:
                return found
        whole = self._whole[checkpoint_id]
        return Slice(whole.checkpoint_id, part.indices(len(whole.items))[0], whole.items[part])

    async def has(self, checkpoint_id: str) -> bool:
        config = thread_config(self.thread.thread_id, checkpoint_id)
        return await read_metadata(self.threads.checkpointer, config) is not None

    async def backward(
        self, start: Position | None = None, size: int = _FEW
    ) -> AsyncIterator[list[Entry]]:
        """Yield the whole conversation, newest first, in batches of at most `size`."""
        snapshot_id, end = start or Position()
        while end != 0:
            wanted = slice(-size, None) if end is None else slice(max(end - size, 0), end)
            found = await self.part(snapshot_id, wanted)
            batch, end = list[Entry](), found.start
            for index, item in reversed(list(enumerate(found.items, found.start))):
                message = as_message(item)
                earlier = await self.behind(message, found.checkpoint_id)
                is_dead_end = not earlier and is_compaction_marker(message)
                batch.append(Entry(item, message, index, snapshot_id, is_dead_end))
                if earlier:
                    snapshot_id, end = earlier
                    break
            yield batch

    async def behind(self, message: BaseMessage, checkpoint_id: str) -> Position | None:
        """Return what a compaction marker stands for. A snapshot is older than its marker."""
        if not is_compaction_marker(message):
            return None
        snapshot_id, cut = map(marks_of(message).get, ("snapshot_checkpoint_id", "cut"))
        if not (isinstance(snapshot_id, str) and type(cut) is int and 0 <= cut < 2**31):
            return None
        is_older = snapshot_id.isprintable() and "" < snapshot_id < checkpoint_id
        return Position(snapshot_id, cut) if is_older and await self.has(snapshot_id) else None

    async def last_prompt(self, checkpoint_id: str | None = None) -> Entry | None:
        async for batch in self.backward(Position(checkpoint_id)):
            if entry := next((entry for entry in batch if is_prompt(entry.message)), None):
                return entry
        return None

    async def first_prompt(self) -> BaseMessage | None:
        # The lists to look through, each from an index. A snapshot comes before its marker's.
        waiting: list[tuple[str | None, int]] = [(None, 0)]
        while waiting:
            checkpoint_id, start = waiting.pop()
            found = await self.part(checkpoint_id, slice(start, start + (_FEW if start else 1)))
            for start, message in enumerate(map(as_message, found.items), found.start + 1):
                if is_prompt(message):
                    return message
                if earlier := await self.behind(message, found.checkpoint_id):
                    waiting += (checkpoint_id, start), (earlier.snapshot_id, 0)
                    break
            else:
                waiting += [(checkpoint_id, start)] if found.items else []
        return None

    async def _read(self, checkpoint_id: str | None, part: slice) -> Slice:
        thread_id, saver, mode = self.thread.thread_id, self.threads.checkpointer, self.threads.mode
        if isinstance(saver, SqlSaver):
            if not self._is_gated:
                gate = CheckpointStateAccessor.without_graph(saver, mode=mode, problem="")
                if await gate.agate(thread_config(thread_id)) is None:
                    return Slice("", 0, [])
                self._is_gated = True
            place = Place(thread_id, "", checkpoint_id or self.latest_id)
            if found := await read_slice(saver, place, CHANNEL, part):
                return found
        config = thread_config(thread_id, checkpoint_id or self.latest_id)
        state = await (await self.accessor()).aget(config)
        at = state.config["configurable"].get("checkpoint_id") or ""
        whole = self._whole[checkpoint_id] = Slice(at, 0, items_in(state.values))
        return whole
