"""A run's `langsmith_tracer` and `feedback_keys`, against a LangSmith that is faked over HTTP."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.servers import Server, eventually
from support.talking import user

BATCHES = {
    "use_multipart_endpoint": False,
    "size_limit": 100,
    "size_limit_bytes": None,
    "scale_up_nthreads_limit": 1,
    "scale_up_qsize_trigger": 1000,
    "scale_down_nempty_trigger": 4,
}


class LangSmith(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"batch_ingest_config": BATCHES})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/feedback/tokens":
            self.server.runs += body.get("post", [])
            self.answer({})
        elif body[0]["feedback_key"] == "refused":
            self.answer({}, 403)
        else:
            token = {"id": str(uuid.uuid4()), "expires_at": "2100-01-01T00:00:00"}
            self.answer([token | {"url": "/{run_id}/{feedback_key}".format(**t)} for t in body])

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), LangSmith) as fake:
        fake.runs = []
        threading.Thread(target=fake.serve_forever, daemon=True).start()
        env = {"LANGSMITH_ENDPOINT": f"http://127.0.0.1:{fake.server_port}"}
        env |= {"LANGSMITH_TRACING": "true", "LANGSMITH_API_KEY": "key", "LANGSMITH_PROJECT": "own"}
        env["DEERFLOW_SERVER_CONTEXT_SECRETS"] = "passphrase"
        with Server("operations", tmp_path_factory.mktemp("server"), env=env) as server:
            server.traces = fake.runs
            yield server
        fake.shutdown()


def wait(server, **options):
    body = {"assistant_id": "agent", "input": user("hi"), **options}
    response = server.http.post("/runs/wait", json=body)
    assert "messages" in response.json(), response.text
    return response.headers["content-location"].rpartition("/")[2], response.json()


EXAMPLE = str(uuid.uuid4())


@pytest.mark.parametrize(
    ("tracer", "expected"),
    [
        ({"project_name": "trial", "example_id": EXAMPLE}, {"own": None, "trial": EXAMPLE}),
        ({"project_name": "trial", "example_id": "no uuid"}, {"own": None, "trial": None}),
        ({"example_id": EXAMPLE}, {"own": EXAMPLE}),
        (None, {"own": None}),
    ],
)
def test_a_trace_also_goes_to_the_project_that_its_run_names(traced, tracer, expected):
    run_id, _ = wait(traced, langsmith_tracer=tracer)

    def roots():
        return {
            run["session_name"]: run.get("reference_example_id")
            for run in traced.traces
            if not run.get("parent_run_id") and run["extra"]["metadata"]["run_id"] == run_id
        }

    eventually(lambda: len(roots()) == len(expected))
    assert roots() == expected
    assert [run["session_name"] for run in traced.traces if run["id"] == run_id] == ["own"]


def test_feedback_urls_end_a_stream_and_come_with_a_result(traced):
    run_id, result = wait(traced, feedback_keys=["a", "b"])
    assert result["__feedback__"] == {"a": f"/{run_id}/a", "b": f"/{run_id}/b"}
    first, *_, last = traced.sdk.runs.stream(None, "agent", input=user("hi"), feedback_keys=["a"])
    assert (last.event, last.data) == ("feedback", {"a": f"/{first.data['run_id']}/a"})


def test_a_run_succeeds_without_its_feedback_urls(traced):
    assert "__feedback__" not in wait(traced, feedback_keys=["refused"])[1]
    assert "run has no feedback URLs" in traced.log


def test_without_tracing_a_run_succeeds_and_the_log_says_so(shared_server):
    server = shared_server("streams")
    options = {"langsmith_tracer": {"project_name": "trial"}, "feedback_keys": ["a"]}
    assert "__feedback__" not in wait(server, assistant_id="chat", **options)[1]
    assert "do nothing without LANGSMITH_TRACING" in server.log


def test_a_named_secret_is_masked_in_a_trace(traced):
    context = {"passphrase": "hush-hush", "tone": "dry"}
    run = traced.sdk.runs.create(None, "agent", input=user("hi"), context=context)
    root = eventually(lambda: [each for each in traced.traces if each["id"] == run["run_id"]])[0]
    assert (
        root["extra"]["metadata"].items() >= {"passphrase": "[credential]", "tone": "dry"}.items()
    )
    eventually(lambda: sum(each["trace_id"] == run["run_id"] for each in traced.traces) > 1)
    assert "hush-hush" not in json.dumps(traced.traces)
