"""What every route does around its handler: read a JSON body, and turn errors into responses."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import structlog
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from deerflow.errors import DeerflowError

from .auth.rules import UNTIL_REFUSED_KEY
from .bodies import read_json
from .errors import error_response, status_of
from .middleware.request_log import log_fields
from .services import runtime_of
from .sse import LiveResponse

logger = structlog.get_logger(__name__)

Handler = Callable[[Request], Awaitable[Response]]
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def streams(endpoint: Endpoint) -> Endpoint:
    """Mark a route whose response may stay open, and so counts against `max_open_streams`."""
    vars(endpoint)["streams"] = True
    return endpoint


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


def _counted(handler: Handler) -> Handler:
    """Count a stream against the limit, from before its run is made until it closes."""

    async def handle(request: Request) -> Response:
        with ExitStack() as stack:
            give_back = stack.callback(runtime_of(request).streams.take())
            response = await handler(request)
            if isinstance(response, LiveResponse):
                response.on_close.insert(0, lambda _: give_back())
                response.until_refused = request.scope.get(UNTIL_REFUSED_KEY)
                stack.pop_all()
            return response

    return handle


class GatewayRoute(APIRoute):
    """Maps errors itself, so that a router works the same in an application that embeds it."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handler: Handler = super().get_route_handler()
        if getattr(self.endpoint, "streams", False):
            handler = _counted(handler)

        async def handle(request: Request) -> Response:
            try:
                if self.body_field is not None:
                    request = _ParsedRequest(request, await read_json(request))
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except (DeerflowError, RequestValidationError) as error:
                if status_of(error) >= 500:
                    logger.error("request failed", **log_fields(request.scope), cause=error)
                return error_response(error)

        return handle


def make_router(tag: str, prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=GatewayRoute)
