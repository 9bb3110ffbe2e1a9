"""The settings of the log and of tracing."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, HttpUrl

from deerflow.config.files import Section


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class LogConfig(Section):
    format: Annotated[Literal["console", "json"], BeforeValidator(_lower)] = "console"
    """`console` for people, or `json` with one object on each line."""
    level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    """The least level that is logged."""
    color: bool | None = None
    """Whether the format `console` has colors. By default it has on a terminal."""
    requests: bool = False
    """Whether each request is logged."""


class TelemetryConfig(Section):
    otlp_endpoint: HttpUrl | None = None
    """The OpenTelemetry collector to send traces to, over HTTP. Without one nothing is sent."""
