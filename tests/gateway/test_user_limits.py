"""One user cannot starve the others, and a stream does not outlive its credentials."""

from contextlib import ExitStack

import httpx
import pytest
from support import misbehaving
from support.scratch_projects import write_project
from support.servers import PROJECTS, Server, eventually
from support.tenants import Tenant
from websockets.exceptions import ConnectionClosed, InvalidStatus

nodes = misbehaving.nodes


@pytest.fixture
def project(tmp_path):
    cache = {"ttl_seconds": 0.5}
    return write_project(
        tmp_path / "project",
        graphs={"steps": f"{PROJECTS}/misbehaving/bad_nodes.py:steps"},
        auth={"path": f"{PROJECTS}/tenants/tenant_auth.py:auth", "cache": cache},
    )


def settings(**values):
    return {f"DEERFLOW_SERVER_{name.upper()}": str(value) for name, value in values.items()}


def start(user, nodes, do):
    thread = user.thread()
    run = user("POST", f"/threads/{thread}/runs", nodes.body(do))
    return f"/threads/{thread}/runs/{run['run_id']}"


def assert_refused(response, setting):
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert f"server.{setting}" in response.text


def test_a_user_has_half_the_slots_and_a_bounded_queue(serve, project, nodes, database_url):
    env = settings(
        max_concurrent_runs=4, max_queued_runs_per_user=3, sweep_seconds=1000, lease_seconds=3000
    )
    server = serve(project, database=database_url, env=env)
    greedy, other = Tenant(server), Tenant(server)
    runs = [start(greedy, nodes, "wait") for _ in range(4)]
    nodes.reached("wait", 2)
    batch = greedy.send("POST", "/runs/batch", [nodes.body("wait")] * 2)
    assert_refused(batch, "max_queued_runs_per_user")
    runs.append(start(greedy, nodes, "wait"))
    assert_refused(greedy.send("POST", "/runs", nodes.body("wait")), "max_queued_runs_per_user")

    assert other("GET", start(other, nodes, "nothing") + "/join")["log"] == ["nothing"]
    assert [greedy("GET", run)["status"] for run in runs] == ["running"] * 2 + ["pending"] * 3
    nodes.open()
    assert [greedy("GET", f"{run}/join")["log"] for run in runs] == [["wait"]] * 5


def test_the_limit_on_running_runs_spans_processes(tmp_path_factory, project, nodes, postgres_url):
    options = {"database": postgres_url, "env": settings(max_concurrent_runs_per_user=1)}
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Server(project, tmp_path_factory.mktemp("process"), **options))
            for _ in range(2)
        ]
        here, there = (Tenant(server, "ann") for server in servers)
        runs = [start(user, nodes, "wait") for user in (here, there)]
        nodes.reached("wait")
        assert [there("GET", run)["status"] for run in runs] == ["running", "pending"]
        nodes.open()
        assert here("GET", f"{runs[1]}/join")["log"] == ["wait"]


def test_waiting_runs_start_by_turns(serve, project, nodes, database_url):
    server = serve(project, database=database_url, env=settings(max_concurrent_runs=1))
    ann, bob, eve = (Tenant(server) for _ in range(3))
    runs = [(ann, start(ann, nodes, "wait"))]
    nodes.reached("wait")
    for user, name, count in (ann, "ann", 4), (bob, "bob", 2), (eve, "eve", 1):
        runs += [(user, start(user, nodes, f"{name}{n}")) for n in range(count)]
    nodes.open()
    for user, run in runs:
        user("GET", f"{run}/join")
    order = [name for name in nodes.order if not name.startswith("first")]
    assert order == ["wait", "bob0", "eve0", "ann0", "bob1", "ann1", "ann2", "ann3"]


def test_a_run_may_wait_for_a_run_that_it_starts(serve, project, nodes):
    env = settings(max_concurrent_runs_per_user=1, max_open_streams_per_user=1)
    user = Tenant(serve(project, env=env))
    assert user("POST", "/runs/wait", nodes.body("call"))["seen"] == ["nothing"]


def test_a_user_has_a_limit_on_streams(serve, project):
    server = serve(project, env=settings(max_open_streams_per_user=2))
    greedy, other = Tenant(server), Tenant(server)
    path = f"/threads/{greedy.thread()}/stream"
    with greedy.stream("GET", path), greedy.socket(f"{path}/events"):
        assert_refused(greedy.send("GET", path), "max_open_streams_per_user")
        with pytest.raises(InvalidStatus, match="429"), greedy.socket(f"{path}/events"):
            pass
        with other.stream("GET", f"/threads/{other.thread()}/stream"):
            pass
    eventually(lambda: greedy.status("POST", "/runs/wait", {"assistant_id": "none"}) != 429)


def test_without_auth_no_limit_of_a_user_applies(serve, nodes):
    env = settings(max_concurrent_runs=4, max_concurrent_runs_per_user=1)
    sdk = serve("misbehaving", env=env).sdk
    runs = [nodes.start(sdk, "wait") for _ in range(4)]
    assert [misbehaving.status(sdk, run) for run in runs] == ["running"] * 4


def test_every_kind_of_stream_ends_with_its_credentials(serve, project, nodes, tmp_path):
    server, revoked = serve(project), tmp_path / "revoked"
    user, later = Tenant(server, f"ann@{revoked}"), Tenant(server, "ann")
    path = f"/threads/{user.thread()}"
    body = nodes.body("wait") | {"on_disconnect": "cancel"}
    with ExitStack() as stack:
        of_run = stack.enter_context(user.stream("POST", f"{path}/runs/stream", body))
        run = f"{path}/runs/{next(of_run).data['run_id']}"
        of_thread = stack.enter_context(user.stream("GET", f"{path}/stream"))
        socket = stack.enter_context(user.socket(f"{path}/stream/events"))
        wait = stack.enter_context(server.http.stream("GET", f"{run}/join", headers=user.headers))
        still_valid = stack.enter_context(later.stream("GET", f"{run}/stream"))
        revoked.touch()

        last = [*of_run][-1]
        assert (last.event, last.data["error"]) == ("error", "UnauthenticatedError")
        assert b"The token is revoked" in wait.read()
        with pytest.raises(httpx.RemoteProtocolError):
            list(of_thread)
        with pytest.raises(ConnectionClosed, match="1008"):
            next(socket)
        nodes.open()
        assert [*still_valid][-1].data["log"] == ["wait"]
    assert later("GET", run)["status"] == "success"
