"""A new thread from an earlier answer."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import cast

from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple, copy_checkpoint

from deerflow.errors import ConflictError
from deerflow.langgraph_private import COUNTERS_KEY, DeltaSnapshot, replay_channels
from deerflow.persistence.columns import now
from deerflow.persistence.failures import copy_failures
from deerflow.persistence.thread_keys import ThreadKey, find_thread
from deerflow.persistence.thread_meta.base import PINNED_KEY, NewThread
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.gate import unmerged_channels
from deerflow.runtime.checkpoint_state.savers import saver_for
from deerflow.runtime.threads import Thread
from deerflow.turns.ancestry import newest_first, start_of_turn
from deerflow.turns.hooks import lack_of_answer
from deerflow.turns.reading import Entry, MessageReader, Position, as_message
from deerflow.turns.titles import TITLE_KEY

#: How many checkpoints are searched for an answer that is not on the current branch.
_SEARCHED = 400
#: These name places outside the state, which two threads must not share.
_NOT_INHERITED = ("sandbox", "thread_data")


@dataclass(frozen=True, slots=True)
class Branch:
    thread_id: str
    parent_checkpoint_id: str


async def branch(
    reader: MessageReader,
    message_id: str,
    others: Collection[str],
    title: str | None,
    claim: Callable[[NewThread], Awaitable[None]] | None = None,
) -> Branch:
    """`others` are further messages of the answer. `claim` may change the new row, or refuse."""
    threads, source = reader.threads, reader.thread
    if source.record["metadata"].get("deerflow_sidecar"):
        raise ConflictError(f"Thread {source.thread_id} is a sidecar, and cannot be branched")
    checkpoint_id = await _end_of_answer(reader, {message_id, *others})
    if checkpoint_id is None:
        raise ConflictError(
            f"Message {message_id} ends no finished turn of thread {source.thread_id}, "
            "or that turn's checkpoint has been pruned"
        )
    new = _new_thread(source, checkpoint_id, message_id, title)
    if claim:
        await claim(new)
    await _copy_turn(reader, checkpoint_id, new.thread_id)
    await threads.refresh(Thread((await threads.threads.create(new))[0]))
    return Branch(new.thread_id, checkpoint_id)


async def _end_of_answer(reader: MessageReader, ids: set[str]) -> str | None:
    is_current = await _has_all(reader, None, ids)
    continued: set[str | None] = set()
    count = 0
    async for link in newest_first(reader.threads.checkpointer, reader.thread.thread_id):
        if (count := count + 1) > _SEARCHED and not is_current:
            break
        is_candidate = link.source != "input" and link.checkpoint_id not in continued
        continued.add(link.parent_id if link.source == "loop" else None)
        if is_candidate and await _ends_with(reader, link.checkpoint_id, ids):
            return link.checkpoint_id
    return None


async def _ends_with(reader: MessageReader, checkpoint_id: str, ids: set[str]) -> bool:
    found = await reader.part(checkpoint_id, slice(-1, None))
    last = [Entry(item, as_message(item), found.start) for item in found.items]
    if not last or last[0].id not in ids or lack_of_answer(last[0].message):
        return False
    config = thread_config(reader.thread.thread_id, checkpoint_id)
    state = await (await reader.accessor()).aget(config)
    return not state.next and await _has_all(reader, checkpoint_id, ids)


async def _has_all(reader: MessageReader, checkpoint_id: str | None, ids: set[str]) -> bool:
    async for batch in reader.backward(Position(checkpoint_id), 200):
        if not (ids := ids - {entry.id for entry in batch}):
            return True
    return False


def _new_thread(
    source: Thread, checkpoint_id: str, message_id: str, title: str | None
) -> NewThread:
    record = source.record
    metadata = {key: value for key, value in record["metadata"].items() if key != PINNED_KEY}
    metadata |= {TITLE_KEY: title} if title else {}
    metadata |= {
        "deerflow_branch": True,
        "branch_parent_thread_id": source.thread_id,
        "branch_parent_checkpoint_id": checkpoint_id,
        "branch_parent_message_id": message_id,
        "branch_created_at": now().isoformat(),
    }
    return source.offspring(metadata)


async def _copy_turn(reader: MessageReader, checkpoint_id: str, target: str) -> None:
    """Copy the turn's two ends, and the snapshots behind them. Markers name those by their ids."""
    prompt = await reader.last_prompt(checkpoint_id)
    start = (await start_of_turn(reader, prompt, checkpoint_id)).before_id if prompt else None
    parents: dict[str, str | None] = {}
    for end in filter(None, (start, checkpoint_id)):
        async for batch in reader.backward(Position(end), 200):
            parents |= {entry.snapshot_id or end: None for entry in batch}
        parents[end] = None
    parents[checkpoint_id] = start

    def copy_their_failures(transaction: Transaction, thread: ThreadKey) -> None:
        if source := find_thread(transaction, reader.thread.thread_id):
            copy_failures(transaction, source, thread)

    async with reader.threads.runs().hold(target) as journal:
        saver = saver_for(reader.threads.checkpointer, journal)
        for each in sorted(parents):
            saved = await _whole(reader, each)
            versions = saved.checkpoint["channel_versions"]
            metadata = _metadata(saved, target)
            await saver.aput(
                thread_config(target, parents[each]), saved.checkpoint, metadata, versions
            )
        journal.at_close(copy_their_failures)


async def _whole(reader: MessageReader, checkpoint_id: str) -> CheckpointTuple:
    """Return a checkpoint that needs none of its ancestors."""
    saver, thread_id = reader.threads.checkpointer, reader.thread.thread_id
    if not (saved := await saver.aget_tuple(thread_config(thread_id, checkpoint_id))):
        raise ConflictError(f"Thread {thread_id} has just been pruned. Try again.")
    checkpoint = copy_checkpoint(saved.checkpoint)
    if unmerged := unmerged_channels(checkpoint, saved.metadata):
        channels = (await reader.accessor()).graph.channels
        values = await replay_channels(channels, unmerged, saved, saver)
        checkpoint["channel_values"] |= {k: DeltaSnapshot(v) for k, v in values.items()}
    for name in _NOT_INHERITED:
        checkpoint["channel_values"].pop(name, None)
        checkpoint["channel_versions"].pop(name, None)
    return saved._replace(checkpoint=checkpoint)


def _metadata(saved: CheckpointTuple, thread_id: str) -> CheckpointMetadata:
    kept = {k: v for k, v in saved.metadata.items() if k not in (COUNTERS_KEY, "run_id")}
    own = {"thread_id": thread_id} if "thread_id" in kept else {}
    return cast(CheckpointMetadata, kept | own | {"source": "branch"})
