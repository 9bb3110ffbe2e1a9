"""What every route does around its handler: read a JSON body, and turn errors into responses."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import fastapi.routing
import structlog
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute

from app.gateway.bodies import read_json
from app.gateway.errors import error_response, status_of
from app.gateway.observer import log_fields
from app.gateway.responses import LiveResponse
from app.gateway.services import runtime_of
from deerflow.errors import DeerflowError

logger = structlog.get_logger(__name__)

Handler = Callable[[Request], Awaitable[Response]]

#: A route whose path ends in one of these keeps its response open.
_STREAMS = ("/stream", "/events", "/wait", "/join")

#: The routes in a list, with those of included routers. An older FastAPI keeps them flat itself.
flat_routes: Callable[[Sequence[BaseRoute]], Iterator[Any]] = getattr(
    fastapi.routing, "iter_route_contexts", iter
)


class _ParsedRequest(Request):
    """A request whose body is JSON whatever its `Content-Type`: Studio sends `text/plain`."""

    def __init__(self, request: Request, document: Any) -> None:
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._document = document

    async def body(self) -> bytes:
        return b"{}"  # FastAPI asks only whether there is one

    async def json(self) -> Any:
        return self._document


def _in_a_slot(handler: Handler) -> Handler:
    """Count a stream against the limit, from before its run is made until it closes."""

    async def handle(request: Request) -> Response:
        slots = runtime_of(request).streams
        with ExitStack() as stack:
            slots.take()
            stack.callback(slots.give_back)
            response = await handler(request)
            if isinstance(response, LiveResponse):
                response.on_close.insert(0, lambda _: slots.give_back())
                stack.pop_all()
            return response

    return handle


class GatewayRoute(APIRoute):
    """Maps errors itself, so that a router works the same in an application that embeds it."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handler: Handler = super().get_route_handler()
        if self.path.endswith(_STREAMS):
            handler = _in_a_slot(handler)

        async def handle(request: Request) -> Response:
            try:
                if self.body_field is not None:
                    request = _ParsedRequest(request, await read_json(request))
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except (DeerflowError, RequestValidationError) as error:
                if status_of(error) >= 500:
                    logger.error("request failed", **log_fields(request.scope), cause=str(error))
                return error_response(error)

        return handle


def make_router(tag: str, prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=GatewayRoute)
