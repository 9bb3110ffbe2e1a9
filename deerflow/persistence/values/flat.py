"""Long lists of small items, such as the rows of a table, which are stored as their bytes.

A node for each item would take forty times as long to make, and a running graph's values are
encoded on the event loop. The bytes are cut by their content, so an edit still stores little.
"""

from collections.abc import Hashable
from typing import Any

import ormsgpack

from deerflow.persistence.values import classes
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.ropes import leaf_node
from deerflow.persistence.values.workspace import Workspace

_MIN_ITEMS = 4096
#: Only the first items decide, so that a list keeps its form as it grows.
_SAMPLE = 64
_SMALL_BYTES = 512
_ONLY_PLAIN = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
)


def is_flat(items: list[Any]) -> bool:
    """A conversation never is, even in dicts: a transcript reads only some of its messages."""
    if len(items) < _MIN_ITEMS or (isinstance(items[0], dict) and "content" in items[0]):
        return False
    try:
        return len(ormsgpack.packb(items[:_SAMPLE], option=_ONLY_PLAIN)) <= _SAMPLE * _SMALL_BYTES
    except ormsgpack.MsgpackEncodeError:
        return False


def flat_node(workspace: Workspace, items: list[Any], name: Hashable) -> Node | None:
    """Return None if the serializer refuses the whole, whose items may yet be stored."""
    try:
        kind, data = classes.serialize(workspace.serde, items)
    except classes.UNSERIALIZABLE:
        return None
    return leaf_node(workspace.space, kind, data, name)
