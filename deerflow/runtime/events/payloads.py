"""States and checkpoints in the shapes that the SDKs read."""

from collections.abc import Mapping
from typing import Any

from langgraph.types import PregelTask, StateSnapshot

from deerflow.runtime.checkpoint_mode import without_marker
from deerflow.runtime.context_secrets import ContextSecrets

_ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")


def checkpoint_address(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return where `config` points, and none of its settings, which may hold credentials."""
    if not config:
        return None
    at = config["configurable"]
    return {"checkpoint_ns": ""} | {key: at[key] for key in _ADDRESS if at.get(key)}


def state_payload(snapshot: StateSnapshot, secrets: ContextSecrets) -> dict[str, Any]:
    """A checkpoint that a stock saver has written has copies of `configurable` in its metadata."""
    checkpoint = checkpoint_address(snapshot.config) if snapshot.created_at else None
    parent = checkpoint_address(snapshot.parent_config)
    return {
        "values": snapshot.values,
        "next": list(snapshot.next),
        "tasks": [_task_payload(task, secrets) for task in snapshot.tasks],
        "metadata": secrets.masked(snapshot.metadata),
        "created_at": snapshot.created_at,
        "checkpoint": checkpoint,
        "parent_checkpoint": parent,
        "interrupts": list(snapshot.interrupts),
        "checkpoint_id": checkpoint and checkpoint.get("checkpoint_id"),
        "parent_checkpoint_id": parent and parent.get("checkpoint_id"),
    }


def checkpoint_payload(event: Mapping[str, Any]) -> dict[str, Any]:
    """Return LangGraph's `checkpoints` event, with the addresses that Studio and the hooks use."""
    checkpoint = checkpoint_address(event["config"])
    parent = checkpoint_address(event["parent_config"])
    return {
        **event,
        "config": {"configurable": checkpoint},
        "parent_config": parent and {"configurable": parent},
        "checkpoint": checkpoint,
        "parent_checkpoint": parent,
        "metadata": without_marker(event["metadata"]),
        "tasks": [
            {**task, "state": None, "checkpoint": checkpoint_address(task.get("state"))}
            for task in event["tasks"]
        ],
    }


def _task_payload(task: PregelTask, secrets: ContextSecrets) -> dict[str, Any]:
    nested = task.state if isinstance(task.state, StateSnapshot) else None
    return {
        "id": task.id,
        "name": task.name,
        "path": task.path,
        "error": repr(task.error) if isinstance(task.error, BaseException) else task.error,
        "interrupts": list(task.interrupts),
        "checkpoint": None
        if isinstance(task.state, StateSnapshot)
        else checkpoint_address(task.state),
        "state": nested and state_payload(nested, secrets),
        "result": task.result,
    }
