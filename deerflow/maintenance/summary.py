"""Keeping what search shows of a thread true."""

import copy

from langgraph.checkpoint.serde.types import ERROR

from deerflow.errors import DeerflowError, GraphUnavailableError, describe
from deerflow.langgraph_private import has_scheduled_node
from deerflow.maintenance.history import History, HistorySaver
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import Summary, by_key
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.templates import make_template
from deerflow.runtime.checkpoint_mode import checkpoint_metadata_uses_delta
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.fallback import raw_snapshot
from deerflow.runtime.checkpoint_state.replaying import gate_for
from deerflow.runtime.checkpoint_state.summary import interrupts_of, status_of


async def describe_latest(history: History, graph: Graph | None) -> Summary:
    """Without a graph, a state that has unmerged writes is shown with no values at all."""
    saved = history.latest()
    if saved is None or saved.record.is_placeholder:
        return Summary("idle", None, {}, uses_delta=False)
    record = saved.record
    if graph is None:
        stored = saved.to_tuple(history.workspace)
        state = raw_snapshot(stored._replace(metadata={}), "")
        status, channels = status_of(state), stored.checkpoint["channel_values"]
        if any(write.channel == ERROR for write in saved.writes()):
            status = "error"
        elif has_scheduled_node(channels):
            status = "interrupted"
    else:
        graph = copy.copy(graph)
        graph.checkpointer = gate_for(
            graph, HistorySaver(history), "delta"
        ).showing_open_interrupts()
        try:
            state = await graph.aget_state(thread_config(history.thread_id))
        except DeerflowError:
            raise
        except Exception as error:  # from the graph's own reducers, which may raise anything
            raise GraphUnavailableError(
                f"The graph cannot read thread {history.thread_id}: {describe(error)}"
            ) from error
        status = status_of(state)
    values = by_key(state.values)
    templates = {key: make_template(history.encoder, value, key) for key, value in values.items()}
    return Summary(
        status,
        {} if graph is None and record.deltas else templates,
        interrupts_of(state),
        checkpoint_metadata_uses_delta(record.metadata(history.serde)),
        record.place.checkpoint_id,
    )


def record_summary(
    transaction: Transaction, thread: ThreadKey, history: History, summary: Summary
) -> None:
    """Change the summary of a state that has stayed the same, and so neither time nor status."""
    if row := thread_rows.get(transaction, thread.thread_id):
        changes = thread_rows.summary_changes(transaction, thread, history.space, summary)
        kept = {name: changes[name] for name in ("summary", "uses_delta")}
        thread_rows.update(transaction, row, kept, touch=False)
