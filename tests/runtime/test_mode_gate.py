"""What a client sees of the checkpoint mode, and of a graph that cannot be built."""

import re

import pytest
import sqlalchemy as sa
from support.talking import new_thread, texts, transcript, user

from deerflow.persistence import tables
from deerflow.persistence.database import Database

DEGRADED = "x-deerflow-degraded"
RUN_ROUTES = [
    f"{family}/threads/{{thread}}/runs{kind}"
    for family in ("", "/api")
    for kind in ("", "/wait", "/stream")
]
READS = [
    ("GET", "/threads/{thread}"),
    ("GET", "/threads/{thread}/state"),
    ("POST", "/threads/{thread}/state/checkpoint"),
    ("GET", "/threads/{thread}/history"),
    ("POST", "/threads/{thread}/history"),
    ("GET", "/api/threads/{thread}"),
    ("GET", "/api/threads/{thread}/state"),
    ("POST", "/api/threads/{thread}/history"),
]
UPDATES = ["/threads/{thread}/state", "/api/threads/{thread}/state"]

_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(\+00:00|Z)")
_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def comparable(text):
    """Drop times, and number the ids, so that which of them are equal is still compared."""
    numbers = {}
    return _ID.sub(lambda m: f"#{numbers.setdefault(m[0], len(numbers))}", _TIME.sub("", text))


def dump(server):
    """Return every row that the server has stored."""
    with Database(server.database) as database:
        return database.read(
            lambda transaction: {
                name: set(map(repr, transaction.execute(sa.select(table))))
                for name, table in tables.metadata.tables.items()
            }
        )


def conversation(server, graph):
    """Take a thread through a life, and return every answer on the way."""
    http, answers = server.http, []
    thread = new_thread(server.sdk, graph_id=graph)

    def call(method, route, **body):
        answer = http.request(method, route.format(thread=thread), json=body)
        assert answer.status_code == 200, answer.text
        answers.append(answer.text)
        return answer

    def then_read(route, **body):
        call("POST", route, **body)
        for read in READS:
            call(*read, limit=100)
        call("POST", "/threads/search", ids=[thread])

    run = {"assistant_id": graph, "stream_mode": ["values", "updates", "checkpoints"]}
    then_read("/threads/{thread}/state", values=user("seeded"), as_node="__start__")
    for prompt in "abc":
        then_read("/threads/{thread}/runs/stream", input=user(prompt), **run)
        if graph != "chat":
            then_read("/threads/{thread}/runs/wait", command={"resume": prompt}, **run)
    history = call("POST", "/threads/{thread}/history", limit=100).json()
    first = history[0]["values"]["messages"][0]
    removal = {"type": "remove", "id": first["id"], "content": ""}
    then_read("/threads/{thread}/state", values={"messages": [removal], "files": {"a": "1"}})
    then_read("/threads/{thread}/runs/wait", checkpoint=history[4]["checkpoint"], **run)
    then_read("/api/threads/{thread}/state", values=user("replaced") | {"files": {"b": "2"}})
    then_read("/api/threads/{thread}/runs/wait", input=user("last"), **run)
    assert transcript(server.sdk, thread)[:2] == ["replaced", "last"]
    return comparable("\n".join(answers)).replace(": heartbeat\r\n\r\n", "").split()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
@pytest.mark.parametrize("graph", ["chat", "approval", "nested"])
def test_both_modes_give_the_same_answers(shared_server, graph, database):
    full, delta = (shared_server("core", mode, database) for mode in ("full", "delta"))
    answers = conversation(delta, graph)
    assert answers == conversation(full, graph)
    assert not re.search("channel_mode|counters", "".join(answers))


def assert_gated(server, thread, graph, checkpoint):
    before = dump(server)
    body = {"assistant_id": graph, "input": user("more")}
    requests = [
        *[(method, route, {}) for method, route in READS],
        ("GET", f"/threads/{{thread}}/state/{checkpoint}", {}),
        ("POST", "/api/threads/{thread}/history", {"before": checkpoint}),
        *[("POST", route, {"values": {"title": "x"}}) for route in UPDATES],
        *[("POST", route, body) for route in RUN_ROUTES],
        ("POST", "/runs/batch", [body, body | {"thread_id": thread}]),
        ("POST", "/threads/{thread}/copy", {}),
    ]
    for method, route, json in requests:
        if route == "/runs/batch" and graph == "fragile":
            json = json[1:]
        answer = server.http.request(method, route.format(thread=thread), json=json)
        assert answer.status_code == 409, (route, answer.text)
        for words in ("requires delta mode", thread, "--checkpoint-mode delta"):
            assert words in answer.json()["detail"]
    assert dump(server) == before


def test_full_mode_refuses_a_delta_thread_and_writes_nothing(serve, database_url):
    server = serve("core", mode="delta", database=database_url)
    thread, orphaned = (new_thread(server.sdk, "a", "b", graph=g) for g in ("chat", "fragile"))
    checkpoints = {t: server.sdk.threads.get_state(t)["checkpoint_id"] for t in (thread, orphaned)}
    plain = new_thread(server.sdk)
    server.sdk.runs.wait(plain, "counter", input={"total": 1})

    server.env = {"CORE_BROKEN": "1"}
    sdk = server.restart(mode="full").sdk
    assert_gated(server, thread, "chat", checkpoints[thread])
    assert_gated(server, orphaned, "fragile", checkpoints[orphaned])

    listed = {found["thread_id"]: found["values"] for found in sdk.threads.search()}
    assert listed == {thread: None, orphaned: None, plain: {"total": 2}}
    assert sdk.threads.count(values={"title": "a"}) == 0
    assert [t["values"] for t in server.http.post("/api/threads/search").json()] == [{}] * 3
    assert sdk.runs.wait(plain, "counter", input={"total": 0}) == {"total": 3}
    sdk.threads.delete(thread)
    assert server.http.delete(f"/api/threads/{orphaned}").json()["success"] is True
    assert sdk.threads.count() == 1


def test_delta_mode_goes_on_with_a_full_thread(serve):
    server = serve("core")
    thread = new_thread(server.sdk, "a", "b")
    history = server.sdk.threads.get_history(thread)
    sdk = server.restart(mode="delta").sdk
    assert sdk.threads.get_history(thread) == history
    assert texts(sdk.runs.wait(thread, "chat", input=user("c")))[::2] == ["a", "b", "c"]


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_broken_graphs_threads_are_read_and_never_written(serve, mode):
    causes = {"fragile": "vendor_sdk", "fragile_factory": "the model is not configured"}
    server = serve("core", mode=mode)
    threads = {graph: new_thread(server.sdk, "a", "b", graph=graph) for graph in causes}
    healthy = server.http.get(f"/threads/{threads['fragile']}/state")
    assert DEGRADED not in healthy.headers

    server.env = {"CORE_BROKEN": "1"}
    http = server.restart().http
    assert "vendor_sdk" in server.log
    degraded = http.get(f"/threads/{threads['fragile']}/state").json()
    # That a key which was never written is empty rather than absent takes a graph to tell.
    written = {key: value for key, value in healthy.json()["values"].items() if value}
    assert degraded == healthy.json() | {"values": written}
    before = dump(server)
    for graph, thread in threads.items():
        for method, route in READS:
            answer = http.request(method, route.format(thread=thread), json={"limit": 1})
            assert (answer.status_code, answer.headers[DEGRADED]) == (200, "true"), route
            found = answer.json()[0] if "history" in route else answer.json()
            assert texts(found["values"]) == ["a", "echo a", "b", "echo b"]
        deep = http.post(f"/threads/{thread}/history", json={"limit": 10})
        if mode == "full":
            assert [state["next"] for state in deep.json()] == [[]] * 6
        else:  # a step within a run is stored as writes, which only the graph can merge
            assert (deep.status_code, causes[graph] in deep.text) == (503, True)
        for route in UPDATES:
            answer = http.post(route.format(thread=thread), json={"values": {"title": "x"}})
            assert (answer.status_code, causes[graph] in answer.text) == (503, True)
    for route in RUN_ROUTES:
        body = {"assistant_id": "fragile", "input": user("c")}
        answer = http.post(route.format(thread=threads["fragile"]), json=body)
        assert (answer.status_code, "vendor_sdk" in answer.text) == (503, True)
    assert dump(server) == before

    # A factory is called with each run's own settings, so its failure is that run's error.
    thread = threads["fragile_factory"]
    *_, last = server.sdk.runs.stream(thread, "fragile_factory", input=user("c"))
    assert (last.event, causes["fragile_factory"] in last.data["message"]) == ("error", True)
    assert len(transcript(server.sdk, thread)) == 4
    assert transcript(server.sdk, new_thread(server.sdk, "hi")) == ["hi", "echo hi"]
