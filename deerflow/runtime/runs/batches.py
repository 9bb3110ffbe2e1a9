"""Launching several runs for one request."""

from collections.abc import Sequence

from deerflow.errors import NotFoundError, QueueFullError, ThreadBusyError
from deerflow.runtime.runs.launcher import Draft, RunLauncher


async def launch_all(launcher: RunLauncher, drafts: Sequence[Draft], max_queued: int) -> None:
    """Launch none if one would be refused, as its thread is now and the runs before it leave it."""
    await _check(launcher, drafts, max_queued)
    for draft in drafts:
        await launcher.launch(draft)


async def _check(launcher: RunLauncher, drafts: Sequence[Draft], max_queued: int) -> None:
    queued: dict[str, int] = {}
    for draft in drafts:
        if await launcher.is_repeat(draft):
            continue
        thread_id = draft.run.thread_id
        record = await launcher.threads.get(thread_id)
        if record is None and draft.new_thread is None:
            raise NotFoundError("Thread", thread_id)
        is_busy = thread_id in queued or (record and record["status"] == "busy")
        if is_busy and draft.run.options.multitask_strategy == "reject":
            raise ThreadBusyError(thread_id)
        if thread_id not in queued:
            queued[thread_id] = await launcher.manager.store.queued(thread_id) if is_busy else 0
        queued[thread_id] += 1
        if draft.run.options.multitask_strategy != "enqueue":
            queued[thread_id] = 1  # it takes the place of those that wait
        elif queued[thread_id] > max_queued:
            raise QueueFullError(thread_id, max_queued)
