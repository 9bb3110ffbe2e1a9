"""One format for the log: ours, the libraries' and the graphs'."""

import io
import logging
import sys
import traceback
from collections.abc import Iterator

import structlog
from structlog.typing import EventDict

from deerflow import errors
from deerflow.config.operations import LogConfig, TelemetryConfig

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
#: The loggers whose errors may come from a graph, and so may quote a conversation.
_SERVERS = {"app", "asyncio", "deerflow", "deerflow_cli", "deerflow_gateway", "langgraph", "mcp"}
#: Errors whose messages name only ids and settings.
_HARMLESS = (
    errors.DamagedDataError,
    errors.DatabaseUnavailableError,
    errors.HoldLostError,
    errors.KeyUnavailableError,
)


class _Errors:
    """Renders an exception that is given as `cause`, and can leave out the messages of all."""

    hides_messages = False

    def __call__(self, _: object, __: str, event: EventDict) -> EventDict:
        hides = self.hides_messages and event.get("logger", "").partition(".")[0] in _SERVERS
        if isinstance(cause := event.get("cause"), BaseException):
            is_ours = isinstance(cause, errors.DeerflowError)
            shown = str(cause) if is_ours else errors.describe(cause)
            event["cause"] = _without_message(cause) if hides else shown
        if hides and (info := event.pop("exc_info", None)):
            error = sys.exception() if info is True else info[1] if type(info) is tuple else info
            event["exception"] = "".join(_stacks(error, set())).rstrip()
            if event["logger"] == "asyncio":  # whose further lines show the task and its error
                event["event"] = event["event"].partition("\n")[0]
        return event


_errors = _Errors()


def hide_error_messages(hides: bool) -> None:
    """Say whether the server logs only the type and the stack of an error from now on."""
    _errors.hides_messages = hides


def _without_message(error: BaseException) -> str:
    error = errors.causes_of(error)[0]
    return errors.describe(error) if isinstance(error, _HARMLESS) else type(error).__name__


def _stacks(error: BaseException | None, seen: set[int]) -> Iterator[str]:
    """Yield the traceback of `error`, after those of what has led to it."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield from _stacks(error.__cause__ or error.__context__, seen)
        for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _stacks(inner, seen)
        yield "Traceback (most recent call last):\n"
        yield from traceback.format_tb(error.__traceback__)
        yield f"{_without_message(error)}\n"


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
        _errors,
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
            raise errors.MissingExtraError("telemetry.otlp_endpoint", "otel", error) from None
        export_traces(str(config.otlp_endpoint))
