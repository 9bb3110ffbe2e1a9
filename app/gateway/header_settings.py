"""The request headers that a run's graph gets to see."""

from starlette.requests import HTTPConnection

from app.gateway.services import runtime_of


def settings_from_headers(request: HTTPConnection) -> dict[str, str]:
    rules = runtime_of(request).project.http.configurable_headers
    if not rules.includes:
        return {}
    headers = request.headers
    return {name: ", ".join(headers.getlist(name)) for name in headers if rules.admits(name)}
