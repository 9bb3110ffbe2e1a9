"""Threads on the SDK's routes."""

import uuid

import pytest
from support import talking
from support.talking import new_thread, refusal, texts, transcript, user

server = talking.server_fixture()
latch = talking.latch


@pytest.fixture
def mine():
    """Metadata that sets this test's threads apart on a shared server."""
    return {"test": uuid.uuid4().hex}


def ids(threads):
    return [thread["thread_id"] for thread in threads]


def test_a_thread_is_created_patched_and_deleted(server):
    sdk = server.sdk
    made = sdk.threads.create(metadata={"a": {"x": 1}, "b": 1})
    thread = made["thread_id"]
    assert (made["status"], made["values"]) == ("idle", None)
    assert sdk.threads.get(thread) == made
    assert refusal(sdk.threads.create, thread_id=thread)[0] == 409
    assert sdk.threads.create(thread_id=thread, if_exists="do_nothing") == made
    assert sdk.threads.update(thread, metadata={"a": 2})["metadata"] == {"a": 2, "b": 1}
    assert sdk.threads.update(thread, metadata={"c": 3}, return_minimal=True) is None
    sdk.threads.delete(thread)
    for call in (sdk.threads.get, sdk.threads.get_state, sdk.threads.delete, sdk.runs.list):
        assert refusal(call, thread)[0] == 404


@pytest.mark.parametrize("name", ["grüße-💬", "a?b#c%d", "x" * 255])
def test_an_id_need_not_be_a_uuid(server, name):
    sdk = server.sdk
    assert transcript(sdk, new_thread(sdk, "hi", thread_id=name)) == ["hi", "echo hi"]
    sdk.threads.delete(name)


def test_search_matches_metadata_by_containment(server, mine):
    sdk = server.sdk
    a = new_thread(sdk, metadata=mine | {"n": 1, "deep": {"x": 1, "y": 2}, "tags": ["p", "q"]})
    b = new_thread(sdk, metadata=mine | {"n": True, "deep": {"x": 2}, "tags": ["q"], "no": None})
    for wanted, expected in [
        ({}, [b, a]),
        ({"n": 1.0}, [a]),
        ({"n": True}, [b]),
        ({"n": "1"}, []),
        ({"deep": {"x": 1}}, [a]),
        ({"deep": {}}, [b, a]),
        ({"tags": ["q"]}, [b, a]),
        ({"tags": ["q", "p"]}, [a]),
        ({"no": None}, [b]),
    ]:
        assert ids(sdk.threads.search(metadata=mine | wanted)) == expected, wanted
        assert sdk.threads.count(metadata=mine | wanted) == len(expected)
    sdk.threads.update(a, metadata={"n": 5})
    assert sdk.threads.search(metadata=mine | {"n": 1}) == []


def test_search_matches_values_status_and_ids(server, mine):
    sdk, title = server.sdk, mine["test"]
    empty = new_thread(sdk, metadata=mine)
    titled = new_thread(sdk, title, metadata=mine)
    asking = new_thread(sdk, "hi", graph="approval", metadata=mine)
    assert ids(sdk.threads.search(values={"title": title})) == [titled]
    assert sdk.threads.count(values={"messages": [{"content": f"echo {title}"}]}) == 1
    assert ids(sdk.threads.search(metadata=mine, status="idle")) == [titled, empty]
    assert ids(sdk.threads.search(ids=[empty, asking, "unknown"])) == [asking, empty]
    (found,) = sdk.threads.search(metadata=mine, status="interrupted")
    assert found == sdk.threads.get(asking)
    assert [one["value"] for (one,) in found["interrupts"].values()] == ["go on?"]


def test_search_sorts_and_pages(server, mine):
    sdk = server.sdk
    a, b, c = (new_thread(sdk, metadata=mine) for _ in range(3))
    sdk.runs.wait(b, "chat", input=user("hi"))
    sdk.threads.update(a, metadata={"seen": True})
    for key, expected in [
        ("created_at", [a, b, c]),
        ("updated_at", [c, b, a]),
        ("state_updated_at", [a, c, b]),
        ("thread_id", sorted([a, b, c])),
    ]:
        assert ids(sdk.threads.search(metadata=mine, sort_by=key, sort_order="asc")) == expected
        assert ids(sdk.threads.search(metadata=mine, sort_by=key)) == expected[::-1]
    page = server.http.post("/threads/search", json={"metadata": mine, "limit": 1, "offset": 1})
    assert ids(page.json()) == [b]
    assert (page.headers["x-pagination-total"], page.headers["x-pagination-next"]) == ("3", "2")


def test_search_selects_and_extracts(server, mine):
    thread = new_thread(server.sdk, "one", "two", metadata=mine)
    paths = {
        "last": "values.messages[-1].content",
        "title": "values.title",
        "past_the_end": "values.messages[9].content",
        "test": "metadata.test",
    }
    extracted = {"last": "echo two", "title": "one", "past_the_end": None, **mine}
    found = server.sdk.threads.search(metadata=mine, select=["thread_id"], extract=paths)
    assert found == [{"thread_id": thread, "extracted": extracted}]


def test_a_copy_has_the_history_and_then_a_life_of_its_own(server):
    sdk = server.sdk
    source = new_thread(sdk, "hi", graph="nested", metadata={"k": 1})
    copy = server.http.post(f"/threads/{source}/copy").json()
    assert (copy["status"], copy["metadata"]["k"]) == ("interrupted", 1)
    old, new = (sdk.threads.get_history(thread) for thread in (source, copy["thread_id"]))
    assert [state["values"] for state in new] == [state["values"] for state in old]
    sdk.threads.delete(source)
    done = sdk.runs.wait(copy["thread_id"], "nested", command={"resume": "yes"})
    assert texts(done) == ["hi", "answer yes", "done"]


def test_supersteps_seed_a_thread(server):
    steps = [
        {"updates": [{"values": user("hi"), "as_node": "__input__"}]},
        {"updates": [{"values": user("hi"), "as_node": "__start__"}]},
        {"updates": [{"values": {"title": "seeded"}, "as_node": "before"}]},
    ]
    made = server.sdk.threads.create(graph_id="steps", supersteps=steps)
    assert (made["status"], made["values"]["title"]) == ("interrupted", "seeded")
    assert texts(server.sdk.runs.wait(made["thread_id"], "steps")) == ["hi", "after"]


def test_supersteps_that_fail_leave_no_thread(server, mine):
    steps = [{"updates": [{"values": user("hi"), "as_node": node}]} for node in ("before", "nope")]
    status, detail = refusal(
        server.sdk.threads.create, graph_id="steps", supersteps=steps, metadata=mine
    )
    assert (status, "nope" in detail) == (400, True)
    assert server.sdk.threads.count(metadata=mine) == 0


def test_prune_deletes_threads(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "hi")
    assert sdk.threads.prune([thread, thread, "unknown"]) == {"pruned_count": 1}
    assert refusal(sdk.threads.get, thread)[0] == 404


def test_prune_can_keep_the_latest_state(server):
    sdk = server.sdk
    chat, asking = new_thread(sdk, "a", "b"), new_thread(sdk, "hi", graph="nested")
    assert sdk.threads.prune([chat, asking], strategy="keep_latest") == {"pruned_count": 2}
    assert len(sdk.threads.get_history(chat)) == 1
    assert texts(sdk.runs.wait(chat, "chat", input=user("c")))[::2] == ["a", "b", "c"]
    done = sdk.runs.wait(asking, "nested", command={"resume": "yes"})
    assert texts(done) == ["hi", "answer yes", "done"]


def test_prune_passes_over_a_history_that_a_run_is_writing(server, latch):
    sdk = server.sdk
    busy, idle = new_thread(sdk, "a"), new_thread(sdk, "a")
    latch.hold(sdk, busy)
    assert sdk.threads.prune([busy, idle], strategy="keep_latest") == {"pruned_count": 1}
    assert len(sdk.threads.get_history(busy)) > len(sdk.threads.get_history(idle)) == 1
