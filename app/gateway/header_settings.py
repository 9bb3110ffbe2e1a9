"""The request headers that a run's graph gets to see."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from starlette.requests import HTTPConnection

from app.gateway.services import runtime_of
from deerflow import jsonio
from deerflow.errors import InvalidInputError


def settings_from_headers(request: HTTPConnection) -> dict[str, str]:
    rules = runtime_of(request).project.http.configurable_headers
    if not rules.includes:
        return {}
    headers = request.headers
    return {name: ", ".join(headers.getlist(name)) for name in headers if rules.admits(name)}


def trace_from_headers(request: HTTPConnection) -> dict[str, Any]:
    """Return the caller's LangSmith trace, under the keys that a factory needs to continue it."""
    if not (parent := request.headers.get("langsmith-trace")):
        return {}
    trace: dict[str, Any] = {"langsmith-trace": parent}
    for item in ",".join(request.headers.getlist("baggage")).split(","):
        name, _, value = item.strip().partition("=")
        if name == "langsmith-project":
            trace[name] = unquote(value)
        elif name == "langsmith-tags":
            trace[name] = unquote(value).split(",")
        elif name == "langsmith-metadata":
            with suppress(InvalidInputError):  # a proxy may cut baggage short, and the run is sound
                trace[name] = jsonio.loads(unquote(value))
    return trace
