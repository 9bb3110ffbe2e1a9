"""What an operator sees: logs, metrics, probes and traces."""

import asyncio
import json
import re
import signal
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs
from support.servers import ROOT, Server, eventually
from support.talking import new_thread, user

from app.gateway.middleware.request_log import RequestLogMiddleware
from deerflow.persistence.database import parse_url


@contextmanager
def collecting():
    """Yield the URL of a server that takes any request, and the list of those that it got."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["content-length"] or 0))))
            self.send_response(200)
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{collector.server_port}", received
        finally:
            collector.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with everything switched on. `exported` is what its collector has received."""
    with collecting() as (url, received):
        env = {
            "DEERFLOW_LOG_FORMAT": "json",
            "DEERFLOW_LOG_REQUESTS": "true",
            "DEERFLOW_TELEMETRY_OTLP_ENDPOINT": url,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        with Server("operations", tmp_path_factory.mktemp("watched"), env=env) as server:
            server.exported = received
            yield server


def logged(server, **fields):
    """Return the log's entries with these fields. Every line but the banner's must be JSON."""
    lines = server.log.split("\n")[:-1]
    entries = [json.loads(line) for line in lines if not re.match(r"deerflow-threads|  \w", line)]
    return [entry for entry in entries if fields.items() <= entry.items()]


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    return {
        (sample.name.removeprefix("deerflow_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def spans_of(server, trace_id):
    return [
        span
        for _, body in list(server.exported)
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
        if span.trace_id.hex() == trace_id
    ]


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def test_each_line_of_a_run_has_its_ids(server):
    thread = new_thread(server.sdk)
    body = {"assistant_id": "logs", "input": {"note": "fail"}}
    headers = {"X-Request-Id": "mine", "Authorization": "Bearer SECRET"}
    server.http.post(f"/threads/{thread}/runs/wait?token=SECRET", json=body, headers=headers)
    ids = {"thread_id": thread, "run_id": server.sdk.runs.list(thread)[0]["run_id"]}
    (ended,) = eventually(lambda: logged(server, event="run ended", **ids))
    assert (ended["outcome"], ended["graph_id"]) == ("error", "logs")
    (said,) = logged(server, logger="mine", **ids)
    assert (said["event"], said["level"], said["mood"]) == ("said hello\n\ud83d", "warning", "fine")
    (failed,) = logged(server, event="run failed", **ids)
    assert "ValueError: asked to fail" in failed["exception"]
    (request,) = logged(server, event="request", request_id="mine", thread_id=thread)
    assert (request["route"], request["status"]) == ("/threads/{thread_id}/runs/wait", 200)
    assert "SECRET" not in server.log


def test_an_unexpected_error_is_logged_with_its_thread_and_not_shown():
    app = FastAPI()
    app.add_middleware(RequestLogMiddleware)

    @app.get("/threads/{thread_id}")
    async def broken():
        raise KeyError("private")

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    with capture_logs() as entries:
        answer = asyncio.run(client.get("/threads/mine"))
    assert (answer.status_code, answer.json()["detail"]) == (
        500,
        "Internal error (KeyError); see the log",
    )
    assert [(e["event"], e["thread_id"]) for e in entries] == [("request failed", "mine")]


def test_metrics_count_requests_runs_and_the_queue(server):
    sdk, before = server.sdk, scrape(server)
    thread, held = new_thread(sdk), new_thread(sdk)
    for note in ("fine", "fail", "ask"):
        sdk.runs.wait(thread, "logs", input={"note": note}, raise_error=False)
    for delay in (0, 0, 3600):
        sdk.runs.create(held, "waits", input=user("hi"), after_seconds=delay)
    for method, path in [("GET", "/threads/unknown/"), ("GET", "/unknown"), ("PURGE", "/ok")]:
        server.http.request(method, path)
    during = scrape(server)
    sdk.runs.cancel_many(thread_id=held, status="all")
    eventually(lambda: scrape(server).get(("runs_total", "waits", "cancelled")) == 3)

    grown = {
        ("http_requests_total", "POST", "/threads/{thread_id}/runs/wait", "200"): 3,
        ("http_requests_total", "GET", "/threads/{thread_id}", "404"): 1,
        ("http_requests_total", "GET", "unmatched", "404"): 1,
        ("http_requests_total", "OTHER", "/ok", "405"): 1,
        ("http_request_seconds_count", "POST", "/threads"): 2,
        **{("runs_total", "logs", outcome): 1 for outcome in ("success", "error", "paused")},
        ("run_seconds_count", "logs"): 3,
        ("run_wait_seconds_count",): 3,
        **{(f"runs_{state}",): 1 for state in ("running", "queued", "scheduled")},
        ("greetings_total",): 3,
    }
    assert {key: during[key] - before.get(key, 0) for key in grown} == grown
    for name in ("database_up", "database_bytes", "database_write_seconds_sum", "cache_bytes"):
        assert during[(name,)] > 0
    assert not re.search(f"{thread}|unknown", str(during))
    page = (ROOT / "docs/operations.md").read_text()
    names = re.findall(r"# TYPE deerflow_(\w+)", server.http.get("/metrics").text)
    assert [n for n in names if f"`{n}`" not in page and not n.endswith("_created")] == []


def test_a_trace_leads_from_the_caller_to_models_and_tools(server):
    thread, trace_id = new_thread(server.sdk), uuid.uuid4().hex
    run = server.http.post(
        f"/threads/{thread}/runs?token=private",
        json={"assistant_id": "agent", "input": user("private"), "after_seconds": 0.01},
        headers={"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"},
    ).json()
    request = "POST /threads/{thread_id}/runs"
    eventually(lambda: {request, "run agent"} <= {s.name for s in spans_of(server, trace_id)})
    spans = spans_of(server, trace_id)
    names = {span.span_id: span.name for span in spans}
    assert {(names.get(span.parent_span_id), span.name) for span in spans} == {
        (None, request),
        (request, "run agent"),
        ("run agent", "node model"),
        ("run agent", "node tools"),
        ("node model", "chat"),
        ("node tools", "execute_tool look_up"),
    }
    first = {span.name: attributes(span) for span in reversed(spans)}
    assert first["run agent"]["deerflow.run_id"] == run["run_id"]
    assert first["run agent"]["deerflow.outcome"] == "success"
    assert first["chat"]["gen_ai.usage.input_tokens"] == 7
    assert logged(server, event="run ended", trace_id=trace_id)
    assert {path for path, _ in server.exported} == {"/v1/traces"}
    assert not any(b"private" in body for _, body in server.exported)


def test_by_default_nothing_is_sent_and_a_draining_server_is_not_ready(serve):
    with collecting() as (url, received):
        env = dict.fromkeys(["OTEL_EXPORTER_OTLP_ENDPOINT", "LANGSMITH_ENDPOINT"], url)
        env |= {"LANGSMITH_API_KEY": "key", "DEERFLOW_SERVER_DRAIN_SECONDS": "60"}
        server = serve("operations", env=env)
        thread = new_thread(server.sdk, "hi", graph="agent")
        server.sdk.runs.wait(thread, "logs", input=user("hi"))
        assert re.search(rf"said hello.*\n.*run_id=\S+ thread_id={thread}", server.log)

        run = server.sdk.runs.create(thread, "waits", input=user("hi"))["run_id"]
        assert server.http.get("/ready").json() == {"ok": True}
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/ready").status_code == 503)
        with httpx.Client(base_url=server.url, trust_env=False) as probe:
            assert probe.get("/ready").json()["detail"] == "The server is stopping"
            assert probe.head("/ok").status_code == 200
            assert "deerflow_draining 1.0" in probe.get("/metrics").text
            with suppress(httpx.TransportError):
                probe.post(f"/threads/{thread}/runs/{run}/cancel")
        assert server.process.wait(60) == 0
    assert received == []


def test_readiness_follows_the_database(serve, postgres_url):
    server, url = serve("operations", database=postgres_url), parse_url(postgres_url)
    assert scrape(server)[("database_bytes",)] > 0
    engine = sa.create_engine(
        url.set(database="postgres"), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
    )
    with engine.connect() as admin:
        admin.exec_driver_sql(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false")
        admin.exec_driver_sql(
            f"SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
            f"WHERE datname = '{url.database}'"
        )
        statuses = [server.http.get(p).status_code for p in ("/ok", "/ok?check_db=1", "/ready")]
        assert statuses == [200, 503, 503]
        assert server.http.post("/threads").status_code == 503
        down = scrape(server)
        assert (down[("database_up",)], down[("database_failed_writes_total",)] > 0) == (0, True)
        admin.exec_driver_sql(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true")
    eventually(lambda: server.http.get("/ready").is_success)
