"""Past a stated limit comes a refusal that names it. Up to it everything works."""

import json
import signal
import socket
import sys
import time
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.databases import new_postgres_database
from support.servers import Server, eventually
from support.talking import Latch, new_thread, texts, user
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from app.gateway.bodies import _Gauge
from deerflow.config.server import ServerConfig
from deerflow.errors import InvalidInputError

LIMITS = {
    "body_bytes": 100_000,
    "json_depth": 20,
    "json_values": 200,
    "metadata_values": 50,
    "page_size": 12,
    "store_page_size": 150,
    "page_bytes": 50_000,
    "queued_runs": 3,
    "run_seconds": 0.5,
    "open_streams": 3,
}
LATER = {"assistant_id": "logs", "after_seconds": 3600}
on_sqlite = pytest.mark.parametrize("server", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    env = {f"DEERFLOW_SERVER_MAX_{name.upper()}": str(value) for name, value in LIMITS.items()}
    started = {}
    with ExitStack() as stack:

        def get(kind):
            if kind not in started:
                url = stack.enter_context(new_postgres_database()) if kind == "postgres" else None
                folder = tmp_path_factory.mktemp("limits")
                server = Server("operations", folder, database=url, env=env)
                started[kind] = stack.enter_context(server)
            return started[kind]

        yield get


@pytest.fixture(params=["sqlite", "postgres"])
def server(request, servers):
    return servers(request.param)


def assert_refused(answer, status, limit):
    assert answer.status_code == status, answer.text
    assert f"server.max_{limit}" in answer.json()["detail"]
    assert ("retry-after" in answer.headers) == (status == 429)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def socket_to(server, thread):
    url = f"{server.url.replace('http', 'ws')}/threads/{thread}/stream/events"
    return connect(url, proxy=None)


def open_streams(server):
    return float(server.http.get("/metrics").text.split("\ndeerflow_open_streams ")[1].split()[0])


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


TEXT = st.text('\\"[]{},é', max_size=6)
DOCUMENTS = st.recursive(TEXT, lambda part: st.lists(part) | st.dictionaries(TEXT, part))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(DOCUMENTS, st.integers(1, 9))
def test_depth_is_measured_rightly_wherever_a_body_is_cut(inner, size):
    body, depth = json.dumps([[inner]]).encode(), depth_of(inner) + 2

    def measure(limit):
        gauge = _Gauge(ServerConfig(max_json_depth=limit))
        for start in range(0, len(body), size):
            gauge.feed(body[start : start + size])

    measure(depth)
    with pytest.raises(InvalidInputError, match="nested deeper"):
        measure(depth - 1)


@on_sqlite
def test_the_limits_of_a_body(server):
    def post(**body):
        return server.http.post("/threads", json=body)

    before = server.sdk.threads.count()
    assert_refused(post(metadata={"a": "x" * 100_000}), 413, "body_bytes")
    assert_refused(server.http.post("/threads", content=iter([b" " * 60_000] * 2)), 413, "body")
    assert_refused(post(metadata={"a": nested(19)}), 422, "json_depth")
    assert_refused(post(other=[1] * 200), 413, "json_values")
    assert_refused(post(metadata={"a": [1] * 50}), 413, "metadata_values")
    assert server.sdk.threads.count() == before
    for metadata in ({"a": "[,{" * 33_000}, {"a": nested(18)}, {"a": [1] * 49}):
        assert post(metadata=metadata, other=[1] * 140).json()["metadata"] == metadata


@on_sqlite
def test_the_limits_of_a_message_on_a_socket(server):
    with socket_to(server, "any") as client:
        client.send(json.dumps({"id": 1, "method": "run.start", "params": nested(20)}))
        assert "max_json_depth" in json.loads(client.recv(30))["message"]
        with pytest.raises(ConnectionClosedError) as closed:
            client.send("x" * 100_001)
            client.recv(30)
    assert closed.value.rcvd.code == 1009


@on_sqlite
def test_endless_headers_are_cut_off(server):
    url = server.http.base_url
    with socket.create_connection((url.host, url.port), 30) as client, pytest.raises(OSError):
        client.sendall(b"GET /ok HTTP/1.1\r\nX-Long: ")
        for _ in range(64):
            client.sendall(b"x" * 2**20)
    assert server.http.get("/ok", headers={"X-Long": "x" * 60_000}).is_success


@on_sqlite
def test_every_route_with_a_limit_holds_it_to_the_page_size(server):
    thread, document = new_thread(server.sdk), server.http.get("/openapi.json").json()
    token = server.http.post(f"/api/threads/{thread}/mailbox/capability").json()["token"]
    checked, headers = 0, {"X-Mailbox-Capability": token}
    for path, operations in document["paths"].items():
        url = path.replace("{thread_id}", thread).replace("{assistant_id}", "logs")
        name = "store_page_size" if path.startswith("/store") else "page_size"
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            model = body.get("schema", {}).get("$ref", "").rpartition("/")[2]
            if "limit" in document["components"]["schemas"].get(model, {}).get("properties", ()):
                place = "json"
            elif any(given["name"] == "limit" for given in operation.get("parameters", ())):
                place = "params"
            else:
                continue
            at, past = (
                server.http.request(
                    method, url, headers=headers, **{place: {"limit": LIMITS[name] + more}}
                )
                for more in (0, 1)
            )
            assert at.status_code == 200, path
            assert_refused(past, 422, name)
            checked += 1
    assert checked >= 12
    ids = [str(number) for number in range(13)]
    for path, body in [
        ("/threads/search", {"ids": ids}),
        ("/threads/prune", {"thread_ids": ids}),
        ("/runs/cancel", {"thread_id": thread, "run_ids": ids}),
        ("/runs/batch", [LATER] * 13),
    ]:
        assert_refused(server.http.post(path, json=body), 422, "page_size")


@on_sqlite
def test_a_page_with_too_much_state_is_refused_and_a_smaller_one_served(server):
    threads = [new_thread(server.sdk, graph_id="logs") for _ in range(2)]
    for thread in [*threads, threads[0]]:
        server.sdk.threads.update_state(thread, {"note": "x" * 30_000}, as_node="speak")
    for path, body, light in [
        ("/threads/search", {"ids": threads}, "status"),
        (f"/threads/{threads[0]}/history", {}, "next"),
    ]:
        assert_refused(server.http.post(path, json=body | {"limit": 2}), 422, "page_bytes")
        assert len(server.http.post(path, json=body | {"limit": 1}).json()) == 1
        assert len(server.http.post(path, json=body | {"limit": 2, "select": [light]}).json()) == 2
    server.sdk.threads.update_state(threads[0], {"note": "x" * 60_000}, as_node="speak")
    assert len(server.sdk.threads.get_history(threads[0], limit=1)) == 1
    assert len(server.sdk.threads.search(ids=threads[:1])) == 1


def test_a_history_that_is_read_in_parts_has_each_state_once(shared_server):
    sdk = shared_server("core").sdk
    steps = [{"updates": [{"values": {"total": 1}, "as_node": "add"}]}] * 230
    thread = new_thread(sdk, graph_id="counter", supersteps=steps)
    for limit in (100, 201, 10_000):
        totals = [
            state["values"]["total"] for state in sdk.threads.get_history(thread, limit=limit)
        ]
        assert totals == list(range(230, 0, -1))[:limit]


def test_a_thread_queues_only_so_many_runs(server):
    http, sdk = server.http, server.sdk
    thread, other = new_thread(sdk), new_thread(sdk)
    runs = [http.post(f"/threads/{thread}/runs", json=LATER).json() for _ in range(3)]
    start = {"id": 1, "method": "run.start", "params": LATER}
    batch = [LATER | {"thread_id": name} for name in (other, thread)]
    for path, body in [
        *((f"/threads/{thread}/runs{way}", LATER) for way in ("", "/wait", "/stream")),
        (f"/threads/{thread}/commands", start),
        ("/runs/batch", batch),
        ("/runs/batch", batch[:1] * 4),
    ]:
        assert_refused(http.post(path, json=body), 429, "queued_runs")
    assert (len(sdk.runs.list(thread)), sdk.runs.list(other)) == (3, [])

    cron = sdk.crons.create_for_thread(thread, "logs", schedule="* * * * * *")
    eventually(lambda: "cron skips a tick" in server.log and "QueueFullError" in server.log)
    sdk.crons.delete(cron["cron_id"])
    assert len(sdk.runs.list(thread)) == 3

    page = http.get(f"/api/threads/{thread}/runs?limit=2")
    assert (len(page.json()), page.headers["x-pagination-next"]) == (2, "2")
    sdk.runs.cancel(thread, runs[0]["run_id"])
    assert http.post("/runs/batch", json=batch).is_success
    replacing = LATER | {"multitask_strategy": "interrupt"}
    assert http.post(f"/threads/{thread}/runs", json=replacing).is_success


def test_a_run_that_takes_too_long_times_out_and_frees_its_thread(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    first = sdk.runs.create(thread, "hangs", input=user("one"))
    *_, last = sdk.runs.stream(thread, "waits", input=user("two"))
    assert (last.event, last.data["error"]) == ("error", "RunTimeoutError")
    assert "0.5 seconds (server.max_run_seconds)" in last.data["message"]
    assert sdk.runs.join(thread, first["run_id"])["__error__"] == last.data
    assert [run["status"] for run in sdk.runs.list(thread)] == ["timeout", "timeout"]
    assert sdk.threads.get(thread)["status"] == "error"
    sdk.threads.update_state(thread, user("three"), as_node="wait")


def test_a_restart_does_not_give_a_run_its_time_again(serve, tmp_path):
    server, latch = serve("core"), Latch(tmp_path)
    thread = new_thread(server.sdk)
    run = latch.hold(server.sdk, thread, durability="sync")
    server.env = {"DEERFLOW_SERVER_MAX_RUN_SECONDS": "0.2"}
    time.sleep(0.2)  # so that the run has used up its time
    server.restart(signal.SIGKILL)
    eventually(lambda: server.sdk.runs.get(thread, run)["status"] == "timeout")
    assert latch.visits == 1
    assert texts(server.sdk.threads.search(ids=[thread])[0]["values"]) == ["held", "before"]


@on_sqlite
def test_only_so_many_streams_are_open(server):
    http, thread = server.http, new_thread(server.sdk)
    path = f"/threads/{thread}"
    run = http.post(f"{path}/runs", json=LATER).json()["run_id"]
    for _ in range(4):  # a refusal keeps no slot
        assert http.get(f"{path}/runs/none/join").status_code == 404
    eventually(lambda: open_streams(server) == 0)
    with ExitStack() as stack:
        stack.enter_context(http.stream("GET", f"{path}/stream"))
        stack.enter_context(http.stream("GET", f"{path}/runs/{run}/join"))
        stack.enter_context(socket_to(server, thread))
        for method, route, body in [
            ("POST", f"{path}/runs/stream", LATER),
            ("POST", "/runs/wait", LATER),
            ("POST", f"/api{path}/runs/wait", {}),
            ("POST", f"{path}/stream/events", {"channels": ["values"]}),
            ("GET", f"{path}/runs/{run}/stream", None),
        ]:
            assert_refused(http.request(method, route, json=body), 429, "open_streams")
        with pytest.raises(InvalidStatus, match="429"):
            socket_to(server, thread)
        assert (len(server.sdk.runs.list(thread)), open_streams(server)) == (1, 3)
    eventually(lambda: open_streams(server) == 0)


@pytest.mark.skipif(sys.platform != "linux", reason="caps another process with prlimit")
def test_a_server_with_a_gigabyte_of_memory_outlives_huge_bodies(serve):
    import resource

    server = serve("core")
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (2**30, 2**30))

    def post(content, **headers):
        return server.http.post("/runs/wait", content=content, headers=headers)

    for headers in ({}, {"Content-Length": str(2**30)}):
        assert_refused(post(iter([b" " * 2**20] * 1024), **headers), 413, "body_bytes")
    assert_refused(post(b"[" * 100_000 + b"]" * 100_000), 422, "json_depth")
    assert_refused(post(b"[" * 2**25), 422, "json_depth")
    assert_refused(post(b"[%b1]" % (b"[]," * 11_000_000)), 413, "json_values")
    numbers = list(range(300_000))
    assert server.sdk.runs.wait(None, "counter", input={"note": numbers})["note"] == numbers
