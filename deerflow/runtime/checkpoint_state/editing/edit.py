"""Reading a state to edit it, and applying a patch to it."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import PregelTask, StateSnapshot

from deerflow import jsonio
from deerflow.config.server import ServerConfig
from deerflow.errors import ConflictError, ImpossibleRequestError, InvalidInputError
from deerflow.langgraph_private import send_index
from deerflow.runtime.checkpoint_state.accessor import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.editing.draft import Draft, TaskWrites, saver_of
from deerflow.runtime.checkpoint_state.editing.patch import Operation, patched
from deerflow.runtime.checkpoint_state.editing.schema import check_edit, keys_of, types_of
from deerflow.runtime.checkpoint_state.outcomes import Outcome, outcomes_at


@dataclass(frozen=True, slots=True)
class StatePatch:
    operations: Sequence[Operation]
    limits: ServerConfig
    #: The thread's version when the state was read. If it has another, the patch is refused.
    version: str | None = None
    #: The node whose edges choose what runs next, or `__end__`. With None the step goes on.
    as_node: str | None = None
    dry_run: bool = False


@dataclass(frozen=True, slots=True)
class OpenState:
    saved: CheckpointTuple
    state: StateSnapshot
    #: What a patch applies to: the state's values, and under `TASKS` the input of each `Send`.
    document: dict[str, Any]
    version: str
    is_latest: bool


@dataclass(slots=True)
class Edit:
    #: The changed keys of the document, as they were and as they are.
    before: dict[str, Any]
    after: dict[str, Any]
    #: The tasks that will run, and those that had finished, with the writes that they keep.
    next: list[PregelTask] = field(default_factory=list)
    kept: list[TaskWrites] = field(default_factory=list)
    #: None after a dry run.
    checkpoint_id: str | None = None


async def open_state(accessor: CheckpointStateAccessor, config: RunnableConfig) -> OpenState:
    """Read a checkpoint's state as it was at the start of its step."""
    graph, thread_id = accessor.graph, config["configurable"]["thread_id"]
    if not (keys := keys_of(graph)):
        raise ImpossibleRequestError("A graph of the functional API has no state to edit.")
    await accessor.agate(config)
    saver = saver_of(graph)
    latest = await saver.aget_tuple(thread_config(thread_id))
    if latest is None:
        raise ImpossibleRequestError(f"Thread {thread_id} has no state yet.")
    at = thread_config(thread_id, config["configurable"].get("checkpoint_id"))
    is_latest = at["configurable"].get("checkpoint_id") in (None, latest.checkpoint["id"])
    saved = latest if is_latest else await saver.aget_tuple(at)
    assert saved is not None  # the gate has found it
    state = await accessor.aget(saved.config)
    is_whole = isinstance(graph.stream_channels_asis, str)
    document = {keys[0]: state.values} if is_whole else dict(state.values)
    if sends := saved.checkpoint["channel_values"].get(TASKS):
        document[TASKS] = [send.arg for send in sends]
    # A step that has not ended changes without a new checkpoint.
    seen = [latest.checkpoint["id"], [write[:2] for write in latest.pending_writes or ()]]
    version = hashlib.sha256(jsonio.dumps(seen)).hexdigest()[:32]
    return OpenState(saved, state, document, version, is_latest)


async def edit_state(
    accessor: CheckpointStateAccessor, config: RunnableConfig, patch: StatePatch
) -> Edit:
    """Store the patched state as a child of the checkpoint. The thread must be held."""
    graph, base = accessor.graph, await open_state(accessor, config)
    if patch.version not in (None, base.version):
        raise ConflictError("The thread has changed since this state was read. Read it again.")
    old = base.document
    new = await asyncio.to_thread(patched, old, patch.operations, types_of(graph), patch.limits)
    changed = [k for k in old | new if k not in old or k not in new or old[k] is not new[k]]
    if not (changed or patch.as_node):
        raise InvalidInputError("The patch changes nothing.")
    check_edit(graph, old, new, changed, patch.as_node)
    edit = Edit({k: old[k] for k in changed if k in old}, {k: new[k] for k in changed if k in new})

    draft = Draft(graph, base.saved, new, changed)
    if patch.as_node:
        await draft.end_step(config, patch.as_node)
    outcomes = {} if patch.as_node else await outcomes_at(accessor.checkpointer, base.saved)
    finished = _finished(base, outcomes, new)
    for task in await draft.tasks():
        if task.path in finished:
            edit.kept.append((task, finished[task.path]))
        else:
            edit.next.append(task)
    if not patch.dry_run:
        edit.checkpoint_id = await draft.store(config.get("metadata", {}), edit.kept)
    return edit


def _finished(
    base: OpenState, outcomes: Mapping[str, Outcome], new: Mapping[str, Any]
) -> dict[tuple[Any, ...], list[tuple[str, Any]]]:
    """Return, by their paths, the writes of the tasks that need not run again.

    A step that has ended is run again whole, or an edit before it would have no effect on it.
    """
    done = [t for t in base.state.tasks if outcomes.get(t.id, Outcome()).status == "done"]
    if len(done) == len(base.state.tasks):
        return {}
    return {
        task.path: outcomes[task.id].output
        for task in done
        if (at := send_index(task.path)) is None or new[TASKS][at] is base.document[TASKS][at]
    }
