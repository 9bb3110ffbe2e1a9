"""One format for the log: ours, the libraries' and the graphs'."""

import io
import logging
import sys

import structlog

from deerflow.config.operations import LogConfig, TelemetryConfig
from deerflow.errors import MissingExtraError

#: Libraries whose lesser lines are noise, or show URLs and headers.
_QUIET = (
    "alembic",
    "httpcore",
    "httpcore2",
    "httpx",
    "httpx2",
    "mcp.server",
    "openai",
    "urllib3",
    "uvicorn",
)


def configure_logging(config: LogConfig | None = None) -> None:
    config = config or LogConfig()
    level = logging.getLevelNamesMapping()[config.level.upper()]
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that what a node prints shows in a pipe too
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(level),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.ExtraAdder(), *shared],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *_ends(config)],
        )
    )
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)
    for name in _QUIET:
        logging.getLogger(name).setLevel(max(level, logging.WARNING))


def _ends(config: LogConfig) -> list[structlog.typing.Processor]:
    """Tracebacks are plain, without local variables, which may hold credentials."""
    if config.format == "json":
        return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    plain = structlog.dev.plain_traceback
    colors = sys.stderr.isatty() if config.color is None else config.color
    return [structlog.dev.ConsoleRenderer(colors=colors, exception_formatter=plain)]


def configure_tracing(config: TelemetryConfig) -> None:
    if config.otlp_endpoint:
        try:
            from deerflow_cli.tracing import export_traces
        except ImportError as error:
            raise MissingExtraError("telemetry.otlp_endpoint", "otel", error) from None
        export_traces(str(config.otlp_endpoint))
