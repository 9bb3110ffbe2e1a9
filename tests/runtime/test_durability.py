"""What a server has acknowledged outlives the server."""

import signal
import time
from unittest import mock

import pytest
from langgraph.checkpoint.base import id as ids
from support import talking
from support.talking import new_thread, refusal, texts, transcript, user

from deerflow.checkpoint import SqlSaver

latch = talking.latch


@pytest.mark.parametrize(
    ("mode", "how"),
    [("full", signal.SIGKILL), ("delta", signal.SIGKILL), ("delta", signal.SIGTERM)],
)
def test_runs_go_on_after_a_stop_with_their_input_applied_once(
    serve, database_url, latch, mode, how
):
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": "2"}
    server = serve("core", mode=mode, database=database_url, env=env)
    sdk, expected, runs = server.sdk, {}, []
    for durability in ("sync", "async", "exit"):
        thread = new_thread(sdk, "one")
        runs.append((thread, latch.hold(sdk, thread, durability=durability)))
        runs.append((thread, sdk.runs.create(thread, "chat", input=user("next"))["run_id"]))
        expected[thread] = ["one", "echo one", "held", "before", "after", "next", "echo next"]

        for graph in ("approval", "nested"):
            thread, visits = new_thread(sdk, "hi", graph=graph), latch.visits
            options = {"context": latch.context, "durability": durability}
            run = sdk.runs.create(thread, graph, command={"resume": "yes"}, **options)
            latch.reached(visits + 1)
            runs.append((thread, run["run_id"]))
            expected[thread] = ["hi", "answer yes", "done"]

        thread = new_thread(sdk, "one")
        fork = sdk.threads.get_state(thread)["checkpoint"]
        sdk.runs.wait(thread, "chat", input=user("abandoned"))
        runs.append((thread, latch.hold(sdk, thread, checkpoint=fork, durability=durability)))
        expected[thread] = ["one", "echo one", "held", "before", "after"]
    asking = new_thread(sdk, "hi", graph="approval")
    edited = new_thread(sdk, "one")
    sdk.threads.update_state(edited, {"title": "acknowledged"})

    server.stop(how)
    latch.open()
    sdk = server.start().sdk
    for thread, run in runs:
        sdk.runs.join(thread, run)
        assert sdk.runs.get(thread, run)["status"] == "success"
    assert {thread: transcript(sdk, thread) for thread in expected} == expected
    assert sdk.threads.count(status="busy") == 0
    assert sdk.threads.get(edited)["values"]["title"] == "acknowledged"
    assert texts(sdk.runs.wait(asking, "approval", command={"resume": 1}))[-1] == "done"


def test_a_run_that_the_server_keeps_dying_under_fails_and_frees_its_thread(serve, latch):
    server = serve("core", env={"DEERFLOW_SERVER_MAX_RUN_ATTEMPTS": "1"})
    thread = new_thread(server.sdk)
    run = latch.hold(server.sdk, thread, durability="sync")
    sdk = server.restart(signal.SIGKILL).sdk
    assert sdk.runs.join(thread, run)["__error__"]["error"] == "TooManyAttemptsError"
    assert texts(sdk.runs.wait(thread, "chat", input=user("hi")))[-2:] == ["hi", "echo hi"]
    assert latch.visits == 1


def test_a_run_that_is_handed_back_uses_up_no_attempt(serve, latch):
    server = serve("core", env={"DEERFLOW_SERVER_MAX_RUN_ATTEMPTS": "2"})
    thread = new_thread(server.sdk)
    run = latch.hold(server.sdk, thread)
    for visits, how in enumerate([signal.SIGTERM, signal.SIGKILL], 2):
        server.restart(how)
        latch.reached(visits)
    latch.open()
    assert texts(server.sdk.runs.join(thread, run)) == ["held", "before", "after"]


def test_a_turn_is_not_lost_behind_a_checkpoint_from_a_clock_that_is_ahead(shared_server):
    server = shared_server("core")
    sdk, thread = server.sdk, new_thread(server.sdk, "one")

    def write_from_the_future(saver, seconds):
        ahead = time.time_ns() + seconds * 10**9
        with (
            mock.patch.object(ids, "time", mock.Mock(time_ns=lambda: ahead)),
            mock.patch.object(ids, "_last_v6_timestamp", None),
        ):
            name = str(ids.uuid6())
        saved = saver.get_tuple({"configurable": {"thread_id": thread}})
        saver.put(saved.config, saved.checkpoint | {"id": name}, saved.metadata, {})

    with SqlSaver.from_conn_string(server.database) as saver:
        write_from_the_future(saver, 1)
        sdk.runs.wait(thread, "chat", input=user("two"))
        assert transcript(sdk, thread) == ["one", "echo one", "two", "echo two"]
        write_from_the_future(saver, 3600)
    status, detail = refusal(sdk.threads.update_state, thread, {"title": "lost"})
    assert (status, "Check the clocks" in detail) == (503, True)
    assert len(transcript(sdk, thread)) == 4


def test_after_a_clean_stop_the_sqlite_file_alone_has_everything(serve, tmp_path):
    original, copy = tmp_path / "original.db", tmp_path / "copy.db"
    server = serve("core", database=f"sqlite:///{original}")
    thread = new_thread(server.sdk, "one")
    assert transcript(server.sdk, thread) == ["one", "echo one"]
    server.stop()
    assert not (tmp_path / "original.db-wal").exists()
    copy.write_bytes(original.read_bytes())
    server = serve("core", database=f"sqlite:///{copy}")
    assert transcript(server.sdk, thread) == ["one", "echo one"]
