"""Putting whole values in the place of a checkpoint's unmerged writes."""

from contextlib import suppress
from dataclasses import replace

from langgraph.pregel import Pregel
from pydantic import BaseModel

from deerflow.checkpoint.records import CheckpointRecord, Saved, damaged
from deerflow.errors import DeerflowError, GraphUnavailableError, describe
from deerflow.langgraph_private import COUNTERS_KEY, DeltaSnapshot, replay_channels
from deerflow.maintenance.history import History, HistorySaver, differs
from deerflow.persistence.values.classes import serialize
from deerflow.persistence.values.decoding import decode
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.gate import unmerged_channels


def graph_of(root: Graph, record: CheckpointRecord) -> Graph | None:
    """Return the graph that has written a checkpoint, or None if a node hides it."""
    if not (ns := record.place.ns):
        return root
    names = [part.partition(":")[0] for part in ns.split("|")]
    if any(name.isdigit() for name in names):
        return None  # a node's second subgraph, where LangGraph knows only of its first
    found = root.get_subgraphs(namespace="|".join(names), recurse=True)
    # A node that calls one subgraph in the open may call another, with other reducers, in secret.
    return next((g for _, g in found if isinstance(g, Pregel) and fits(g, record)), None)


def fits(graph: Graph, record: CheckpointRecord) -> bool:
    """Whether `graph` has every key and node that a checkpoint has used."""
    return record.versions.keys() <= graph.channels.keys()


def check_complete(saved: Saved) -> None:
    """Raise if a channel that was written has neither a value nor the writes to rebuild one."""
    record = saved.record
    outline = {"channel_versions": record.versions, "channel_values": record.values | record.deltas}
    if lost := unmerged_channels(outline, record.step_metadata):  # type: ignore[arg-type]
        raise damaged(record.place, f"nothing is stored for channel {', '.join(lost)}")


async def merge(history: History, saved: Saved, graph: Graph) -> None:
    """Give `saved` the values that `graph` reads from it. Other channels stay as they are."""
    record, saver = saved.record, HistorySaver(history)
    place = record.place
    if not record.deltas:
        return
    bare = Saved(replace(record, values={})).to_tuple(history.workspace)
    try:
        values = await replay_channels(graph.channels, [*record.deltas], bare, saver)
    except DeerflowError:
        raise
    except Exception as error:  # from the graph's own reducers, which may raise anything
        raise GraphUnavailableError(
            f"Checkpoint {place.checkpoint_id} of thread {place.thread_id} cannot be rebuilt, "
            f"since the graph's reducer raised {describe(error)}"
        ) from error
    refs = {name: history.encoder.encode(DeltaSnapshot(v), name) for name, v in values.items()}
    for name, ref in refs.items():
        stored = decode(history.workspace, ref, (place.ns, name)).value
        if not _same(history, stored, values[name]):
            raise differs(place)
    deltas = {name: delta for name, delta in record.deltas.items() if name not in refs}
    saved.record = replace(record, values=record.values | refs, deltas=deltas)
    count_only_unmerged(saved)


def count_only_unmerged(saved: Saved) -> None:
    """LangGraph's counters tell every reader that a checkpoint needs replay."""
    record = saved.record
    metadata = dict(record.step_metadata)
    counters = metadata.pop(COUNTERS_KEY, None) or {}
    if record.deltas:
        metadata[COUNTERS_KEY] = {name: counters.get(name, [0, 1]) for name in record.deltas}
    saved.record = replace(record, step_metadata=metadata)


def _same(history: History, stored: object, value: object) -> bool:
    """Equal bytes also do: a tuple loads as a list, and a NaN or an array equals nothing."""
    with suppress(ValueError):  # an array refuses to be true or false
        if _fields(stored) == _fields(value):
            return True
    return serialize(history.serde, stored) == serialize(history.serde, value)


def _fields(value: object) -> object:
    """A message's own equality overlooks its id."""
    if not isinstance(value, list):
        return value
    return [(vars(x), x.model_extra) if isinstance(x, BaseModel) else x for x in value]
