"""Runs that end in awkward ways leave their thread free, and right."""

import signal

import pytest
from servers import eventually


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
