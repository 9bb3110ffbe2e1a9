"""The route that applies a JSON Patch to a thread's stored values."""

import pytest
from support.debugging import ITEMS, conversation, get, ran, server_fixture, values
from support.talking import SETUPS, latch, new_thread, texts, user  # noqa: F401
from support.variants import variant

from deerflow.checkpoint import SqlSaver, rows
from deerflow.checkpoint.records import Place
from deerflow.persistence.values.nodes import items_of, unwrapped_ref

server = server_fixture()


def op(kind, path, *value, source=None):
    given = {"value": value[0]} if value else {}
    return {"op": kind, "path": path} | given | ({"from": source} if source else {})


def send(server, thread, *patch, **options):
    return server.http.post(f"/api/console/threads/{thread}/state", json={"patch": patch} | options)


def edit(server, thread, *patch, **options):
    response = send(server, thread, *patch, **options)
    assert response.is_success, response.text
    return response.json()


def names(tasks):
    return [t["name"] + ("" if t["index"] is None else f" {t['index']}") for t in tasks]


def seen_after(server, *patch):
    thread = ran(server, "typed", {})
    if patch:
        assert names(edit(server, thread, *patch)["next"]) == ["look"]
    return server.sdk.runs.wait(thread, "typed")["seen"]


def test_values_keep_their_types_at_an_edited_place_and_beside_it(server):
    before = seen_after(server)
    after = seen_after(
        server,
        op("replace", "/when", "2027-01-02T12:00:00+00:00"),
        op("replace", "/spans/1/start", 5),  # which is valid only with the next
        op("replace", "/spans/1/end", 6),
        op("replace", "/bag/when", "2027-01-02T12:00:00+00:00"),
        op("replace", "/bag/tags/0", "z"),
        op("replace", "/bag/ratio", 2),
        op("replace", "/bag/price/amount", "2.50"),
        op("replace", "/bag/point/x", 3),
        op("replace", "/bag/data", "/wE="),
        op("move", "/bag/by_number/2", source="/bag/by_number/1"),
        op("replace", "/bag/a~1b~0", "even"),
        op("add", "/log/-", "three"),
    )
    changes = {
        "when": ("2026", "2027"),
        "spans": ("start=1, end=2", "start=5, end=6"),
        "bag.when": ("2026", "2027"),
        "bag.tags": ("'a', 'b', 'c'", "'b', 'c', 'z'"),
        "bag.ratio": ("1.0", "2.0"),
        "bag.price": ("1.50", "2.50"),
        "bag.point": ("x=1.0", "x=3.0"),
        "bag.data": ("x00", "x01"),
        "bag.by_number": ("{1:", "{2:"),
        "bag.a/b~": ("odd", "even"),
        "log": ("'two'", "'two', 'three'"),
    }
    assert after == {key: text.replace(*changes.get(key, ("", ""))) for key, text in before.items()}


def test_new_values_get_their_types_from_the_schema_or_their_neighbours(server):
    time = "2027-01-02T12:00:00Z"
    seen = seen_after(
        server,
        op("add", "/spans/0", {"start": 7, "end": 8, "at": time}),
        op("add", "/options/since", time),
        op("add", "/bag/dates/-", time),
    )
    assert seen["spans"].startswith("[Span(start=7, end=8, at=datetime.datetime(2027")
    assert "'since': datetime.datetime(2027" in seen["options"]
    assert seen["bag.dates"].count("datetime.datetime(") == 2


def test_a_whole_document_that_is_sent_back_changes_only_what_differs(server):
    thread = ran(server, "typed", {})
    document = get(server, thread, "state")["document"]
    document["bag"]["price"]["rate"] = 3
    del document["spans"][0]
    changes = edit(server, thread, op("replace", "", document))["changes"]
    assert {tuple(c["path"]) for c in changes} == {("spans", 0), ("bag", "price", "rate")}
    before, after = seen_after(server), server.sdk.runs.wait(thread, "typed")["seen"]
    assert {key for key in before if before[key] != after[key]} == {"spans", "bag.price"}
    assert after["bag.price"] == "Price(amount=Decimal('1.50'), rate=3.0)"


def stored_messages(server, thread):
    with SqlSaver.from_conn_string(server.database) as saver:
        database = saver.database
        saved = database.read(lambda t: rows.read(t, database.spaces, Place(thread)))
        return [node.address for node in items_of(unwrapped_ref(saved.record.values["messages"]))]


def test_messages_are_edited_deleted_and_added_and_the_others_stay_the_same_nodes(server):
    thread = new_thread(server.sdk, "a", "b", "c")
    old, nodes = values(server, thread)["messages"], stored_messages(server, thread)
    done = edit(
        server,
        thread,
        op("test", "/messages/1/content", "echo a"),
        op("replace", "/messages/1/content", "edited"),
        op("remove", "/messages/2"),
        op("add", "/messages/-", {"role": "user", "content": "new"}),
    )
    assert [(c["change"], c["path"][1:]) for c in done["changes"]] == [
        ("removed", [2]),
        ("removed", [1, "content"]),
        ("added", [1, "content"]),
        ("added", [5]),
    ]
    *kept, added = values(server, thread)["messages"]
    assert kept == [old[0], old[1] | {"content": "edited"}, *old[3:]]
    assert (added["type"], bool(added["id"]), done["next"]) == ("human", True, [])
    now = stored_messages(server, thread)
    assert (now[0], now[2:5]) == (nodes[0], nodes[3:])
    assert server.sdk.threads.get(thread)["values"]["messages"] == [*kept, added]
    assert texts(server.sdk.runs.wait(thread, "chat", input=user("d")))[-3:] == [
        "new",
        "d",
        "echo d",
    ]


def test_an_older_checkpoint_branches_and_its_step_runs_again(server):
    thread = new_thread(server.sdk, "a", "b", "c")
    history = server.sdk.threads.get_history(thread, limit=99)
    at = history[4]["checkpoint_id"]  # which in delta mode has only writes
    for patch, said in [
        (op("replace", "/title", "T"), "b"),
        (op("replace", "/messages/2/content", "B"), "B"),
    ]:
        assert names(edit(server, thread, patch, checkpoint_id=at)["next"]) == ["reply"]
        assert texts(server.sdk.runs.wait(thread, "chat")) == ["a", "echo a", said, f"echo {said}"]
    assert server.sdk.threads.get_history(thread, limit=99)[4:] == history


@pytest.mark.parametrize("server", SETUPS[:1], indirect=True, ids="-".join)
def test_what_cannot_be_applied_is_refused_with_its_cause(server):
    typed, chat = ran(server, "typed", {}), new_thread(server.sdk, "a")
    order, fan = ran(server, "modelled", {"quantity": 1}), ran(server, "fan_out", {"items": ITEMS})
    span = {"start": 0, "end": 1, "at": "2026-01-01T00:00:00Z"}
    doubling = [op("copy", f"/bag/{n}", source="/bag") for n in range(40)]
    deep = [op("add", "/bag" + "/x" * n, {}) for n in range(1, 120)]
    latest = {t: get(server, t, "state")["version"] for t in (typed, chat, order, fan)}
    for thread, patch, status, cause in [
        (typed, [op("add", "/cuont", 2)], 422, "no key 'cuont'. It has count, when"),
        (typed, [op("replace", "/count", "2")], 422, "count: Input should be a valid integer"),
        (typed, [op("replace", "/count", [])], 422, "count: Input should be a valid integer"),
        (typed, [op("replace", "/spans", {})], 422, "spans: Input should be a valid list"),
        (typed, [op("copy", "/count", source="/log")], 422, "count: Input should be a valid int"),
        (
            typed,
            [op("replace", "/bag/when", "soon")],
            422,
            "bag.when: Input should be a valid date",
        ),
        (
            typed,
            [op("replace", "/spans/0/start", -1)],
            422,
            "spans.0.start: Input should be greater",
        ),
        (typed, [op("replace", "/spans/0/start", 9)], 422, "spans.0: the end is before the start"),
        (typed, [op("add", "/spans/-", span | {"x": 1})], 422, "spans.2: Span has no field 'x'"),
        (typed, [op("remove", "/spans/0/end")], 422, "spans.0.end: Field required"),
        (typed, [op("add", "/options/dept", 1)], 422, "options: Options has no key 'dept'"),
        (typed, [op("remove", "/options/depth")], 422, "Options needs the key 'depth'"),
        (typed, [op("add", "/bag/price/tax", 1)], 422, "bag.price: "),
        (typed, [op("remove", "/log")], 422, "log: a key with a reducer can be emptied"),
        (typed, [op("remove", "/log/2")], 422, "patch.0: there is nothing at '/log/2'"),
        (typed, [op("add", "/log/01", 1)], 422, "there is nothing at '/log/01'"),
        (typed, [op("add", "/count/x", 1)], 422, "there is nothing at '/count/x'"),
        (typed, [op("move", "/bag/x", source="/bag")], 422, "cannot be moved into itself"),
        (typed, [op("add", "count", 1)], 422, "patch.0.path: "),
        (typed, [op("add", "/count")], 422, "add needs a `value`"),
        (typed, [op("replace", "/count", 1)], 422, "The patch changes nothing."),
        (typed, [op("remove", "/when"), op("test", "/count", True)], 409, "patch.1: the value at"),
        (typed, doubling, 413, "server.max_body_bytes"),
        (typed, deep, 422, "server.max_json_depth"),
        (chat, [op("add", "/messages/0/contnet", "x")], 422, "HumanMessage has no field 'contnet'"),
        (chat, [op("add", "/messages/-", {"text": "x"})], 422, "messages.2: "),
        (chat, [op("copy", "/messages/-", source="/messages/0")], 422, "two messages have the id"),
        (order, [op("replace", "/quantity", 0)], 422, "quantity: Input should be greater than 0"),
        (order, [op("remove", "/quantity")], 422, "quantity: Field required"),
        (fan, [op("remove", "/__pregel_tasks/0")], 422, "the step's tasks stay the same"),
    ]:
        response = send(server, thread, *patch)
        assert (response.status_code, cause in response.text) == (status, True), response.text
    count = op("replace", "/count", 2)
    assert "no node 'lok'" in send(server, typed, count, as_node="lok").text
    assert send(server, typed, count, dryrun=True).status_code == 422
    assert send(server, typed, count, checkpoint_id="x").status_code == 404
    assert latest == {thread: get(server, thread, "state")["version"] for thread in latest}


def test_a_dry_run_tells_what_the_edit_does_and_stores_nothing(server):
    thread = ran(server, "modelled", {"quantity": 1})
    before = server.sdk.threads.get(thread), server.sdk.threads.get_history(thread)
    patch = op("replace", "/quantity", 10)
    assert edit(server, thread, patch, dry_run=True)["next"] == []
    told = edit(server, thread, patch, as_node="check", dry_run=True)
    assert (names(told["next"]), len(told["changes"])) == (["bulk"], 2)
    assert before == (server.sdk.threads.get(thread), server.sdk.threads.get_history(thread))
    done = edit(server, thread, patch, as_node="check")
    assert done == told | {"checkpoint_id": server.sdk.threads.get_state(thread)["checkpoint_id"]}
    assert server.sdk.runs.wait(thread, "modelled") == {"quantity": 10, "size": "large"}
    edit(server, thread, op("remove", "/size"))
    assert values(server, thread) == {"quantity": 10}


def test_a_thread_that_has_changed_or_is_busy_is_a_conflict(server, latch):  # noqa: F811
    thread, patch = new_thread(server.sdk, "a"), op("replace", "/messages/0/content", "b")
    read = get(server, thread, "state")
    edit(server, thread, patch, version=read["version"])
    stale = send(
        server, thread, patch, version=read["version"], checkpoint_id=read["checkpoint_id"]
    )
    assert (stale.status_code, "has changed since" in stale.text) == (409, True)
    run = latch.hold(server.sdk, thread)
    assert {send(server, thread, patch, dry_run=dry).status_code for dry in (True, False)} == {409}
    latch.open()
    server.sdk.runs.join(thread, run)

    failed = ran(server, "fan_out", {"items": ITEMS})
    read = get(server, failed, "state")
    server.sdk.runs.wait(failed, "fan_out", raise_error=False)  # in which `slow` finishes
    assert get(server, failed, "state")["checkpoint_id"] == read["checkpoint_id"]
    assert send(server, failed, op("add", "/note", "n"), version=read["version"]).status_code == 409


def test_no_fan_out_runs_again_unless_its_node_is_chosen(server):
    thread = ran(server, "fan_out", {"items": ["a", "b"]}, interrupt_before=["gather"])
    at = get(server, thread, "state")["checkpoint_id"]
    assert names(edit(server, thread, op("add", "/note", "n"))["next"]) == ["gather"]
    assert server.sdk.runs.wait(thread, "fan_out")["report"] == "n: a b"
    patch = op("replace", "/items", ["c"]), op("replace", "/done", [])
    assert names(edit(server, thread, *patch, checkpoint_id=at, as_node="plan")["next"]) == [
        "work 0"
    ]
    assert server.sdk.runs.wait(thread, "fan_out")["done"] == ["C"]
    assert edit(server, thread, checkpoint_id=at, as_node="__end__")["next"] == []
    assert server.sdk.threads.get(thread)["status"] == "idle"


def test_a_failed_step_goes_on_with_a_mended_input_and_keeps_its_results(server):
    thread = ran(server, "fan_out", {"items": ITEMS})
    edit(server, thread, op("add", "/note", "n"), op("add", "/done/-", "first"))
    done = edit(server, thread, op("replace", "/__pregel_tasks/2/item", "c"))
    assert names(done["next"]) == ["work 2", "work 3"]
    assert (names(done["kept"]), done["kept"][0]["keys"]) == (
        ["work 0", "work 1", "work 4"],
        ["done"],
    )
    final = server.sdk.runs.wait(thread, "fan_out")
    assert final["done"] == ["first", "A", "B", "C", "SLOW", "E"]
    assert final["report"] == "n: a b bad <b>c</b> c e slow slow"


def test_a_failed_subgraph_starts_again_with_the_new_value(server):
    thread = ran(server, "nested", {"url": "a.example"})
    (task,) = edit(server, thread, op("replace", "/url", "x://a"))["next"]
    assert (task["name"], task["is_subgraph"]) == ("research", True)
    assert server.sdk.runs.wait(thread, "nested")["text"] == "text of x://a"


def test_a_waiting_node_asks_again_or_takes_an_answer(server):
    for asks_first in (True, False):
        thread = new_thread(server.sdk, "a", graph="approval")
        assert names(edit(server, thread, op("replace", "/messages/0/content", "b"))["next"]) == [
            "ask"
        ]
        answer = "yes"
        if asks_first:
            answer = {server.sdk.runs.wait(thread, "approval")["__interrupt__"][0]["id"]: "yes"}
        final = server.sdk.runs.wait(thread, "approval", command={"resume": answer})
        assert texts(final) == ["b", "answer yes", "done"]


def test_the_update_of_a_command_is_not_lost(server):
    thread = ran(server, "nested", {"url": "a.example"})
    server.sdk.runs.wait(thread, "nested", command={"update": {"text": "t"}}, raise_error=False)
    edit(server, thread, op("replace", "/url", "b"))
    assert values(server, thread) == {"url": "b", "text": "t"}


def test_a_long_conversation_is_given_whole(server):
    thread = conversation(server, 150)
    assert get(server, thread, "state")["document"] == values(server, thread)


def test_it_works_on_a_projects_own_checkpointer(serve, tmp_path):
    server = serve(variant(tmp_path, checkpointer={"path": "./service_parts.py:stock_saver"}))
    thread = ran(server, "echo", {"log": ["a"]})
    edit(server, thread, op("replace", "/log/0", "b"), as_node="__start__")
    assert server.sdk.runs.wait(thread, "echo")["log"] == ["b", "done", "done"]
