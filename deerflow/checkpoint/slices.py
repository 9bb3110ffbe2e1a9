"""A part of a checkpoint's list, read with no graph and at a cost that follows the part."""

from dataclasses import dataclass
from typing import Any

from deerflow.checkpoint import rows
from deerflow.checkpoint.records import NULL_TASK_ID, Place
from deerflow.checkpoint.saver import SqlSaver
from deerflow.errors import DamagedDataError
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.slices import load_slice


@dataclass(frozen=True, slots=True)
class Slice:
    checkpoint_id: str
    start: int
    items: list[Any]


async def read_slice(saver: SqlSaver, place: Place, channel: str, part: slice) -> Slice | None:
    """Return None if there is no such checkpoint, or it takes the graph to tell the value."""

    def work(transaction: Transaction) -> Slice | None:
        found = rows.find(transaction, saver.database.spaces, place)
        if found is None or _needs_reducer(found, channel, is_latest=not place.checkpoint_id):
            return None
        record, checkpoint_id = found.record, found.record.place.checkpoint_id or ""
        if channel not in record.values:
            return None if channel in record.versions else Slice(checkpoint_id, 0, [])
        try:
            read = load_slice(transaction, found.thread, found.space, record.values[channel], part)
        except DamagedDataError:
            found.load()  # which fails too, and names the checkpoint
            raise
        return read and Slice(checkpoint_id, read[0], [build(ref, saver.serde) for ref in read[1]])

    return await saver.database.aread(work)


def _needs_reducer(found: rows.Found, channel: str, *, is_latest: bool) -> bool:
    """A state includes a `Command`'s update, and the latest also its finished tasks' output."""
    return channel in found.record.deltas or any(
        name == channel
        for batch in found.batches()
        if is_latest or batch.task_id == NULL_TASK_ID
        for name, _ in batch.writes
    )
