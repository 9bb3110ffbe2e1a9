"""One user's rights, as they apply to what is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from deerflow import jsonio
from deerflow.errors import AuthHandlerError, ConflictError, ForbiddenError, NotFoundError
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.thread_meta.base import NewThread, ThreadMetaStore, ThreadQuery
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.auth.policy import Policy, as_uuid
from deerflow.runtime.auth.users import User, without_secrets
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.gate import Saver, read_metadata

ThreadAction = Literal["read", "update", "delete"]


@dataclass(frozen=True, slots=True)
class Authorizer:
    """A project's policy, and the threads that it is applied to."""

    policy: Policy
    threads: ThreadMetaStore
    checkpointer: Saver

    def access(self, user: User | None) -> "Access | None":
        """Without a user there is nothing to restrict: that is the project's own code."""
        return Access(self, user) if user else None

    async def metadata_of(self, thread_id: str) -> dict[str, Any] | None:
        """Return None if there is no such thread. One with only checkpoints is nobody's."""
        return (await self.look_up(thread_id))[0]

    async def look_up(self, thread_id: str) -> tuple[dict[str, Any] | None, Exception | None]:
        """Like `metadata_of`, with the reason if that could not be decrypted and so verified."""
        if "\0" in thread_id:
            return None, None
        if record := await self.threads.get(thread_id):
            return record["metadata"], record.get("problem")
        saved = await read_metadata(self.checkpointer, thread_config(thread_id))
        return None if saved is None else {}, None

    async def owner_of(self, thread_id: str) -> User | None:
        """Return who made the thread, with the permissions of that time and no other fields."""
        if not (record := await self.threads.get(thread_id)):
            raise NotFoundError("Thread", thread_id)
        owner = record.get("owner")
        return User(owner) if owner else None


@dataclass(frozen=True, slots=True)
class Access:
    """What a handler's filter does not admit is not found, exactly as if it did not exist."""

    authorizer: Authorizer
    user: User

    async def ask(self, resource: str, action: str, value: dict[str, Any]) -> MetadataFilter | None:
        return await self.authorizer.policy.ask(self.user, resource, action, value)

    async def thread(
        self, thread_id: str, action: ThreadAction, *, may_be_new: bool = False, **more: Any
    ) -> MetadataFilter | None:
        """Refuse unless the user may do this to the thread. `more` is for the handler."""
        scope = await self.ask("threads", action, {"thread_id": as_uuid(thread_id), **more})
        if scope:
            metadata, problem = await self.authorizer.look_up(thread_id)
            if not (may_be_new if metadata is None else scope.admits(metadata)):
                raise NotFoundError("Thread", thread_id)
            if problem and action != "delete":
                raise problem
        return scope

    async def cancel(self, thread_id: str, action: str) -> None:
        scope = await self.ask(
            "threads", "update", {"thread_id": as_uuid(thread_id), "action": action, "metadata": {}}
        )
        if scope:
            require(scope, await self.authorizer.metadata_of(thread_id), "Thread", thread_id)

    async def new_thread(self, new: NewThread, *, exist_ok: bool = False) -> None:
        """Make `new` the user's. Raises `ConflictError` if its id is that of a hidden thread."""
        value = {
            "thread_id": as_uuid(new.thread_id),
            "metadata": dict(new.metadata),
            "if_exists": "do_nothing" if exist_ok else "raise",
            **({"ttl": dict(new.ttl)} if new.ttl else {}),
        }
        scope = await self.ask("threads", "create", value)
        new.metadata, new.owner = claimed(scope, value), without_secrets(self.user)
        if (metadata := await self.authorizer.metadata_of(new.thread_id)) is not None:
            await self.existing_thread(new.thread_id, metadata)

    async def existing_thread(self, thread_id: str, metadata: Mapping[str, Any]) -> None:
        """Creating a thread that exists shows it, so that takes the right to read it."""
        scope = await self.ask("threads", "read", {"thread_id": as_uuid(thread_id)})
        if scope and not scope.admits(metadata):
            raise ConflictError(f"Thread {thread_id} exists already")

    async def thread_patch(self, thread_id: str, patch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metadata to merge into the thread's."""
        value = {"thread_id": as_uuid(thread_id), "metadata": dict(patch)}
        scope = await self.ask("threads", "update", value)
        current = require(scope, await self.authorizer.metadata_of(thread_id), "Thread", thread_id)
        return patched(scope, current, patch, value)

    async def thread_search(self, query: ThreadQuery) -> None:
        """Narrow `query` to the threads that the user may find."""
        value = {name: getattr(query, name) for name in ("values", "status", "limit", "offset")}
        value["metadata"] = dict(query.metadata)
        value["ids"] = query.ids and [as_uuid(thread_id) for thread_id in query.ids]
        query.scope = await self.ask("threads", "search", value)
        query.metadata = metadata_in(value)

    async def use_assistant(self, assistant: Assistant) -> None:
        """A graph's own assistant is everyone's to run. Any other takes the right to read it."""
        if assistant.assistant_id != default_assistant_id(assistant.definition.graph_id):
            await self.assistant(assistant, "read", assistant.assistant_id)

    async def draw(self, assistant: Assistant) -> None:
        """For the graph of a user's thread. A graph's own assistant takes only no refusal."""
        if assistant.assistant_id != default_assistant_id(assistant.definition.graph_id):
            return await self.use_assistant(assistant)
        await self.ask("assistants", "read", {"assistant_id": as_uuid(assistant.assistant_id)})
        return None

    async def assistant(
        self, assistant: Assistant, action: str, name: str, **more: Any
    ) -> MetadataFilter | None:
        """Refuse unless the user may do this to the assistant, which was asked for as `name`."""
        value = {"assistant_id": as_uuid(assistant.assistant_id), **more}
        scope = await self.ask("assistants", action, value)
        require(scope, assistant.definition.metadata, "Assistant", name)
        return scope


def require(
    scope: MetadataFilter | None, metadata: dict[str, Any] | None, kind: str, name: str
) -> dict[str, Any]:
    if metadata is None or (scope and not scope.admits(metadata)):
        raise NotFoundError(kind, name)
    return metadata


def metadata_in(value: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata as a handler has left it, in the types that JSON has."""
    metadata = jsonio.loads(jsonio.dumps(value.get("metadata") or {}))
    if not isinstance(metadata, dict):
        raise AuthHandlerError("A handler set `metadata` to something that is not a dict")
    return metadata


def claimed(scope: MetadataFilter | None, value: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata of something new, which must be within its maker's filter."""
    if scope is None:
        return metadata_in(value)
    if not scope.admits(metadata := scope.completed(metadata_in(value))):
        raise ForbiddenError("metadata: with this metadata, what you create would not be yours")
    return metadata


def patched(
    scope: MetadataFilter | None,
    current: Mapping[str, Any],
    asked: Mapping[str, Any],
    value: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the patch in `value`. A client may neither take a thing over nor give it away."""
    changed = {
        key: new
        for key, new in metadata_in(value).items()
        if key not in current or jsonio.dumps(current[key]) != jsonio.dumps(new)
    }
    if scope:
        by_client = {key for key in changed if key in asked and asked[key] == changed[key]}
        if fixed := by_client & scope.exact_keys:
            raise ForbiddenError(f"metadata.{min(fixed)}: says whose this is, so you cannot set it")
        if not scope.admits({**current, **changed}):
            raise ForbiddenError("metadata: with this change, it would no longer be yours")
    return {key: new for key, new in metadata_in(value).items() if key in asked} | changed
