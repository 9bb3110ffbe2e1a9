"""Cutting what is long into chunks, at places that depend only on the content around them.

An edit then changes the chunk that it falls in, and the few nodes above that. Where the cuts fall
is no part of the format: other places would only share less with what is stored already.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from zlib import crc32

import ormsgpack

from deerflow.persistence.values.nodes import Kind, Node, Ref, pack, prefix_length, segments
from deerflow.persistence.values.space import Space

#: Text and bytes up to this length are left in one piece, which compresses better.
WHOLE_BYTES = 16 * 1024
_MIN_CHUNK, _MAX_CHUNK = 2 * 1024, 12 * 1024
#: A place is judged by the 16 bytes after it or, where those repeat, by about this many.
_WIDE = 512
_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)
#: The bytes in a group of references or scalars.
_MIN_GROUP, _MEAN_GROUP, _MAX_GROUP = 256, 1024, 6 * 1024
#: Items that take no more than this are not grouped.
_FLAT_BYTES = 4 * 1024
#: How images and PDFs begin in base64. They are replaced and never edited, and chunks would only
#: be a second copy of them in memory.
_MEDIA = re.compile(
    r"(data:[\w/]+;base64,)?(iVBORw0KGgo|/9j/|R0lGOD|JVBERi0)|data:image/\w+;base64,"
)


def text_node(space: Space, text: str, name: Hashable) -> Node:
    """Return the node of a string that has no lone surrogate."""
    is_whole = len(text) <= WHOLE_BYTES // 4 or (_MEDIA.match(text) and "\n" not in text)
    if not is_whole and len(data := text.encode()) > WHOLE_BYTES:
        return space.make([Kind.LONG_TEXT, _rope_of_bytes(space, data, name)])
    return space.make([Kind.TEXT, text], name)


def leaf_node(space: Space, kind: str, data: bytes, name: Hashable) -> Node:
    if len(data) > WHOLE_BYTES:
        return space.make([Kind.LEAF, kind, _rope_of_bytes(space, data, name)])
    return space.make([Kind.LEAF, kind, data], name)


def sequence(
    space: Space,
    kind: int,
    refs: list[Ref],
    name: Hashable = None,
    earlier: Node | None = None,
    shared: int = 0,
) -> Node:
    """Return the LIST or DICT of `refs`, whose first `shared` items are those of `earlier`."""
    width = 2 if kind == Kind.DICT else 1
    if len(refs) <= 8 * width:
        return space.make([kind, len(refs) // width, None, refs], name and (name, 0))
    ready = {s.parts[1]: s for s in segments(earlier) if s.parts[1] <= shared} if shared else {}
    ends = [len(refs) // width]
    while ends[-1] and ends[-1] not in ready:
        ends.append(prefix_length(ends[-1]))
    start = ends.pop()
    for end in reversed(ends):
        items = refs[start * width : end * width]
        parts = [kind, end, ready.get(start), items]
        if end - start > 64 and len(pack(items)[0]) > _FLAT_BYTES:
            chunks = [items[a:b] for a, b in pairwise(_groups(items, width))]
            parts[3] = _rope(space, chunks, name) if len(chunks) > 1 else items
        ready[end], start = space.make(parts, name and (name, start)), end
    return ready[start]


def _rope_of_bytes(space: Space, data: bytes, name: Hashable) -> Node:
    return _rope(space, [data[start:end] for start, end in pairwise(_cuts(data))], name)


def _rope(space: Space, chunks: Sequence[bytes | list[Ref]], name: Hashable) -> Node:
    level = [space.make([Kind.CHUNK, chunk]) for chunk in chunks[:-1]]
    # When what grows at its end is cut again, the new last chunk begins and ends like no other.
    level.append(space.make([Kind.CHUNK, chunks[-1]], (name, "last")))
    lengths = [*map(len, chunks)]
    while len(level) > 1:
        groups = [slice(*ends) for ends in pairwise(_groups(level, 1))]
        level = [space.make([Kind.ROPE, lengths[group], level[group]]) for group in groups]
        lengths = [sum(lengths[group]) for group in groups]
    return level[0]


def _cuts(data: bytes) -> Iterator[int]:
    """Yield where each chunk begins, and then the end. A chunk ends at its least hash."""
    import numpy as np  # it takes 60 ms and 15 MB, and most threads have no long text

    words = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    first, second = map(np.uint64, _MULTIPLIERS)
    at = 0
    while len(data) - at > _MAX_CHUNK + _WIDE + 16:
        yield at
        near = words[at + _MIN_CHUNK : at + _MAX_CHUNK + _WIDE + 8].copy()
        hashes = near[:-8] * first
        hashes += near[8:] * second
        narrow = hashes[:-_WIDE]
        best = int(narrow.argmin())
        if np.count_nonzero(narrow == narrow[best]) > 1:
            sums = np.cumsum(hashes ^ (hashes >> np.uint64(29)))
            best = int((sums[_WIDE:] - sums[:-_WIDE]).argmin())
        at += _MIN_CHUNK + best
    yield at
    yield len(data)


def _groups(refs: Sequence[Ref], width: int) -> Iterator[int]:
    """Like `_cuts`, for items of `width` references each. The first of them, a key, decides."""
    packed = [ref.address if isinstance(ref, Node) else ormsgpack.packb(ref) for ref in refs]
    size = rolling = 0
    yield 0
    for index in range(0, len(packed) - width, width):
        key = packed[index]
        weight = len(key) + 16 * (width - 1)
        size += weight
        # Items may repeat, so the hash covers the last few dozen bytes.
        rolling = ((rolling << weight // 2 + 1) + crc32(key)) & 0xFFFFFFFF
        if size >= _MIN_GROUP and (rolling * _MEAN_GROUP >> 32 < weight or size >= _MAX_GROUP):
            size = 0
            yield index + width
    yield len(packed)
