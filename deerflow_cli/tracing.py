"""Sending traces to an OpenTelemetry collector, if one is named."""

import os
from urllib.parse import parse_qsl, urlencode

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from deerflow import __version__

_PATH = "/v1/traces"


class _WithoutQueryValues(SpanProcessor):
    """A query may hold a token, or a key of the store."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if query := (span.attributes or {}).get("url.query"):
            keys = [key for key, _ in parse_qsl(str(query), keep_blank_values=True)]
            span.set_attribute("url.query", urlencode(dict.fromkeys(keys, "REDACTED")))


def export_traces(endpoint: str) -> None:
    """Set the process's provider. The SDK reads the other `OTEL_*` variables itself."""
    resource = Resource.create({"service.version": __version__})
    if "OTEL_SERVICE_NAME" not in os.environ and "service.name" not in os.environ.get(
        "OTEL_RESOURCE_ATTRIBUTES", ""
    ):
        resource = resource.merge(Resource({"service.name": "deerflow-threads"}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(_WithoutQueryValues())
    is_whole = endpoint == os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    url = endpoint if is_whole else endpoint.rstrip("/").removesuffix(_PATH) + _PATH
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    trace.set_tracer_provider(provider)
