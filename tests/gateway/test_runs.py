"""Runs on the SDK's routes."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import talking
from support.servers import eventually
from support.talking import new_thread, refusal, texts, transcript, user

server = talking.server_fixture(talking.ALL_SETUPS)
latch = talking.latch


def status(sdk, thread, run):
    return sdk.runs.get(thread, run)["status"]


def test_a_run_is_created_joined_listed_and_deleted(server):
    sdk, thread = server.sdk, new_thread(server.sdk, "one")
    run = sdk.runs.create(thread, "chat", input=user("two"), metadata={"k": 1})["run_id"]
    assert texts(sdk.runs.join(thread, run)) == ["one", "echo one", "two", "echo two"]
    newest, oldest = sdk.runs.list(thread)
    assert (newest["run_id"], newest["status"], newest["metadata"]["k"]) == (run, "success", 1)
    assert sdk.runs.list(thread, offset=1, select=["run_id"]) == [{"run_id": oldest["run_id"]}]
    assert sdk.runs.list(thread, status="error") == []
    assert refusal(sdk.runs.get, new_thread(sdk), run)[0] == 404
    sdk.runs.delete(thread, run)
    assert refusal(sdk.runs.get, thread, run)[0] == 404
    assert len(transcript(sdk, thread)) == 4


def test_a_failed_run_leaves_a_usable_thread(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    failed = server.http.post(
        f"/threads/{thread}/runs/wait", json={"assistant_id": "chat", "input": user("fail")}
    )
    assert failed.json() == {"__error__": {"error": "ValueError", "message": "asked to fail"}}
    assert sdk.threads.get(thread)["status"] == "error"
    assert texts(sdk.runs.wait(thread, "chat", input=user("hi"))) == ["fail", "hi", "echo hi"]
    assert sdk.threads.get(thread)["status"] == "idle"


def test_a_missing_thread_is_made_only_when_asked(server):
    sdk, thread = server.sdk, str(uuid.uuid4())
    assert refusal(sdk.runs.create, thread, "chat", input=user("hi"))[0] == 404
    assert refusal(sdk.threads.get, thread)[0] == 404
    sdk.runs.wait(thread, "chat", input=user("hi"), if_not_exists="create")
    assert transcript(sdk, thread) == ["hi", "echo hi"]


def test_a_busy_thread_rejects_runs_and_edits(server, latch):
    sdk, thread = server.sdk, new_thread(server.sdk)
    run = latch.hold(sdk, thread)
    assert sdk.threads.get(thread)["status"] == "busy"
    assert refusal(sdk.runs.create, thread, "chat", multitask_strategy="reject")[0] == 409
    assert refusal(sdk.threads.update_state, thread, {"title": "x"})[0] == 409
    assert refusal(sdk.runs.delete, thread, run)[0] == 409
    latch.open()
    assert texts(sdk.runs.join(thread, run)) == ["held", "before", "after"]
    assert len(sdk.runs.list(thread)) == 1


@pytest.mark.parametrize(
    ("strategy", "kept", "first_status"),
    [
        ("enqueue", ["held", "before", "after"], "success"),
        ("interrupt", ["held", "before"], "interrupted"),
        ("rollback", [], None),
    ],
)
def test_a_second_run_follows_its_strategy(server, latch, strategy, kept, first_status):
    sdk, thread = server.sdk, new_thread(server.sdk, "one")
    first = latch.hold(sdk, thread)
    second = sdk.runs.create(thread, "chat", input=user("two"), multitask_strategy=strategy)
    if strategy == "enqueue":
        assert status(sdk, thread, second["run_id"]) == "pending"
        latch.open()
    result = sdk.runs.join(thread, second["run_id"])
    assert texts(result) == ["one", "echo one", *kept, "two", "echo two"]
    assert {run["run_id"]: run["status"] for run in sdk.runs.list(thread)}.get(
        first
    ) == first_status
    assert sdk.threads.get(thread)["status"] == "idle"


def test_racing_runs_take_turns(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: sdk.runs.wait(thread, "chat", input=user(n)), "abcdefgh"))
    assert [texts(result)[-1] for result in results] == [f"echo {n}" for n in "abcdefgh"]
    said = transcript(sdk, thread)
    assert sorted(said[::2]) == list("abcdefgh")
    assert said[1::2] == [f"echo {n}" for n in said[::2]]


def test_of_racing_runs_that_reject_one_wins(server, latch):
    thread = new_thread(server.sdk)
    body = {"assistant_id": "steps", "input": user("hi"), "context": latch.context}
    body["multitask_strategy"] = "reject"
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(
            lambda _: server.http.post(f"/threads/{thread}/runs", json=body), [0] * 8
        )
        assert sorted(answer.status_code for answer in answers) == [200] + [409] * 7


def test_of_racing_runs_that_roll_back_the_last_stays(server, latch):
    sdk, thread = server.sdk, new_thread(server.sdk, "one")
    options = {"context": latch.context, "multitask_strategy": "rollback"}
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(lambda n: sdk.runs.create(thread, "steps", input=user(n), **options), "abcdef")
        )
    latch.open()
    eventually(lambda: sdk.threads.get(thread)["status"] == "idle")
    winner, _ = sdk.runs.list(thread)
    said = texts(winner["kwargs"]["input"])
    assert transcript(sdk, thread) == ["one", "echo one", *said, "before", "after"]


def test_a_cancelled_run_keeps_its_steps_and_can_go_on(server, latch):
    sdk, thread = server.sdk, new_thread(server.sdk)
    run = latch.hold(sdk, thread)
    sdk.runs.cancel(thread, run, wait=True)
    assert status(sdk, thread, run) == sdk.threads.get(thread)["status"] == "interrupted"
    assert texts(sdk.runs.join(thread, run)) == ["held", "before"]
    assert refusal(sdk.runs.cancel, thread, run)[0] == 404
    assert texts(sdk.runs.wait(thread, "steps")) == ["held", "before", "after"]


@pytest.mark.parametrize("turns", [(), ("one", "two")])
def test_a_rollback_leaves_no_trace(server, latch, turns):
    sdk = server.sdk
    thread = new_thread(sdk, *turns, graph="steps")
    history, listed = sdk.threads.get_history(thread, limit=99), sdk.threads.search(ids=[thread])
    sdk.runs.cancel(thread, latch.hold(sdk, thread), wait=True, action="rollback")
    assert sdk.threads.get_history(thread, limit=99) == history
    (after,) = sdk.threads.search(ids=[thread])
    assert (after["status"], after["values"]) == ("idle", listed[0]["values"])
    assert len(sdk.runs.list(thread)) == len(turns)


@pytest.mark.parametrize("graph", ["approval", "nested"])
def test_the_rollback_of_a_resume_asks_the_question_again(server, latch, graph):
    sdk = server.sdk
    thread = new_thread(sdk, "hi", graph=graph)
    before = sdk.threads.get_state(thread, subgraphs=True)
    run = sdk.runs.create(thread, graph, command={"resume": "yes"}, context=latch.context)
    latch.reached()
    sdk.runs.cancel(thread, run["run_id"], wait=True, action="rollback")
    assert sdk.threads.get_state(thread, subgraphs=True) == before
    assert sdk.threads.get(thread)["status"] == "interrupted"
    done = sdk.runs.wait(thread, graph, command={"resume": "no"})
    assert texts(done) == ["hi", "answer no", "done"]


def test_many_runs_are_cancelled_by_id_or_by_status(server, latch):
    sdk, thread = server.sdk, new_thread(server.sdk)
    running = latch.hold(sdk, thread)
    a, b = (sdk.runs.create(thread, "chat", input=user(n))["run_id"] for n in "ab")
    sdk.runs.cancel_many(thread_id=thread, run_ids=[a])
    assert [status(sdk, thread, r) for r in (running, a, b)] == [
        "running",
        "interrupted",
        "pending",
    ]
    sdk.runs.cancel_many(status="pending")
    assert [status(sdk, thread, r) for r in (running, b)] == ["running", "interrupted"]
    sdk.runs.cancel_many(status="all", action="rollback")
    eventually(lambda: sdk.threads.get(thread)["status"] == "idle")
    assert transcript(sdk, thread) == []


def test_a_batch_makes_every_run(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    one = {"assistant_id": "chat", "input": user("a")}
    runs = sdk.runs.create_batch([one, one | {"thread_id": thread}])
    assert runs[0]["thread_id"] != runs[1]["thread_id"] == thread
    assert [texts(sdk.runs.join(r["thread_id"], r["run_id"]))[-1] for r in runs] == ["echo a"] * 2


def test_a_batch_with_one_bad_run_makes_none(server, latch):
    sdk, thread, busy = server.sdk, new_thread(server.sdk), new_thread(server.sdk)
    latch.hold(sdk, busy)
    good = {"assistant_id": "chat", "input": user("a"), "thread_id": thread}
    for bad, expected in [
        ({"assistant_id": "nope"}, 422),
        ({"thread_id": "missing"}, 404),
        ({"thread_id": busy, "multitask_strategy": "reject"}, 409),
        ({"multitask_strategy": "reject"}, 409),
    ]:
        assert refusal(sdk.runs.create_batch, [good, good | bad])[0] == expected
        assert sdk.runs.list(thread) == []


def test_a_stateless_run_leaves_a_thread_only_when_asked(server):
    sdk, made = server.sdk, []
    options = {"input": user("hi"), "on_run_created": made.append}
    count = sdk.threads.count()
    assert texts(sdk.runs.wait(None, "chat", **options)) == ["hi", "echo hi"]
    assert refusal(sdk.threads.get, made[0]["thread_id"])[0] == 404
    assert sdk.threads.count() == count
    sdk.runs.wait(None, "chat", on_completion="keep", **options)
    assert transcript(sdk, made[1]["thread_id"]) == ["hi", "echo hi"]


def test_a_delayed_run_holds_up_no_other(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    late = sdk.runs.create(thread, "chat", input=user("late"), after_seconds=3600)["run_id"]
    soon = sdk.runs.wait(thread, "chat", input=user("soon"), after_seconds=0.05)
    assert texts(soon) == ["soon", "echo soon"]
    assert status(sdk, thread, late) == "pending"
    sdk.runs.cancel(thread, late, wait=True)
    assert sdk.threads.get(thread)["status"] == "idle"


@pytest.mark.parametrize("route", ["stream", "wait"])
@pytest.mark.parametrize(("choice", "outcome"), [("cancel", "interrupted"), (None, "success")])
def test_a_run_outlives_its_client_unless_told_not_to(server, latch, route, choice, outcome):
    sdk, thread = server.sdk, new_thread(server.sdk)
    body = {"assistant_id": "steps", "input": user("hi"), "context": latch.context}
    body["on_disconnect"] = choice
    with server.http.stream("POST", f"/threads/{thread}/runs/{route}", json=body) as response:
        run = response.headers["content-location"].rpartition("/")[2]
        latch.reached()
    if choice is None:
        assert status(sdk, thread, run) == "running"
        latch.open()
    sdk.runs.join(thread, run)
    assert status(sdk, thread, run) == outcome


def test_deleting_a_thread_ends_its_runs(server, latch):
    sdk, thread = server.sdk, new_thread(server.sdk)
    run = latch.hold(sdk, thread)
    sdk.runs.create(thread, "chat", input=user("queued"))
    sdk.threads.delete(thread)
    assert refusal(sdk.runs.get, thread, run)[0] == 404
    assert transcript(sdk, new_thread(sdk, "new", thread_id=thread)) == ["new", "echo new"]


@pytest.mark.parametrize("graph", ["approval", "nested"])
def test_a_new_message_is_never_the_answer_to_an_interrupt(server, graph):
    sdk = server.sdk
    thread = new_thread(sdk, "hi", graph=graph)
    asked_again = sdk.runs.wait(thread, graph, input=user("never mind"))
    assert texts(asked_again) == ["hi", "never mind"]
    assert [interrupt["value"] for interrupt in asked_again["__interrupt__"]] == ["go on?"]
    done = sdk.runs.wait(thread, graph, command={"resume": False})
    assert texts(done) == ["hi", "never mind", "answer False", "done"]


@pytest.mark.parametrize("graph", ["approval", "nested"])
@pytest.mark.parametrize("update", [None, {"title": "resolved"}])
def test_going_to_the_end_resolves_an_interrupted_thread(server, graph, update):
    sdk = server.sdk
    thread = new_thread(sdk, "hi", graph=graph)
    result = sdk.runs.wait(thread, graph, command={"goto": "__end__", "update": update})
    assert "__interrupt__" not in result
    found = sdk.threads.get(thread)
    assert (found["status"], found["interrupts"], texts(found["values"])) == ("idle", {}, ["hi"])
    assert found["values"].get("title") == (update and "resolved")


def test_a_strict_resume_of_another_interrupt_changes_nothing(server):
    sdk = server.sdk
    thread = new_thread(sdk, "hi", graph="approval")
    before = sdk.threads.get_state(thread)
    stale = {"resume": {"0" * 32: "yes"}}
    *_, last = sdk.runs.stream(thread, "approval", command=stale, strict_resume=True)
    assert (last.event, last.data["error"]) == ("error", "UnknownInterruptError")
    assert sdk.threads.get_state(thread) == before
    assert sdk.threads.get(thread)["status"] == "interrupted"
    right = {"resume": {before["interrupts"][0]["id"]: "yes"}}
    assert texts(sdk.runs.wait(thread, "approval", command=right, strict_resume=True))[-1] == "done"


def test_a_stream_keeps_to_its_namespace_when_it_is_joined_again(server):
    body = {"assistant_id": "nested", "input": user("hi"), "stream_subgraphs": True}
    path = f"/threads/{new_thread(server.sdk)}/runs/stream"
    everything = server.http.post(path, json=body)
    inner = re.search(r"event: values\|(\S+)", everything.text)[1]
    where = {"params": {"namespace": inner}, "headers": {"Last-Event-ID": "-1"}}
    part = server.http.get(everything.headers["location"], **where)
    assert set(re.findall(r"event: (\S+)", part.text)) == {"metadata", f"values|{inner}"}
    assert server.http.get(part.headers["location"], headers=where["headers"]).text == part.text


def test_a_breakpoint_stops_a_run_until_the_next(server):
    sdk, thread = server.sdk, new_thread(server.sdk)
    sdk.runs.wait(thread, "steps", input=user("hi"), interrupt_before=["after"])
    assert sdk.threads.get_state(thread)["next"] == ["after"]
    assert texts(sdk.runs.wait(thread, "steps")) == ["hi", "before", "after"]


@pytest.mark.parametrize(("durability", "checkpoints"), [("sync", 5), ("async", 5), ("exit", 1)])
def test_durability_decides_how_many_checkpoints_there_are(server, durability, checkpoints):
    sdk, thread = server.sdk, new_thread(server.sdk)
    sdk.runs.wait(thread, "steps", input=user("hi"), durability=durability)
    history = sdk.threads.get_history(thread)
    assert (len(history), texts(history[0]["values"])) == (checkpoints, ["hi", "before", "after"])


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize(
    ("place", "path"),
    [
        ("message", "messages[0].additional_kwargs['handle']"),
        ("dict", "thread_data['files'][1]['handle']"),
        ("dataclass", "thread_data['box'].inside[1]"),
        ("interrupt", "__interrupt__[0].value['handle']"),
    ],
)
def test_a_value_that_cannot_be_stored_is_named_by_its_path(server, durability, place, path):
    sdk, thread = server.sdk, new_thread(server.sdk)
    *_, last = sdk.runs.stream(thread, "spoiler", input=user(place), durability=durability)
    assert last.event == "error"
    # Stored as a write it is the first of its list, and in a checkpoint the second.
    assert f"{path}, of type Handle" in last.data["message"].replace("messages[1]", "messages[0]")
    assert sdk.runs.list(thread)[0]["status"] == "error"
    assert texts(sdk.runs.wait(thread, "spoiler", input=user("again")))[-2:] == ["again", "fine"]


@pytest.mark.parametrize(
    "given", [{"context": {"pin": "S3CRET"}}, {"config": {"configurable": {"pin": "S3CRET"}}}]
)
def test_a_runs_settings_stay_out_of_checkpoints_and_events(server, given):
    sdk, thread = server.sdk, new_thread(server.sdk)
    modes = ["values", "debug", "checkpoints", "tasks", "messages-tuple", "messages", "events"]
    options = {"stream_mode": modes, "stream_subgraphs": True, **given}
    seen = [*sdk.runs.stream(thread, "nested", input=user("hi"), **options)]
    inner = sdk.threads.get_state(thread)["tasks"][0]["checkpoint"]
    seen += [sdk.threads.get_state(thread, subgraphs=True)]
    seen += sdk.runs.stream(thread, "nested", command={"resume": 1}, **options)
    sdk.threads.update_state(thread, {"title": "edited"})
    seen += sdk.threads.get_history(thread, limit=99)
    seen += sdk.threads.get_history(thread, limit=99, checkpoint=inner)
    seen += [sdk.threads.get(thread), sdk.threads.search(ids=[thread])]
    seen += server.http.post(f"/api/threads/{thread}/history").json()
    assert "answer 1" in str(seen)
    assert [item for item in seen if "S3CRET" in str(item)] == []
