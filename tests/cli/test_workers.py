"""`deerflow serve --workers`: several processes behind one port."""

import os
import signal

import httpx
import psutil
import pytest
from support import misbehaving
from support.misbehaving import metric, status
from support.servers import PROJECTS, ROOT, Server, deerflow, eventually

nodes = misbehaving.nodes


def serving(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def test_processes_share_a_port_and_their_metrics_and_are_replaced(tmp_path, postgres_url, nodes):
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": "1", "DEERFLOW_SERVER_DRAIN_SECONDS": "30"}
    options = {"database": postgres_url, "env": env, "arguments": ["--workers", "2"], "cold": True}
    with Server("misbehaving", tmp_path, **options) as server:
        answers = []

        def both_have_answered():
            response = httpx.post(f"{server.url}/runs/wait", json=nodes.body("x"), trust_env=False)
            answers.append(response.json()["seen"])
            return len({*answers}) == 2

        eventually(both_have_answered)
        assert metric(server, "deerflow_runs_total") == len(answers)
        assert metric(server, "project_visits_total") == 2 * len(answers)
        eventually(lambda: metric(server, "deerflow_cache_limit_bytes") == 2 * 64 * 2**20)
        assert server.log.count("URL") == 1

        run = nodes.start(server.sdk, "wait")
        nodes.reached("wait")
        for process in serving(server):
            process.kill()
        nodes.reached("wait", 2)
        assert "Killed. Starting another" in server.log
        assert metric(server, "deerflow_runs_total") == len(answers)

        # As systemd does it. The run must still be allowed to finish.
        eventually(lambda: metric(server, "deerflow_cache_limit_bytes") == 2 * 64 * 2**20)
        processes = serving(server)
        for pid in (server.process.pid, *(process.pid for process in processes)):
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: "stopping" in httpx.get(f"{server.url}/ready", trust_env=False).text)
        nodes.open()
        assert server.process.wait(30) == 0
        assert not any(process.is_running() for process in processes)
    with Server("misbehaving", tmp_path, database=postgres_url) as later:
        assert (status(later.sdk, run), nodes.visits["wait"]) == ("success", 2)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--database", "sqlite:///threads.db"], "a SQLite file has one server"),
        (["--reload"], "cannot be used with --workers"),
    ],
)
def test_what_cannot_have_several_processes_is_refused(tmp_path, arguments, reason):
    project = ["--project", PROJECTS / "misbehaving", "--port", "0"]
    result = deerflow("serve", "--workers", "2", *project, *arguments, cwd=tmp_path)
    assert (result.returncode, reason in result.stderr) == (1, True)


def test_processes_that_cannot_start_end_the_command(tmp_path, postgres_url):
    project = ["--project", PROJECTS / "misbehaving", "--port", "0", "--workers", "2"]
    missing = ["--database", f"{postgres_url}_missing"]
    result = deerflow("serve", *project, *missing, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert (result.returncode, "does not exist" in result.stderr) == (1, True)
