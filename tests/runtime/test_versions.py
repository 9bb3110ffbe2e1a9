"""The server on older and newer versions of LangGraph.

`ENVIRONMENTS` names a folder of virtualenvs, as `.ci/environments` makes it. Those of real
projects also have `langgraph-api`.
"""

import asyncio
import os
import sys
from pathlib import Path

import pytest
from support.servers import PROJECTS, Server, deerflow, eventually

from deerflow.runtime.version_check import broken_assumptions

#: Oldest first: LangGraph 1.0 twice, 1.2, and that of the tests.
NAMES = ["oldest", "react-agent", "open-swe", "current"]
KEY = "k" * 16
HELLO = {"messages": [{"role": "user", "content": "hello"}]}
ANSWERED = ["begun", "hello", "nested? yes", "sent? yes", "twice yes yes"]


def python_of(name):
    if name == "current":
        return sys.executable
    if not (folder := os.environ.get("ENVIRONMENTS")):
        pytest.skip("ENVIRONMENTS is not set")
    return str(Path(folder, name, "bin", "python").absolute())


@pytest.fixture(scope="module", params=NAMES)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    keyed = {"DEERFLOW_SERVER_API_KEYS": KEY}
    with Server("versions", folder, env=keyed, python=python_of(request.param)) as server:
        server.http.headers["x-api-key"] = server.sdk.http.client.headers["x-api-key"] = KEY
        server.name = request.param
        yield server


def asked(server, thread_id):
    return {
        each["value"]: each["id"] for each in server.sdk.threads.get_state(thread_id)["interrupts"]
    }


def answer(server, thread_id, *questions):
    waiting = asked(server, thread_id)
    resume = {waiting[question]: "yes" for question in questions or waiting}
    server.sdk.runs.wait(thread_id, "questions", command={"resume": resume})


def paused_thread(server):
    """Return a thread with one finished task, and two that wait, one for its second answer."""
    thread_id = server.sdk.threads.create()["thread_id"]
    server.sdk.runs.wait(thread_id, "questions", input=HELLO)
    answer(server, thread_id, "sent?", "first?")
    return thread_id


def texts(server, thread_id):
    values = server.sdk.threads.get_state(thread_id)["values"]
    return sorted(message["content"] for message in values["messages"])


def history(server, thread_id):
    states = server.sdk.threads.get_history(thread_id, limit=100)
    return [(state["checkpoint_id"], state["values"], state["next"]) for state in states]


@pytest.mark.parametrize("how", ["on the server's loop", "on another loop"])
def test_the_client_inside_a_graph_streams_live_and_its_leaving_is_a_disconnect(server, how):
    seen = server.sdk.runs.wait(None, "listening", input={"how": how})["seen"]
    assert (seen["heard"], seen["imported"]) == ("early", [])
    eventually(lambda: server.sdk.runs.list(seen["thread_id"])[0]["status"] == "interrupted")


def test_the_api_is_described_with_its_security(server):
    document = server.http.get("/openapi.json").json()
    assert document["paths"]["/ok"]["get"]["security"] == []
    assert server.http.get("/console/static/0/%00").status_code == 404


def test_tool_calls_are_streamed(server):
    def events(text, modes):
        call = {"id": "call_1", "name": "shout", "args": {"text": text}}
        given = {"messages": [{"role": "ai", "content": "", "tool_calls": [call]}]}
        parts = server.sdk.runs.stream(
            None, "tools", input=given, stream_mode=modes, stream_subgraphs=True
        )
        return [(part.event.partition(":")[0], part.data) for part in parts][1:]

    (name, start), (_, end) = events("hi", ["tools"])
    assert (name, start["event"], start["input"]) == ("tools|only", "on_tool_start", {"text": "hi"})
    assert (end["event"], end["name"], end["output"]["content"]) == ("on_tool_end", "shout", "HI")
    assert start["toolCallId"] == end["toolCallId"]
    _, custom, (_, failure), _ = events("boom", ["tools", "custom"])
    assert custom == ("custom|only", "shouting")
    assert (failure["event"], failure["error"]) == ("on_tool_error", "the tool broke")


def test_only_open_interrupts_show_and_can_be_answered_strictly(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    server.sdk.runs.wait(thread_id, "questions", input=HELLO)
    sent = asked(server, thread_id)["sent?"]
    answer(server, thread_id, "sent?", "first?")
    state = server.sdk.threads.get_state(thread_id)
    assert sorted(each["value"] for each in state["interrupts"]) == ["nested?", "second?"]
    assert sorted(state["next"]) == ["ask_twice", "inner"]
    for resume in ({sent: "again"}, "which?"):
        body = {"assistant_id": "questions", "command": {"resume": resume}, "strict_resume": True}
        refusal = server.http.post(f"/threads/{thread_id}/runs/wait", json=body).json()
        assert refusal["__error__"]["error"] == "UnknownInterruptError"
    assert server.sdk.threads.get_state(thread_id) == state


def test_a_run_from_an_answered_step_asks_again(server):
    thread_id = paused_thread(server)
    answer(server, thread_id)
    states = server.sdk.threads.get_history(thread_id)
    step = next(state["checkpoint"] for state in states if "inner" in state["next"])
    server.sdk.runs.wait(thread_id, "questions", checkpoint=step)
    assert {"nested?", "sent?"} < asked(server, thread_id).keys()
    assert texts(server, thread_id) == ["begun", "hello"]
    for _ in range(2):
        if waiting := asked(server, thread_id):
            resume = dict.fromkeys(waiting.values(), "no")
            server.sdk.runs.wait(thread_id, "questions", command={"resume": resume})
    *others, twice = texts(server, thread_id)
    assert others == ["begun", "hello", "nested? no", "sent? no"] and twice.endswith(" no")


def test_what_a_version_cannot_do_is_listed_and_refused(server):
    before_delta = {"delta_mode", "msgpack_allowlist", "agent_middleware", "lead_agent"}
    expected = {"current": set(), "open-swe": {"lead_agent"}}.get(server.name, before_delta)
    unavailable = server.http.get("/info").json()["unavailable"]
    assert set(unavailable) == expected
    refusal = server.http.post("/runs/wait", json={"assistant_id": "lead_agent", "input": HELLO})
    assert ("or newer, and this environment has langchain" in refusal.text) == bool(expected)


def test_each_version_takes_over_the_paused_threads_of_the_one_before(tmp_path, database_url):
    thread_id = before = None
    for python in [*map(python_of, NAMES)]:
        with Server("versions", tmp_path, database=database_url, python=python) as server:
            if thread_id:
                assert history(server, thread_id) == before
                assert set(asked(server, thread_id)) == {"nested?", "second?"}
                answer(server, thread_id)
                assert texts(server, thread_id) == ANSWERED
            thread_id = paused_thread(server)
            before = history(server, thread_id)


def test_a_delta_thread_goes_on_after_an_upgrade_and_is_refused_without_delta_channels(tmp_path):
    old, older = python_of("open-swe"), python_of("react-agent")
    with Server("versions", tmp_path, mode="delta", python=old) as server:
        upgraded, converted, left = (paused_thread(server) for _ in range(3))
        before = history(server, upgraded)
    with Server("versions", tmp_path, mode="delta") as server:
        assert history(server, upgraded) == before
        answer(server, upgraded)
        assert texts(server, upgraded) == ANSWERED
        server.http.post(
            f"/api/threads/{converted}/convert", json={"to": "full"}
        ).raise_for_status()
    with Server("versions", tmp_path, python=older) as server:
        refusal = server.http.get(f"/threads/{left}/state")
        assert refusal.status_code == 409
        assert "Delta mode needs langgraph 1.2.0 or newer" in refusal.text
        assert texts(server, converted) == ["begun", "hello", "sent? yes"]

    where = ["--project", PROJECTS / "versions", "--database", server.database]
    delta = ["serve", *where, "--port", 0, "--checkpoint-mode", "delta"]
    start = deerflow(*delta, cwd=tmp_path, python=older)
    assert start.returncode == 1
    assert "error: Delta mode needs langgraph 1.2.0 or newer" in start.stderr
    doctor = deerflow("doctor", *where, cwd=tmp_path, python=older)
    assert "warn   Delta mode needs langgraph 1.2.0 or newer" in doctor.stdout


def future_langgraph(folder, change=""):
    """Return the variables with which LangGraph calls itself 1.99, and has made `change`."""
    (info := folder / "future" / "langgraph-1.99.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: langgraph\nVersion: 1.99.0\n")
    (info.parent / "sitecustomize.py").write_text(change)
    return {"PYTHONPATH": os.pathsep.join([str(info.parent), str(PROJECTS.parent.parent)])}


def test_the_assumptions_hold_for_the_installed_version():
    assert asyncio.run(broken_assumptions()) == []


def test_a_newer_version_that_passes_the_check_gets_one_warning(tmp_path):
    with Server("versions", tmp_path, env=future_langgraph(tmp_path)) as server:
        assert set(asked(server, paused_thread(server))) == {"nested?", "second?"}
        assert server.log.count("not tested with langgraph 1.99.0") == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            "import langgraph.graph, langgraph.pregel._messages as m; del m.ensure_message_ids",
            "langgraph.pregel._messages.ensure_message_ids is gone",
        ),
        (
            "import langgraph.graph, langgraph.pregel._checkpoint as c\n"
            "c._delta_channels_to_replay = lambda *_: []",
            "a thread in delta mode reads as it does in memory",
        ),
    ],
)
def test_a_newer_version_that_has_changed_stops_the_start_and_is_named(tmp_path, change, named):
    arguments = [
        "serve",
        "--project",
        PROJECTS / "versions",
        "--port",
        0,
        "--database",
        "sqlite://",
    ]
    start = deerflow(*arguments, cwd=tmp_path, env=future_langgraph(tmp_path, change))
    assert start.returncode == 1
    assert "does not work with langgraph 1.99.0" in start.stderr
    assert named in start.stderr
    assert "Traceback" not in start.stderr


def test_a_runs_settings_reach_no_checkpoint_and_no_event(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    asked = {"context": {"account": "MARKER", "topic": "both"}, "metadata": {"topic": "both"}}
    modes = ["messages-tuple", "checkpoints", "tasks", "debug"]
    parts = [
        *server.sdk.runs.stream(thread_id, "questions", input=HELLO, stream_mode=modes, **asked)
    ]
    server.sdk.threads.update_state(thread_id, HELLO, as_node="begin")
    states = server.sdk.threads.get_history(thread_id)
    assert "MARKER" not in str([parts, states])
    assert states[1]["metadata"]["topic"] == "both"


def test_nor_does_a_setting_that_a_node_overrides_for_its_subgraph(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    server.sdk.runs.wait(thread_id, "overriding", input={"how": ""}, context={"account": "MARKER"})
    state = server.sdk.threads.get_state(thread_id, subgraphs=True)
    assert state["tasks"][0]["state"]["metadata"]["step"] == 0
    assert "MARKER" not in str(state)
