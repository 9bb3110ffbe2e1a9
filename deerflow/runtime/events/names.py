"""The names of the server's own events. A run's stream events are named as clients see them."""

from collections.abc import Sequence
from typing import Any

#: The path of a subgraph's run. That of the root graph is empty.
Namespace = tuple[str, ...]
#: A name and a payload. One that is `bytes` is finished JSON; any other may hold state.
Outgoing = tuple[str, Any]

#: `{attempt}`. Kept for good.
RUN_STARTED = "run.started"
#: In place of the start of a run that ends without one. Kept for good.
RUN_SKIPPED = "run.skipped"
#: The run's output, for those who wait on it.
RUN_RESULT = "run.result"
#: `{status, error?, paused?, rolled_back?}`. Kept for good, and stored with the final status.
RUN_ENDED = "run.ended"
#: `{checkpoint_id}`, after an edit of the state.
STATE_UPDATED = "state.updated"
#: `{title}`. Kept for good.
THREAD_RENAMED = "thread.renamed"
#: `{key: url}`, for a run with `feedback_keys`. It is a stream event, of every mode.
FEEDBACK = "feedback"
#: Begins the name of an event that a graph has emitted: `emitted.TYPE`. Kept for good.
EMITTED = "emitted."
#: Begins the name of an event for the thread protocol alone: `protocol.method:node|namespace`.
PROTOCOL = "protocol."

LASTING = (RUN_STARTED, RUN_SKIPPED, RUN_ENDED, THREAD_RENAMED)

#: Given to a reader in place of events that are no longer kept. Never stored.
GAP = "log.gap"
#: Given to a reader when the thread is deleted. Never stored.
THREAD_DELETED = "log.deleted"


def is_stream_event(name: str) -> bool:
    """A stream event is `mode` or `mode|namespace`, and no mode has a dot."""
    return "." not in name.partition("|")[0]


def event_name(mode: str, namespace: Sequence[str]) -> str:
    return "|".join([mode, *namespace]) if namespace else mode


def protocol_name(method: str, namespace: Sequence[str] = (), node: str | None = None) -> str:
    return event_name(f"{PROTOCOL}{method}:{node}" if node else PROTOCOL + method, namespace)
