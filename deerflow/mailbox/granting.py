"""Who may open a thread to mail."""

import uuid
from contextlib import suppress

from deerflow.errors import NotFoundError
from deerflow.mailbox.delivery import assistant_of, wake_options
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.permissions.access import Access
from deerflow.runtime.permissions.runs import grant_run


async def require_may_run(runtime: Runtime, access: Access | None, thread_id: str) -> None:
    """Mail starts runs, so the handlers are asked what they would say to such a run."""
    thread, assistant = await runtime.threads.find(thread_id), None
    if access:
        if name := thread and assistant_of(runtime, thread):
            with suppress(NotFoundError):
                assistant = await runtime.assistants.get(name)
        run_id, options = str(uuid.uuid4()), wake_options({"messages": []})
        await grant_run(access, assistant, thread_id, run_id, options, create_thread=False)
    if thread is None:
        raise NotFoundError("Thread", thread_id)
    if not thread.has_row:  # it has only checkpoints, and mail needs a status to go by
        await runtime.threads.update(thread_id, {})
