"""A run, how it ends, and how clients and webhooks see it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypedDict, cast

from deerflow import jsonio
from deerflow.errors import TurnError, causes_of, message_of
from deerflow.persistence.columns import now
from deerflow.persistence.thread_meta.base import Summary
from deerflow.persistence.usage import ByModel
from deerflow.runtime.auth.users import Caller
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.options import RunOptions
from deerflow.runtime.usage.pricing import NO_PRICES, Prices

RunStatus = Literal["pending", "running", "error", "success", "timeout", "interrupted"]
CancelAction = Literal["interrupt", "rollback"]

#: A run that has lost this many attempts may be what kills the process, and is tried apart.
SUSPECT_AFTER = 2


class Cancel(TypedDict):
    action: CancelAction
    reason: str


class RunError(TypedDict):
    #: The name of the exception's class, or the type of a `TurnError`, whose fields are here too.
    error: str
    message: str


class LateRollbackError(Exception):
    """A run was about to end, and had been asked to roll back in the meantime."""


def error_of(exception: BaseException) -> RunError:
    cause, message = causes_of(exception)[0], message_of(exception)
    if isinstance(cause, TurnError):
        fields = jsonio.loads(jsonio.dumps(cause.fields))
        return cast(RunError, fields | {"error": cause.type, "message": message})
    return {"error": type(cause).__name__, "message": message}


@dataclass(slots=True)
class Run:
    run_id: str
    thread_id: str
    assistant_id: str
    graph_id: str
    #: The caller's options over the assistant's settings, as they were when the run was made.
    options: RunOptions
    #: Whether the thread goes away when the run ends.
    stateless: bool = False
    #: Whether that thread stays, hidden, while it waits for an answer.
    keeps_pause: bool = False
    #: Whether the run stays, as an error, when it is rolled back.
    survives_rollback: bool = False
    #: Whether its maker only waits for the result. Its stream is then kept only while it is read.
    awaited: bool = False
    status: RunStatus = "pending"
    created_at: datetime = field(default_factory=now)
    updated_at: datetime = field(default_factory=now)
    attempt: int = 0
    #: How many attempts a stopping process has handed back. It is stored while the run is live.
    handbacks: int | None = None
    first_seq: int | None = None
    #: When its first attempt began. Like `traceparent`, it is stored only while the run is live.
    started_at: datetime | None = None
    #: The span of the request that made it, if that was traced.
    traceparent: str | None = None
    #: The process that executes this attempt. It is stored only as a part of `holder`.
    process: int = 0
    cancel: Cancel | None = None
    error: RunError | None = None
    #: The messages that it added, and their tokens. Only a run that starts with counters has them.
    usage: dict[str, int] | None = None
    #: The counts of its model calls when it was read or ended. None if nothing has counted them.
    models: ByModel | None = None
    #: Its user, secrets and request id, for as long as it is live.
    caller: Caller | None = field(default=None, repr=False)
    #: Whose limits it counts against, for as long as it is live.
    user_key: int | None = None
    #: The keys that were given as `context`. Its other keys only mirror `configurable`.
    context_keys: list[str] = field(default_factory=list)
    #: The A2A request that made it, if one did. It shares its texts with the input.
    task_request: dict[str, Any] | None = None
    #: The number of the event that began this attempt. Only the attempt's process knows it.
    attempt_seq: int = 0
    #: The key of its thread, once it is stored.
    thread_key: int | None = None

    @property
    def is_live(self) -> bool:
        return self.status in ("pending", "running")

    @property
    def lost_attempts(self) -> int:
        """How many attempts before this one were broken off, and not handed back."""
        return self.attempt - 1 - (self.handbacks or 0)

    @property
    def holder(self) -> str:
        """The name under which this attempt holds the thread."""
        return f"{self.process}/{self.run_id}:{self.attempt}"

    @property
    def settings(self) -> dict[str, Any]:
        return {"config": self.options.config.plain(), "context": self.options.context}


@dataclass(frozen=True, slots=True)
class Suspect:
    """A run that was not started, since it has to be tried apart."""

    thread_id: str
    run_id: str
    deaths: int
    is_last_attempt: bool
    started_at: datetime


@dataclass(slots=True)
class Admission:
    #: The number of the thread's last event before this run.
    after_seq: int
    #: The run again, if it was also started.
    started: Run | None
    #: Running runs that must stop for this one.
    superseded: list[Run]
    #: Whether an earlier request with the same key had made the run.
    is_repeat: bool = False


@dataclass(slots=True)
class Ending:
    """How an attempt ended. With the status `pending` it is handed back, to be resumed."""

    status: RunStatus
    error: RunError | None = None
    #: None if the thread's state could not be read, or has not changed.
    summary: Summary | None = None
    rolled_back: bool = False
    #: Whether the error only refused the input, and so leaves the thread's status alone.
    harmless: bool = False
    #: Whether the run's input has reached the thread's state, and stays there.
    took_input: bool = False
    #: When the last attempt began. The store sets it.
    started_at: datetime | None = None

    @property
    def outcome(self) -> str:
        """The status, in the finer words of logs and metrics."""
        if self.rolled_back:
            return "rolled_back"
        if self.status == "success" and self.summary and self.summary.status == "interrupted":
            return "paused"
        return {"interrupted": "cancelled", "pending": "handed_back"}.get(self.status, self.status)


def run_payload(run: Run, secrets: ContextSecrets, prices: Prices = NO_PRICES) -> dict[str, Any]:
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
        "usage": None if run.models is None else prices.payload(run.models),
        "kwargs": {
            "input": options.input,
            "command": options.command and options.command.model_dump(exclude_defaults=True),
            **secrets.masked_fields(run.settings),  # it may be older than their names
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
