"""The streams of runs and of threads."""

import json
import re
import signal
import sqlite3
from contextlib import closing

import pytest
from support.servers import eventually
from support.streams import Thread, sse, through
from support.talking import user

EVERY_MODE = [
    *("values", "updates", "messages", "messages-tuple", "custom", "tasks"),
    *("checkpoints", "debug", "events", "tools", "lifecycle"),
]


@pytest.fixture
def server(shared_server):
    return shared_server("streams")


def new_thread(server):
    return server.sdk.threads.create()["thread_id"]


def stream(server, graph, text, modes, thread=None, **options):
    body = {"assistant_id": graph, "input": user(text), "stream_mode": modes, **options}
    path = f"/threads/{thread or new_thread(server)}/runs/stream"
    with sse(server, "POST", path, json=body) as frames:
        return [frame for frame in frames if frame.event != ":"]


def payloads(frames, mode):
    return [frame.data for frame in frames if frame.event.partition("|")[0] == mode]


def is_done(frame):
    return frame.event == "metadata" and frame.data.get("status") == "run_done"


def test_tools(server):
    start, progress, end = payloads(stream(server, "agent", "shout hi", "tools"), "tools")
    call = {"toolCallId": "call_1", "name": "shout"}
    assert start == {"event": "on_tool_start", **call, "input": {"text": "hi"}}
    assert progress == {"event": "on_tool_event", **call, "data": "working"}
    assert (end["event"], end["output"]["content"]) == ("on_tool_end", "HI")
    failure = payloads(stream(server, "agent", "shout boom", "tools"), "tools")[-1]
    assert failure == {"event": "on_tool_error", **call, "error": "the tool broke"}


def test_lifecycle(server):
    _, started, failed, _ = stream(server, "agent", "delegate boom", "lifecycle")
    namespace = started.event.split("|")[1:]
    assert started.data == {"event": "started", "namespace": namespace, "tool_call_id": "call_1"}
    assert (failed.event, failed.data["event"]) == (started.event, "failed")
    assert failed.data["error"] == {"error": "ValueError", "message": "the model broke"}
    paused = payloads(stream(server, "approvals", "go", "lifecycle"), "lifecycle")
    assert [data["event"] for data in paused] == ["started", "interrupted"]


@pytest.mark.parametrize("subgraphs", [False, True])
def test_following_subgraphs_leaves_the_other_modes_as_they_are(server, subgraphs):
    def seen(*more, **options):
        modes = ["values", "updates", "custom", "messages-tuple", *more]
        frames = stream(server, "nested", "a b", modes, stream_subgraphs=subgraphs, **options)
        names = [re.sub(r":[^|]+", "", f.event) for f in frames if "lifecycle" not in f.event]
        return sorted(names), [message["content"] for message, _ in payloads(frames, "messages")]

    assert seen() == seen("lifecycle") == seen(stream_protocol=True)


def test_debug_checkpoints_form_a_timeline(server):
    thread = new_thread(server)
    frames = stream(server, "nested", "hi", "debug", thread, stream_subgraphs=True)
    for depth in range(3):
        events = [f.data for f in frames[1:] if f.event.count("|") == depth]
        points = [event["payload"] for event in events if event["type"] == "checkpoint"]
        addresses = [point["checkpoint"] for point in points]
        parents = [point["parent_checkpoint"] for point in points]
        ids = [address["checkpoint_id"] for address in addresses]
        assert [parent and parent["checkpoint_id"] for parent in parents] == [None, *ids[:-1]]
        state = server.sdk.threads.get_state(thread, checkpoint=addresses[-1])
        assert state["values"] == points[-1]["values"]


def test_both_checkpoint_modes_stream_the_same(shared_server):
    def transcript(server):
        thread = Thread(server)
        server.sdk.threads.create(thread_id=thread.id)
        text = ""
        for word in ("one", "two"):
            frames = stream(server, "chat", word, EVERY_MODE, thread.id)
            text += json.dumps([(frame.event, frame.data) for frame in frames])
        text += json.dumps(
            [(e["method"], e["params"]["data"]) for e in thread.turn("chat", "three")]
        )
        text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "id", text)
        return re.sub(r'"timestamp": "[^"]+"', "", text).split(", ")

    full = transcript(shared_server("streams"))
    assert full == transcript(shared_server("streams", "delta", "postgres"))


@pytest.mark.parametrize("graph", ["agent", "chat"])
def test_no_stream_holds_the_context(server, graph):
    context = {"account": "MARKER", "model": "MARKER-model"}
    thread = Thread(server)
    events = thread.turn(graph, "delegate hi", context=context)
    options = {"context": context, "stream_subgraphs": True}
    frames = stream(server, graph, "shout hi", EVERY_MODE, thread.id, **options)
    assert frames[-1].event != "error"
    assert [item for item in (*events, *frames) if "MARKER" in str(item)] == []


def test_a_rejoin_has_the_input_before_the_first_token(server, tmp_path):
    thread, text = new_thread(server), f"second {tmp_path / 'go'}"
    stream(server, "chat", "first", "values", thread)
    modes = ["values", "messages-tuple"]
    run_id = server.sdk.runs.create(thread, "chat", input=user(text), stream_mode=modes)["run_id"]
    query = {"checkpoint_id": "unknown", "namespace": ""}
    path, headers = f"/threads/{thread}/runs/{run_id}/stream", {"Last-Event-ID": "-1"}
    for _ in ("live", "after a reload"):
        with sse(server, "GET", path, headers=headers, params=query) as frames:
            values = payloads(through(frames, lambda frame: frame.event == "messages"), "values")
        assert values[-1]["messages"][-1]["content"] == text
        assert server.sdk.threads.get_state(thread)["values"] == values[-1]
    (tmp_path / "go").touch()


def test_a_join_may_leave_out_subagents(server):
    thread, modes = new_thread(server), ["updates", "lifecycle"]
    frames = stream(server, "agent", "delegate hi", modes, thread, stream_subgraphs=True)
    subagent = "|".join(payloads(frames, "lifecycle")[0]["namespace"])

    def joined(namespace):
        path = f"/threads/{thread}/runs/{frames[0].data['run_id']}/stream"
        options = {"headers": {"Last-Event-ID": "-1"}, "params": {"namespace": namespace}}
        with sse(server, "GET", path, **options) as again:
            return {frame.event for frame in again}

    assert joined("") == {"metadata", "updates", f"lifecycle|{subagent}"}
    assert joined(subagent) == {"metadata", f"updates|{subagent}"}


def test_a_slow_reader_holds_nothing_up_and_misses_nothing(server):
    thread, count = new_thread(server), 6000  # more than a reader's buffer and its socket's
    body = {"assistant_id": "flood", "input": {"count": count}, "stream_mode": "custom"}
    with sse(server, "POST", f"/threads/{thread}/runs/stream", json=body) as frames:
        server.sdk.runs.join(thread, next(frames).data["run_id"])
        assert [data["number"] for data in payloads(frames, "custom")] == list(range(count))


def test_a_rejoin_after_a_kill_goes_on_from_its_cursor(serve, tmp_path):
    server = serve("streams")
    thread, text = new_thread(server), f"one two {tmp_path / 'go'} three"
    body = {"assistant_id": "chat", "input": user(text), "stream_mode": "messages-tuple"}
    with sse(server, "POST", f"/threads/{thread}/runs/stream", json=body) as frames:
        first, one, two = (next(f for f in frames if f.event != ":") for _ in range(3))
    with closing(sqlite3.connect(tmp_path / "threads.db")) as database:  # tokens are stored later
        stored = "SELECT 1 FROM df_thread_keys WHERE last_seq = ?"
        eventually(lambda: database.execute(stored, [int(two.id)]).fetchall())
    server.restart(signal.SIGKILL)
    (tmp_path / "go").touch()
    again = list(server.sdk.runs.join_stream(thread, first.data["run_id"], last_event_id=one.id))
    assert (again[0].id, again[0].data) == (two.id, two.data)
    assert (again[1].event, again[1].data["attempt"]) == ("metadata", 2)
    assert "".join(part.data[0]["content"] for part in again[2:]) == "one two three "


def test_heartbeats_and_gaps(serve, tmp_path):
    settings = {"HEARTBEAT": "0.05", "STREAM_RETENTION": "0", "SWEEP": "0.05"}
    server = serve("streams", env={f"DEERFLOW_SERVER_{k}_SECONDS": v for k, v in settings.items()})
    thread = new_thread(server)
    body = {"assistant_id": "chat", "input": user(f"hi {tmp_path / 'go'}")}
    run_id = server.http.post(f"/threads/{thread}/runs", json=body).json()["run_id"]
    for method, path, content, beat in [
        ("GET", f"/threads/{thread}/runs/{run_id}/stream", None, b": heartbeat"),
        ("GET", f"/threads/{thread}/runs/{run_id}/join", None, b"\n"),
        ("POST", "/runs/stream", body, b": heartbeat"),
        ("POST", "/runs/wait", body, b"\n"),
        ("POST", f"/threads/{thread}/runs/stream", body, b": heartbeat"),
        ("POST", f"/threads/{thread}/runs/wait", body, b"\n"),
        ("GET", f"/threads/{thread}/stream", None, b": heartbeat"),
        ("POST", f"/threads/{thread}/stream/events", {"channels": ["input"]}, b": heartbeat"),
    ]:
        with server.http.stream(method, path, json=content) as response:
            received = b""
            for chunk in response.iter_bytes():
                if (received := received + chunk).count(beat) >= 3:
                    break
            assert received.count(beat) >= 3, path
    (tmp_path / "go").touch()

    def replay(cursor):
        parts = server.sdk.runs.join_stream(thread, run_id, last_event_id=cursor)
        return [part.data["reason"] if part.event == "gap" else part.event for part in parts]

    eventually(lambda: replay("-1") == ["metadata", "expired"])
    assert replay("99999") == replay("1700000000000-0") == ["unknown_id"]
    lifecycle = server.sdk.threads.join_stream(thread, last_event_id="-", stream_mode="lifecycle")
    with closing(lifecycle):
        assert [part.event for part in through(lifecycle, is_done)] == ["metadata", "metadata"]


@pytest.mark.parametrize("key", ["stream_mode", "stream_modes"])
def test_the_modes_of_a_thread_stream(server, key):
    thread = new_thread(server)
    stream(server, "chat", "before", "values", thread)
    path = f"/threads/{thread}/stream"
    with (
        sse(server, "GET", path) as runs,
        sse(server, "GET", path, params={key: "lifecycle"}) as lifecycle,
        sse(server, "GET", path, params={key: ["state_update"]}) as edits,
    ):
        server.sdk.threads.update_state(thread, {"title": "Edited"})
        own = stream(server, "chat", "hi boom", "custom", thread)
        relayed = [frame for frame in through(runs, is_done) if frame.event != ":"]
        assert [(f.event, f.data) for f in relayed[:-1]] == [(f.event, f.data) for f in own]
        assert payloads(through(lifecycle, is_done), "metadata") == payloads(relayed, "metadata")
        edit = next(frame for frame in edits if frame.event != ":")
        assert (edit.event, edit.data["thread_id"]) == ("state_update", thread)
        assert edit.data["state"]["values"]["title"] == "Edited"
        with sse(server, "GET", path, headers={"Last-Event-ID": relayed[1].id}) as again:
            assert through(again, is_done) == relayed[2:]
        server.sdk.threads.delete(thread)
        assert {frame.event for frame in lifecycle} <= {":"}


def test_a_thread_stream_tells_which_interrupts_were_answered(server):
    thread = new_thread(server)
    asked = server.sdk.runs.wait(thread, "approvals", input=user("go"))["__interrupt__"][0]["id"]
    with sse(server, "GET", f"/threads/{thread}/stream?stream_mode=lifecycle") as frames:
        command = {"resume": {asked: "yes"}}
        run = server.sdk.runs.create(thread, "approvals", command=command, stream_resumable=True)
        answered = payloads(through(frames, is_done), "interrupts")
    assert answered == [{"run_id": run["run_id"], "answered": [asked]}]


def test_a_bad_thread_stream_is_refused(server):
    assert server.http.get("/threads/nobody/stream").status_code == 404
    response = server.http.get(f"/threads/{new_thread(server)}/stream?stream_modes=values")
    assert (response.status_code, response.json()["detail"][:13]) == (422, "stream_modes:")


def test_the_events_of_a_turn_do_not_grow_with_the_thread(server):
    thread, sizes = Thread(server), []

    def stored():
        query = "SELECT sum(length(record)) FROM df_events JOIN df_thread_keys ON key = thread_key"
        with closing(sqlite3.connect(server.folder / "threads.db")) as database:
            return database.execute(f"{query} WHERE thread_id = ?", [thread.id]).fetchone()[0]

    for turn in range(20):
        thread.turn("typed", " ".join(str(hash(f"{turn} {n}")) for n in range(200)))
        sizes.append(stored())
    assert sizes[19] - sizes[14] < 1.2 * (sizes[9] - sizes[4])


def test_a_run_writes_nothing_for_the_protocol_unless_it_asks(server):
    frames = stream(server, "agent", "delegate hi", "updates", stream_resumable=True)
    # Ids number all events of the thread, so a hidden one would leave a hole.
    assert [int(frame.id) for frame in frames] == list(range(1, len(frames) + 1))
