"""Runs that end in awkward ways leave their thread free, and right."""

import signal

import pytest
from support.servers import eventually


@pytest.mark.parametrize("stop", [{"interrupt_before": ["send"]}, {"interrupt_after": "*"}])
def test_a_crash_at_a_breakpoint_is_no_consent_to_go_on(serve, tmp_path, stop):
    server = serve("attempts")
    thread = server.sdk.threads.create()["thread_id"]
    context = {"crash_marker": str(tmp_path / "crashed")}
    run = server.sdk.runs.create(
        thread, "guarded", input={"log": []}, context=context, durability="sync", **stop
    )
    assert server.process.wait(60) == -signal.SIGKILL
    sdk = server.restart().sdk
    assert sdk.runs.join(thread, run["run_id"]) == {"log": ["draft"]}
    assert sdk.threads.get(thread)["status"] == "interrupted"


@pytest.mark.parametrize("manner", ["obey", "ignore"])
def test_a_cancel_frees_the_thread_whatever_the_node_does(serve, manner):
    server = serve("attempts")
    sdk, thread = server.sdk, server.sdk.threads.create()["thread_id"]
    run = sdk.runs.create(thread, "stubborn", input={"log": [manner]})
    eventually(lambda: sdk.threads.get_state(thread)["next"] == ["sleep"])
    sdk.runs.cancel(thread, run["run_id"], wait=True)
    assert sdk.threads.get(thread)["status"] == "interrupted"
    done = sdk.runs.wait(thread, "stubborn", input={"log": ["again"]})
    assert done == {"log": [manner, "begin", "again", "begin", "woke"]}
    server.stop()


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_factory_that_kills_the_server_is_given_up_on(serve, tmp_path, cancelled):
    server = serve("attempts", env={"DEERFLOW_SERVER_MAX_RUN_ATTEMPTS": "1"})
    thread, trigger = server.sdk.threads.create()["thread_id"], tmp_path / "trigger"
    run = server.sdk.runs.create(thread, "lethal", input={}, context={"trigger": str(trigger)})
    if cancelled:
        server.sdk.runs.cancel(thread, run["run_id"])
    for _ in range(2):  # the one attempt, and the one that was only to end the run
        trigger.touch()
        assert server.process.wait(60) == -signal.SIGKILL
        trigger.unlink()
        server.restart()
    eventually(lambda: server.sdk.threads.count(status="busy") == 0)
    ended = server.sdk.runs.get(thread, run["run_id"])
    assert ended["status"] == ("interrupted" if cancelled else "error")
    assert server.sdk.runs.wait(thread, "lethal", input={"log": []}) == {"log": ["work"]}
