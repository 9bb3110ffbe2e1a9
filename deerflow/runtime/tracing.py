"""OpenTelemetry spans for a run and its parts. They hold names, ids and counts, never content."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import structlog
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphBubbleUp
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from deerflow import __version__
from deerflow.persistence.columns import now
from deerflow.runtime.model import Ending, Run

logger = structlog.get_logger(__name__)

_tracer = trace.get_tracer("deerflow", __version__)
_w3c = TraceContextTextMapPropagator()


def current_traceparent() -> str | None:
    """Return the current span's address, under which any process can go on with its trace."""
    carrier: dict[str, str] = {}
    _w3c.inject(carrier)
    return carrier.get("traceparent")


@contextmanager
def run_span(run: Run) -> Iterator[None]:
    """Trace one attempt, below the request that made the run."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):  # none is set up
        yield
        return
    parent = _w3c.extract({"traceparent": run.traceparent} if run.traceparent else {})
    ids = ("thread_id", "run_id", "assistant_id", "graph_id", "attempt")
    attributes = {f"deerflow.{name}": getattr(run, name) for name in ids}
    with _tracer.start_as_current_span(
        f"run {run.graph_id}", parent, attributes=attributes, record_exception=False
    ) as span:
        trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        with structlog.contextvars.bound_contextvars(trace_id=trace_id):
            yield


def note_ending(run: Run, ending: Ending) -> None:
    """Tell the log and the current span how an attempt has ended."""
    seconds = round((now() - (run.started_at or now())).total_seconds(), 3)
    report = logger.warning if ending.error else logger.info
    report("run ended", graph_id=run.graph_id, outcome=ending.outcome, seconds=seconds)
    span = trace.get_current_span()
    span.set_attribute("deerflow.outcome", ending.outcome)
    if ending.error:
        _fail(span, ending.error["error"])


def graph_callbacks() -> list[BaseCallbackHandler]:
    """Return what traces a graph's parts, if the current run is being traced."""
    span = trace.get_current_span()
    return [_GraphSpans(span)] if span.is_recording() else []


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


class _GraphSpans(BaseCallbackHandler):
    """Makes a span for each node, model call and tool call."""

    run_inline = True

    def __init__(self, root: Span) -> None:
        self._root = root
        self._own: dict[UUID, Span] = {}
        #: For each of LangChain's runs, its span or else the nearest one above it.
        self._nearest: dict[UUID | None, Span] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, **call: Any) -> None:
        if any(tag.startswith("graph:step:") for tag in call.get("tags") or ()):
            step = (call.get("metadata") or {}).get("langgraph_step")
            self._start(call, f"node {call.get('name')}", {"deerflow.step": step})
        else:
            self._nearest[call["run_id"]] = self._parent(call)

    def on_chat_model_start(self, serialized: Any, messages: Any, **call: Any) -> None:
        metadata = call.get("metadata") or {}
        model = metadata.get("ls_model_name")
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": metadata.get("ls_provider"),
            "gen_ai.request.model": model,
        }
        self._start(call, f"chat {model}" if model else "chat", attributes, SpanKind.CLIENT)

    def on_tool_start(self, serialized: Any, input_str: str, **call: Any) -> None:
        name = serialized.get("name")
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        self._start(call, f"execute_tool {name}", attributes)

    def on_llm_end(self, response: LLMResult, **call: Any) -> None:
        reply = next((first for first, *_ in filter(None, response.generations)), None)
        usage = getattr(getattr(reply, "message", None), "usage_metadata", None)
        if usage and (span := self._own.get(call["run_id"])):
            for name in ("input_tokens", "output_tokens"):
                span.set_attribute(f"gen_ai.usage.{name}", usage[name])
        self._end(response, **call)

    def _end(self, _: Any, /, *, run_id: UUID, **call: Any) -> None:
        self._nearest.pop(run_id, None)
        if span := self._own.pop(run_id, None):
            span.end()

    def _error(self, error: BaseException, /, **call: Any) -> None:
        # An interrupt and a command to a parent graph travel as exceptions.
        is_failure = isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)
        if is_failure and (span := self._own.get(call["run_id"])):
            _fail(span, type(error).__name__)
        self._end(error, **call)

    on_chain_end = on_tool_end = _end  # type: ignore[assignment]
    on_chain_error = on_tool_error = on_llm_error = _error  # type: ignore[assignment]

    def _parent(self, call: dict[str, Any]) -> Span:
        return self._nearest.get(call.get("parent_run_id"), self._root)

    def _start(
        self,
        call: dict[str, Any],
        name: str,
        attributes: dict[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        known = {key: value for key, value in attributes.items() if value is not None}
        span = _tracer.start_span(name, trace.set_span_in_context(self._parent(call)), kind, known)
        self._own[call["run_id"]] = self._nearest[call["run_id"]] = span
