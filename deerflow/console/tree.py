"""A thread's checkpoints without their values: what ran before each, and what failed after it."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sqlalchemy as sa
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, TASKS
from langgraph.types import StateSnapshot

from deerflow.checkpoint import SqlSaver, rows
from deerflow.checkpoint.records import Place
from deerflow.langgraph_private import has_failed, is_cancellation, parse_task_path, send_index
from deerflow.persistence.tables import checkpoints
from deerflow.persistence.thread_keys import find_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Kind, Node, Ref
from deerflow.persistence.values.objects import load
from deerflow.persistence.values.reader import ObjectReader
from deerflow.persistence.values.space import SpaceCache
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config

#: For the last one's parent, and for a placeholder.
_SPARE_ROWS = 2
_CHILD = re.compile(r"([^:|]+)(?::([^|]+))?(?:\|\d+)?")


@dataclass(frozen=True, slots=True)
class Step:
    checkpoint_id: str
    parent_id: str | None
    created_at: str | None
    step: int | None
    source: str | None
    #: The nodes whose writes made it, once for each task.
    nodes: list[str]
    #: Each task that has failed from here, as the nodes down to the one that raised the error.
    failed: list[list[str]]
    #: For a subgraph's, the checkpoint that each graph around it was at, by namespace.
    parents: dict[str, str]


async def steps_of(
    reader: CheckpointStateAccessor, thread_id: str, ns: str, limit: int, before: str | None
) -> list[Step]:
    """Return checkpoints of one namespace, newest first."""
    config, saver = thread_config(thread_id, None, ns), reader.checkpointer
    if not isinstance(saver, SqlSaver):  # another checkpointer gives only whole states
        return [_step_of(s) for s in await reader.ahistory(config, limit=limit, before=before)]
    await reader.agate(config)
    return await saver.database.aread(
        lambda t: _read_steps(t, saver.serde, thread_id, ns, limit, before)
    )


def namespaces_of(
    transaction: Transaction, place: Place, tasks: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return the namespaces of the subgraphs that each task has run. `tasks` has their nodes."""
    found: dict[str, list[str]] = {task_id: [] for task_id in tasks}
    if not (tasks and (thread := find_thread(transaction, place.thread_id))):
        return found
    c, prefix = checkpoints.c, place.ns and f"{place.ns}|"
    query = sa.select(c.ns).distinct().order_by(c.ns)
    query = query.where(
        c.thread_key == thread.key, c.ns > "", c.checkpoint_id > place.checkpoint_id
    )
    for ns in transaction.execute(query).scalars():
        # A task's second subgraph has a number. One that keeps its own history has no task's id.
        if ns.startswith(prefix) and (match := _CHILD.fullmatch(ns.removeprefix(prefix))):
            node, task_id = match.groups()
            for each in [task_id] if task_id else [k for k in tasks if tasks[k] == node]:
                found.get(each, []).append(ns)
    return found


def _step_of(state: StateSnapshot) -> Step:
    metadata: Mapping[str, Any] = state.metadata or {}
    parent_id = Place.of(state.parent_config).checkpoint_id if state.parent_config else None
    own_id = state.config["configurable"]["checkpoint_id"]
    failed = [[task.name] for task in state.tasks if has_failed(task) and task.result is None]
    step, source = metadata.get("step"), metadata.get("source")
    return Step(
        own_id, parent_id, state.created_at, step, source, [], failed, metadata.get("parents", {})
    )


def _read_steps(
    transaction: Transaction,
    serde: SerializerProtocol,
    thread_id: str,
    ns: str,
    limit: int,
    before: str | None,
) -> list[Step]:
    if (thread := find_thread(transaction, thread_id)) is None:
        return []
    spaces, c = SpaceCache(sys.maxsize), checkpoints.c
    query = (
        sa.select(c.checkpoint_id)
        .where(c.thread_key == thread.key, c.ns == ns)
        .where(c.checkpoint_id < before if before else sa.true())
        .order_by(c.checkpoint_id.desc())
        .limit(limit + _SPARE_ROWS)
    )
    places = [Place(thread_id, ns, each) for each in transaction.execute(query).scalars()]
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
                [*_failures(found, spaces, serde)],
                metadata.get("parents", {}),
            )
        )
    return steps


def _nodes_run(parent: rows.Found, child: rows.Found) -> list[str]:
    """A node has run if it has seen newer versions since the parent, or was sent to there."""
    before, after = (found.record.fields.get("versions_seen") or {} for found in (parent, child))
    pulled = [name for name, seen in after.items() if seen and seen != before.get(name)]
    names = [*pulled, *_sent_to(parent, [parent.record.values.get(TASKS)])]
    return [name for name in names if name != "__interrupt__"]


def _failures(
    found: rows.Found, spaces: SpaceCache, serde: SerializerProtocol
) -> Iterator[list[str]]:
    transaction, place = found.transaction, found.record.place
    for batch in {batch.task_id: batch for batch in found.batches()}.values():
        error, path = dict(batch.writes).get(ERROR), parse_task_path(batch.task_path)
        if isinstance(error, Node):
            load(transaction, found.thread, found.space, [error])
        if not (error and path) or is_cancellation(build(error, serde)):
            continue
        name = str(path[1])
        if (index := send_index(path)) is not None:
            name = [*_sent_to(found, [found.record.values.get(TASKS)])][index]
        inner = [
            nodes
            for ns in namespaces_of(transaction, place, {batch.task_id: name})[batch.task_id]
            if (last := rows.find(transaction, spaces, Place(place.thread_id, ns)))
            for nodes in _failures(last, spaces, serde)
        ]
        yield from ([name, *nodes] for nodes in inner or [[]])


def _sent_to(found: rows.Found, refs: Iterable[Ref]) -> Iterable[str]:
    """Read no deeper than each `Send`, whose input may be the whole state."""
    nodes = [ref for ref in refs if isinstance(ref, Node)]
    ObjectReader(found.transaction, found.thread).fill(found.space, nodes)
    for node in nodes:
        if node.parts[0] == Kind.SEND:
            yield node.parts[1]
        elif node.parts[0] in (Kind.LIST, Kind.ROPE, Kind.CHUNK):
            yield from _sent_to(found, node.children)
