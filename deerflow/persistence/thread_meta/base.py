"""What a store of threads must do."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from deerflow.persistence.journal import Journal
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.values.templates import Template

ThreadStatus = Literal["idle", "busy", "interrupted", "error"]
SortKey = Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"]

#: The metadata key that puts a thread first in the order `pinned_first`.
PINNED_KEY = "deerflow_pinned"
#: In a thread's metadata, and in its state.
TITLE_KEY = "title"
#: The key under which a state that is not a mapping is kept.
ROOT_KEY = "__root__"


def by_key(values: Any) -> dict[str, Any]:
    """Return a state's values as a mapping, whatever its type."""
    return values if isinstance(values, dict) else {ROOT_KEY: values}


class Ttl(TypedDict):
    #: Minutes from the thread's last activity.
    ttl: float
    strategy: Literal["delete", "keep_latest"]


class ThreadRecord(TypedDict):
    """Times are ISO 8601. A store of your own need give only the required keys."""

    thread_id: str
    assistant_id: str | None
    status: str
    created_at: str
    updated_at: str
    metadata: dict[str, Any]
    state_updated_at: NotRequired[str]
    graph_id: NotRequired[str | None]
    #: The `config` and `context` of the last run.
    settings: NotRequired[dict[str, Any]]
    #: Why the last run failed, while the status is `error`.
    error: NotRequired[dict[str, str] | None]
    uses_delta: NotRequired[bool]
    ttl: NotRequired[Ttl | None]
    expires_at: NotRequired[str | None]
    #: False for the thread of a stateless run.
    listed: NotRequired[bool]
    #: The identity, name and permissions of the user who made it.
    owner: NotRequired[dict[str, Any] | None]
    #: Why its content cannot be decrypted. It then has only the metadata that is not encrypted.
    problem: NotRequired[Exception]
    #: From a search that asked for them: the JSON of each value, and interrupts by task id.
    values: NotRequired[dict[str, bytes] | None]
    interrupts: NotRequired[dict[str, Any]]


@dataclass(slots=True)
class NewThread:
    thread_id: str
    metadata: dict[str, Any] = field(default_factory=dict)
    assistant_id: str | None = None
    graph_id: str | None = None
    settings: dict[str, Any] | None = None
    ttl: Ttl | None = None
    listed: bool = True
    owner: dict[str, Any] | None = None


@dataclass(slots=True)
class Summary:
    """What search shows of a thread's latest state."""

    status: ThreadStatus
    values: Mapping[str, Template] | None
    interrupts: Mapping[str, Any]
    uses_delta: bool
    #: None if there is no checkpoint, or another database holds it.
    checkpoint_id: str | None = None


@dataclass(slots=True)
class ThreadQuery:
    metadata: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    ids: Sequence[str] | None = None
    status: str | None = None
    #: `pinned_first` is by pin, then `updated_at`.
    sort_by: SortKey | Literal["pinned_first"] = "created_at"
    descending: bool = True
    limit: int = 10
    offset: int = 0
    #: A page whose values take more than this is refused.
    max_bytes: int | None = None
    #: The values to load: these keys, or all of them.
    value_keys: Collection[str] | Literal["all"] = ()
    interrupts: bool = False
    #: Whether the values of delta threads may be matched and returned.
    delta_values: bool = True
    #: The threads that the caller may find at all.
    scope: MetadataFilter | None = None


@dataclass(slots=True)
class ThreadPage:
    threads: list[ThreadRecord]
    has_more: bool
    #: How many threads match, unless counting them would cost much more than the page.
    total: int | None


class ThreadMetaStore(ABC):
    @abstractmethod
    async def get(self, thread_id: str) -> ThreadRecord | None: ...

    @abstractmethod
    async def create(self, thread: NewThread) -> tuple[ThreadRecord, bool]:
        """Return the thread, and whether it is new. One that exists is left as it is."""

    @abstractmethod
    async def update(
        self, thread_id: str, metadata: Mapping[str, Any], *, ttl: Ttl | None = None
    ) -> ThreadRecord | None:
        """Merge top-level metadata keys. Pinning alone does not count as activity."""

    @abstractmethod
    async def summarize(self, thread_id: str, summary: Summary, hold: Journal) -> None:
        """Record the state after an edit. A store may wait until `hold` is released."""

    @abstractmethod
    async def delete(self, thread_id: str, hold: Journal) -> None:
        """Delete the thread. A store may wait until `hold` is released."""

    @abstractmethod
    async def search(self, query: ThreadQuery) -> ThreadPage: ...

    @abstractmethod
    async def count(self, query: ThreadQuery) -> int: ...
