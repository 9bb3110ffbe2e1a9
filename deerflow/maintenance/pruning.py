"""Deleting a thread's old checkpoints. Those that stay need none of them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import sqlalchemy as sa

from deerflow.checkpoint.records import CheckpointRecord, Place
from deerflow.checkpoint.snapshots import snapshots_of
from deerflow.maintenance.changes import Outcome, commit, load_idle, stored_bytes
from deerflow.maintenance.history import History
from deerflow.maintenance.merging import check_complete
from deerflow.persistence import tables
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.objects import collect_garbage


@dataclass(frozen=True, slots=True)
class Retention:
    """A checkpoint stays if it is one of the `last`, or was made since `since`."""

    last: int = 1
    since: datetime | None = None


async def prune_thread(
    database: Database, thread_id: str, keep: Retention, *, dry_run: bool
) -> Outcome:
    history = History(thread_id, database.serde)

    stamp, size = database.read(partial(load_idle, history))
    if not (doomed := _without_snapshots(history, _doomed([s.record for s in history], keep))):
        return Outcome(False, note="it has nothing to prune")
    for place in doomed:
        del history.saved[place]
    for saved in history:
        check_complete(saved)
    outcome = Outcome(True, len(doomed), size, note=f"{len(history.saved):,} kept")

    def write(transaction: Transaction, thread: ThreadKey) -> None:
        these = [{"in_ns": place.ns, "at": place.checkpoint_id} for place in doomed]
        for table in (tables.checkpoints, tables.writes):
            statement = sa.delete(table).filter_by(
                thread_key=thread.key, ns=sa.bindparam("in_ns"), checkpoint_id=sa.bindparam("at")
            )
            transaction.execute(statement, these)
        collect_garbage(transaction, thread)
        history.check_stored(transaction, thread)
        outcome.bytes_after = stored_bytes(transaction, thread)

    await commit(database, thread_id, stamp, write, dry_run=dry_run)
    return outcome


def _doomed(records: list[CheckpointRecord], keep: Retention) -> list[Place]:
    """Count in the root graph. A subgraph keeps what the root's kept states show or resume."""
    by_ns: dict[str, list[CheckpointRecord]] = {}
    for record in records:
        by_ns.setdefault(record.place.ns, []).append(record)
    root = [record for record in by_ns.get("", []) if not record.is_placeholder]
    recent = [r for r in root if keep.since and _time(r) >= keep.since]
    kept = [*root[-keep.last :], *recent]
    if not kept or (cutoff := min(map(_id, kept))) == _id(root[0]):
        return []
    doomed = []
    for ns, group in by_ns.items():
        old = [record for record in group if _id(record) < cutoff and _caller(record) < cutoff]
        if not ns:
            doomed += old
        elif ":" not in ns:
            doomed += old[:-1]  # a subgraph with a memory of its own goes on from its last
        elif len(old) == len(group):
            doomed += old
    return [record.place for record in doomed]


def _without_snapshots(history: History, doomed: list[Place]) -> list[Place]:
    root = {_id(saved.record): saved.record for saved in history if not saved.record.place.ns}
    gone = set(doomed)
    kept = (record for record in root.values() if record.place not in gone)
    snapshots = snapshots_of(kept, root.get, history.serde)
    return [place for place in doomed if place.ns or place.checkpoint_id not in snapshots]


def _id(record: CheckpointRecord) -> str:
    return record.place.checkpoint_id or ""


def _caller(record: CheckpointRecord) -> str:
    return str((record.step_metadata.get("parents") or {}).get("", ""))


def _time(record: CheckpointRecord) -> datetime:
    return datetime.fromisoformat(record.fields["ts"]).astimezone(UTC)
