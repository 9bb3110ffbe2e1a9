"""What a run may ask of LangSmith: a second project for its trace, and feedback URLs.

Both need the tracing that the environment switches on, and neither can fail the run.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from uuid import UUID

import structlog
from langchain_core.tracers.context import tracing_v2_enabled
from langsmith import Client, tracing_context
from langsmith.utils import get_tracer_project, tracing_is_enabled

from deerflow import jsonio
from deerflow.errors import describe
from deerflow.runtime.events.names import FEEDBACK
from deerflow.runtime.model import Run
from deerflow.runtime.options import LangSmithTracer

logger = structlog.get_logger(__name__)

#: How long a run whose graph has finished waits for its feedback URLs.
_FEEDBACK_SECONDS = 5


def is_tracing() -> bool:
    return tracing_is_enabled() is True


@asynccontextmanager
async def langsmith_options(
    run: Run, record: Callable[[str, bytes], Awaitable[None]]
) -> AsyncIterator[None]:
    """Trace the block as the run asks. If it succeeds, `record` the event with the URLs."""
    tracer, keys = run.options.langsmith_tracer, run.options.feedback_keys
    if not is_tracing():
        _warn_once()
        yield
    else:
        with ExitStack() as stack:
            fetching = asyncio.create_task(_feedback_urls(run.run_id, keys))
            stack.callback(fetching.cancel)
            if tracer:
                _redirect(tracer, stack)
            yield
            if not (await asyncio.wait([fetching], timeout=_FEEDBACK_SECONDS))[0]:
                logger.warning("run has no feedback URLs", cause="LangSmith has not answered")
            elif urls := fetching.result():
                await record(FEEDBACK, jsonio.dumps(urls))


def _redirect(tracer: LangSmithTracer, stack: ExitStack) -> None:
    """The server's own project keeps the trace, and under the run's id."""
    own, example_id = get_tracer_project(), None
    try:
        example_id = str(UUID(tracer.example_id)) if tracer.example_id else None
    except ValueError:  # LangSmith would refuse the whole batch of traces
        logger.warning("`langsmith_tracer.example_id` is unused, as it is not a UUID")
    if tracer.project_name and tracer.project_name != own:
        updates = {"reference_example_id": example_id} if example_id else None
        stack.enter_context(
            tracing_context(
                replicas=[
                    {"project_name": tracer.project_name, "updates": updates},
                    {"project_name": own, "updates": None},
                ]
            )
        )
    elif example_id:
        stack.enter_context(tracing_v2_enabled(own, example_id=example_id))


async def _feedback_urls(run_id: str, keys: list[str]) -> dict[str, str]:
    def fetch() -> dict[str, str]:
        tokens = _client().create_presigned_feedback_tokens(run_id, keys)
        return {key: token.url for key, token in zip(keys, tokens, strict=False)}

    try:
        return await asyncio.to_thread(fetch) if keys else {}
    except Exception as error:  # noqa: BLE001 - whatever it is, the run is sound
        logger.warning("run has no feedback URLs", cause=describe(error))
        return {}


@cache
def _client() -> Client:
    return Client(timeout_ms=_FEEDBACK_SECONDS * 1000, auto_batch_tracing=False)


@cache
def _warn_once() -> None:
    logger.warning("`langsmith_tracer` and `feedback_keys` do nothing without LANGSMITH_TRACING")
