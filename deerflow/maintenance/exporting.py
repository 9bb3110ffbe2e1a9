"""Writing a thread into a stock saver's database."""

import uuid
from dataclasses import replace
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP

from deerflow.checkpoint.records import CheckpointRecord, Saved, WriteBatch
from deerflow.errors import ConflictError, DamagedDataError
from deerflow.langgraph_private import PLACEHOLDER_STEP
from deerflow.maintenance.changes import Outcome, require_idle, stored_bytes
from deerflow.maintenance.history import History, Inventory, differs
from deerflow.maintenance.merging import check_complete, graph_of, merge
from deerflow.maintenance.replay import check_replay, inherit, replays
from deerflow.maintenance.stock import StockTarget, StockThread, checkpoint_of, same_contents
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import require_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.nodes import items_of
from deerflow.runtime.threads import ThreadService

_FIRST_VERSION = f"{0:032}.0"


async def export_thread(
    database: Database, service: ThreadService, target: StockTarget, thread_id: str
) -> Outcome:
    """Write a thread, in place of any earlier state of it that the target has."""
    history = History(thread_id, database.serde)

    def read(transaction: Transaction) -> int:
        thread = require_thread(transaction, thread_id)
        require_idle(transaction, thread)
        history.load(transaction, thread)
        return stored_bytes(transaction, thread)

    size = database.read(read)
    known = history.inventory()
    history.saved = {at: s for at, s in history.saved.items() if not s.record.is_placeholder}
    if not history.saved:
        return Outcome(False, note="it has no checkpoints")
    anchors = await _fit_deltas(history, service)

    with target.transaction() as transaction:
        stock = StockThread(transaction, thread_id, database.serde)
        if not stock.is_sqlite:
            _separate_versions(history)
        present = stock.inventory()
        if present == known and _is_stored(history, stock):
            return Outcome(False, note="it is there already")
        _require_no_loss(thread_id, present - known)
        stock.saver.delete_thread(thread_id)
        for saved in history:
            _put(history, stock, saved)
        _check(history, stock)
        note = f"{anchors:,} of them only hold writes that no graph at hand could merge"
        return Outcome(True, len(history.saved), size, stock.size(), note if anchors else "")


async def _fit_deltas(history: History, service: ThreadService) -> int:
    """Give each checkpoint its whole values, or else ancestors that replay to them.

    Returns how many needed an anchor for that. Ours need no ancestors, which may since have been
    pruned, or been written to by a late resume.
    """
    for saved in history:
        check_complete(saved)
    unmerged = [saved for saved in history if saved.record.deltas]
    if not unmerged:
        return 0
    astray = {saved.record.place for saved in unmerged if not replays(history, saved.record)}
    reader = await service.reader(await service.get(history.thread_id))
    anchors = 0
    for saved in history.paced(unmerged):
        if reader.has_graph and (graph := graph_of(reader.graph, saved.record)):
            await merge(history, saved, graph)
        if saved.record.deltas and saved.record.place in astray:
            anchor = _anchor(saved.record)
            history.add(anchor)
            saved.record.parent_id = anchor.record.place.checkpoint_id
            anchors += 1
    for saved in history:
        inherit(history, saved.record, [*saved.record.deltas])
    return anchors


def _anchor(record: CheckpointRecord) -> Saved:
    """Return a parent that holds just what `record` replays, like LangGraph's own placeholder."""
    seeds = {name: delta.seed[0] for name, delta in record.deltas.items() if delta.seed}
    writes = [
        (name, ref) for name, delta in record.deltas.items() for ref in items_of(delta.writes)[1::2]
    ]
    just_before = str(uuid.UUID(int=uuid.UUID(record.place.checkpoint_id).int - 1))
    fields = {"channel_versions": dict.fromkeys(seeds, _FIRST_VERSION), "versions_seen": {}}
    anchor = replace(
        record,
        place=record.place.at(just_before),
        parent_id=None,
        fields=record.fields | fields | {"updated_channels": None},
        values=seeds,
        deltas={},
        step_metadata={"source": "loop", "step": PLACEHOLDER_STEP, "parents": {}},
    )
    return Saved(anchor, [WriteBatch(just_before, "", writes)])


def _separate_versions(history: History) -> None:
    """`PostgresSaver` keeps one value for a channel's version, so each content needs its own."""
    contents: dict[tuple[str, str, Any], list[Any]] = {}
    for saved in history:
        record = saved.record
        renamed = {}
        for name, version in record.versions.items():
            content = [record.values[name]] if name in record.values else []
            known = contents.setdefault((record.place.ns, name, version), [])
            if content not in known:
                known.append(content)
            if number := known.index(content):
                renamed[name, version] = f"{version}{number}"

        def rename(versions: Any, renamed: dict[tuple[str, Any], str] = renamed) -> dict[str, Any]:
            return {name: renamed.get((name, v), v) for name, v in versions.items()}

        if renamed:
            seen = {node: rename(v) for node, v in record.fields["versions_seen"].items()}
            record.fields |= {"channel_versions": rename(record.versions), "versions_seen": seen}


def _require_no_loss(thread_id: str, unknown: Inventory) -> None:
    if unknown:
        raise ConflictError(
            f"The target has checkpoint {min(str(entry[1]) for entry in unknown)} of thread "
            f"{thread_id} with something that this database lacks. Delete the thread there, or "
            "export to a new database."
        )


def _put(history: History, stock: StockThread, saved: Saved) -> None:
    record = saved.record
    checkpoint, metadata = checkpoint_of(stock.serde, record), record.metadata(history.serde)
    parent = history.saved.get(record.place.at(record.parent_id))
    before = parent.record.versions if parent else {}
    new_versions = {k: v for k, v in record.versions.items() if before.get(k) != v}
    stock.saver.put(record.place.at(record.parent_id).config(), checkpoint, metadata, new_versions)
    # A call replaces an earlier error or interrupt only if it brings nothing else.
    for task_id, path, writes, _ in saved.batches:
        packed = [(channel, stock.serde.packed(ref)) for channel, ref in writes]
        special = [[write] for write in packed if write[0] in WRITES_IDX_MAP]
        for call in [packed, *(special if len(packed) > 1 else ())]:
            stock.saver.put_writes(record.place.config(), call, task_id, path)


def _check(history: History, stock: StockThread) -> None:
    for saved in history:
        if not same_contents(stock.serde, saved, stock.read(saved.record.place)):
            raise differs(saved.record.place)
    check_replay(history, stock)


def _is_stored(history: History, stock: StockThread) -> bool:
    try:
        _check(history, stock)
    except DamagedDataError:
        return False
    return True
