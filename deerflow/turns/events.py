"""Turn events: a rendering of those events in a thread's log that are kept for good."""

from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from typing import Any, NotRequired, TypedDict

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.tables import runs
from deerflow.persistence.thread_keys import find_thread
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.events import names
from deerflow.runtime.events.log import Subscription

_REPLAY_BATCH = 500
_OUTCOMES = {"success": "completed", "interrupted": "cancelled"}
_FIRST_OF_LIVE = sa.select(sa.func.min(runs.c.first_seq)).where(
    runs.c.thread_key == sa.bindparam("thread"), runs.c.due_at.is_not(None)
)


class TurnEvent(TypedDict):
    #: None for a thread's creation and deletion, which are not in its log.
    seq: int | None
    type: str
    run_id: str | None
    created_at: str
    data: Any
    thread_id: NotRequired[str]


def turn_error(error: Mapping[str, Any], thread_id: str, run_id: str | None) -> dict[str, Any]:
    fields = {key: value for key, value in error.items() if key != "error"}
    return {**fields, "type": error["error"], "thread_id": thread_id, "run_id": run_id}


def turn_event(store: EventStore, thread_id: str, event: Event) -> TurnEvent | None:
    kind = event.name.removeprefix(names.EMITTED)
    if kind == event.name and kind not in names.LASTING:
        return None
    data = jsonio.loads(store.json(event))
    match event.name:
        case names.RUN_STARTED if data["attempt"] > 1:
            kind = "turn.resumed"
        case names.RUN_STARTED | names.RUN_SKIPPED:
            kind, data = "turn.started", {}
        case names.RUN_ENDED:
            kind, data = "turn.ended", _ending(data, thread_id, event.run_id)
    at = datetime.fromtimestamp(event.time / 1000, UTC).isoformat(timespec="milliseconds")
    return {"seq": event.seq, "type": kind, "run_id": event.run_id, "created_at": at, "data": data}


def outside_the_log(kind: str, at: datetime) -> TurnEvent:
    created_at = at.isoformat(timespec="milliseconds")
    return {"seq": None, "type": kind, "run_id": None, "created_at": created_at, "data": {}}


async def before_live_turn(store: EventStore, thread_id: str) -> int:
    """Return the number before the live run's first event or, without one, the newest."""

    def work(transaction: Transaction) -> int:
        if not (thread := find_thread(transaction, thread_id)):
            return 0
        first = transaction.execute(_FIRST_OF_LIVE, {"thread": thread.key}).scalar()
        return thread.last_seq if first is None else int(first) - 1

    return await store.database.aread(work)


async def lasting_events(
    store: EventStore, subscription: Subscription, after: int, patience: float | None = None
) -> AsyncIterator[list[Event]]:
    """Yield the log from behind `after`, until the server stops. The replay skips all tokens."""
    while True:
        try:
            events, newest = await store.read_lasting(subscription.thread_id, after, _REPLAY_BATCH)
        except DatabaseUnavailableError:
            return
        if len(events) < _REPLAY_BATCH:
            break
        yield events
        after = events[-1].seq
    subscription.seek(newest, newest)
    yield events
    async for live in subscription.batches(patience):
        yield live


def _ending(data: Mapping[str, Any], thread_id: str, run_id: str | None) -> dict[str, Any]:
    if data.get("rolled_back"):
        return {"outcome": "cancelled", "rolled_back": True}
    if error := data.get("error"):
        return {"outcome": "error", "error": turn_error(error, thread_id, run_id)}
    return {"outcome": "interrupted" if data.get("paused") else _OUTCOMES[data["status"]]}
