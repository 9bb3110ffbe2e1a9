"""A SQLite file that cannot be written is a 503, and the server goes on once it can."""

import resource
import sys

import pytest
from support import clusters
from support.clusters import TURN
from support.servers import eventually
from support.talking import new_thread, refusal, texts, transcript, user

gate = clusters.gate


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
def test_nothing_is_half_written_and_the_server_recovers(serve, gate):
    server = serve("cluster")
    sdk, pid = server.sdk, server.process.pid
    idle = new_thread(sdk, "hi", graph="work")
    held = [gate.hold(server, durability=kind) for kind in ("sync", "async", "exit")]

    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, usual[1]))
    gate.open()
    for status, detail in [
        refusal(sdk.threads.create),
        refusal(sdk.runs.create, idle, "work", input=user("lost")),
        refusal(sdk.threads.update_state, idle, user("lost"), as_node="after"),
        refusal(sdk.threads.delete, idle),
    ]:
        assert (status, "is unavailable" in detail) == (503, True)
    assert transcript(sdk, idle) == TURN
    assert {sdk.runs.get(*run)["status"] for run in held} == {"running"}
    for _ in range(2):
        ready = server.http.get("/ready")
        assert (ready.status_code, "takes no writes" in ready.text) == (503, True)

    resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    eventually(lambda: server.http.get("/ready").status_code == 200)
    assert [texts(sdk.runs.join(*run)) for run in held] == [TURN] * 3
    assert len(gate.visitors) == 3
    assert texts(sdk.runs.wait(idle, "work", input=user("hi"))) == TURN * 2
    assert sdk.threads.count(status="busy") == 0
