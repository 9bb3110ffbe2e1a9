"""Bringing in a thread of a stock saver."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, cast

import sqlalchemy as sa
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointTuple

from deerflow.checkpoint.drafts import Draft
from deerflow.checkpoint.records import Place, Saved, WriteBatch
from deerflow.errors import ConflictError, NotFoundError
from deerflow.langgraph_private import COUNTERS_KEY, DELTA_MODE
from deerflow.maintenance.changes import Outcome, Stamp, commit, stamp_of, stored_bytes
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.maintenance.history import History, Inventory, differs
from deerflow.maintenance.merging import count_only_unmerged, fits, merge
from deerflow.maintenance.replay import check_replay, inherit
from deerflow.maintenance.stock import StockThread, WriteRow, same_contents
from deerflow.maintenance.summary import describe_latest
from deerflow.persistence import tables
from deerflow.persistence.database import Database
from deerflow.persistence.journal import insert_rows
from deerflow.persistence.thread_keys import ThreadKey, find_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import NewThread, Summary, ThreadRecord
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.nodes import Kind, Node, Ref
from deerflow.persistence.values.objects import collect_garbage
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.checkpoint_mode import checkpoint_metadata_uses_delta
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.ids import check_id
from deerflow.runtime.threads import Thread, ThreadService


async def import_thread(
    source: ReadOnlyDatabase,
    database: Database,
    service: ThreadService,
    thread_id: str,
    *,
    graph_id: str | None,
    dry_run: bool,
    keys: Sequence[bytes] = (),
    default_graph_id: str | None = None,
) -> Outcome:
    """Bring in a thread, or what the source has added to it since it was last brought in.

    `keys` are tried on what the source's saver has encrypted.
    """
    stamp, present = database.read(lambda t: inventory_of(t, database, thread_id))
    here = await service.threads.get(thread_id)
    own_graph = Thread(here).graph_name if here else None
    changes_graph = graph_id not in (None, own_graph)
    with source.snapshot() as transaction:
        stock = StockThread(transaction, thread_id, database.serde, keys)
        if not (offered := stock.inventory()):
            raise NotFoundError("Thread", thread_id)
        if not (is_ahead(offered, present, thread_id) or (changes_graph and offered == present)):
            return Outcome(False, note="it is here already")
        history, size = read_stock(stock, History(thread_id, database.serde)), stock.size()

    keeps_graph = own_graph and not changes_graph
    new = NewThread(thread_id) if keeps_graph else _new_thread(history, graph_id, default_graph_id)
    made_up = {"thread_id": thread_id, "metadata": new.metadata, "assistant_id": None}
    reader = await service.reader(Thread(cast(ThreadRecord, here if keeps_graph else made_up)))
    graph = reader.graph if reader.has_graph else None
    await materialize(history, graph)
    summary = await describe_latest(history, graph)
    notes = [notes_on(history, summary, graph)]
    if not (keeps_graph or new.graph_id):
        notes.append("it names no graph: import it again with --graph")
    outcome = Outcome(True, len(history.saved), size, note="; ".join(filter(None, notes)))

    def write(transaction: Transaction, thread: ThreadKey) -> None:
        replace_checkpoints(transaction, thread, history)
        _write_row(transaction, thread, history, new, summary)
        if stamp:
            collect_garbage(transaction, thread)
        history.check_stored(transaction, thread)
        outcome.bytes_after = stored_bytes(transaction, thread)

    await commit(database, thread_id, stamp, write, dry_run=dry_run)
    return outcome


def replace_checkpoints(transaction: Transaction, thread: ThreadKey, history: History) -> None:
    for table in (tables.checkpoints, tables.writes):
        transaction.execute(sa.delete(table).filter_by(thread_key=thread.key))
    insert_rows(transaction, thread, history.space, history.rows())


def inventory_of(
    transaction: Transaction, database: Database, thread_id: str
) -> tuple[Stamp, Inventory]:
    if (thread := find_thread(transaction, thread_id)) is None:
        return None, set()
    stamp = stamp_of(transaction, thread)
    return stamp, History(thread_id, database.serde).load(transaction, thread).inventory()


def is_ahead(offered: Inventory, present: Inventory, thread_id: str) -> bool:
    """Whether the source has more than we have. Raises if each has something of its own."""
    if offered <= present:
        return False
    if not present <= offered:
        raise ConflictError(
            f"Thread {thread_id} exists here with a different history. To take the source's, "
            "delete the one here first."
        )
    return True


def read_stock(stock: StockThread, history: History) -> History:
    """Read every checkpoint, and check that it reads from nodes as it does from the source."""
    for place, rows in history.paced(stock.outline().items()):
        original = stock.read(place)
        if original.metadata.get(COUNTERS_KEY):
            DELTA_MODE.require()
        saved = _encode(history, stock, original, rows)
        if not same_contents(stock.serde, saved, original) or (
            history.serde.dumps_typed(sorted(saved.record.metadata(history.serde).items()))
            != history.serde.dumps_typed(sorted(original.metadata.items()))
        ):
            raise differs(place)
        history.add(saved)
    _tie_writes(history)
    check_replay(history, stock)
    for saved in history:
        record = saved.record
        parent = history.saved.get(record.place.at(record.parent_id))
        if parent and parent.record.is_placeholder:
            record.parent_id = None
        if record.deltas.keys() - (record.step_metadata.get(COUNTERS_KEY) or {}).keys():
            count_only_unmerged(saved)
    return history


def _encode(
    history: History, stock: StockThread, original: CheckpointTuple, rows: list[WriteRow]
) -> Saved:
    def encode(value: Any, channel: str) -> Ref:
        return history.encoder.encode(stock.serde.opened(value), channel)

    place, metadata = Place.of(original.config), dict[str, Any](original.metadata)
    counters = {COUNTERS_KEY: metadata.pop(COUNTERS_KEY)} if COUNTERS_KEY in metadata else {}
    bare = cast(Checkpoint, {**original.checkpoint, "channel_values": {}})
    draft = Draft(place.at(None), bare, metadata, {}, {}, {})
    outline = draft.complete(history.encoder, None, list)
    record = replace(
        outline,
        place=place,
        parent_id=Place.of(original.parent_config).checkpoint_id
        if original.parent_config
        else None,
        values={k: encode(v, k) for k, v in original.checkpoint["channel_values"].items()},
        step_metadata=outline.step_metadata | counters,
    )
    batches = []
    writes = zip(rows, original.pending_writes or (), strict=True)
    for (task_id, path), group in groupby(
        writes, lambda pair: (pair[0].task_id, pair[0].task_path)
    ):
        # An error or an interrupt has a slot of its own, and must not shift the other writes.
        ordered = sorted(group, key=lambda pair: pair[0].channel in WRITES_IDX_MAP)
        refs = [(channel, encode(value, channel)) for _, (_, channel, value) in ordered]
        batches.append(WriteBatch(task_id, path, refs))
    return Saved(record, batches)


def _tie_writes(history: History) -> None:
    """Give each checkpoint the writes that the stock saver replays for it.

    The counters alone do not tell where: they end when a plain graph continues the thread.
    """
    replayed: set[tuple[str, str]] = set()
    for saved in history:
        record = saved.record
        snapshots = [
            name
            for name, ref in record.values.items()
            if isinstance(ref, Node) and ref.parts[0] == Kind.SNAPSHOT
        ]
        counted = record.step_metadata.get(COUNTERS_KEY) or ()
        replayed.update((record.place.ns, name) for name in [*snapshots, *counted])
    for saved in history:
        record = saved.record
        absent = [name for name in record.versions if name not in record.values]
        inherit(history, record, [name for name in absent if (record.place.ns, name) in replayed])


async def materialize(history: History, graph: Graph | None) -> None:
    if (latest := history.latest()) and _is_delta(history):
        history.mark(latest, delta=True)  # the gate goes by the latest, which may be a snapshot
        # A source may hold other graphs' threads, and what a wrong reducer merges would stay.
        if graph and fits(graph, latest.record):
            await merge(history, latest, graph)


def _is_delta(history: History) -> bool:
    return any(
        checkpoint_metadata_uses_delta(saved.record.metadata(history.serde))
        for saved in history
        if not saved.record.place.ns
    )


def _new_thread(history: History, graph_id: str | None, default: str | None) -> NewThread:
    latest = history.latest()
    named = latest.record.metadata(history.serde).get("graph_id") if latest else None
    if not (graph_id := graph_id or (named if isinstance(named, str) else default)):
        return NewThread(history.thread_id)
    assistant_id = default_assistant_id(graph_id)
    metadata = {"graph_id": graph_id, "assistant_id": assistant_id}
    return NewThread(history.thread_id, metadata, assistant_id, graph_id)


def _write_row(
    transaction: Transaction, thread: ThreadKey, history: History, new: NewThread, summary: Summary
) -> None:
    """The thread's times are those of its checkpoints, so that search keeps the threads' order."""
    times = [datetime.fromisoformat(saved.record.fields["ts"]).astimezone(UTC) for saved in history]
    changes = thread_rows.summary_changes(transaction, thread, history.space, summary)
    changes |= {"status": summary.status, "updated_at": max(times), "state_updated_at": max(times)}
    if (row := thread_rows.get(transaction, thread.thread_id)) is None:
        row = thread_rows.insert(transaction, thread, new)
        changes["created_at"] = min(times)
    elif new.graph_id:
        changes |= {"graph_id": new.graph_id, "assistant_id": new.assistant_id}
        changes["metadata"] = row["metadata"] | new.metadata
    thread_rows.update(transaction, row, changes, touch=False)


def notes_on(history: History, summary: Summary, graph: Graph | None) -> str:
    notes, latest = [], history.latest()
    if graph and latest and not fits(graph, latest.record):
        notes.append("its graph lacks keys or nodes that it has used: check --graph")
    if summary.uses_delta:
        notes.append("it is a delta thread: serve it in delta mode, or convert it")
    if not graph and latest and latest.record.deltas:
        notes.append("without its graph, search shows no values until it is converted or run")
    try:
        check_id(history.thread_id)
    except ValueError as error:
        notes.append(f"HTTP cannot reach it, since an id {error}")
    return "; ".join(notes)
