"""The checkpoints from before a compaction, which pruning spares.

A snapshot is not flagged. The marker that stands for its messages names it, so whatever copies
messages faithfully also carries the claim, and a snapshot is free once no marker is left.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from deerflow.checkpoint.records import CheckpointRecord
from deerflow.langgraph_private import unwrapped
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Kind, Node, Ref, bytes_of, pack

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
            for named in set(_named_by(node, serde)) - found:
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


def _named_by(node: Node, serde: SerializerProtocol) -> Iterator[str]:
    match node.parts:
        case [Kind.LEAF | Kind.MESSAGE, kind, *_]:
            # Another serializer may have encrypted it. Then only decoding tells.
            may_name = kind != "msgpack" or _KEY.encode() in bytes_of(node)
        case [Kind.DICT | Kind.PACKED, *_]:
            may_name = _KEY.encode() in pack(node.parts)[0]
        case _:
            may_name = False
    return _names_in(build(node, serde) if may_name else None)


def _names_in(value: Any) -> Iterator[str]:
    value = unwrapped(value)
    if isinstance(value, BaseMessage):
        value = value.additional_kwargs
    if isinstance(value, dict):
        if isinstance(named := value.get(_KEY), str) and named.isprintable():
            yield named
        value = [*value.values()]
    for part in value if isinstance(value, list) else ():
        yield from _names_in(part)
