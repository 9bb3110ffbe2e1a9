"""A node that misbehaves costs its own run, and no other."""

import asyncio
import signal
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from support import misbehaving
from support.misbehaving import metric, status
from support.scratch_projects import write_project
from support.servers import PROJECTS, Server, eventually
from support.streams import sse

from deerflow.runtime.model import Suspect
from deerflow.runtime.runs import suspects

nodes = misbehaving.nodes

ISOLATED = {"BG_JOB_ISOLATED_LOOPS": "true"}


@pytest.fixture(scope="module", params=["shared loop", "isolated loops"])
def server(request, tmp_path_factory):
    env = ISOLATED if request.param == "isolated loops" else {}
    with Server("misbehaving", tmp_path_factory.mktemp("server"), env=env) as server:
        yield server


@pytest.mark.parametrize(
    ("do", "error", "message"),
    [
        ("exit", "SystemExit", "2"),
        ("exit-on-a-thread", "SystemExit", "3"),
        ("exit-in-a-task", "SystemExit", "from a task"),
        ("interrupt", "KeyboardInterrupt", ""),
        ("panic", "Panic", "index out of bounds"),
        ("panic in the reducer", "Panic", "in the reducer"),
    ],
)
def test_any_exception_fails_its_run_at_once_and_no_other(server, nodes, do, error, message):
    neighbour = nodes.start(server.sdk, "wait")
    nodes.reached("wait")
    run = nodes.start(server.sdk, do)
    assert server.sdk.runs.join(*run)["__error__"] == {"error": error, "message": message}
    assert server.sdk.threads.get(run[0])["status"] == "error"
    nodes.open()
    assert server.sdk.runs.join(*neighbour)["log"] == ["wait"]
    assert (nodes.visits[do], nodes.visits["wait"]) == (1, 1)


def test_a_factory_that_panics_fails_its_run(server, nodes):
    assert "Panic: in the factory" in nodes.result(server.sdk, "x", "built")["__error__"]["message"]


def test_a_fan_out_leaves_threads_for_other_runs_even_after_its_cancel(server, nodes):
    many = nodes.start(server.sdk, "many", "fan")
    nodes.reached("many", 200)
    assert "__error__" not in nodes.result(server.sdk, "few", "fan")
    server.sdk.runs.cancel(*many, wait=True)
    assert "__error__" not in nodes.result(server.sdk, "few", "fan")
    assert nodes.visits["many"] <= 256


def start_soon(server, nodes, do):
    """The request is answered before the node can keep the server from answering."""
    thread = server.sdk.threads.create()["thread_id"]
    body = nodes.body(do) | {"after_seconds": 0.2}
    return thread, server.http.post(f"/threads/{thread}/runs", json=body).json()["run_id"]


def checkpoints_on_disk(server):
    with closing(sqlite3.connect(server.folder / "threads.db")) as database:
        return database.execute("SELECT count(*) FROM df_checkpoints").fetchone()[0]


@pytest.mark.parametrize("env", [{}, ISOLATED], ids=["shared loop", "isolated loops"])
def test_a_finished_step_is_stored_while_the_next_blocks(serve, nodes, env):
    server = serve("misbehaving", env=env)
    run = start_soon(server, nodes, "block")
    eventually(lambda: checkpoints_on_disk(server) == 3)
    server.stop(signal.SIGKILL)
    nodes.open()
    assert server.start().sdk.runs.join(*run)["log"] == ["block"]
    assert nodes.visits == {"first of block": 1, "block": 2}


def test_the_log_and_a_metric_say_what_blocks_the_loop(serve, nodes):
    server = serve("misbehaving")
    run = start_soon(server, nodes, "block")
    (line,) = eventually(lambda: [x for x in server.log.splitlines() if "loop is blocked" in x])
    nodes.open()
    for part in (*run, "node=second", "bad_nodes.py:", "the blocking line", "ISOLATED_LOOPS"):
        assert part in line
    assert metric(server, "deerflow_event_loop_blocks_total") == 1


def test_with_isolated_loops_all_else_goes_on_while_a_node_blocks(serve, nodes):
    server = serve("misbehaving", env=ISOLATED)
    thread = server.sdk.threads.create()["thread_id"]
    body = nodes.body("block") | {"stream_mode": "updates"}
    with sse(server, "POST", f"/threads/{thread}/runs/stream", json=body) as frames:
        run = thread, next(frames).data["run_id"]
        assert next(frames).data == {"first": None}
        nodes.reached("block")
        assert status(server.sdk, run) == "running"
        assert nodes.result(server.sdk, "use")["seen"] == [{"text": "kept"}, "deerflow-graph"]
        server.sdk.runs.cancel(*run, wait=True)
    assert server.sdk.runs.wait(thread, **nodes.body("nothing"))["log"] == ["nothing"]
    assert "loop is blocked" not in server.log


OWN_PARTS = """
import asyncio
from contextlib import asynccontextmanager
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

def bound(base, *names):
    loop = asyncio.get_running_loop()
    def checked(name):
        async def method(self, *args, **kwargs):
            assert asyncio.get_running_loop() is loop
            return await getattr(base, name)(self, *args, **kwargs)
        return method
    return type("Bound", (base,), {name: checked(name) for name in names})()

@asynccontextmanager
async def saver():
    yield bound(InMemorySaver, "aget_tuple", "aput", "aput_writes")

@asynccontextmanager
async def store():
    yield bound(InMemoryStore, "abatch")
"""


def test_a_projects_own_saver_and_store_stay_on_the_servers_loop(serve, nodes, tmp_path):
    graphs = {"steps": f"{PROJECTS}/misbehaving/bad_nodes.py:steps"}
    own = {"checkpointer": {"path": "./parts.py:saver"}, "store": {"path": "./parts.py:store"}}
    project = write_project(tmp_path / "own", {"parts.py": OWN_PARTS}, graphs=graphs, **own)
    sdk = serve(project, env=ISOLATED).sdk
    run = nodes.start(sdk, "use")
    assert sdk.runs.join(*run)["seen"] == [{"text": "kept"}, "deerflow-graph"]
    assert len(sdk.threads.get_history(run[0])) == 4


def endings(servers, runs):
    """Start again whichever server dies, as a supervisor would, until the runs have ended."""

    def ended():
        for server in servers:
            if server.process is None or server.process.poll() is not None:
                server.stop()
                with suppress(AssertionError):  # it may die before it is ready
                    server.start()
        with suppress(httpx.TransportError, RuntimeError):
            found = [status(servers[0].sdk, run) for run in runs]
            return not {"pending", "running"} & {*found} and found

    return eventually(ended, timeout=100)


@pytest.mark.parametrize("processes", [1, 2], ids=["sqlite", "two processes on postgres"])
def test_a_run_that_kills_the_process_is_the_only_one_to_fail(request, tmp_path, nodes, processes):
    database = request.getfixturevalue("postgres_url") if processes > 1 else None
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": "1", "DEERFLOW_SERVER_MAX_RUN_ATTEMPTS": "4"}
    servers = []
    for number in range(processes):
        (folder := tmp_path / str(number)).mkdir()
        servers.append(Server("misbehaving", folder, database=database, env=env).start())
        request.addfinalizer(lambda server=servers[-1]: server.stop(signal.SIGKILL))
    neighbours = [nodes.start(servers[0].sdk, "wait") for _ in range(3)]
    nodes.reached("wait", 3)
    culprit = nodes.start(servers[0].sdk, "crash")
    assert endings(servers, [culprit]) == ["error"]
    nodes.open()
    assert endings(servers, neighbours) == ["success"] * 3
    error = servers[0].sdk.runs.join(*culprit)["__error__"]
    assert error["error"] == "TooManyAttemptsError"
    assert "likely that this run kills the process" in error["message"]
    assert nodes.visits["crash"] == 4
    # Each process tries its own suspects. In its last two attempts, the culprit may come to one
    # where a neighbour is on trial already, and these neighbours outlast a trial.
    assert nodes.visits["wait"] <= 3 * 3 + 2 * (processes - 1)


def test_one_crash_resumes_all_at_once_and_a_second_one_at_a_time(serve, nodes):
    server = serve("misbehaving")
    runs = [nodes.start(server.sdk, "wait") for _ in range(3)]
    for visits in (3, 6):
        nodes.reached("wait", visits)
        server.restart(signal.SIGKILL)
    nodes.reached("wait", 7)
    assert nodes.result(server.sdk, "nothing")["log"] == ["nothing"]
    assert [status(server.sdk, run) for run in runs] == ["pending", "pending", "running"]
    server.sdk.runs.cancel(*runs[0], wait=True)
    nodes.open()
    assert endings([server], runs) == ["interrupted", "success", "success"]


def test_a_long_trial_lets_the_next_suspect_start_unless_it_is_the_last_attempt(monkeypatch):
    monkeypatch.setattr(suspects, "_GATHER_SECONDS", 0)
    monkeypatch.setattr(suspects, "_TRIAL_SECONDS", 0)

    async def started(*deaths):
        threads = []
        queue = suspects.Suspects(lambda thread: threads.append(thread) or asyncio.Future())
        for number, count in enumerate(deaths):
            since = datetime.now(UTC) + timedelta(seconds=number)
            queue.add(Suspect(f"thread {number}", f"run {number}", count, count == 4, since))
        for _ in range(100):
            await asyncio.sleep(0)
        queue.close()
        return threads

    assert asyncio.run(started(2, 3, 2)) == ["thread 1", "thread 2", "thread 0"]
    assert asyncio.run(started(2, 4)) == ["thread 1"]
