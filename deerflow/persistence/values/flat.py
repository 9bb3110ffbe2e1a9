"""Long lists and dicts of small items, such as a table's rows, which are stored as their bytes.

A node for each item would take seconds to make, and a running graph's values are encoded on the
event loop. The bytes are cut by their content, so an edit still stores little.
"""

from collections.abc import Hashable, Sized
from itertools import islice
from typing import Any

import ormsgpack

from deerflow.persistence.values import classes
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.ropes import WHOLE_BYTES, leaf_node
from deerflow.persistence.values.workspace import Workspace

_MIN_ITEMS = 4096
#: Only the first items are looked at, so that a value keeps its form as it grows.
_SAMPLE = 64
_SMALL_BYTES = 512
_ONLY_PLAIN = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
)


def may_be_flat(value: Any) -> bool:
    """A conversation never is, even in dicts: a transcript reads only some of its messages."""
    if type(value) not in (list, dict) or len(value) < _MIN_ITEMS:
        return False
    sample = [*islice(value.items() if type(value) is dict else value, _SAMPLE)]
    if isinstance(sample[0], dict) and "content" in sample[0]:
        return False
    try:
        return len(ormsgpack.packb(sample, option=_ONLY_PLAIN)) <= _SAMPLE * _SMALL_BYTES
    except ormsgpack.MsgpackEncodeError:
        return False


def flat_node(workspace: Workspace, value: Sized, name: Hashable) -> Node | None:
    """Return None if its later items are large, or the serializer refuses one of them.

    Also if it would be one chunk, since an event would then have a copy of it.
    """
    try:
        kind, data = classes.serialize(workspace.serde, value)
    except classes.UNSERIALIZABLE:
        return None
    fits = WHOLE_BYTES < len(data) <= len(value) * _SMALL_BYTES
    return leaf_node(workspace.space, kind, data, name) if fits else None
