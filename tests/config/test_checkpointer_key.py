"""The key `checkpointer` of langgraph.json: `ttl`, `serde` and `path`."""

import asyncio
import signal
from dataclasses import dataclass

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_sdk.errors import BadRequestError
from support.servers import eventually
from support.variants import rows_in, runtime_on, variant

from deerflow.config.checkpointer import CheckpointerConfig
from deerflow.config.project import load_project
from deerflow.errors import ConfigError

SOON = {"default_ttl": 0.03, "sweep_interval_minutes": 0.001, "sweep_limit": 1}


def say(sdk, thread, text, **options):
    return sdk.runs.wait(thread, "echo", input={"log": [text]}, **options)["log"]


def test_threads_expire_after_the_default_ttl_unless_they_have_their_own(serve, tmp_path):
    sdk = serve(variant(tmp_path, checkpointer={"ttl": SOON})).sdk
    lasting = sdk.threads.create(ttl=60)["thread_id"]
    sdk.runs.create("busy", "echo", input={"log": ["hang"]}, if_not_exists="create")
    say(sdk, "made-by-a-run", "hello", if_not_exists="create")
    sdk.threads.create()
    eventually(lambda: {t["thread_id"] for t in sdk.threads.search()} == {lasting, "busy"})
    sdk.runs.cancel_many(status="running")
    eventually(lambda: sdk.threads.count() == 1)
    assert rows_in(tmp_path / "threads.db", "df_checkpoints") == 0


def test_keep_latest_drops_the_history_each_time_that_a_thread_has_rested(serve, tmp_path):
    ttl = SOON | {"strategy": "keep_latest", "default_ttl": 0.002}
    sdk = serve(variant(tmp_path, checkpointer={"ttl": ttl})).sdk
    thread = sdk.threads.create()["thread_id"]
    for text in "ab":
        say(sdk, thread, text)
        eventually(lambda: len(sdk.threads.get_history(thread)) == 1)
    assert sdk.threads.get_state(thread)["values"]["log"] == ["a", "done", "b", "done"]


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("allowed", "revived"),
    [(True, True), ([[__name__, "Point"]], True), (None, False), (False, False), ([], False)],
)
def test_the_allowlist_says_which_types_are_revived(allowed, revived):
    serde = CheckpointerConfig(serde={"allowed_msgpack_modules": allowed}).build_serde()
    assert serde.loads_typed(serde.dumps_typed(Point(1))) == (Point(1) if revived else {"x": 1})


def test_the_server_reads_checkpoints_by_the_allowlist(serve, tmp_path):
    serde = {"allowed_msgpack_modules": [["service_graphs", "Allowed"]]}
    server = serve(variant(tmp_path, checkpointer={"serde": serde}))
    server.sdk.runs.wait("t", "typed", input={"log": []}, if_not_exists="create")
    warm = server.sdk.runs.wait("t", "typed", input={"log": []})["log"]
    cold = server.restart().sdk.runs.wait("t", "typed", input={"log": []})["log"][2:]
    assert warm == cold == ["Allowed", "dict"]


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ({"serde": {"pickle_fallback": True}}, "pickle_fallback: pickle is not supported"),
        ({"serde": {"allowed_json_modules": True}, "path": "a.py:b"}, "cannot reach the saver"),
        ({"ttl": {"default_ttl": -1}}, "checkpointer.ttl.default_ttl"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, key, cause):
    with pytest.raises(ConfigError, match=cause):
        load_project(variant(tmp_path, checkpointer=key) / "langgraph.json")


def opened(path, **more):
    async def main():
        async with runtime_on("sqlite://", checkpointer={"path": path, **more}) as runtime:
            return runtime.checkpointer

    return asyncio.run(main())


@pytest.mark.parametrize("name", ["saver_object", "saver_function", "saver_coroutine"])
def test_path_may_name_a_saver_or_what_makes_one(name):
    assert isinstance(opened(f"service_parts:{name}"), InMemorySaver)


@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        ("number", {}, "expected a BaseCheckpointSaver"),
        ("absent", {}, "has no variable absent"),
        ("sync_only_saver", {}, "does not support async"),
        ("saver_object", {"ttl": {"strategy": "keep_latest"}}, "aprune"),
    ],
)
def test_a_saver_that_will_not_do_stops_the_start(name, more, cause):
    with pytest.raises(ConfigError, match=rf"checkpointer\.path: .*{cause}"):
        opened(f"./service_parts.py:{name}", **more)


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_stock_saver_holds_the_threads(serve, tmp_path, mode):
    project = variant(tmp_path, checkpointer={"path": "./service_parts.py:stock_saver"})
    server = serve(project, mode=mode)
    thread = server.sdk.threads.create()["thread_id"]
    say(server.sdk, thread, "a")
    server.sdk.threads.update_state(thread, {"log": ["edit"]})
    sdk = server.restart(signal.SIGKILL).sdk
    assert say(sdk, thread, "b") == ["a", "done", "edit", "b", "done"]
    assert len(sdk.threads.get_history(thread)) == rows_in(project / "own.db", "checkpoints") == 7
    assert rows_in(tmp_path / "threads.db", "df_checkpoints") == 0
    assert sdk.threads.count(values={"log": ["edit"]}) == 1

    for method, call in [
        ("acopy_thread", lambda: sdk.threads.copy(thread)),
        ("aprune", lambda: sdk.threads.prune([thread], strategy="keep_latest")),
        ("aprune", lambda: sdk.threads.create(ttl={"ttl": 1, "strategy": "keep_latest"})),
        (
            "adelete_for_runs",
            lambda: sdk.runs.create(thread, "echo", multitask_strategy="rollback"),
        ),
    ]:
        with pytest.raises(BadRequestError, match=f"{method}`, which AsyncSqliteSaver does not"):
            call()
    run_id = sdk.runs.create(thread, "echo", input={"log": ["hang"]})["run_id"]
    with pytest.raises(BadRequestError, match="adelete_for_runs"):
        sdk.runs.cancel(thread, run_id, action="rollback")
    assert sdk.runs.get(thread, run_id)["status"] == "running"
    sdk.runs.cancel(thread, run_id, wait=True)

    sdk.threads.delete(thread)
    assert (sdk.threads.count(), rows_in(project / "own.db", "checkpoints")) == (0, 0)
    server.stop()
    assert "The saver is closed" in server.log


def test_a_saver_with_every_method_can_copy_and_roll_back(serve, tmp_path):
    sdk = serve(variant(tmp_path, checkpointer={"path": "service_parts:complete_saver"})).sdk
    say(sdk, "t", "a", if_not_exists="create")
    copy = sdk.threads.copy("t")["thread_id"]
    sdk.runs.create(copy, "echo", input={"log": ["hang"]})
    eventually(lambda: "hang" in sdk.threads.get_state(copy)["values"]["log"])
    assert say(sdk, copy, "b", multitask_strategy="rollback") == ["a", "done", "b", "done"]
