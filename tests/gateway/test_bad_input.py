"""Bad input gets a 4xx that names the field and stores nothing. Odd input is kept."""

import copy
import json
import uuid

import pytest
from support import talking
from support.talking import new_thread, texts, transcript, user

server = talking.server_fixture()

RUN = "/threads/{thread}/runs"
REFUSALS = [
    ("POST", "/threads", {"thread_id": "a\0b"}, "thread_id"),
    ("POST", "/threads", {"thread_id": "a/b"}, "thread_id"),
    ("POST", "/threads", {"thread_id": "x" * 256}, "thread_id"),
    ("POST", "/threads", {"metadata": []}, "metadata"),
    ("POST", "/threads", {"ttl": {"ttl": 1e300}}, "ttl.ttl"),
    ("POST", "/threads", {"supersteps": [{"updates": [{}]}]}, "as_node"),
    ("POST", "/threads/search", {"limit": 10**30}, "limit"),
    ("POST", "/threads/search", {"offset": -1}, "offset"),
    ("POST", "/threads/search", {"sort_by": "id; DROP TABLE"}, "sort_by"),
    ("POST", "/threads/search", {"extract": {"a": "values..x"}}, "extract"),
    ("POST", "/threads/search", {"select": ["nope"]}, "select"),
    ("POST", "/threads/prune", {}, "thread_ids"),
    ("GET", "/threads/a%00b", None, "thread_id"),
    ("GET", "/threads/{thread}?include=x", None, "include"),
    ("GET", "/threads/{thread}/state/a%00b", None, "checkpoint_id"),
    ("POST", "/threads/{thread}/history", {"before": 5}, "before"),
    ("POST", "/threads/{thread}/history", {"limit": 0}, "limit"),
    ("POST", RUN, {}, "assistant_id"),
    ("POST", RUN, {"assistant_id": "nope"}, "assistant_id"),
    ("POST", RUN, {"assistant_id": "chat", "after_seconds": 1e99}, "after_seconds"),
    ("POST", RUN, {"assistant_id": "chat", "stream_mode": ["nope"]}, "stream_mode"),
    ("POST", RUN, {"assistant_id": "chat", "config": {"recursion_limit": 0}}, "recursion_limit"),
    ("POST", RUN, {"assistant_id": "chat", "command": {"goto": [{}]}}, "command.goto"),
    ("POST", RUN, {"assistant_id": "chat", "checkpoint_id": "\0"}, "checkpoint_id"),
    ("GET", RUN + "?status=nope", None, "status"),
    ("GET", RUN + "?select=[1", None, "select"),
    ("POST", RUN + "/x/cancel?action=nope", None, "action"),
    ("POST", "/runs/batch", {}, "body"),
    ("POST", "/runs/cancel", {}, "status"),
    ("POST", "/assistants", {}, "graph_id"),
    ("POST", "/assistants/chat/latest", {"version": 2**64}, "version"),
    ("GET", "/assistants/chat/graph?xray=maybe", None, "xray"),
    ("POST", "/api/threads/search", {"metadata": {"a.b": 1}}, "metadata"),
    ("POST", "/api/threads/search", {"metadata": {"a": [1]}}, "metadata"),
    ("POST", "/api/threads/{thread}/history", {"limit": 101}, "limit"),
    ("POST", "/api/threads/{thread}/state", {"values": {"messages": [{}]}}, "values.messages"),
    (
        "POST",
        "/api/threads/{thread}/state",
        {"values": {"messages": [{"role": "ai", "content": "", "tool_calls": ["search"]}]}},
        "values.messages",
    ),
]
MALFORMED = [
    b'{"metadata": ',
    b'{"metadata": {"a": "\xff"}}',
    b'{"metadata": {"a": NaN}}',
    b'{"metadata": {"a": 1e999}}',
    b'{"metadata": {"a": "\\ud83d", "b": NaN}}',
    b'{"metadata": {"a": "\\ud83d", "b": %b}}' % (b"9" * 5000),
    b'{"metadata": %b1%b}' % (b'{"a":' * 101, b"}" * 101),
    b'{"metadata": {"a": "\\ud83d", "b": %b}}' % (b"[" * 900 + b"]" * 900),
    b"[" * 100_000,
    b"[]",
]

SETTINGS = {"config": {"tags": ["t"], "configurable": {"k": "v"}}, "metadata": {"k": "v"}}
AT = {"checkpoint": {"checkpoint_ns": "", "checkpoint_map": {"": "x"}}}
FILTER = {"metadata": {"k": "v"}, "limit": 1, "offset": 0}
SEED = [{"updates": [{"values": user("hi"), "as_node": "reply"}]}]
#: Good requests. Each part of each is replaced in turn by each of the `ODDITIES`.
REQUESTS = [
    ("POST", "/threads", {"metadata": {"graph_id": "chat"}, "supersteps": SEED, "ttl": {"ttl": 9}}),
    ("PATCH", "/threads/{thread}", {"metadata": {"k": "v"}}),
    ("POST", "/threads/search", FILTER | {"values": {"k": "v"}, "extract": {"a": "values.k"}}),
    ("POST", "/threads/count", {"ids": ["a"], "status": "idle"}),
    ("POST", "/threads/{thread}/state", {"values": {"title": "t"}, "as_node": "reply", **AT}),
    ("POST", "/threads/{thread}/state/checkpoint", {"select": ["next"], **AT}),
    ("POST", "/threads/{thread}/history", {"before": "x", "metadata": {"k": "v"}, **AT}),
    ("POST", RUN + "/wait", {"assistant_id": "chat", "input": user("hi"), **SETTINGS}),
    ("POST", RUN + "/wait", {"assistant_id": "chat", "command": {"goto": "reply", "resume": 1}}),
    ("POST", "/assistants", {"graph_id": "counter", "name": "n", "description": "d", **SETTINGS}),
    ("POST", "/assistants/search", FILTER | {"name": "n", "graph_id": "chat"}),
    ("POST", "/api/threads", {"assistant_id": "chat", "metadata": {"k": "v", "step": 1}}),
    ("POST", "/api/threads/search", FILTER | {"status": "idle"}),
    ("POST", "/api/threads/{thread}/state", {"values": {"title": "t"}, "as_node": "n"}),
]
ODDITIES = [
    "a\0b",
    "\ud83d",
    "__end__",
    -(10**30),
    2**63,
    None,
    [[]],
    {"\0\ud83d": {}},
    json.loads("[" * 90 + "]" * 90),
]


def stored(server, thread):
    sdk = server.sdk
    counts = sdk.threads.count(), sdk.assistants.count()
    return counts, sdk.runs.list(thread), sdk.threads.get(thread), sdk.threads.get_history(thread)


def variants(document):
    yield from ODDITIES
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            for variant in variants(document[key]):
                changed = copy.copy(document)
                changed[key] = variant
                yield changed


def test_a_refusal_names_the_field_and_stores_nothing(server):
    thread = new_thread(server.sdk, "hi")
    before = stored(server, thread)
    for method, route, body, field in REFUSALS:
        answer = server.http.request(method, route.format(thread=thread), json=body)
        assert answer.status_code == 422, (route, body)
        assert isinstance(detail := answer.json()["detail"], str)
        assert field in detail, (route, body)
    assert stored(server, thread) == before


def test_malformed_json_is_refused(server):
    thread = new_thread(server.sdk, "hi")
    before = stored(server, thread)
    for body in MALFORMED:
        for route in ("/threads", "/api/threads", f"/threads/{thread}/state"):
            answer = server.http.post(route, content=body)
            assert (answer.status_code, type(answer.json()["detail"])) == (422, str), body[:50]
    assert stored(server, thread) == before


def test_a_body_past_the_limit_is_refused(serve):
    server = serve("core", env={"DEERFLOW_SERVER_MAX_BODY_BYTES": "100"})
    body = json.dumps({"metadata": {"a": "x" * 100}}).encode()
    for content in (body, iter([body])):  # with and without a declared length
        answer = server.http.post("/threads", content=content)
        assert (answer.status_code, "100 bytes" in answer.text) == (413, True)
    assert server.sdk.threads.count() == 0


@pytest.mark.parametrize(("method", "route", "body"), REQUESTS, ids=[r[1] for r in REQUESTS])
def test_no_odd_value_is_a_server_error_or_spoils_a_thread(server, method, route, body):
    thread, failures = new_thread(server.sdk, "hi"), []
    for variant in variants(body):
        answer = server.http.request(
            method, route.format(thread=thread), content=json.dumps(variant)
        )
        if answer.status_code >= 500:
            failures.append((json.dumps(variant)[:300], answer.text))
    assert failures == []
    assert server.http.post(f"/threads/{thread}/history", json={"limit": 1000}).status_code == 200
    assert texts(server.sdk.runs.wait(thread, "chat", input=user("ok")))[-1] == "echo ok"


@pytest.mark.parametrize(("sent", "kept"), [("a\0b", "a\0b"), ("cut \ud83d", "cut \ufffd")])
def test_odd_text_is_kept_and_found(server, sent, kept):
    def post(route, **body):
        return server.http.post(route, content=json.dumps(body)).raise_for_status().json()

    sdk, mine = server.sdk, {"test": uuid.uuid4().hex}
    metadata, found = mine | {sent: sent}, mine | {kept: kept}
    thread = post("/threads", metadata=metadata)["thread_id"]
    assistant = post("/assistants", graph_id="chat", name=sent, metadata=metadata)["assistant_id"]
    post(RUN.format(thread=thread) + "/wait", assistant_id=assistant, input=user(sent))
    sdk.runs.wait(thread, "chat", input=user("next"))
    assert transcript(sdk, thread) == [kept, f"echo {kept}", "next", "echo next"]
    assert sdk.threads.count(metadata=found, values={"title": kept}) == 1
    assert [a["name"] for a in sdk.assistants.search(metadata=found, name=kept)] == [kept]
