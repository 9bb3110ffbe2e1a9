"""NUL, half an emoji, huge integers and NaN are kept or refused, alike on both databases."""

import json
import re
import uuid
from urllib.parse import quote

import pytest
from support.talking import new_thread, texts, user

HOLE = "<odd>"
ODD_JSON = {
    "nul": '"a\\u0000b"',
    "surrogate": '"cut \\ud83d"',
    "unsigned": str(2**64 - 1),
    "huge": str(10**30 + 1),
    "float": str(10**20),
    "nan": "NaN",
}
PAIR = {HOLE: HOLE}
RUN = {"assistant_id": "odd", "input": user("hi")}
CRON = {"assistant_id": "odd", "schedule": "0 0 1 1 *"}
ITEM = {"namespace": ["n"], "key": "k"}
#: Requests, with the places that take an odd value in turn.
REQUESTS = [
    ("POST", "/threads", {"thread_id": HOLE}),
    ("POST", "/threads", {"metadata": {"graph_id": HOLE, "assistant_id": HOLE, **PAIR}}),
    ("PATCH", "/threads/{t}", {"metadata": {"pinned": HOLE, "title": HOLE, **PAIR}}),
    ("POST", "/threads/search", {"metadata": PAIR, "values": PAIR, "extract": {HOLE: "values.a"}}),
    ("POST", "/threads/{t}/state", {"values": {"note": PAIR}, "as_node": "produce"}),
    ("POST", "/threads/{t}/state", {"values": {}, "as_node": HOLE, "checkpoint_id": HOLE}),
    ("POST", "/threads/{t}/history", {"metadata": {"run_id": HOLE, **PAIR}, "before": HOLE}),
    ("POST", "/threads/{t}/runs/wait", RUN | {"input": {"note": PAIR}, "metadata": PAIR}),
    ("POST", "/threads/{t}/runs/wait", RUN | {"context": PAIR, "config": {"tags": [HOLE]}}),
    ("POST", "/threads/{t}/runs/wait", {"assistant_id": HOLE, "command": {"resume": HOLE}}),
    ("POST", "/threads/{t}/commands", {"id": 1, "method": HOLE, "params": PAIR}),
    ("POST", "/api/threads", {"assistant_id": HOLE, "metadata": PAIR}),
    ("POST", "/api/threads/search", {"status": HOLE, "metadata": {"k": HOLE}}),
    ("POST", "/assistants", {"graph_id": "odd", "name": HOLE, "context": PAIR, "metadata": PAIR}),
    ("POST", "/assistants/search", {"graph_id": HOLE, "name": HOLE, "metadata": PAIR}),
    ("POST", "/runs/crons", CRON | {"input": PAIR, "metadata": PAIR, "timezone": HOLE}),
    ("POST", "/runs/crons", CRON | {"schedule": HOLE}),
    ("POST", "/runs/crons/search", {"assistant_id": HOLE, "thread_id": HOLE, "metadata": PAIR}),
    ("PUT", "/store/items", {"namespace": [HOLE], "key": HOLE, "value": PAIR}),
    ("PUT", "/store/items", ITEM | {"value": {}, "ttl": HOLE}),
    ("POST", "/store/items/search", {"namespace_prefix": [HOLE], "filter": PAIR, "query": HOLE}),
    ("POST", "/store/items/search", {"filter": {"k": {"$gt": HOLE}}}),
    ("POST", "/store/namespaces", {"prefix": [HOLE], "suffix": [HOLE]}),
]
ODD_IN_URLS = ["a%00b", "%ED%A0%BD", "%FF", "9" * 30, "9" * 5000, "NaN", quote("²")]
URLS = [
    "/threads/{odd}/state",
    "/api/threads/{odd}/runs",
    "/threads/{t}/state/{odd}",
    "/threads/{t}/state?checkpoint_ns={odd}",
    "/threads/{t}/state?select=values.{odd}",
    "/threads/{t}/history?before={odd}",
    "/threads/{t}/runs?offset={odd}",
    "/threads/{t}/runs/{odd}",
    "/threads/{t}/runs/{run}/stream?namespace={odd}",
    "/assistants/{odd}",
    "/assistants/odd/graph?xray={odd}",
    "/assistants/odd/subgraphs/{odd}",
    "/runs/crons/{odd}",
    "/store/items?namespace={odd}&key=k",
    "/store/items?namespace=n&key={odd}",
]
PLACES = ("state", "key", "message", "tool", "custom", "interrupt", "error", "store")
PRODUCED = ("nul", "surrogate", "long surrogate", "huge", "vast", "nan", "infinity")
MODES = ["values", "updates", "messages-tuple", "custom", "debug"]


@pytest.fixture
def servers(shared_server):
    return shared_server("operations"), shared_server("operations", "delta", "postgres")


def bodies(template):
    """Yield the body with each odd value in each of its holes, the other fields left out."""
    for field, value in template.items():
        plain = {k: v for k, v in template.items() if k == field or HOLE not in json.dumps(v)}
        if HOLE in json.dumps(value):
            needed = {"assistant_id": "odd", "method": "run.start", **ITEM, "value": {}}
            text = json.dumps({k: v for k, v in needed.items() if k in template} | plain)
            for odd in ODD_JSON.values():
                keyed = text.replace(f'"{HOLE}":', f"{odd}:" if odd[0] == '"' else '"k":')
                yield keyed.replace(f'"{HOLE}"', odd)


def assert_unbroken(server, thread):
    sdk = server.sdk
    assert sdk.threads.get(thread)["status"] != "busy"
    assert sdk.threads.get_history(thread, limit=100) and sdk.threads.search(ids=[thread])
    assert sdk.runs.list(thread)
    assert texts(sdk.runs.wait(thread, "odd", input=user("next")))[-2:] == ["next", "fine"]


def test_odd_values_in_bodies_urls_and_headers(servers):
    def statuses(server):
        thread, found = new_thread(server.sdk, "hi", graph="odd"), {}
        run = server.sdk.runs.list(thread)[0]["run_id"]
        for method, path, template in REQUESTS:
            for body in bodies(template):
                answer = server.http.request(method, path.format(t=thread), content=body)
                found[path, body] = answer.status_code
        for odd in ODD_IN_URLS:
            for url in URLS:
                answer = server.http.get(url.format(t=thread, run=run, odd=odd))
                found[url, odd[:40]] = answer.status_code
        for odd in (b"\xff\xed\xa0\xbd", b"9" * 5000, "²".encode("latin-1")):
            for name in ("Last-Event-ID", "X-Request-Id", "Idempotency-Key", "traceparent"):
                path, headers = f"/threads/{thread}/runs", {name: odd}
                found[name, odd[:40]] = max(
                    server.http.get(f"{path}/{run}/stream", headers=headers).status_code,
                    server.http.post(f"{path}/wait", json=RUN, headers=headers).status_code,
                )
        assert_unbroken(server, thread)
        assert [request for request, status in found.items() if status >= 500] == []
        return found

    on_sqlite, on_postgres = map(statuses, servers)
    assert on_sqlite == on_postgres


def test_a_number_is_kept_exactly_or_refused(servers):
    for server in servers:
        namespace = [uuid.uuid4().hex]
        for number in (2**64 - 1, -(2**63), 10**20, "9" * 30):
            value = {"a": [number]}
            thread = server.http.post("/threads", json={"metadata": value}).json()["thread_id"]
            run = RUN | {"input": {"note": value}}
            state = server.http.post(f"/threads/{thread}/runs/wait", json=run).json()
            item = {"namespace": namespace, "key": "k", "value": value}
            server.http.put("/store/items", json=item)
            assert state["note"] == server.sdk.store.get_item(namespace, "k")["value"] == value
            query = {"ids": [thread], "metadata": value}
            assert server.http.post("/threads/count", json=query).json() == 1
        for number in (2**64, -(2**63) - 1, 10**30 + 1):
            answer = server.http.post("/threads", json={"metadata": {"a": [number]}})
            assert answer.status_code == 422
            assert answer.json()["detail"].startswith("metadata.a.0: an integer past 64 bits")


@pytest.mark.parametrize("place", PLACES)
def test_odd_values_that_a_graph_makes(servers, place):
    def outcomes(server):
        thread, found = new_thread(server.sdk), {}
        for value in PRODUCED:
            context = {"place": place, "value": value}
            *_, last = server.sdk.runs.stream(
                thread, "odd", input=user("hi"), context=context, stream_mode=MODES
            )
            state = server.sdk.threads.get_state(thread)
            message = state["values"]["messages"][-1]
            found[value] = {
                "error": last.event == "error" and last.data["error"],
                "note": state["values"].get("note"),
                "text": message["content"],
                "asked": [interrupt["value"] for interrupt in state["interrupts"]],
            }
        assert_unbroken(server, thread)
        found["stored"] = [
            item["value"] for item in server.sdk.store.search_items(["odd", thread])["items"]
        ]
        return found

    on_sqlite, on_postgres = map(outcomes, servers)
    assert on_sqlite == on_postgres
    stored = on_sqlite.pop("stored")
    errors = {outcome["error"] for outcome in on_sqlite.values()}
    # Python itself refuses to make a key, or a message, of 5,000 digits.
    own = {"ValueError"} if place in ("key", "error") else set()
    assert errors <= {False, "UnserializableError", *own}
    if place not in ("custom", "error"):
        assert re.search(r"a\\u0000b", json.dumps([on_sqlite["nul"], stored]))
