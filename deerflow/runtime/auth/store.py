"""The long-term store as one user may use it: each operation passes the project's handler."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchOp,
)

from deerflow.errors import AuthHandlerError, ForbiddenError
from deerflow.runtime.auth.policy import Policy
from deerflow.runtime.auth.users import User


class ScopedStore(BaseStore):
    """Restricts nothing until `for_user` has given it a user."""

    def __init__(self, store: BaseStore, policy: Policy, *, in_graph: bool) -> None:
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self.user: User | None = None
        self._store, self._policy, self._in_graph = store, policy, in_graph
        self._loop = asyncio.get_running_loop()

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(await self._scoped(list(ops)))

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        if self.user is None:
            return self._store.batch(ops)
        scoping = self._scoped(list(ops))
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            scoped = asyncio.run_coroutine_threadsafe(scoping, self._loop).result()
        else:  # async code has made a sync call, and so blocks the loop that the handler needs
            with ThreadPoolExecutor(1) as thread:
                scoped = thread.submit(asyncio.run, scoping).result()
        return self._store.batch(scoped)

    async def _scoped(self, ops: list[Op]) -> list[Op]:
        return [await self.scope(self.user, op) for op in ops] if self.user else ops

    async def scope(self, user: User, op: Op) -> Op:
        """Return the operation as the handler leaves it for this user."""
        action, value = _described(op)
        asked = value["namespace"] or ()
        # A catch-all is written with requests in mind. It may move a graph's items, not bar them.
        is_lenient = self._in_graph and not self._policy.has_own_handler("store", action)
        try:
            scope = await self._policy.ask(user, "store", action, value)
        except (ForbiddenError, AuthHandlerError):
            if is_lenient:
                return op
            raise
        namespace = value["namespace"] = _checked(value.get("namespace") or (), asked)
        if scope and not is_lenient and namespace == asked and asked[:1] != (user.identity,):
            raise ForbiddenError(
                f"The handler for store.{action} returned a filter, and store items have no "
                "metadata to filter. Add an @auth.on.store handler that sets or checks `namespace`."
            )
        return _changed(op, value)


def for_user(store: BaseStore, user: User | None) -> BaseStore:
    if user and isinstance(store, ScopedStore):
        store = copy(store)
        store.user = user
    return store


def _described(op: Op) -> tuple[str, dict[str, Any]]:
    match op:
        case GetOp():
            return "get", {"namespace": tuple(op.namespace), "key": op.key}
        case PutOp(value=None):
            return "delete", {"namespace": tuple(op.namespace), "key": op.key}
        case PutOp():
            return "put", op._asdict() | {"namespace": tuple(op.namespace)}
        case SearchOp():
            value = op._asdict()
            return "search", {"namespace": tuple(value.pop("namespace_prefix")), **value}
    value = op._asdict()
    paths = {each.match_type: tuple(each.path) for each in value.pop("match_conditions") or ()}
    ends = {"namespace": paths.get("prefix"), "suffix": paths.get("suffix")}
    return "list_namespaces", ends | value


def _changed(op: Op, value: dict[str, Any]) -> Op:
    changes = {name: value[name] for name in op._fields if name in value}
    if isinstance(op, SearchOp):
        changes["namespace_prefix"] = value["namespace"]
    elif isinstance(op, ListNamespacesOp):
        ends = [
            MatchCondition("prefix", value["namespace"]),
            MatchCondition("suffix", tuple(value.get("suffix") or ())),
        ]
        changes["match_conditions"] = tuple(end for end in ends if end.path)
    return op._replace(**changes)


def _checked(namespace: Iterable[Any], asked: tuple[str, ...]) -> tuple[str, ...]:
    """A label that the handler adds is often the user's id, which must not act as a pattern."""
    if isinstance(namespace, str):
        raise AuthHandlerError("The handler for the store set `namespace` to a string, not a tuple")
    labels = tuple(namespace)
    for label in labels:
        is_valid = isinstance(label, str) and label and "." not in label and "\0" not in label
        is_added = labels.count(label) > asked.count(label)
        if is_added and (label == "*" or not is_valid):
            raise ForbiddenError(
                f"The handler for the store put {label!r} in the namespace. A label is a string "
                "that is not empty or *, and has no period: encode an id such as an email address."
            )
    return labels
