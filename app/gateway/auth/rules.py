"""What a route says about who may call it, and what a handler asks about its caller.

With authentication on, `middleware.py` closes every route. One with `{thread_id}` in its path
needs no mark: its caller must be allowed to read that thread for a GET or a WebSocket, to delete
it for a DELETE, and else to update it. Any other route is refused until it has one of the marks
below, which go under the router's decorator.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, TypeVar

import fastapi.routing
from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute

from deerflow.errors import ForbiddenError, NotFoundError
from deerflow.persistence.thread_meta.base import NewThread, ThreadQuery
from deerflow.runtime.auth.users import User
from deerflow.runtime.permissions.access import Access
from deerflow.runtime.permissions.streams import StreamPermission
from deerflow.runtime.threads import Thread

from ..services import thread_service

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

#: A key of the ASGI scope, which nothing in a request can set.
ACCESS_KEY = "deerflow.access"
#: In a scope: a function that waits until the request's credentials are refused, and says why.
UNTIL_REFUSED_KEY = "deerflow.until_refused"
#: The routes in a list, with those of included routers. An older FastAPI keeps them flat itself.
flat_routes: Callable[[Sequence[BaseRoute]], Iterator[Any]] = getattr(
    fastapi.routing, "iter_route_contexts", iter
)


class Rule(Enum):
    #: Anyone may call it. If it takes a credential of its own, the handler checks that.
    PUBLIC = auto()
    #: Any authenticated caller may, since it shows nothing of a tenant's.
    SIGNED_IN = auto()
    #: The handler asks `access_of`, or makes its runs with `run_request`, which does.
    CHECKS_ITSELF = auto()
    #: It only reads its thread, whatever its method.
    READS_THREAD = auto()
    #: The same, and the thread need not exist yet. Its events must pass `stream_permission`.
    AWAITS_THREAD = auto()

    def __call__(self, endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["access_rule"] = self
        return endpoint


public = Rule.PUBLIC
signed_in = Rule.SIGNED_IN
checks_itself = Rule.CHECKS_ITSELF
reads_thread = Rule.READS_THREAD
awaits_thread = Rule.AWAITS_THREAD


def rule_of(endpoint: object) -> Rule | None:
    return getattr(endpoint, "access_rule", None)


def access_of(request: HTTPConnection) -> Access | None:
    """Return the caller's rights, or None if they are not restricted."""
    return request.scope.get(ACCESS_KEY)


def user_of_request(request: HTTPConnection) -> User | None:
    access = access_of(request)
    return access.user if access else None


def stream_permission(request: HTTPConnection, thread_id: str) -> StreamPermission | None:
    """Return what a stream that outlasts one run must ask about each event of a thread."""
    access = access_of(request)
    return StreamPermission(access, thread_id) if access else None


async def narrowed(request: HTTPConnection, query: ThreadQuery) -> ThreadQuery:
    """Return `query`, limited to the caller's threads. Its `scope` then admits their metadata."""
    if access := access_of(request):
        await access.thread_search(query)
    return query


async def create_own_thread(
    request: HTTPConnection, new: NewThread, *, exist_ok: bool, **how: Any
) -> Thread:
    """Make a thread as the caller's. `how` is for `ThreadService.create`."""
    if access := access_of(request):
        await access.new_thread(new, exist_ok=exist_ok)
    thread = await thread_service(request).create(new, exist_ok=exist_ok, **how)
    if access and thread.record.get("owner") != new.owner:  # someone else was quicker
        await access.existing_thread(new.thread_id, thread.record["metadata"])
    return thread


async def checked_patch(
    request: HTTPConnection, thread_id: str, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Return the metadata to merge into the thread's."""
    access = access_of(request)
    return await access.thread_patch(thread_id, metadata) if access else metadata


async def check_cancel(request: HTTPConnection, thread_id: str, action: str = "interrupt") -> None:
    if access := access_of(request):
        await access.cancel(thread_id, action)


async def is_allowed(check: Awaitable[object]) -> bool:
    """For a request that names many things, and passes over those that are not the caller's."""
    try:
        await check
    except (ForbiddenError, NotFoundError):
        return False
    return True
