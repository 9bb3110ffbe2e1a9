"""From a caller's request to a stored run."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, cast

from deerflow.config.app_config import CheckpointMode
from deerflow.errors import (
    ConflictError,
    DeerflowError,
    InvalidInputError,
    NotFoundError,
    QueueFullError,
    ThreadBusyError,
)
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.idempotency import IdempotencyKey, RepeatedRequestError
from deerflow.persistence.journal import Step
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.base import NewThread, ThreadMetaStore, ThreadRecord, Ttl
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assistants import AssistantService, mirrored
from deerflow.runtime.auth.users import REQUEST_ID, USER_PREFIX, User, caller_of, harmless
from deerflow.runtime.checkpoint_mode import without_marker
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, savers
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.model import Admission, Run
from deerflow.runtime.options import CheckpointAddress, GraphConfig, RunOptions
from deerflow.runtime.permissions.access import Authorizer
from deerflow.runtime.permissions.runs import grant_run
from deerflow.runtime.runs import usage
from deerflow.runtime.runs.following import Follower
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.runs.store.aliases import Alias
from deerflow.runtime.tracing import current_traceparent

#: Keys of `configurable` that the server sets. So it does all that start with `_SERVER_PREFIXES`.
_SERVER_KEYS = frozenset(
    {"thread_id", "run_id", "assistant_id", "graph_id", REQUEST_ID, *CheckpointAddress.model_fields}
)
_SERVER_PREFIXES = ("__pregel", "__deerflow", "__is_for_execution__", USER_PREFIX)
#: In `configurable`: how clients of LangChain's Agent Server ask for `stream_protocol`.
_PROTOCOL_KEY = "__event_streaming_v2"


def callers_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that only the server may set. Clients send back configs as they got them."""
    return {
        key: value
        for key, value in settings.items()
        if key not in _SERVER_KEYS and not key.startswith(_SERVER_PREFIXES)
    }


def _split(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the public keys, and the private ones, which start with two underscores."""
    private = {key: value for key, value in settings.items() if key.startswith("__")}
    return {key: value for key, value in settings.items() if key not in private}, private


def _callers_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """It goes into checkpoints, where it must pass neither for the mode nor for the user."""
    return {k: v for k, v in without_marker(metadata).items() if not k.startswith(USER_PREFIX)}


@dataclass(frozen=True, slots=True)
class RunRequest:
    """What a caller asks for, by whichever protocol."""

    #: Without one the run gets a thread of its own, which lasts only with `keep_thread`.
    thread_id: str | None
    assistant_id: str
    options: RunOptions
    _: KW_ONLY
    #: Who must be allowed to run it, under a project's `auth`.
    user: User | None = None
    create_thread: bool = False
    keep_thread: bool = False
    #: Whether a stateless run's thread stays while it waits for an answer. The run that gives the
    #: answer names that thread, and is stateless too.
    keep_pause: bool = False
    #: The metadata of a thread that is made for the run. By default it is the run's.
    thread_metadata: dict[str, Any] | None = None
    #: Added to the run's `configurable`.
    from_headers: Mapping[str, Any] = field(default_factory=dict)
    request_id: str | None = None
    key: IdempotencyKey | None = None
    alias: Alias | None = None
    #: Whether the run counts its tokens and messages, and stays as an error if it is rolled back.
    is_accounted: bool = False


@dataclass(slots=True)
class PreparedRun:
    """A run that has passed every check, and is not stored yet."""

    run: Run
    #: The thread to make for it, if it has none.
    new_thread: NewThread | None
    #: Must be done in the transaction that stores it, and may refuse it there.
    check: Step | None = None
    key: IdempotencyKey | None = None
    alias: Alias | None = None
    #: Why it is refused, unless its key shows it to be the repeat of a request that was taken.
    objection: Exception | None = None


@dataclass(frozen=True, slots=True)
class RunLauncher:
    manager: RunManager
    assistants: AssistantService
    threads: ThreadMetaStore
    graphs: GraphRegistry
    checkpointer: Saver
    mode: CheckpointMode
    default_ttl: Ttl | None = None
    authorizer: Authorizer | None = None
    secrets: ContextSecrets = field(default_factory=ContextSecrets)

    async def start(self, request: RunRequest, *, streams: bool = True) -> Follower:
        """Check and store a run, and follow it from its first event.

        Without `streams` the caller only wants the result, which spares the run its tokens.
        """
        prepared = await self.prepare(request)
        subscription = self.manager.log.subscribe(prepared.run.thread_id)
        subscription.eager, prepared.run.awaited = streams, not streams
        with ExitStack() as stack:
            stack.enter_context(subscription)
            admission, run = await self.launch(prepared), prepared.run
            if admission.is_repeat:
                return await Follower.join(self.manager, run.thread_id, run.run_id, streams=streams)
            stack.pop_all()
        subscription.seek(admission.after_seq, admission.after_seq)
        return Follower(self.manager, run, subscription)

    async def prepare(self, request: RunRequest) -> PreparedRun:
        """Check a request, and lay its settings over the assistant's. Nothing is stored."""
        thread_id, options, user = request.thread_id, request.options, request.user
        create_thread, headers = request.create_thread, request.from_headers
        if options.multitask_strategy == "rollback":
            savers.require(self.checkpointer, "rollback")
        assistant, thread, gated = await self._look_up(request)
        run_id, grant = str(uuid.uuid4()), None
        options = self.secrets.for_run(options, assistant.definition.context)
        context_keys = _context_keys(assistant, options)
        if self.authorizer and (access := self.authorizer.access(user)):
            grant = await grant_run(
                access, assistant, thread_id, run_id, options, create_thread=create_thread
            )
            options = grant.options
        own_metadata = (
            options.metadata if request.thread_metadata is None else request.thread_metadata
        )
        inherited = thread["metadata"] if thread else {}
        options = _layered(assistant, inherited, options, harmless(headers))
        caller = caller_of(user, headers, request.request_id)
        options, caller = self.secrets.set_aside(options, caller)
        stateless = thread_id is None and not request.keep_thread
        if request.keep_pause and thread:
            stateless = not thread.get("listed", True)
        run = Run(
            run_id=run_id,
            thread_id=thread_id or str(uuid.uuid4()),
            assistant_id=assistant.assistant_id,
            graph_id=assistant.definition.graph_id,
            options=options,
            stateless=stateless,
            keeps_pause=stateless and request.keep_pause,
            caller=caller,
            survives_rollback=request.is_accounted,
            usage=usage.count() if request.is_accounted else None,
            models={},
            traceparent=current_traceparent(),
            context_keys=[key for key in context_keys if key in options.context],
        )
        if thread_id is None and options.checkpoint:
            raise InvalidInputError("checkpoint: a run without a thread has none to start from")
        if thread_id is not None and (options.checkpoint or gated is None):
            gated = await self._gate(thread_id, options.checkpoint)
        has_checkpoints = bool(gated)
        await self.graphs.require_runnable(run.graph_id)
        new = None
        if thread_id is None or create_thread or has_checkpoints:
            new = NewThread(
                run.thread_id,
                _callers_metadata(own_metadata),
                ttl=self.default_ttl,
                listed=not stateless,
            )
        if grant is None:
            return PreparedRun(run, new, None, request.key, request.alias)
        # A thread that is deleted meanwhile must not come back as nobody's.
        new = await grant.claim(new) if new and not thread else None
        return PreparedRun(run, new, grant.check, request.key, request.alias)

    async def launch(self, prepared: PreparedRun) -> Admission:
        """Store the run. If its key has made one before, `prepared.run` becomes that one."""
        run, key, store = prepared.run, prepared.key, self.manager.store

        def check(transaction: Transaction, thread: ThreadKey) -> None:
            if prepared.check:
                prepared.check(transaction, thread)
            if key:
                key.claim(transaction, run.run_id)
            if prepared.objection:
                raise prepared.objection
            if prepared.alias:
                prepared.alias.give(transaction, run.run_id)

        try:
            return await self.manager.submit(run, prepared.new_thread, also=check)
        except RepeatedRequestError as repeat:
            try:
                prepared.run, newest = await store.get(None, repeat.run_id)
            except NotFoundError:
                raise ConflictError(
                    f"This Idempotency-Key has made run {repeat.run_id}, which has been deleted"
                ) from None
            first = prepared.run.first_seq
            return Admission(newest if first is None else first - 1, None, [], is_repeat=True)

    async def launch_all(self, batch: Sequence[PreparedRun]) -> None:
        """Launch none if one would be refused, as the runs before it leave its thread."""
        await self._check_batch(batch)
        for prepared in batch:
            await self.launch(prepared)

    async def _check_batch(self, batch: Sequence[PreparedRun]) -> None:
        store = self.manager.store
        queued: dict[str, int] = {}
        new = 0
        for prepared in batch:
            made = await store.database.alookup(prepared.key.run_made) if prepared.key else None
            if made:
                continue
            new += 1
            thread_id, strategy = prepared.run.thread_id, prepared.run.options.multitask_strategy
            record = await self.threads.get(thread_id)
            if record is None and prepared.new_thread is None:
                raise NotFoundError("Thread", thread_id)
            is_busy = thread_id in queued or (record and record["status"] == "busy")
            if is_busy and strategy == "reject":
                raise ThreadBusyError(thread_id)
            if thread_id not in queued:
                queued[thread_id] = await store.queued(thread_id) if is_busy else 0
            queued[thread_id] += 1
            if strategy != "enqueue":
                queued[thread_id] = 1  # it takes the place of those that wait
            elif store.max_queued and queued[thread_id] > store.max_queued:
                raise QueueFullError(thread_id, store.max_queued)
        if new and (users := store.users) and (user := store.user_key(batch[0].run)) is not None:
            _, waiting = await store.database.aread(lambda t: users.counts(t, user))
            if waiting + new > users.max_queued:
                raise users.queue_is_full()

    async def _look_up(
        self, request: RunRequest
    ) -> tuple[Assistant, ThreadRecord | None, bool | None]:
        """Return the assistant, the thread and, if that is known, what `_gate` says of it."""
        thread_id, assistant = request.thread_id, self.assistants.for_run(request.assistant_id)
        if thread_id is None or self.manager.store.database.is_sqlite:
            return await assistant, await self.threads.get(thread_id) if thread_id else None, None

        async def gate() -> bool | None:
            with suppress(DeerflowError):  # it is raised again once the caller may know of it
                return await self._gate(thread_id)
            return None

        found = await asyncio.gather(assistant, self.threads.get(thread_id), gate())  # in one trip
        return cast(tuple[Assistant, ThreadRecord | None, bool | None], found)

    async def _gate(self, thread_id: str, checkpoint: CheckpointAddress | None = None) -> bool:
        """Refuse a thread that this mode cannot read. Returns whether it has checkpoints."""
        at = checkpoint.configurable() if checkpoint else {}
        gate = CheckpointStateAccessor.without_graph(self.checkpointer, mode=self.mode, problem="")
        return await gate.agate({"configurable": at | {"thread_id": thread_id}}) is not None


def _context_keys(assistant: Assistant, options: RunOptions) -> list[str]:
    """Return the keys that a schema may refuse. Settings that are sent again come in both forms."""
    own = {k: v for k, v in options.context.items() if k not in options.config.configurable}
    return list(_split(callers_settings(assistant.definition.context | own))[0])


def _layered(
    assistant: Assistant,
    thread_metadata: dict[str, Any],
    options: RunOptions,
    extra: dict[str, Any],
) -> RunOptions:
    """Lay the run's settings over the assistant's, key by key. The thread's metadata is between."""
    base, given = assistant.definition, options.config.plain()
    configurable = given.get("configurable", {})
    checkpoint = options.checkpoint
    if checkpoint is None and configurable.get("checkpoint_id"):
        try:
            checkpoint = CheckpointAddress.model_validate(configurable)
        except ValueError:
            raise InvalidInputError("config.configurable: not a checkpoint's address") from None
    # SDKs and wrappers add private keys to `configurable`, whichever of the two their caller uses.
    given["configurable"], private = _split(callers_settings(configurable))
    context, private_context = _split(callers_settings(options.context))
    given, context = mirrored(given, context)
    settings = callers_settings(base.context) | context | private | private_context
    config = base.config | given | {"configurable": settings | callers_settings(extra)}
    config["tags"] = list(dict.fromkeys([*base.config.get("tags", ()), *given.get("tags", ())]))
    config["metadata"] = _callers_metadata(
        base.config.get("metadata", {}) | given.get("metadata", {})
    )
    fields = {name: getattr(options, name) for name in RunOptions.model_fields}
    fields["config"] = GraphConfig.model_validate(config)
    # The server sets no key in `context`, so there a graph may have a `thread_id` of its own.
    own = {key: options.context[key] for key in options.context.keys() & _SERVER_KEYS}
    fields["context"] = settings | own
    fields["checkpoint"] = checkpoint
    fields["stream_protocol"] = options.stream_protocol or settings.get(_PROTOCOL_KEY) is True
    inherited = {
        key: value
        for key, value in _split(callers_settings(thread_metadata))[0].items()
        if key not in given.get("metadata", ())
    }
    fields["metadata"] = _callers_metadata(base.metadata | inherited | options.metadata)
    return RunOptions.model_construct(**fields)
