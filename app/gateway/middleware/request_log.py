"""Counting, logging and tracing requests, and answering those that fail unexpectedly."""

import time
from collections.abc import Callable
from http import HTTPMethod
from typing import Any

import structlog
from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..responses import json_response

logger = structlog.get_logger(__name__)

_STATUSES = {"websocket.accept": 101, "websocket.close": 403}
_MAX_REQUEST_ID = 200


class RequestLogMiddleware:
    """Names a request by its route's template, as a path or a query may hold anything."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        start, has_begun = time.perf_counter(), False

        async def sending(message: Message) -> None:
            nonlocal has_begun
            await send(message)
            if not has_begun:
                has_begun = True
                status = message.get("status") or _STATUSES[message["type"]]
                _record(scope, status, time.perf_counter() - start)

        try:
            await self._app(scope, receive, sending)
        except Exception as error:
            logger.exception("request failed", **log_fields(scope))
            if not has_begun and scope["type"] == "http":
                detail = f"Internal error ({type(error).__name__}); see the log"
                await json_response({"detail": detail}, 500)(scope, receive, sending)


class RequestSpans:
    """Traces each request, for a FastAPI that does not do so itself."""

    def __init__(self, app: ASGIApp, exclude: Callable[[Scope], bool]) -> None:
        self._app, self._exclude = app, exclude

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_traced = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        if not is_traced or scope["type"] != "http" or self._exclude(scope):
            return await self._app(scope, receive, send)
        parent = propagate.extract(Headers(scope=scope))
        tracer = trace.get_tracer("deerflow")
        with tracer.start_as_current_span("request", parent, trace.SpanKind.SERVER) as span:

            async def sending(message: Message) -> None:
                if status := message.get("status"):
                    method, route = _name(scope)
                    span.update_name(f"{method} {route}")
                    span.set_attributes({"http.request.method": method, "http.route": route})
                    span.set_attribute("http.response.status_code", status)
                    if status >= 500:
                        span.set_status(trace.StatusCode.ERROR)
                await send(message)

            return await self._app(scope, receive, sending)


def log_fields(scope: Scope) -> dict[str, Any]:
    """Return what tells a request apart in the log."""
    method, route = _name(scope)
    given = scope.get("path_params", {})
    fields = {name: given[name] for name in ("thread_id", "run_id") if name in given}
    if request_id := request_id_of(scope):
        fields["request_id"] = request_id
    return {"method": method, "route": route, **fields}


def request_id_of(scope: Scope) -> str:
    header: bytes = dict(scope["headers"]).get(b"x-request-id", b"")
    return header[:_MAX_REQUEST_ID].decode("latin-1")


def _name(scope: Scope) -> tuple[str, str]:
    method = scope.get("method", "GET")
    route = getattr(scope.get("route"), "path", "unmatched")
    return method if method in HTTPMethod.__members__ else "OTHER", route


def _record(scope: Scope, status: int, seconds: float) -> None:
    if runtime := getattr(scope["app"].state, "runtime", None):
        runtime.metrics.count_request(*_name(scope), status, seconds)
        if runtime.config.log.requests:
            logger.info("request", **log_fields(scope), status=status, seconds=round(seconds, 4))
