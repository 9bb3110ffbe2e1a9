"""The errors that callers are expected to handle. Each message names its cause."""

import asyncio
import shlex
import traceback
from collections.abc import Mapping, Sequence

#: What LangChain raises when it is to make a message of something that is none.
NOT_A_MESSAGE = (ValueError, TypeError, KeyError, AttributeError, NotImplementedError)
_MAX_CAUSES = 5
_MAX_TRACEBACK = 20_000
#: The modules whose frames lie between a run and a graph's own code.
_RUNNERS = (
    "langgraph.",
    "langchain_core.runnables.",
    "asyncio.",
    "concurrent.futures.",
    "deerflow.runtime.worker.",
)


class DeerflowError(Exception):
    """The base of every error in this module."""


class ConfigError(DeerflowError):
    """A setting, a config file or a project file is wrong."""


class MissingExtraError(ConfigError):
    """`what` takes a package that is not installed."""

    def __init__(self, what: str, extra: str, cause: ImportError) -> None:
        super().__init__(
            f"{what} needs the `{extra}` extra of deerflow-threads ({cause}). "
            f"Install it with: pip install 'deerflow-threads[{extra}]'"
        )


class IncompatibleVersionError(ConfigError):
    """The installed LangGraph is newer than this release, and has changed what it relies on."""


class InvalidInputError(DeerflowError):
    """A value given by the caller is not acceptable."""


class TooLargeError(InvalidInputError):
    """A value given by the caller is past a stated limit of size."""


class TooManyError(DeerflowError):
    """A stated limit is reached for now. The request may succeed once other work has ended."""


class QueueFullError(TooManyError):
    """A thread has as many runs waiting as it may."""

    def __init__(self, thread_id: str, limit: int) -> None:
        super().__init__(
            f"At most {limit:,} runs may wait on thread {thread_id} (server.max_queued_runs). "
            "Wait for some to end, or cancel them."
        )


class RunTimeoutError(DeerflowError):
    """A run has taken longer than it may."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"The run was stopped at the limit of {seconds:g} seconds (server.max_run_seconds)"
        )


class TurnError(DeerflowError):
    """A graph raises this to fail its turn. Clients get `type` and `fields`, which must be JSON."""

    def __init__(self, type: str, message: str, **fields: object) -> None:
        super().__init__(message)
        self.type, self.fields = type, fields


class ImpossibleRequestError(DeerflowError):
    """The request is well formed, but cannot be applied to what it names."""


class MissingFeatureError(ImpossibleRequestError):
    """What was asked for needs a newer version of LangGraph or LangChain."""


class ModelNotSetError(ImpossibleRequestError):
    """What was asked for needs a model, and `missing` keys of the settings' `model`."""

    def __init__(self, missing: Sequence[str]) -> None:
        keys = " and ".join(f"model.{key}" for key in missing)
        variables = " and ".join(f"DEERFLOW_MODEL_{key.upper()}" for key in missing)
        super().__init__(
            f"No model is configured. Set {keys} in config.yaml (or {variables}), and "
            "model.api_key if the API needs a key. Then restart the server."
        )


class ForbiddenError(DeerflowError):
    """The caller may not do this."""


class RefusedByHandlerError(ForbiddenError):
    """A handler of the project's `auth` has refused, and has chosen the response itself."""

    def __init__(self, detail: str, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(detail)
        self.status, self.headers = status, headers


class UnauthenticatedError(DeerflowError):
    """The caller has not shown who they are. `challenge` says how to."""

    def __init__(self, detail: str, challenge: str = "Bearer") -> None:
        super().__init__(detail)
        self.challenge = challenge


class AuthHandlerError(DeerflowError):
    """A handler of the project's `auth` is broken, so what it was asked about is refused."""


class NotFoundError(DeerflowError):
    """What was asked for does not exist."""

    def __init__(self, kind: str, name: str) -> None:
        super().__init__(f"{kind} {name} not found")


class ConflictError(DeerflowError):
    """The request clashes with what is stored."""


class ThreadBusyError(ConflictError):
    """The thread has a writer already."""

    def __init__(self, thread_id: str) -> None:
        super().__init__(
            f"Thread {thread_id} is busy with a run. Wait for the run to end, or cancel it."
        )


class HoldLostError(ConflictError):
    """A writer no longer holds its thread, so what it writes is refused."""

    def __init__(self, thread_id: str) -> None:
        super().__init__(f"This writer no longer holds thread {thread_id}")


class CheckpointModeMismatchError(ConflictError):
    """A process in full mode met a checkpoint that was written in delta mode.

    `obstacle` says why this process could not run in delta mode.
    """

    def __init__(self, thread_id: str, obstacle: str | None = None) -> None:
        remedy = (
            f"{obstacle}. Upgrade, or use an environment that has it to convert the thread with"
            if obstacle
            else "Start the server with `--checkpoint-mode delta`, or convert the thread with"
        )
        super().__init__(
            f"Thread {thread_id} requires delta mode, and this server runs in full mode. "
            f"{remedy} `deerflow convert --to full {shlex.quote(thread_id)}`."
        )


class UnavailableError(DeerflowError):
    """The request may succeed once something on the server has been mended."""


class GraphUnavailableError(UnavailableError):
    """A graph could not be imported or built."""


class DatabaseUnavailableError(UnavailableError):
    """The database cannot be reached or written."""


class KeyUnavailableError(UnavailableError):
    """What was asked for is encrypted with a key that is withdrawn, or cannot be had now."""


class DamagedDataError(DeerflowError):
    """Stored data is missing or does not match its checksum."""


class UnserializableError(DeerflowError, TypeError):
    """A value cannot be stored."""


#: What ends a coroutine from outside. All else that a graph's code raises is the graph's error,
#: even a `BaseException` such as `SystemExit` or the panic of a Rust extension.
CANCELLATIONS = (asyncio.CancelledError, GeneratorExit)


def describe(error: BaseException) -> str:
    """Return the class and the message of `error`, as one line for a person to read."""
    return f"{type(causes_of(error)[0]).__name__}: {message_of(error)}"


def causes_of(error: BaseException) -> list[BaseException]:
    """Return the exceptions in a group, at any depth, or else `error` alone."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [cause for inner in error.exceptions for cause in causes_of(inner)]


def message_of(error: BaseException) -> str:
    """Return the message of `error`. That of a group is its first cause's, and names the others."""
    first, *others = causes_of(error)
    distinct = dict.fromkeys(map(describe, (first, *others))) if others else {}
    if not (also := list(distinct)[1:]):
        return str(first)
    more = f"; and {len(also) - _MAX_CAUSES} more" if len(also) > _MAX_CAUSES else ""
    return f"{first} (also {'; '.join(also[:_MAX_CAUSES])}{more})"


def traceback_of(error: BaseException) -> str:
    """Format a node's error with its causes, from the first frame of the graph's own code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_RUNNERS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames or error.__traceback__))
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n…\n{text[-_MAX_TRACEBACK // 2 :]}"
    return text.encode(errors="replace").decode()
