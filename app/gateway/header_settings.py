"""The request headers that a run's graph gets to see."""

from starlette.requests import HTTPConnection


def settings_from_headers(request: HTTPConnection) -> dict[str, str]:
    return {}
