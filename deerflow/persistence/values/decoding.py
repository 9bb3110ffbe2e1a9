"""From nodes back to a graph's value."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite, Send

from deerflow.errors import DamagedDataError
from deerflow.langgraph_private import DeltaSnapshot, ignores_content
from deerflow.persistence.values import copies, tracking
from deerflow.persistence.values.classes import UNSERIALIZABLE, is_stock
from deerflow.persistence.values.flat import may_be_flat
from deerflow.persistence.values.nodes import (
    CACHED_BYTES,
    Kind,
    Node,
    Ref,
    bytes_of,
    items_of,
    pairs_of,
    text_of,
)
from deerflow.persistence.values.packing import MSGPACK, packed
from deerflow.persistence.values.tracking import (
    MAY_HAVE_CHANGED,
    NEVER_CHANGES,
    Placement,
    Tracked,
    TrackedList,
)
from deerflow.persistence.values.workspace import SHORT_LIST, Workspace


def build(ref: Ref, serde: SerializerProtocol) -> Any:
    """Return the value of `ref`, in objects that nobody else has."""
    if not isinstance(ref, Node):
        return ref
    decoded = ref.decoded
    if decoded is not None and decoded[0] is serde:
        return copies.clone(decoded[1])
    kind, *fields = ref.parts
    match kind:
        case Kind.TEXT | Kind.LONG_TEXT:
            return text_of(ref)
        case Kind.LEAF:
            return _deserialize(ref, serde, fields[0], bytes_of(ref))
        case Kind.MESSAGE:
            return _message(ref, serde)
        case Kind.PACKED if fields[0] is None:
            return _filled(fields[1], serde)
        case Kind.PACKED | Kind.DUMPS:
            return _deserialize(ref, serde, MSGPACK, packed(ref))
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


def decode(workspace: Workspace, ref: Ref, slot: tuple[Hashable, Hashable]) -> Any:
    """Like `build`, for a value that will come back to be encoded or rendered.

    `slot` says where the value lives: a namespace, and the name that it is encoded under.
    """
    if not isinstance(ref, Node):
        return ref
    match ref.parts[0]:
        case Kind.LIST if ref.parts[1] > SHORT_LIST:
            return _decode_list(workspace, ref, slot)
        case Kind.LIST:
            return [_decode_item(workspace, item, remember=True).item for item in items_of(ref)]
        case Kind.DICT:
            return {
                key: decode(workspace, item, (slot[0], (slot[1], key)))
                for key, item in pairs_of(ref)
            }
        case Kind.SNAPSHOT:
            return DeltaSnapshot(decode(workspace, ref.parts[1], slot))
        case Kind.LEAF:
            item = build(ref, workspace.serde)
            if may_be_flat(item):  # it is serialized anew, so watching it would be in vain
                return item
            return _watched(workspace, ref, item, remember=True).item
        case Kind.TEXT:
            workspace.space.note_version(slot[1], ref)
        case Kind.LONG_TEXT:
            node, text = workspace.long_texts.get(slot[1], (None, ""))
            size = 0
            if node is not ref:
                _, text = workspace.long_texts[slot[1]] = ref, text_of(ref)
                size = len(text)
            workspace.remember(Tracked(text, NEVER_CHANGES, ref), size)
            return text
    return _decode_item(workspace, ref, remember=True).item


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
        return Tracked(ref, NEVER_CHANGES, ref)
    return _watched(workspace, ref, build(ref, workspace.serde), remember=remember)


def _watched(workspace: Workspace, ref: Node, item: Any, *, remember: bool) -> Tracked:
    found: set[Placement] | None = set() if ref.may_be_outdated and workspace.exposed else None
    watch = tracking.watch(item, found)
    if found is not None:
        ref.may_be_outdated = not _stores_the_same(item, found, ref, workspace.serde)
    tracked = Tracked(item, MAY_HAVE_CHANGED if found and ref.may_be_outdated else watch, ref)
    if remember:
        workspace.remember(tracked, len(item) if type(item) in (str, bytes) else 0)
    return tracked


def _stores_the_same(
    item: Any, classes: set[Placement], node: Node, serde: SerializerProtocol
) -> bool:
    """A project's class may have gained a field, whose default must be stored at the next write."""
    if all(is_stock(kind) for _, kind in classes):
        return True
    try:
        return serde.dumps_typed(item)[1] == packed(node)
    except UNSERIALIZABLE:
        return False


def _filled(outline: Any, serde: SerializerProtocol) -> Any:
    if type(outline) is list:
        return [_filled(part, serde) for part in outline]
    if type(outline) is dict:
        return {key: _filled(part, serde) for key, part in outline.items()}
    return build(outline, serde)


def _deserialize(node: Node, serde: SerializerProtocol, kind: str, data: bytes) -> Any:
    value = serde.loads_typed((kind, data))
    if len(data) <= CACHED_BYTES:
        _cache(node, serde, value)
    return value


def _message(node: Node, serde: SerializerProtocol) -> Any:
    """Where no validator would notice, a message is built empty, and shares its node's text."""
    _, kind, shell, inner = node.parts
    content = build(inner, serde)
    if kind == MSGPACK and not ignores_content(shell, content):
        with suppress(TypeError):  # format 0001 may have pickled a part of the content
            return _deserialize(node, serde, MSGPACK, packed(node))
    message = serde.loads_typed((kind, shell))
    # A message whose class is not allowed comes back as a dict.
    (message if isinstance(message, dict) else message.__dict__)["content"] = content
    if content is inner.parts[-1]:
        _cache(node, serde, message)
    return message


def _cache(node: Node, serde: SerializerProtocol, value: Any) -> None:
    with suppress(copies.UncopyableError, RecursionError):
        node.decoded = serde, copies.freeze(value)
