"""What every route does around its handler: read a JSON body, and turn errors into responses."""

from collections.abc import Awaitable, Callable
from typing import Any

import structlog
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from app.gateway.errors import error_response, status_of
from deerflow import jsonio
from deerflow.config.app_config import get_app_config
from deerflow.errors import DeerflowError, InvalidInputError, TooLargeError

logger = structlog.get_logger(__name__)

#: The deepest nesting of a body. LangGraph's serializer gives up at about twice this.
MAX_JSON_DEPTH = 100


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


async def read_json(request: Request) -> Any:
    """Read the body within the limits. An empty one is an empty object."""
    limit = get_app_config().server.max_body_bytes
    too_large = TooLargeError(f"The body is larger than the limit of {limit:,} bytes")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return parse_json(bytes(body))


def parse_json(body: bytes) -> Any:
    document = jsonio.loads(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    if body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH:
        level = [document]
        for _ in range(MAX_JSON_DEPTH + 1):
            containers = [value for value in level if isinstance(value, dict | list)]
            level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
        if containers:
            raise InvalidInputError(f"The body is nested deeper than {MAX_JSON_DEPTH} levels")
    return {} if document is None else document


class GatewayRoute(APIRoute):
    """Maps errors itself, so that a router works the same in an application that embeds it."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handler: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                if self.body_field is not None:
                    request = _ParsedRequest(request, await read_json(request))
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except (DeerflowError, RequestValidationError) as error:
                if status_of(error) >= 500:
                    logger.error("request failed", path=request.url.path, cause=str(error))
                return error_response(error)

        return handle


def make_router(tag: str, prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=GatewayRoute)
