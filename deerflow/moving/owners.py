"""Putting an owner where the project's `auth` looks for one. Only its handlers know where."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, cast

from langgraph.store.base import GetOp
from langgraph.store.memory import InMemoryStore

from deerflow.errors import AuthHandlerError, ForbiddenError
from deerflow.moving.records import SourceItem
from deerflow.persistence.assistants import Definition
from deerflow.persistence.crons import Cron
from deerflow.runtime.auth.policy import Policy, as_uuid
from deerflow.runtime.auth.store import ScopedStore
from deerflow.runtime.auth.users import User
from deerflow.runtime.permissions.access import Access, Authorizer, claimed
from deerflow.runtime.permissions.assistants import claim_assistant
from deerflow.runtime.permissions.crons import claim_cron

Metadata = dict[str, Any]

_REFUSALS = (ForbiddenError, AuthHandlerError)
_WAY_OUT = "Name the key of the metadata that says whose it is with --owner-key."


@dataclass(frozen=True, slots=True)
class Owners:
    #: None for a project without `auth`.
    authorizer: Authorizer | None = None
    #: The key of the metadata to write an owner to, instead of asking the handlers.
    key: str | None = None
    #: Whether the handlers for the store also apply to graphs.
    scopes_graphs: bool = True

    @property
    def policy(self) -> Policy | None:
        return self.authorizer.policy if self.authorizer else None

    async def of_thread(self, owner: User | None, thread_id: str, metadata: Metadata) -> Metadata:
        named = {"thread_id": as_uuid(thread_id)}

        async def create(access: Access) -> Metadata:
            value = named | {"metadata": deepcopy(metadata), "if_exists": "raise"}
            return claimed(await access.ask("threads", "create", value), value)

        search: Metadata = {"values": {}, "status": None, "ids": None}
        return await self._owned(owner, "threads", named, search, metadata, create)

    async def of_assistant(
        self, owner: User | None, assistant_id: str, definition: Definition
    ) -> Metadata:
        async def create(access: Access) -> Metadata:
            await claim_assistant(access, assistant_id, copy := deepcopy(definition), "raise")
            return copy.metadata

        named, search = {"assistant_id": as_uuid(assistant_id)}, {"graph_id": None}
        return await self._owned(owner, "assistants", named, search, definition.metadata, create)

    async def of_cron(self, owner: User | None, cron: Cron) -> Metadata:
        async def create(access: Access) -> Metadata:
            await claim_cron(access, copy := replace(cron, options=deepcopy(cron.options)))
            return copy.metadata

        named, search = (
            {"cron_id": as_uuid(cron.cron_id)},
            {"assistant_id": None, "thread_id": None},
        )
        return await self._owned(owner, "crons", named, search, cron.metadata, create)

    async def namespace_of(self, item: SourceItem) -> tuple[str, ...] | None:
        """Return where its owner will look for an item, or None if no handler says where."""
        if item.owner is None:
            return item.namespace if item.asked is None else item.asked
        if self.policy is None:
            return item.namespace if item.asked is None else None
        try:
            return await self._scoped(self.policy, item.owner, item)
        except _REFUSALS as error:
            if self.key:
                return None
            raise ForbiddenError(
                f"The project's auth refuses its owner: {error}. With --owner-key it keeps its "
                "namespace."
            ) from None

    async def _scoped(
        self, policy: Policy, owner: User, item: SourceItem
    ) -> tuple[str, ...] | None:
        store = ScopedStore(InMemoryStore(), policy, in_graph=item.asked is None)

        async def scoped(namespace: tuple[str, ...]) -> tuple[str, ...]:
            return cast(GetOp, await store.scope(owner, GetOp(namespace, item.key))).namespace

        if item.asked is None:
            return await scoped(item.namespace) if self.scopes_graphs else item.namespace
        # Without the source's prefix, it must still be apart from other users' items.
        with suppress(ForbiddenError):
            if (found := await scoped(item.asked)) != item.asked or owner.identity in found:
                return found
        found = await scoped(item.namespace)  # a client may have sent the prefix itself
        return None if found == item.namespace else found

    async def _owned(
        self,
        owner: User | None,
        resource: str,
        named: Mapping[str, Any],
        search: Mapping[str, Any],
        metadata: Metadata,
        create: Callable[[Access], Awaitable[Metadata]],
    ) -> Metadata:
        """Return metadata with which the owner finds it. It is changed only if it has to be."""
        if owner and self.key:
            return metadata | {self.key: owner.identity}
        if not (self.authorizer and (access := self.authorizer.access(owner))):
            return metadata
        page = {**search, "metadata": {}, "limit": 10, "offset": 0}
        try:
            scopes = [await access.ask(resource, "read", dict(named))]
            with suppress(ForbiddenError):  # a project may let no user search
                scopes.append(await access.ask(resource, "search", page))
            filters = [scope for scope in scopes if scope]
            if all(scope.admits(metadata) for scope in filters):
                return metadata
            stamped = await create(access)
        except _REFUSALS as error:
            raise ForbiddenError(
                f"The project's auth refuses its owner: {error}. {_WAY_OUT}"
            ) from None
        for candidate in (stamped | metadata, metadata | stamped):
            if all(scope.admits(candidate) for scope in filters):
                return candidate
        raise ForbiddenError(f"Its owner would not find it under the project's auth. {_WAY_OUT}")
