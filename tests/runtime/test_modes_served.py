"""A library's own `DeltaChannel`s, and a crash in delta mode, on a server process."""

import signal

from support.servers import eventually

PROMPT = {"messages": [{"role": "user", "content": "Write to Ada."}]}


def texts(values):
    return [message["content"] for message in values["messages"]]


def outline(state):
    values = state["values"]
    return texts(values), sorted(values.get("files", ())), state["next"], len(state["interrupts"])


def drive_deep_agent(sdk):
    """Return the outline of each state of the agent and of its clerk."""
    thread_id = sdk.threads.create()["thread_id"]
    events = sdk.runs.stream(
        thread_id, "deep", input=PROMPT, stream_mode="updates", stream_subgraphs=True
    )
    [namespace] = {event.event.partition("|")[2] for event in events} - {""}
    paused = sdk.threads.get_state(thread_id)
    assert [pending["value"] for pending in paused["interrupts"]] == ["send it?"]
    clerk = sdk.threads.get_history(thread_id, limit=100, checkpoint={"checkpoint_ns": namespace})
    assert sorted(clerk[0]["values"]["files"]) == ["/letter.txt", "/plan.txt"]
    assert [pending["value"] for pending in clerk[0]["interrupts"]] == ["send it?"]

    copy_id = sdk.threads.copy(thread_id)["thread_id"]
    result = sdk.runs.wait(thread_id, "deep", command={"resume": "yes"})
    assert texts(result)[-1] == "sent: yes"
    assert sorted(result["files"]) == ["/letter.txt", "/plan.txt"]
    assert texts(sdk.runs.wait(copy_id, "deep", command={"resume": "no"}))[-1] == "sent: no"

    before = sdk.threads.get_history(thread_id, limit=100)
    again = {"resume": "again", "update": {"messages": [{"role": "user", "content": "Late."}]}}
    sdk.runs.wait(thread_id, "deep", command=again, checkpoint=paused["checkpoint"])
    history = sdk.threads.get_history(thread_id, limit=100)
    values = {state["checkpoint_id"]: state["values"] for state in history}
    # The update is on the new branch alone.
    changed = [s["checkpoint_id"] for s in before if s["values"] != values[s["checkpoint_id"]]]
    assert (changed, "Late." in texts(history[0]["values"])) == ([], True)
    assert "delta" not in str([state["metadata"] for state in history + clerk])
    return [outline(state) for state in history + clerk if "messages" in state["values"]]


def test_a_deep_agent_with_an_interrupt_in_a_nested_agent_is_the_same_in_both_modes(serve):
    server = serve("modes", mode="full")
    full = drive_deep_agent(server.sdk)
    assert drive_deep_agent(server.restart(mode="delta").sdk) == full


def test_after_a_crash_a_broken_graph_gives_a_503_and_a_mended_one_the_state(serve):
    server = serve("modes", mode="delta", env={"SECONDS_TO_FINISH": "600"})
    thread_id = server.sdk.threads.create()["thread_id"]
    run_id = server.sdk.runs.create(thread_id, "slow", input=PROMPT, durability="sync")["run_id"]
    eventually(lambda: server.sdk.threads.get_history(thread_id, metadata={"step": 1}))

    server.env = {"GRAPH_IS_BROKEN": "1"}
    server.restart(signal.SIGKILL)
    eventually(lambda: server.sdk.runs.get(thread_id, run_id)["status"] == "error")
    response = server.http.get(f"/threads/{thread_id}/state")
    assert response.status_code == 503
    assert "rebuild messages" in response.json()["detail"]
    assert "no module named the_model" in response.json()["detail"]

    server.env = {}
    sdk = server.restart().sdk
    assert texts(sdk.threads.get_state(thread_id)["values"]) == ["Write to Ada.", "draft"]
    assert texts(sdk.runs.wait(thread_id, "slow")) == ["Write to Ada.", "draft", "done"]
