"""A run as clients and webhooks see it."""

from typing import Any

from deerflow.runtime.runs.model import Run


def run_payload(run: Run) -> dict[str, Any]:
    options = run.options
    return {
        "run_id": run.run_id,
        "thread_id": run.thread_id,
        "assistant_id": run.assistant_id,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
        "status": run.status,
        "metadata": options.metadata,
        "multitask_strategy": options.multitask_strategy,
        "cancel_reason": run.cancel and run.cancel["reason"],
        "kwargs": {
            "input": options.input,
            "command": options.command and options.command.model_dump(exclude_defaults=True),
            **run.settings,
            "stream_mode": options.stream_mode,
            "interrupt_before": options.interrupt_before,
            "interrupt_after": options.interrupt_after,
            "temporary": run.stateless,
            "subgraphs": options.stream_subgraphs,
            "resumable": options.stream_resumable,
            "durability": options.durability,
            "feedback_keys": options.feedback_keys or None,
        },
    }
