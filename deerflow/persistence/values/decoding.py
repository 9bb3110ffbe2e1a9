"""From nodes back to a graph's value."""

from collections.abc import Hashable
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite, Send

from deerflow.errors import DamagedDataError
from deerflow.langgraph_private import DeltaSnapshot
from deerflow.persistence.values import tracking
from deerflow.persistence.values.nodes import Kind, Node, Ref, items_of
from deerflow.persistence.values.space import DELTA_BYTES
from deerflow.persistence.values.tracking import Tracked, TrackedList, UntrackableError
from deerflow.persistence.values.workspace import SHORT_LIST, Workspace


def build(ref: Ref, serde: SerializerProtocol) -> Any:
    """Return the value of `ref`, in objects that nobody else has."""
    if not isinstance(ref, Node):
        return ref
    kind, *fields = ref.parts
    match kind:
        case Kind.TEXT:
            return fields[0]
        case Kind.LEAF | Kind.MESSAGE:
            return _deserialize(ref, serde)
        case Kind.LIST:
            return [build(item, serde) for item in items_of(ref)]
        case Kind.DICT:
            return {key: build(item, serde) for key, item in pairs_of(ref)}
        case Kind.SNAPSHOT:
            return DeltaSnapshot(build(fields[0], serde))
        case Kind.OVERWRITE:
            return Overwrite(build(fields[0], serde))
        case Kind.SEND:
            return Send(fields[0], build(fields[1], serde))
    raise DamagedDataError(f"an object is of the unknown kind {kind}")


def decode(workspace: Workspace, ref: Ref, slot: tuple[Hashable, ...]) -> Any:
    """Like `build`, for a value that will come back to be encoded or rendered.

    `slot` says where the value lives, and ends with its channel or key.
    """
    if not isinstance(ref, Node):
        return ref
    match ref.parts[0]:
        case Kind.LIST if ref.parts[1] > SHORT_LIST:
            return _decode_list(workspace, ref, slot)
        case Kind.LIST:
            return [_decode_item(workspace, item, remember=True).item for item in items_of(ref)]
        case Kind.DICT:
            return {key: decode(workspace, item, (*slot, key)) for key, item in pairs_of(ref)}
        case Kind.SNAPSHOT:
            return DeltaSnapshot(decode(workspace, ref.parts[1], slot))
        case Kind.TEXT if len(ref.parts[1]) >= DELTA_BYTES:
            workspace.space.note_version(slot[-1], ref)
    return _decode_item(workspace, ref, remember=True).item


def pairs_of(node: Node) -> list[tuple[Any, Ref]]:
    items = items_of(node)
    return list(zip(items[::2], items[1::2], strict=True))


def _decode_list(workspace: Workspace, node: Node, slot: Hashable) -> list[Any]:
    mirror = workspace.take_mirror(slot)
    refs = mirror.refs if mirror and mirror.node is node else items_of(node)
    keep = 0
    if mirror is not None:
        shared = len(refs) if mirror.node is node else tracking.identical_prefix(refs, mirror.refs)
        keep = workspace.unchanged(mirror, shared)
    if mirror is None or not keep == len(refs) == len(mirror.refs):
        tail = [_decode_item(workspace, ref, remember=False) for ref in refs[keep:]]
        tracked = TrackedList.join(node, mirror, keep, tail)
        # Going back through history leaves the longer mirror, which serves every row.
        workspace.mirrors[slot] = tracked if tail or mirror is None else mirror
    else:
        tracked = workspace.mirrors[slot] = mirror
    workspace.remember_list(tracked)
    return tracked.items.copy()


def _decode_item(workspace: Workspace, ref: Ref, *, remember: bool) -> Tracked:
    if not isinstance(ref, Node):
        return Tracked(ref, None, None, ref)
    item = build(ref, workspace.serde)
    decoded = ref.decoded
    if decoded is not None and decoded[0] is workspace.serde:
        shadow = tracking.view(decoded[1])
    else:
        shadow = tracking.shadow_of(item)
    tracked = Tracked(item, tracking.view(item), shadow, ref)
    if remember:
        workspace.remember(tracked)
    return tracked


def _deserialize(node: Node, serde: SerializerProtocol) -> Any:
    decoded = node.decoded
    if decoded is not None and decoded[0] is serde:
        return tracking.clone(decoded[1])
    value = serde.loads_typed((node.parts[1], node.parts[2]))
    if node.parts[0] == Kind.MESSAGE:
        # A message whose class cannot be imported comes back as a dict.
        fields = value if isinstance(value, dict) else value.__dict__
        fields["content"] = build(node.parts[3], serde)
    try:
        node.decoded = serde, tracking.freeze(value)
    except UntrackableError:
        node.decoded = None
    return value
