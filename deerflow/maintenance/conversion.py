"""Moving a thread between the checkpoint modes."""

import asyncio
from functools import partial

from deerflow.checkpoint import SqlSaver, rows
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import GraphUnavailableError, ImpossibleRequestError
from deerflow.langgraph_private import DELTA_MODE
from deerflow.maintenance.changes import Outcome, commit, load_idle, stored_bytes
from deerflow.maintenance.history import History
from deerflow.maintenance.merging import check_complete, count_only_unmerged, graph_of, merge
from deerflow.maintenance.summary import describe_latest, record_summary
from deerflow.persistence.journal import insert_rows
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.nodes import Kind, Node
from deerflow.persistence.values.objects import collect_garbage
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.checkpoint_state.channels import Graph, has_delta_channel
from deerflow.runtime.threads import ThreadService


async def convert_thread(
    service: ThreadService, thread_id: str, to: CheckpointMode, *, dry_run: bool = False
) -> Outcome:
    """Make a thread one of mode `to`, whatever the mode of `service`. No state changes."""
    DELTA_MODE.require()
    if not isinstance(service.checkpointer, SqlSaver):
        raise ImpossibleRequestError(
            "Only threads in the server's own database can be converted, and this project has a "
            "checkpointer of its own"
        )
    database = service.checkpointer.database
    history = History(thread_id, database.serde)

    stamp, size = await database.aread(partial(load_idle, history))
    known = await service.get(thread_id)
    reader = await service.reader(known)
    before = {saved.record.place: saved.record for saved in history}
    # On a loop of its own, since replaying a long history would stall the server's.
    rewrite = _to_full if to == "full" else _to_delta
    try:
        note = await asyncio.to_thread(asyncio.run, rewrite(history, reader))
    except GraphUnavailableError:
        await service.require_graph(known)
        raise
    changed = [saved.record for saved in history if saved.record != before[saved.record.place]]
    outcome = Outcome(bool(changed), len(changed), size, size, note)
    if not changed:
        outcome.note = note or f"it is a {to} thread already"
        return outcome
    graph = reader.graph if reader.has_graph else None
    summary = await asyncio.to_thread(asyncio.run, describe_latest(history, graph))

    def write(transaction: Transaction, thread: ThreadKey) -> None:
        insert_rows(transaction, thread, history.space, [*map(rows.checkpoint_row, changed)])
        record_summary(transaction, thread, history, summary)
        collect_garbage(transaction, thread)
        history.check_stored(transaction, thread)
        outcome.bytes_after = stored_bytes(transaction, thread)

    await commit(database, thread_id, stamp, write, dry_run=dry_run)
    return outcome


async def _to_full(history: History, reader: CheckpointStateAccessor) -> str:
    note = ""
    for saved in history:
        check_complete(saved)
        place = saved.record.place
        if saved.record.deltas and (graph := graph_of(_graph(history, reader), saved.record)):
            await merge(history, saved, graph)
        if saved.record.deltas and not place.ns:
            raise GraphUnavailableError(
                f"Checkpoint {place.checkpoint_id} of thread {place.thread_id} cannot be rebuilt, "
                f"since the graph has no channel {', '.join(saved.record.deltas)}"
            )
        if saved.record.deltas:
            note = "a subgraph that a node hides stays delta, and reads in both modes"
        else:
            count_only_unmerged(saved)
        history.mark(saved, delta=False)
    return note


async def _to_delta(history: History, reader: CheckpointStateAccessor) -> str:
    """A whole value is a valid snapshot, and shares its items already. So only the mark changes."""
    if not history.saved:
        return "it has no checkpoints"
    graph = _graph(history, reader)
    has_snapshots = any(
        isinstance(ref, Node) and ref.parts[0] == Kind.SNAPSHOT
        for saved in history
        if graph_of(graph, saved.record)
        for ref in saved.record.values.values()
    )
    if not (has_snapshots or has_delta_channel(graph)):
        return "its graph has no DeltaChannel, so it is the same in both modes"
    for saved in history:
        history.mark(saved, delta=True)
    return ""


def _graph(history: History, reader: CheckpointStateAccessor) -> Graph:
    if not reader.has_graph:
        raise GraphUnavailableError(
            f"Converting thread {history.thread_id} takes its graph. {reader.problem}"
        )
    return reader.graph
