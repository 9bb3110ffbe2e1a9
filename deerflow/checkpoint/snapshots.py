"""The checkpoints from before a compaction, which pruning spares.

A snapshot is not flagged. The marker that stands for its messages names it, so whatever copies
messages faithfully also carries the claim, and a snapshot is free once no marker is left.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.checkpoint.records import CheckpointRecord
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Kind, Node, Ref

_CHANNEL = "messages"
#: In a marker's `additional_kwargs["deerflow"]`, as `deerflow.turns.messages` writes it.
_KEY = "snapshot_checkpoint_id"


def snapshots_of(
    kept: Iterable[CheckpointRecord],
    read: Callable[[str], CheckpointRecord | None],
    serde: SerializerProtocol,
) -> set[str]:
    """Return the ids that `kept` name, and that those name in turn. `read` loads one by its id."""
    found: set[str] = set()
    seen: set[bytes] = set()
    waiting = list(kept)
    while waiting:
        for node in _unseen_nodes(waiting.pop(), seen):
            if (named := _named_by(node, serde)) and named not in found:
                found.add(named)
                waiting += filter(None, [read(named)])
    return found


def _unseen_nodes(record: CheckpointRecord, seen: set[bytes]) -> Iterator[Node]:
    refs: list[Ref] = [record.values.get(_CHANNEL)]
    if delta := record.deltas.get(_CHANNEL):
        refs += [*delta.seed, delta.writes]
    while refs:
        if isinstance(node := refs.pop(), Node) and node.address not in seen:
            seen.add(node.address)
            refs += node.children
            yield node


def _named_by(node: Node, serde: SerializerProtocol) -> str | None:
    marks: Any = None
    match node.parts:
        case [Kind.LEAF | Kind.MESSAGE, kind, data, *_]:
            # Another serializer may have encrypted it. Then only decoding tells.
            if kind != "msgpack" or _KEY.encode() in data:
                marks = getattr(build(node, serde), "additional_kwargs", {}).get("deerflow")
        case [Kind.DICT, _, _, items] if _KEY in items:  # a graph that keeps messages as dicts
            marks = build(node, serde)
    named = marks.get(_KEY) if isinstance(marks, dict) else None
    return named if isinstance(named, str) and named.isprintable() else None
