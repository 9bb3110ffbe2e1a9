"""What a source offers."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig

from deerflow.errors import ConflictError, UnavailableError
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.maintenance.history import History
from deerflow.moving.report import Omission, Report
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.crons import Cron
from deerflow.persistence.thread_meta.base import Ttl
from deerflow.runtime.auth.users import User
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.checkpoint_state.channels import Graph


class SourceUnavailableError(UnavailableError):
    """The source is away or refuses us, so nothing more can be read of it."""


class SourceChangedError(ConflictError):
    """A thread was written to while it was being read."""


@dataclass(slots=True)
class SourceRun:
    run_id: str
    assistant_id: str | None
    graph_id: str | None
    status: str
    created_at: datetime
    updated_at: datetime
    #: By the names of `RunOptions`. Other keys are passed over.
    options: dict[str, Any]
    error: dict[str, str] | None = None


@dataclass(slots=True)
class Checkpoints:
    """What a source tells of the history that it has filled."""

    source_bytes: int
    #: Whether they were made from states. Only such checkpoints' ids can be compared later.
    are_rebuilt: bool = False
    omissions: list[Omission] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ThreadGraph:
    """The project's graph for a thread, as far as there is one."""

    reader: CheckpointStateAccessor
    #: Adds to a config what the conditional edges of a graph or a subgraph get.
    for_edges: Callable[[RunnableConfig, Graph], RunnableConfig]
    #: The name of the module of each of the project's graphs.
    modules: dict[str, str]


@dataclass(slots=True)
class ThreadContents:
    #: Oldest first.
    runs: list[SourceRun]
    read_checkpoints: Callable[[History, ThreadGraph], Awaitable[Checkpoints]]
    error: dict[str, str] | None = None
    ttl: Ttl | None = None
    expires_at: datetime | None = None
    state_updated_at: datetime | None = None
    #: Who made it, in a source that keeps the owner in the metadata already.
    creator: User | None = None
    #: Whether it is known to have been made without `auth`.
    is_anonymous: bool = False


@dataclass(slots=True)
class SourceThread:
    """What is quick to read of a thread, and is enough to tell that it is here already."""

    thread_id: str
    metadata: dict[str, Any]
    status: str
    created_at: datetime
    updated_at: datetime
    read_contents: Callable[[], Awaitable[ThreadContents]]
    #: Whatever else differs when the contents do, as JSON.
    version: Any = None
    #: An `owner` is one whom the source keeps apart from the metadata.
    owner: User | None = None


@dataclass(frozen=True, slots=True)
class BareThread:
    """Checkpoints in a stock saver's tables, and nothing else."""

    thread_id: str
    database: ReadOnlyDatabase


@dataclass(slots=True)
class SourceAssistant:
    current: Assistant
    read_versions: Callable[[], Awaitable[list[Assistant]]]
    owner: User | None = None


@dataclass(slots=True)
class SourceItem:
    namespace: tuple[str, ...]
    key: str
    value: Any
    created_at: datetime
    updated_at: datetime
    #: Whether the source tells the next two.
    has_ttl: bool = False
    ttl_minutes: float | None = None
    expires_at: datetime | None = None
    #: Its embeddings, if the source keeps any and shows them.
    vectors: list[list[float]] | None = None
    owner: User | None = None
    #: The namespace that the owner's client asks for. None for an item that a graph has put.
    asked: tuple[str, ...] | None = None
    #: Whether the namespace is as the handlers of the source's `auth` have left it.
    is_scoped: bool = False

    @property
    def name(self) -> str:
        return f"{'.'.join(self.namespace)}/{self.key}"


@dataclass(slots=True)
class SourceCron:
    #: With the source's own `options`, and `enabled` as it is there.
    cron: Cron
    owner: User | None = None
    #: On whose behalf it runs, in a source that keeps the owner in the metadata already.
    creator: User | None = None


class Source(Protocol):
    """A kind that the source does not have yields nothing."""

    #: How many threads are worth reading at once.
    concurrency: int

    async def count_threads(self) -> int: ...

    def threads(self) -> AsyncIterator[SourceThread | BareThread]: ...

    async def thread(self, thread_id: str) -> SourceThread | BareThread: ...

    def assistants(self) -> AsyncIterator[SourceAssistant]: ...

    def items(self) -> AsyncIterator[Sequence[SourceItem]]:
        """Yield pages."""

    def crons(self) -> AsyncIterator[SourceCron]: ...

    async def report_rest(self, report: Report) -> None:
        """Name what it has beyond these, once they have all been read."""
