"""The state at a checkpoint, as far as it can be read, and how it differs from another."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import PregelTask, StateSnapshot

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver
from deerflow.errors import GraphUnavailableError, NotFoundError
from deerflow.langgraph_private import COUNTERS_KEY, send_index, unwrapped
from deerflow.maintenance.inspection import Document, changes_between, laid_out
from deerflow.persistence.thread_meta.base import by_key
from deerflow.runtime.checkpoint_mode import without_marker
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.checkpoint_state.editing import Edit, open_state
from deerflow.runtime.checkpoint_state.editing.parts import json_of, outline
from deerflow.runtime.checkpoint_state.editing.schema import is_steering, nodes_of
from deerflow.runtime.checkpoint_state.fallback import raw_snapshot
from deerflow.runtime.checkpoint_state.gate import unmerged_channels

MAX_CHANGES = 200


@dataclass(frozen=True, slots=True)
class Readable:
    state: StateSnapshot
    #: The keys that only a reducer could rebuild: the last whole value, and the writes since.
    unmerged: dict[str, Document] = field(default_factory=dict)
    #: Why they are not merged.
    problem: str | None = None


async def readable(reader: CheckpointStateAccessor, config: RunnableConfig) -> Readable:
    """Like `reader.aget`, which refuses a state of which it cannot rebuild every key."""
    try:
        return Readable(await reader.aget(config))
    except GraphUnavailableError as error:
        saver = reader.checkpointer
        if not (isinstance(saver, SqlSaver) and (saved := await saver.aget_tuple(config))):
            raise
        names = unmerged_channels(saved.checkpoint, saved.metadata)
        histories = await saver.aget_delta_channel_history(config=saved.config, channels=names)
        unmerged = {
            name: {"base": unwrapped(each.get("seed")), "writes": [w[2] for w in each["writes"]]}
            for name, each in histories.items()
        }
        metadata: Any = {
            k: v for k, v in without_marker(saved.metadata).items() if k != COUNTERS_KEY
        }
        return Readable(raw_snapshot(saved._replace(metadata=metadata), ""), unmerged, str(error))


async def describe(reader: CheckpointStateAccessor, config: RunnableConfig) -> Document:
    found = await readable(reader, config)
    return {
        "created_at": found.state.created_at,
        "metadata": found.state.metadata,
        "values": await reader.arender(config["configurable"]["thread_id"], found.state.values),
        "unmerged": found.unmerged,
        "problem": found.problem,
    }


async def difference(reader: CheckpointStateAccessor, config: RunnableConfig) -> Document:
    """Return the changes from a checkpoint's parent."""

    async def text(found: Readable) -> bytes:
        values = await reader.arender(config["configurable"]["thread_id"], found.state.values)
        return jsonio.dumps([values, found.unmerged])

    def comparable(text: bytes) -> Document:
        values, unmerged = jsonio.loads(text)
        parts = {name: [each["base"], *each["writes"]] for name, each in unmerged.items()}
        return by_key(values) | {name: laid_out(each) for name, each in parts.items()}

    new, old = await readable(reader, config), b"[{}, {}]"
    if new.state.parent_config:
        with suppress(NotFoundError):  # it has been pruned
            old = await text(await readable(reader, new.state.parent_config))
    texts = old, await text(new)
    return await asyncio.to_thread(lambda: _changes(*map(comparable, texts)))


async def editable(reader: CheckpointStateAccessor, config: RunnableConfig) -> Document:
    """Return what the editor starts from. The paths of a patch refer to `document`."""
    opened = await open_state(reader, config)
    sends = opened.saved.checkpoint["channel_values"].get(TASKS) or ()
    return {
        "checkpoint_id": opened.saved.checkpoint["id"],
        "document": await asyncio.to_thread(outline, opened.document),
        "sends": [send.node for send in sends],
        "nodes": nodes_of(reader.graph),
        "version": opened.version,
        "is_latest": opened.is_latest,
    }


async def outcome_of(edit: Edit) -> Document:
    """Return what an edit changes, and what will run after it."""
    changes = await asyncio.to_thread(lambda: _changes(json_of(edit.before), json_of(edit.after)))
    return changes | {
        "checkpoint_id": edit.checkpoint_id,
        "next": [*map(_named, edit.next)],
        "kept": [
            _named(task) | {"keys": sorted({key for key, _ in writes if not is_steering(key)})}
            for task, writes in edit.kept
        ],
    }


def _named(task: PregelTask) -> Document:
    return {"name": task.name, "index": send_index(task.path), "is_subgraph": bool(task.state)}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Document:
    changes = list(islice(changes_between(before, after, []), MAX_CHANGES + 1))
    return {"changes": changes[:MAX_CHANGES], "truncated": len(changes) > MAX_CHANGES}
