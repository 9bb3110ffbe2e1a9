"""Threads and runs under `/api/threads`."""

import json
import uuid

import pytest
from langgraph_sdk import get_sync_client
from support import talking
from support.servers import eventually
from support.talking import texts, user

server = talking.server_fixture()
latch = talking.latch

COUNTERS = ("total_input_tokens", "total_output_tokens", "total_tokens", "llm_call_count")


class Thread:
    """A new thread, and requests to the routes below it."""

    def __init__(self, server, *prompts, graph="chat", **body):
        self.http = server.http
        self.made = self.http.post("/api/threads", json={"assistant_id": graph, **body}).json()
        self.id = self.made["thread_id"]
        self.path = f"/api/threads/{self.id}"
        for prompt in prompts:
            self.post("/runs/wait", input=user(prompt))

    def get(self, route=""):
        return self.http.get(self.path + route)

    def post(self, route, **body):
        return self.http.post(self.path + route, json=body)

    def hold(self, latch):
        run = self.post("/runs", assistant_id="steps", input=user("held"), context=latch.context)
        latch.reached()
        return f"/runs/{run.json()['run_id']}"


def frames(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    blocks = [block.splitlines() for block in response.text.split("\r\n\r\n")]
    return [dict(line.split(": ", 1) for line in b) for b in blocks if b and b[0][0] != ":"]


def test_a_new_thread_has_a_first_checkpoint_and_no_owner(server):
    thread = Thread(server, metadata={"topic": "a", "owner_id": "x", "user_id": "y"})
    assert (thread.made["metadata"], thread.made["values"]) == ({"topic": "a"}, {})
    again = server.http.post("/api/threads", json={"thread_id": thread.id, "metadata": {"b": 1}})
    assert again.json() == thread.made
    state = thread.get("/state").json()
    assert state["checkpoint"] == {"id": state["checkpoint_id"], "ts": state["created_at"]}
    assert state["metadata"].items() >= {"step": -1, "source": "input", "topic": "a"}.items()
    assert (state["next"], len(thread.post("/history").json())) == ([], 1)
    patched = server.http.patch(thread.path, json={"metadata": {"b": 1, "owner_id": "x"}})
    assert patched.json()["metadata"] == {"topic": "a", "b": 1}


def test_an_unknown_thread(server):
    http, path = server.http, "/api/threads/unknown"
    assert http.post(f"{path}/history").json() == http.get(f"{path}/runs").json() == []
    for method, route in [
        *[(method, "") for method in ("GET", "PATCH", "DELETE")],
        *[(method, "/state") for method in ("GET", "POST")],
        *[("GET", f"/runs/r{route}") for route in ("", "/join", "/stream")],
        *[("POST", route) for route in ("/runs", "/runs/wait", "/runs/stream", "/runs/r/cancel")],
    ]:
        answer = http.request(method, path + route, json={"assistant_id": "chat"})
        assert answer.status_code == 404, (method, route)


def test_search_shows_titles_and_puts_pins_first(server):
    mine = {"test": uuid.uuid4().hex}
    a, b, c = (Thread(server, *prompts, metadata=mine) for prompts in ([], ["hello"], []))
    pinned = server.http.patch(a.path, json={"metadata": {"deerflow_pinned": True}}).json()
    assert pinned["updated_at"] == a.made["updated_at"]
    found = server.http.post("/api/threads/search", json={"metadata": mine}).json()
    expected = [(a.id, {}), (c.id, {}), (b.id, {"title": "hello"})]
    assert [(thread["thread_id"], thread["values"]) for thread in found] == expected


def test_an_update_replaces_and_schedules_nothing(server):
    thread = Thread(server, "hi", graph="approval")
    assert thread.get().json()["status"] == "interrupted"
    assert [task["name"] for task in thread.get("/state").json()["tasks"]] == ["ask"]
    state = thread.post("/state", values=user("only") | {"title": "new"}, as_node="anyone").json()
    assert (texts(state["values"]), state["next"]) == (["only"], [])
    assert state == thread.get("/state").json()
    assert thread.get().json()["status"] == "idle"
    assert server.sdk.threads.search(ids=[thread.id])[0]["values"]["title"] == "new"
    assert thread.post("/state", values={"nope": 1}).status_code == 422
    for unknown in ("", "unknown"):
        assert thread.post("/state", checkpoint_id=unknown).status_code == 404


def test_history_starts_at_before_and_can_be_trimmed(server):
    thread = Thread(server, "a", "b")
    whole = thread.post("/history").json()
    assert [len(texts(entry["values"])) for entry in whole] == [4, 3, 2, 2, 1, 0, 0]
    assert {"step"} == whole[0]["metadata"].keys() & {"step", "source", "parents"}
    assert thread.post("/history", before=whole[1]["checkpoint_id"], limit=3).json() == whole[1:4]
    first, second = thread.post("/history", values=False, limit=2).json()
    assert (list(first["values"]), second["values"]) == (["title", "messages"], {"title": "a"})
    assert thread.post("/history", before={"checkpoint_id": "x"}).status_code == 422


def test_a_busy_thread_answers_409_at_once(server, latch):
    thread = Thread(server, metadata=(mine := {"test": uuid.uuid4().hex}))
    run = thread.hold(latch)
    assert thread.post("/runs").status_code == thread.post("/state").status_code == 409
    assert server.http.delete(thread.path).status_code == 409
    assert thread.get().json()["status"] != "busy"
    found = server.http.post("/api/threads/search", json={"metadata": mine, "status": "running"})
    assert [one["status"] for one in found.json()] == ["running"]
    latch.open()
    thread.get(f"{run}/join")
    assert server.http.delete(thread.path).json()["success"] is True


def test_a_stream_ends_with_end_and_can_be_joined_again(server):
    thread = Thread(server)
    response = thread.post("/runs/stream", input=user("hi"), stream_mode=["updates"])
    events = frames(response)
    assert [event["event"] for event in events] == ["metadata", "updates", "end"]
    assert events[-1]["data"] == "null"
    run = f"{thread.path}/runs/{json.loads(events[0]['data'])['run_id']}"
    assert response.headers["content-location"] == run
    assert frames(server.http.get(f"{run}/join")) == events
    for method in ("GET", "POST"):
        rest = server.http.request(
            method, f"{run}/stream", headers={"Last-Event-ID": events[0]["id"]}
        )
        assert frames(rest) == events[1:]
    lost = server.http.get(f"{run}/join", headers={"Last-Event-ID": "999999"})
    assert [event["event"] for event in frames(lost)] == ["gap", "end"]


def test_wait_gives_the_values_or_the_error(server):
    thread = Thread(server)
    assert texts(thread.post("/runs/wait", input=user("hi")).json()) == ["hi", "echo hi"]
    failed = thread.post("/runs/wait", input=user("fail"))
    assert failed.json() == {"status": "error", "error": "asked to fail"}
    assert thread.get().json()["status"] == "error"


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_run_counts_the_messages_that_it_added(server, durability):
    thread = Thread(server)
    for prompt in ("a", "b", "fail"):
        thread.post("/runs/wait", input=user(prompt), durability=durability)
    runs = thread.get("/runs").json()
    counted = [[run[name] for name in (*COUNTERS, "message_count")] for run in runs]
    assert counted == [[0, 0, 0, 0, 1], [3, 2, 5, 1, 2], [1, 2, 3, 1, 2]]
    assert (runs[1]["lead_agent_tokens"], runs[1]["assistant_id"]) == (5, "chat")
    assert thread.get(f"/runs/{runs[1]['run_id']}").json() == runs[1]


def test_a_rolled_back_run_stays_as_an_error(server, latch):
    thread = Thread(server, "hi")
    history, run = thread.post("/history").json(), thread.hold(latch)
    assert thread.post(f"{run}/cancel?action=rollback&wait=true").status_code == 204
    found = thread.get(run).json()
    assert (found["status"], found["stop_reason"]) == ("error", "Cancelled by a client")
    assert [e["values"] for e in thread.post("/history").json()] == [e["values"] for e in history]
    assert thread.get().json()["status"] == "idle"
    assert thread.post(f"{run}/cancel").status_code == 409


def test_a_stream_can_cancel_first(server, latch):
    thread = Thread(server)
    run = thread.hold(latch)
    assert frames(thread.post(f"{run}/stream?action=interrupt"))[-1]["event"] == "end"
    assert thread.get(run).json()["status"] == "interrupted"


def test_a_client_that_leaves_cancels_its_run(server, latch):
    thread = Thread(server, graph="steps")
    body = {"input": user("hi"), "context": latch.context}
    with server.http.stream("POST", f"{thread.path}/runs/stream", json=body):
        latch.reached()
    eventually(lambda: thread.get("/runs").json()[0]["status"] == "interrupted")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("multitask_strategy", "enqueue"),
        ("webhook", "/done"),
        ("after_seconds", 1),
        ("on_completion", "keep"),
        ("feedback_keys", ["a"]),
        ("stream_resumable", True),
        ("if_not_exists", "reject"),
        ("stream_mode", "events"),
        ("unheard_of", 1),
    ],
)
def test_what_the_gateway_does_not_take_is_refused(server, key, value):
    thread = Thread(server)
    answer = thread.post("/runs", **{key: value})
    assert (answer.status_code, answer.json()["detail"][: len(key)]) == (422, key)
    assert thread.get("/runs").json() == []


def test_the_sdk_streams_through_the_gateway(server):
    with get_sync_client(url=f"{server.url}/api", api_key=None) as sdk:
        options = {"input": user("hi"), "if_not_exists": "create"}
        *_, values, end = sdk.runs.stream(uuid.uuid4().hex, "chat", **options)
    assert (texts(values.data), end.event) == (["hi", "echo hi"], "end")


def test_a_run_needs_an_assistant_where_there_is_a_choice(server):
    answer = Thread(server, graph=None).post("/runs")
    assert (answer.status_code, answer.json()["detail"][:13]) == (422, "assistant_id:")
