"""A thread's checkpoints without their values, and how one differs from its parent."""

import asyncio
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sqlalchemy as sa
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import StateSnapshot

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver, rows
from deerflow.checkpoint.records import Place
from deerflow.errors import NotFoundError
from deerflow.maintenance.inspection import Document, changes_between
from deerflow.persistence.tables import checkpoints
from deerflow.persistence.thread_keys import find_thread
from deerflow.persistence.thread_meta.base import by_key
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.nodes import Kind, Node, Ref
from deerflow.persistence.values.reader import ObjectReader
from deerflow.persistence.values.space import SpaceCache
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config

MAX_CHANGES = 200
#: For the last one's parent, and for a placeholder.
_SPARE_ROWS = 2


@dataclass(frozen=True, slots=True)
class Step:
    checkpoint_id: str
    parent_id: str | None
    created_at: str | None
    step: int | None
    source: str | None
    #: The nodes whose writes made it.
    nodes: list[str]


async def steps_of(
    reader: CheckpointStateAccessor, thread_id: str, limit: int, before: str | None
) -> list[Step]:
    """Return checkpoints of the root graph, newest first."""
    config, saver = thread_config(thread_id), reader.checkpointer
    if not isinstance(saver, SqlSaver):  # another checkpointer gives only whole states
        return [_step_of(s) for s in await reader.ahistory(config, limit=limit, before=before)]
    await reader.agate(config)
    return await saver.database.aread(lambda t: _read_steps(t, thread_id, limit, before))


async def difference(
    reader: CheckpointStateAccessor, thread_id: str, checkpoint_id: str
) -> tuple[list[Document], bool]:
    """Return the changes from a checkpoint's parent, and whether there are more than these."""
    new = await reader.aget(thread_config(thread_id, checkpoint_id))
    old: Any = {}
    if new.parent_config:
        with suppress(NotFoundError):  # it has been pruned
            old = (await reader.aget(new.parent_config)).values
    texts = [jsonio.dumps(await reader.arender(thread_id, v)) for v in (old, new.values)]

    def compare() -> list[Document]:
        before, after = (by_key(values) for values in map(jsonio.loads, texts))
        return list(islice(changes_between(before, after, []), MAX_CHANGES + 1))

    changes = await asyncio.to_thread(compare)
    return changes[:MAX_CHANGES], len(changes) > MAX_CHANGES


def _step_of(state: StateSnapshot) -> Step:
    metadata: Mapping[str, Any] = state.metadata or {}
    parent_id = Place.of(state.parent_config).checkpoint_id if state.parent_config else None
    own_id = state.config["configurable"]["checkpoint_id"]
    return Step(
        own_id, parent_id, state.created_at, metadata.get("step"), metadata.get("source"), []
    )


def _read_steps(
    transaction: Transaction, thread_id: str, limit: int, before: str | None
) -> list[Step]:
    if (thread := find_thread(transaction, thread_id)) is None:
        return []
    spaces, c = SpaceCache(sys.maxsize), checkpoints.c
    query = (
        sa.select(c.checkpoint_id)
        .where(c.thread_key == thread.key, c.ns == "")
        .where(c.checkpoint_id < before if before else sa.true())
        .order_by(c.checkpoint_id.desc())
        .limit(limit + _SPARE_ROWS)
    )
    places = [Place(thread_id, "", each) for each in transaction.execute(query).scalars()]
    page = [found for place in places if (found := rows.find(transaction, spaces, place))]
    known = {found.record.place.checkpoint_id: found for found in page}
    steps = []
    for found in islice((each for each in page if not each.record.is_placeholder), limit):
        record, parent = found.record, None
        if parent_id := record.parent_id:
            place = record.place.at(parent_id)
            parent = known.get(parent_id) or rows.find(transaction, spaces, place)
        metadata = record.step_metadata
        steps.append(
            Step(
                str(record.place.checkpoint_id),
                parent_id if parent else None,
                record.fields.get("ts"),
                metadata.get("step"),
                metadata.get("source"),
                _nodes_run(parent, found) if parent and metadata.get("source") == "loop" else [],
            )
        )
    return steps


def _nodes_run(parent: rows.Found, child: rows.Found) -> list[str]:
    """A node has run if it has seen newer versions since the parent, or was sent to there."""
    before, after = (found.record.fields.get("versions_seen") or {} for found in (parent, child))
    pulled = [name for name, seen in after.items() if seen and seen != before.get(name)]
    names = [*pulled, *_sent_to(parent, [parent.record.values.get(TASKS)])]
    return [name for name in dict.fromkeys(names) if name != "__interrupt__"]


def _sent_to(found: rows.Found, refs: Iterable[Ref]) -> Iterable[str]:
    """Read no deeper than each `Send`, whose input may be the whole state."""
    nodes = [ref for ref in refs if isinstance(ref, Node)]
    ObjectReader(found.transaction, found.thread).fill(found.space, nodes)
    for node in nodes:
        if node.parts[0] == Kind.SEND:
            yield node.parts[1]
        elif node.parts[0] in (Kind.LIST, Kind.ROPE, Kind.CHUNK):
            yield from _sent_to(found, node.children)
