"""State and history on the SDK's routes."""

import pytest
from support import talking
from support.talking import new_thread, refusal, texts, transcript, user

server = talking.server_fixture()


def ids(states):
    return [state["checkpoint"]["checkpoint_id"] for state in states]


def test_a_new_thread_has_an_empty_state(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    state = sdk.threads.get_state(thread)
    assert (state["values"], state["next"], state["checkpoint"]) == ({}, [], None)
    assert sdk.threads.get_history(thread) == []
    status, detail = refusal(sdk.threads.update_state, thread, {"title": "x"})
    assert (status, "no graph yet" in detail) == (400, True)


@pytest.mark.parametrize("name", ["nope", "a\0b", 5])
def test_a_thread_that_names_no_graph_of_ours_is_read_but_not_updated(server, name):
    sdk, thread = server.sdk, new_thread(server.sdk, metadata={"graph_id": name})
    assert sdk.threads.get_state(thread)["values"] == {}
    assert refusal(sdk.threads.update_state, thread, {"title": "x"})[0] == 400


def test_every_checkpoint_reads_as_history_shows_it(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "a", "b", "c")
    history = sdk.threads.get_history(thread, limit=99)
    assert [len(texts(state["values"])) for state in history] == [6, 5, 4, 4, 3, 2, 2, 1, 0]
    assert [state["parent_checkpoint_id"] for state in history] == [*ids(history)[1:], None]
    for state in history:
        assert sdk.threads.get_state(thread, checkpoint=state["checkpoint"]) == state
        assert sdk.threads.get_state(thread, checkpoint_id=state["checkpoint_id"]) == state
    assert refusal(sdk.threads.get_state, thread, checkpoint_id="unknown")[0] == 404


@pytest.mark.parametrize(
    "form",
    [lambda at: at["checkpoint_id"], lambda at: at, lambda at: {"configurable": at}],
    ids=["id", "checkpoint", "config"],
)
def test_history_pages_by_each_form_of_before(server, form):
    sdk, thread = server.sdk, new_thread(server.sdk, "a", "b")
    whole = sdk.threads.get_history(thread)
    page = sdk.threads.get_history(thread, limit=2, before=form(whole[1]["checkpoint"]))
    assert page == whole[2:4]
    assert sdk.threads.get_history(thread, before=form(whole[-1]["checkpoint"])) == []


def test_history_is_filtered_by_metadata(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "a")
    sdk.runs.wait(thread, "chat", input=user("b"), metadata={"kind": "retry"})
    sdk.runs.wait(thread, "chat", input=user("c"))
    found = sdk.threads.get_history(thread, metadata={"kind": "retry", "source": "loop"})
    assert [texts(state["values"])[-1] for state in found] == ["echo b", "b"]


def test_select_leaves_out_the_rest_on_every_route(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "a")
    state = sdk.threads.get_state(thread)
    select = ["next", "values.title", "values.absent"]
    expected = {"next": [], "values": {"title": "a"}}
    for at in [{}, {"checkpoint": state["checkpoint"]}, {"checkpoint_id": state["checkpoint_id"]}]:
        assert sdk.threads.get_state(thread, select=select, **at) == expected
    assert sdk.threads.get_history(thread, limit=1, select=select) == [expected]
    by_get = server.http.get(f"/threads/{thread}/history", params={"select": select})
    assert by_get.json() == [expected]
    assert refusal(sdk.threads.get_state, thread, select=["nope"])[0] == 422


def test_the_first_turn_of_a_deep_history_can_be_regenerated(server):
    prompts = [f"{n} " + "text " * 200 for n in range(40)]
    sdk, thread = server.sdk, new_thread(server.sdk, *prompts)
    body = {"limit": 1000, "select": ["checkpoint", "parent_checkpoint", "next"]}
    outline = server.http.post(f"/threads/{thread}/history", json=body)
    assert len(outline.json()) == 120
    assert len(outline.content) < 120 * 500
    assert ids(sdk.threads.get_history(thread, limit=1000)) == ids(outline.json())
    first = [state for state in outline.json() if state["next"] == ["reply"]][-1]
    for _ in range(3):
        again = sdk.runs.wait(thread, "chat", checkpoint=first["checkpoint"])
        assert texts(again) == transcript(sdk, thread) == [prompts[0], f"echo {prompts[0]}"]
    old_tip = sdk.threads.get_state(thread, checkpoint=outline.json()[0]["checkpoint"])
    assert texts(old_tip["values"])[::2] == prompts


def test_repeated_edits_of_one_turn_are_sibling_branches(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "a")
    fork = sdk.threads.get_state(thread)["checkpoint"]
    tips = {}
    for edit in "bcd":
        sdk.runs.wait(thread, "chat", input=user(edit), checkpoint=fork)
        tips[edit] = sdk.threads.get_state(thread)["checkpoint"]
    sdk.runs.wait(thread, "chat", input=user("e"), checkpoint=tips["b"])
    assert transcript(sdk, thread)[::2] == ["a", "b", "e"]
    for edit, tip in tips.items():
        assert texts(sdk.threads.get_state(thread, checkpoint=tip)["values"])[::2] == ["a", edit]
    parents = [state["parent_checkpoint_id"] for state in sdk.threads.get_history(thread, limit=99)]
    assert parents.count(fork["checkpoint_id"]) == 3


def test_an_update_goes_through_the_reducers_and_reaches_search(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "a")
    answer = sdk.threads.get_state(thread)["values"]["messages"][-1]
    changes = [answer | {"content": "corrected"}, {"role": "user", "content": "added"}]
    written = sdk.threads.update_state(thread, {"messages": changes})
    state = sdk.threads.get_state(thread)
    assert texts(state["values"]) == ["a", "corrected", "added"]
    assert state["checkpoint"] == written["checkpoint"]
    assert sdk.threads.search(ids=[thread])[0]["values"] == state["values"]


def test_an_update_as_a_node_schedules_what_follows_it(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "hi", graph="approval")
    sdk.threads.update_state(thread, {"messages": [("ai", "skipped")]}, as_node="pause")
    assert sdk.threads.get_state(thread)["next"] == ["act"]
    assert texts(sdk.runs.wait(thread, "approval")) == ["hi", "skipped", "done"]


@pytest.mark.parametrize(
    "update",
    [
        {"values": {"title": "x"}, "as_node": "nope"},
        {"values": {"messages": [{"no": "role"}]}},
        {"values": {"messages": [{"type": "remove", "id": "unknown", "content": ""}]}},
        {"values": {"files": 5}},
        {"values": 5},
    ],
)
def test_an_update_that_the_graph_refuses_writes_nothing(server, update):
    sdk, thread = server.sdk, new_thread(server.sdk, "a")
    history = sdk.threads.get_history(thread)
    assert refusal(sdk.threads.update_state, thread, **update)[0] == 400
    assert sdk.threads.get_history(thread) == history


def test_a_subgraphs_state_is_read_and_updated(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "hi", graph="nested")
    inner = sdk.threads.get_state(thread, subgraphs=True)["tasks"][0]["state"]
    assert inner["next"] == ["ask"]
    at = sdk.threads.get_state(thread)["tasks"][0]["checkpoint"]
    assert ids(sdk.threads.get_history(thread, checkpoint=at))[0] == inner["checkpoint_id"]
    sdk.threads.update_state(thread, {"title": "inner"}, checkpoint=inner["checkpoint"])
    assert sdk.runs.wait(thread, "nested", command={"resume": 1})["title"] == "inner"
