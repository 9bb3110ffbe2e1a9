"""The names of the server's own events. A run's stream events are named as clients see them."""

#: `{attempt}`. Kept for good.
RUN_STARTED = "run.started"
#: The run's output, for those who wait on it.
RUN_RESULT = "run.result"
#: `{status, error?}`. Kept for good, and stored together with the run's final status.
RUN_ENDED = "run.ended"
#: `{checkpoint_id}`, after an edit of the state.
STATE_UPDATED = "state.updated"

#: Given to a reader in place of events that are no longer kept. Never stored.
GAP = "log.gap"
#: Given to a reader when the thread is deleted. Never stored.
THREAD_DELETED = "log.deleted"


def is_stream_event(name: str) -> bool:
    """A stream event is `mode` or `mode|namespace`, and no mode has a dot."""
    return "." not in name.partition("|")[0]
