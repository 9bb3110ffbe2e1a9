"""How a stock saver rebuilds a `DeltaChannel`: from the writes of a checkpoint's ancestors."""

from collections.abc import Iterable

from deerflow.checkpoint.records import CheckpointRecord, Delta, damaged
from deerflow.maintenance.history import History, differs
from deerflow.maintenance.stock import StockThread
from deerflow.persistence.values.nodes import Kind, Node, Ref, items_of
from deerflow.persistence.values.ropes import sequence


def inherited(history: History, record: CheckpointRecord, channel: str) -> Delta | None:
    """Return what a stock saver would replay, or None if an ancestor is missing."""
    seed: list[Ref] = []
    earlier: Node | None = None
    added: list[Ref] = []
    visited = {record.place}
    while record.parent_id and not seed and earlier is None:
        parent = history.saved.get(record.place.at(record.parent_id))
        if parent is None:
            return None
        record = parent.record
        if record.place in visited:
            raise damaged(record.place, "it is its own ancestor")
        visited.add(record.place)
        writes = [write for write in parent.writes() if write.channel == channel]
        added[:0] = [item for write in writes for item in (write.task_id, write.ref)]
        if channel in record.values:
            seed = [record.values[channel]]
        elif channel in record.deltas:
            seed, earlier = record.deltas[channel]
    items = items_of(earlier) if earlier else []
    writes_node = sequence(
        history.space, Kind.LIST, items + added, earlier=earlier, shared=len(items)
    )
    return Delta(seed, writes_node)


def inherit(history: History, record: CheckpointRecord, channels: Iterable[str]) -> None:
    for channel in channels:
        if (delta := inherited(history, record, channel)) is None:
            cause = f"channel {channel} builds on an earlier checkpoint that has been deleted"
            raise damaged(record.place, cause)
        record.deltas[channel] = delta


def replays(history: History, record: CheckpointRecord) -> bool:
    """Whether a stock saver would find the record's own seeds and writes among its ancestors."""
    return all(
        (found := inherited(history, record, name)) is not None
        and found.seed == own.seed
        and items_of(found.writes)[1::2] == items_of(own.writes)[1::2]
        for name, own in record.deltas.items()
    )


def check_replay(history: History, stock: StockThread) -> None:
    """Compare the deltas with what the stock saver replays. One vouches for those it extends."""
    records = [saved.record for saved in history]
    extended = {(r.place.at(r.parent_id), channel) for r in records for channel in r.deltas}
    packed = stock.serde.packed
    for record in records:
        channels = [name for name in record.deltas if (record.place, name) not in extended]
        if not channels:
            continue
        found = stock.saver.get_delta_channel_history(
            config=record.place.config(), channels=channels
        )
        for name in channels:
            seed, writes = record.deltas[name]
            ours = [[*map(packed, seed)], [*map(packed, items_of(writes)[1::2])]]
            theirs = [
                [found[name]["seed"]] if "seed" in found[name] else [],
                [value for _, _, value in found[name]["writes"]],
            ]
            if not stock.keeps_order:  # it replays parallel writes in another order than the run's
                ours[1].sort(key=stock.serde.dumps_typed)
                theirs[1].sort(key=stock.serde.dumps_typed)
            if not stock.serde.same(ours, theirs):
                raise differs(record.place)
