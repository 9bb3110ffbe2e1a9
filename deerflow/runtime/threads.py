"""Threads and their state: what both families of routes do."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore
from langgraph.types import StateUpdate

from deerflow import jsonio
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import (
    ConflictError,
    ForbiddenError,
    GraphUnavailableError,
    ImpossibleRequestError,
    NotFoundError,
    ThreadBusyError,
    describe,
)
from deerflow.langgraph_private import server_runtime
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.events import Event, EventStore
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.base import (
    TITLE_KEY,
    NewThread,
    ThreadMetaStore,
    ThreadRecord,
    Ttl,
)
from deerflow.persistence.thread_meta.rows import require_readable
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.usage import Spender
from deerflow.runtime.auth.users import current_user
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, savers, thread_config
from deerflow.runtime.checkpoint_state.editing import Edit, StatePatch, edit_state
from deerflow.runtime.checkpoint_state.gate import Saver, read_metadata
from deerflow.runtime.checkpoint_state.messages import with_plain_messages
from deerflow.runtime.checkpoint_state.savers import saver_for
from deerflow.runtime.checkpoint_state.stored import output_of
from deerflow.runtime.checkpoint_state.summary import latest_state, summarize
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.events.names import STATE_UPDATED, THREAD_RENAMED
from deerflow.runtime.graphs.context import for_edges
from deerflow.runtime.graphs.factories import Factory, GraphCache, build_graph
from deerflow.runtime.runs.launcher import callers_settings
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.usage.ledger import Ledger

_STATE_EVENT_SECONDS = 120
_DELETE_TRIES = 5


@dataclass(slots=True)
class Thread:
    """A thread's row, and which graph reads it."""

    record: ThreadRecord
    #: False for a thread that has checkpoints and no row. `record` is then made up.
    has_row: bool = True

    @property
    def thread_id(self) -> str:
        return self.record["thread_id"]

    @property
    def graph_name(self) -> str | None:
        """The id of the graph or, failing that, of the assistant."""
        record, metadata = self.record, self.record["metadata"]
        names = (
            record.get("graph_id"),
            metadata.get("graph_id"),
            record["assistant_id"],
            metadata.get("assistant_id"),
        )
        return next((n for n in names if n and isinstance(n, str) and "\0" not in n), None)

    @property
    def assistant_name(self) -> str | None:
        """The assistant for a run that names none."""
        return self.record["assistant_id"] or self.graph_name

    def read_by(self, assistant_id: str) -> "Thread":
        """Return the thread as if it had never run, and named only this assistant."""
        record = self.record.copy()
        record.update({"graph_id": None, "metadata": {}, "assistant_id": assistant_id})
        return Thread(record)

    def offspring(self, metadata: dict[str, Any]) -> NewThread:
        """Return the row for a copy or a branch, which runs as this thread does."""
        same: dict[str, Any] = {k: self.record.get(k) for k in ("graph_id", "settings", "ttl")}
        return NewThread(str(uuid.uuid4()), metadata, self.record["assistant_id"], **same)


@dataclass(frozen=True, slots=True)
class ThreadService:
    threads: ThreadMetaStore
    checkpointer: Saver
    store: BaseStore
    mode: CheckpointMode
    resolve_factory: Callable[[str | None], Factory]
    graph_cache: GraphCache
    #: Needed for writes only.
    runs: Callable[[], RunManager]
    lookup_assistant: Callable[[str], Awaitable[Assistant]] | None = None
    secrets: ContextSecrets = field(default_factory=ContextSecrets)
    ledger: Ledger | None = None

    async def find(self, thread_id: str, record: ThreadRecord | None = None) -> Thread | None:
        """Return a thread by its row or its checkpoints. `record` is its row, if already read."""
        if record := record or await self.threads.get(thread_id):
            require_readable(record)
            is_spent = not record.get("listed", True) and record["status"] != "busy"
            return None if is_spent else Thread(record)
        saved = await self.checkpointer.aget_tuple(thread_config(thread_id))
        if saved is None:
            return None
        at, metadata = saved.checkpoint["ts"], dict[str, Any](saved.metadata)
        names: dict[str, Any] = {
            key: metadata[key] for key in ("graph_id", "assistant_id") if key in metadata
        }
        record = ThreadRecord(
            thread_id=thread_id,
            assistant_id=None,
            status="idle",
            created_at=at,
            updated_at=at,
            metadata=names,
        )
        return Thread(record, has_row=False)

    async def get(self, thread_id: str, record: ThreadRecord | None = None) -> Thread:
        if thread := await self.find(thread_id, record):
            return thread
        raise NotFoundError("Thread", thread_id)

    async def require(self, thread_id: str) -> None:
        """Like `get`, without decoding any state, so that a damaged thread can be deleted."""
        if record := await self.threads.get(thread_id):
            if "problem" not in record:
                await self.get(thread_id, record)
        elif await read_metadata(self.checkpointer, thread_config(thread_id)) is None:
            raise NotFoundError("Thread", thread_id)

    async def gate(self, thread_id: str) -> None:
        """Refuse a thread that this server's checkpoint mode cannot read."""
        await self._without_graph(self.checkpointer, "").agate(thread_config(thread_id))

    async def reader(self, thread: Thread) -> CheckpointStateAccessor:
        """Return an accessor for one read. If the graph cannot be built, it is degraded."""
        try:
            factory, config = await self._recipe(thread)
            runtime = server_runtime("threads.read", self.store)
            graph = await self.graph_cache.get(factory, config, self.mode, runtime)
        except GraphUnavailableError as error:
            accessor = self._without_graph(self.checkpointer, str(error))
        else:
            accessor = self._bind(graph, self.checkpointer)
        return accessor.reading(thread.thread_id)

    async def output(self, thread_id: str) -> bytes:
        """Return the JSON that a run would return, if it ended in the thread's latest state."""
        accessor = await self.reader(await self.get(thread_id))
        state = await accessor.aget(thread_config(thread_id))
        output = output_of(accessor.graph if accessor.has_graph else None, state)
        return jsonio.dumps(await accessor.arender(thread_id, output))

    async def writer(self, thread: Thread, saver: Saver) -> CheckpointStateAccessor:
        """Return an accessor that writes to `saver`. Writes never degrade."""
        runtime, factory = server_runtime("threads.update", self.store), None
        try:
            factory, config = await self._recipe(thread)
            async with build_graph(factory, config, self.mode, runtime) as graph:
                return self._bind(graph, saver)
        except GraphUnavailableError:
            await self.gate(thread.thread_id)  # a delta thread is a conflict, whatever its graph
            if factory is None:
                await self.require_graph(thread)
            raise

    async def require_graph(self, thread: Thread) -> None:
        """Refuse a thread that has no graph. Unlike a broken graph, that is for callers to mend."""
        if not await self._has_graph(thread):
            raise ImpossibleRequestError(
                f"Thread {thread.thread_id} has no graph yet. Run one on it, or set `graph_id` in "
                "its metadata to one of the project's graphs."
            ) from None

    async def update_state(
        self, config: RunnableConfig, *steps: Sequence[StateUpdate]
    ) -> RunnableConfig:
        """Merge updates through the graph's reducers, and schedule what follows their nodes.

        Returns the config of the new checkpoint.
        """
        async with self._editing(config) as (thread, accessor):
            plain = partial(with_plain_messages, channels=accessor.graph.channels)
            return await accessor.aupdate_steps(
                await self._edit_config(config, thread, accessor.graph),
                [[each._replace(values=plain(each.values)) for each in step] for step in steps],
            )

    async def replace_state(
        self, config: RunnableConfig, values: Mapping[str, Any], as_node: str | None = None
    ) -> RunnableConfig:
        """Set `values` past their reducers, and schedule nothing. Any name will do as the node."""
        async with self._editing(config) as (_, accessor):
            values = with_plain_messages(values, accessor.graph.channels)
            return await accessor.areplace(config, values, as_node=as_node or "manual_state_update")

    async def patch_state(self, config: RunnableConfig, patch: StatePatch) -> Edit:
        """Apply a JSON Patch to a checkpoint's stored values, past their reducers."""
        async with self._editing(config, publish=not patch.dry_run) as (thread, accessor):
            config = await self._edit_config(config, thread, accessor.graph)
            return await edit_state(accessor, config, patch)

    async def _edit_config(
        self, config: RunnableConfig, thread: Thread, graph: Any
    ) -> RunnableConfig:
        """Name the graph in the new checkpoint, and give its edges the last run's settings."""
        if graph_id := thread.record.get("graph_id"):
            config = {**config, "metadata": {"graph_id": graph_id}}
        return for_edges(config, graph, thread.record, await self._settings(thread))

    @asynccontextmanager
    async def _editing(
        self, config: RunnableConfig, *, publish: bool = True
    ) -> AsyncIterator[tuple[Thread, CheckpointStateAccessor]]:
        """Hold the thread. What the block writes is stored at its end, or not at all."""
        thread_id = config["configurable"]["thread_id"]
        await self.require(thread_id)  # a hold on an unknown id would leave a row behind
        async with self.runs().hold(thread_id) as journal:
            thread = await self.get(thread_id)  # a run may have ended, or a delete won
            accessor = await self.writer(thread, saver_for(self.checkpointer, journal))
            async with self.metering(thread):  # a conditional edge may ask a model
                yield thread, accessor
            if publish:
                await self.publish(accessor, journal)

    def metering(self, thread: Thread) -> AbstractAsyncContextManager[None]:
        """Put the block's model calls down to the thread and the current user."""
        if self.ledger is None:
            return nullcontext()
        user, names = current_user.get(), (thread.assistant_name or "", thread.graph_name or "")
        spender = Spender(thread.thread_id, *names, user.identity if user else None)
        return self.ledger.metering(spender)

    async def publish(self, accessor: CheckpointStateAccessor, journal: Journal) -> str | None:
        """Tell search and streams of a held thread's new state. Returns its checkpoint's id."""
        checkpoint_id = await self._summarize(accessor, journal)
        data = jsonio.dumps({"checkpoint_id": checkpoint_id})
        journal.add_event(Event(STATE_UPDATED, [data], keep=_STATE_EVENT_SECONDS))
        return checkpoint_id

    async def create(
        self,
        new: NewThread,
        *,
        exist_ok: bool = False,
        supersteps: Sequence[Sequence[StateUpdate]] = (),
        first_checkpoint: bool = False,
    ) -> Thread:
        """Make a thread. `supersteps` seed its state; `first_checkpoint` gives it an empty one."""
        if new.ttl:
            savers.require(self.checkpointer, new.ttl["strategy"])
        record, is_new = await self.threads.create(new)
        thread, config = Thread(record), thread_config(new.thread_id)
        if not is_new:
            if exist_ok:
                return thread
            raise ConflictError(f"Thread {new.thread_id} exists already")
        if supersteps:
            had_checkpoints = await read_metadata(self.checkpointer, config) is not None
            try:
                await self.update_state(config, *supersteps)
            except Exception:
                if not had_checkpoints:
                    await self.delete(new.thread_id)
                raise
            return await self.get(new.thread_id)
        if first_checkpoint:
            with suppress(ThreadBusyError):  # a run has come first, and writes its own
                async with self.runs().hold(new.thread_id) as journal:
                    saver = saver_for(self.checkpointer, journal)
                    if await read_metadata(saver, config) is None:
                        await self._without_graph(saver, "").astart(new.thread_id, new.metadata)
        return thread

    async def update(
        self, thread_id: str, metadata: Mapping[str, Any], ttl: Ttl | None = None
    ) -> Thread:
        if ttl:
            savers.require(self.checkpointer, ttl["strategy"])
        thread = await self.get(thread_id)
        if not thread.has_row:
            await self.threads.create(NewThread(thread_id, thread.record["metadata"]))
        if record := await self.threads.update(thread_id, metadata, ttl=ttl):
            return Thread(record)
        raise NotFoundError("Thread", thread_id)

    async def delete(self, thread_id: str, *, cancel_runs: bool = False) -> None:
        """Delete a thread in any mode. With `cancel_runs` a busy one is no conflict."""
        runs = self.runs()
        if isinstance(self.threads, SqlThreadMetaStore) and runs.store.database.ring:
            record = await self.threads.get(thread_id)
            if record and "problem" in record and record["status"] == "busy":
                return await self.threads.delete_unreadable(thread_id, runs.store.events)
        for tries_left in reversed(range(_DELETE_TRIES)):
            try:
                async with runs.hold(thread_id) as journal:
                    return await self.erase(journal)
            except ThreadBusyError:
                if not (cancel_runs and tries_left):
                    raise
            reason = "The thread was deleted"
            await runs.cancel(thread_id, {"action": "interrupt", "reason": reason}, wait=True)
        return None

    async def erase(self, journal: Journal) -> None:
        """Delete the held thread."""
        # The SQL store of threads takes the checkpoints of its database with it, atomically.
        if not isinstance(self.threads, SqlThreadMetaStore) or (
            saver_for(self.checkpointer, journal) is self.checkpointer
        ):
            await self.checkpointer.adelete_thread(journal.thread_id)
        await self.threads.delete(journal.thread_id, journal)

    async def copy(
        self, source: Thread, claim: Callable[[NewThread], Awaitable[None]] | None = None
    ) -> Thread:
        """Copy a thread with its whole history. `claim` may change the copy's row, or refuse."""
        savers.require(self.checkpointer, "copy")
        await self.gate(source.thread_id)
        new = source.offspring(source.record["metadata"])
        if claim:
            await claim(new)
        await self.checkpointer.acopy_thread(source.thread_id, new.thread_id)
        await self.refresh(Thread((await self.threads.create(new))[0]))
        return await self.get(new.thread_id)

    async def prune(self, thread_id: str, strategy: Literal["delete", "keep_latest"]) -> None:
        savers.require(self.checkpointer, strategy)
        if strategy == "delete":
            return await self.delete(thread_id, cancel_runs=True)
        async with self.runs().hold(thread_id) as journal:
            return await saver_for(self.checkpointer, journal).aprune(
                [thread_id], strategy=strategy
            )

    async def refresh(self, thread: Thread) -> None:
        """Bring what search shows of a thread up to date with its checkpoints."""
        async with self.runs().hold(thread.thread_id) as journal:
            saver = saver_for(self.checkpointer, journal)
            try:
                accessor = await self.writer(thread, saver)
            except (GraphUnavailableError, ImpossibleRequestError) as error:
                accessor = self._without_graph(saver, str(error))
            with suppress(GraphUnavailableError):
                await self._summarize(accessor, journal)

    async def _summarize(self, accessor: CheckpointStateAccessor, journal: Journal) -> str | None:
        """Record the latest state, and return its checkpoint's id."""
        reader = accessor.reading(journal.thread_id)
        state = await latest_state(reader, journal.thread_id)
        await self.threads.summarize(
            journal.thread_id, await summarize(reader, state, journal), journal
        )
        checkpoint_id: str | None = state.config["configurable"].get("checkpoint_id")
        return checkpoint_id

    async def _has_graph(self, thread: Thread) -> bool:
        """Whether the thread has run a graph, or names one that the project has."""
        name = thread.graph_name
        if name and self.lookup_assistant and not thread.record.get("graph_id"):
            try:
                await self.lookup_assistant(name)
            except NotFoundError:
                return False
        return name is not None

    async def _settings(self, thread: Thread) -> dict[str, Any]:
        """Return the settings of the last run. Of its secrets, only the assistant's are left."""
        settings = thread.record.get("settings") or {}
        if not self.secrets.has_masks(settings):
            return settings
        kept: dict[str, Any] = {}
        if self.lookup_assistant and (name := thread.assistant_name):
            with suppress(NotFoundError, ForbiddenError):
                kept = (await self.lookup_assistant(name)).definition.context
        config = settings["config"]
        configurable = self.secrets.inherited(config.get("configurable", {}), kept)
        context = self.secrets.inherited(settings["context"], kept)
        return {"config": config | {"configurable": configurable}, "context": context}

    async def _recipe(self, thread: Thread) -> tuple[Factory, dict[str, Any]]:
        """Return the thread's factory, and the config of its last run."""
        name, settings = thread.graph_name, await self._settings(thread)
        if name and self.lookup_assistant and not thread.record.get("graph_id"):
            with suppress(NotFoundError):
                definition = (await self.lookup_assistant(name)).definition
                name, settings = definition.graph_id, {"config": definition.config}
        config = dict(settings.get("config") or {})
        ids = {"graph_id": name, "assistant_id": thread.record["assistant_id"]}
        config["configurable"] = callers_settings(config.get("configurable", {})) | ids
        config["configurable"]["thread_id"] = thread.thread_id
        try:
            return self.resolve_factory(name), config
        except GraphUnavailableError:
            raise
        except Exception as error:  # from the resolver of an application that embeds us
            raise GraphUnavailableError(f"The graph is unknown: {describe(error)}") from error

    def _bind(self, graph: Any, saver: Saver) -> CheckpointStateAccessor:
        return CheckpointStateAccessor.bind(graph, saver, mode=self.mode, store=self.store)

    def _without_graph(self, saver: Saver, problem: str) -> CheckpointStateAccessor:
        return CheckpointStateAccessor.without_graph(saver, mode=self.mode, problem=problem)


def tell_of_title(
    events: EventStore, transaction: Transaction, thread: ThreadKey, changed: Mapping[str, Any]
) -> None:
    """Store an event, if the metadata that has `changed` has the title."""
    if TITLE_KEY in changed:
        renamed = Event(THREAD_RENAMED, [jsonio.dumps({"title": changed[TITLE_KEY]})])
        events.append(transaction, thread, [renamed])
