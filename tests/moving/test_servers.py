"""Moving in from a server that is in use, is overloaded or has odd graphs. It is one of ours."""

import itertools
import re
import uuid

import pytest
from support.command_helpers import contents
from support.moving import left_behind, run_import, texts, variant
from support.peers import PROJECT, prompt, signed_in
from support.proxies import Proxy, forwarding
from support.servers import Server

SHAPES = PROJECT / "shapes.json"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with (
        Server(SHAPES, tmp_path_factory.mktemp("source")) as source,
        Server(SHAPES, tmp_path_factory.mktemp("target"), mode="delta") as target,
    ):
        yield source, target


class Move:
    """A new user on both servers. An import reads the source with that user's token."""

    def __init__(self, source, target, forward):
        self.name, self.source, self.target = uuid.uuid4().hex, source, target
        self.there, self.here = (signed_in(each.url, self.name) for each in (source, target))
        self.forward = forward

    def thread(self, graph, *turns, **options):
        thread_id = self.there.threads.create(**options)["thread_id"]
        for turn in turns:
            given = {"input": prompt(turn)} if isinstance(turn, str) else turn
            self.there.runs.wait(thread_id, graph, **given)
        return thread_id

    def run(self, *arguments, through=None, project=SHAPES, **options):
        header = "--header", f"authorization: Bearer pass-for-{self.name}"
        with Proxy(through or self.forward) as proxy:
            options |= {"database": self.target.database, "project": project}
            return run_import(self.target.folder, proxy.url, *header, *arguments, **options)

    def assert_same(self, thread_id):
        ours, theirs = (
            [
                [state[name] for name in ("checkpoint", "parent_checkpoint", "values", "next")]
                + [[(task["id"], task["result"], task["interrupts"]) for task in state["tasks"]]]
                for state in sdk.threads.get_history(thread_id, limit=1000)
            ]
            for sdk in (self.here, self.there)
        )
        assert ours == theirs


@pytest.fixture
def move(servers):
    with forwarding(servers[0].url) as forward:
        made = Move(*servers, forward)
        with made.here, made.there:
            yield made


def jobs(*names, **options):
    return {"input": {"jobs": [*names]}, **options}


def test_odd_graphs_go_on_here_as_they_do_there(move):
    resume = {"command": {"resume": "yes"}}
    paying = move.thread("agent", "1", "2 200 3", thread_id="not:a-uuid?é")
    edited = move.thread("agent", "200")
    move.there.threads.update_state(edited, {"messages": []}, as_node="model")
    both = move.thread("parallel", {"input": {"jobs": ["a?", "b?"]}})
    first, _ = move.there.threads.get_state(both)["interrupts"]
    move.there.runs.wait(both, "parallel", command={"resume": {first["id"]: "no"}})
    thrice = move.thread("chat", "a? b? c?", resume)
    (second,) = move.there.threads.get_state(thrice)["interrupts"]
    move.there.runs.wait(thrice, "chat", command={"resume": {second["id"]: "no"}})
    twice = move.thread("calling", jobs("twice"), {"command": {"resume": "first"}})
    inner = move.thread("remembering", "one")
    (task,) = move.there.threads.get_state(inner)["tasks"]
    move.there.threads.update_state(inner, prompt("edited"), checkpoint=task["checkpoint"])
    cases = [
        (inner, "remembering", resume),
        (paying, "agent", resume),
        (edited, "agent", resume),
        (move.thread("agent", {"input": prompt("200"), "durability": "exit"}), "agent", resume),
        (both, "parallel", resume),
        (thrice, "chat", resume),
        (move.thread("remembering", "one", resume, "two"), "remembering", resume),
        (twice, "calling", resume),
        (move.thread("rich", {"input": {"spots": []}}), "rich", {"input": {"spots": []}}),
    ]

    finished = move.thread("chat", "one")

    assert "0 failed. The Notes say what the source cannot show." in move.run()

    (task,) = move.here.threads.get_state(twice)["tasks"]
    second_call = {"checkpoint_ns": f"call:{task['id']}|1"}
    assert move.here.threads.get_history(twice, checkpoint=second_call)[0]["next"] == ["ask"]
    move.here.threads.update_state(finished, prompt("as the node that ran last"))
    assert move.here.threads.get_state(finished)["next"] == []

    for thread_id, graph, given in cases:
        if graph != "rich":  # whose set has no order
            move.assert_same(thread_id)
        ours, theirs = (sdk.runs.wait(thread_id, graph, **given) for sdk in (move.here, move.there))
        if graph == "rich":
            assert ours["kinds"] == theirs["kinds"] == ["Spot", "Colour", "set", "Document", "dict"]
        elif graph in ("parallel", "calling"):
            assert ours == theirs
        else:
            assert texts(ours) == texts(theirs) and "__interrupt__" not in ours


def test_what_the_api_does_not_show_is_reported(move, tmp_path):
    hidden = move.thread("hidden", "one")
    gaps = move.thread("parallel", {"input": {"jobs": ["a?"]}, "durability": "exit"})
    counting = move.thread("function", {"input": {"add": 1}}, {"input": {"add": 2}})

    report = move.run(status=1)

    left = report[report.index("Left behind:") :]
    assert re.search(f"how far reply had got.*\n +{hidden}", left)
    assert re.search(f"its history has gaps.*\n +{gaps}", left)
    assert texts(move.here.runs.wait(hidden, "hidden", command={"resume": "yes"})) == [
        *("one", "One moment", "confirmed: yes")
    ]
    assert move.here.runs.wait(counting, "function", input={"add": 4}) == {"sum": 7}

    unknown = move.thread("agent", "1")
    report = move.run(unknown, "missing", project=variant(tmp_path), status=1)
    assert "cannot be rebuilt without a graph. Graph agent is not in this project" in report
    assert "failed missing: Thread missing not found" in report
    assert move.here.threads.search(ids=[unknown]) == []


def test_hidden_subgraphs_are_counted_also_by_an_import_that_reads_no_thread(move):
    both = move.thread("calling", jobs("plain", "keeping"))
    other, at_exit = (move.thread("calling", jobs("other", durability=d)) for d in ("sync", "exit"))
    move.thread("calling", jobs("none"))

    left = left_behind(move.run(status=1))

    hidden = "the API does not show the states of a subgraph inside"
    misread = [
        f"4 checkpoints: {hidden} call",
        "2 pending steps: the API does not show how far call had got before its interrupt, so it "
        "starts over when that is answered",
    ]
    assert left == {
        both: [
            f"3 checkpoints: {hidden} call_unseen",
            f"3 checkpoints: {hidden} call_unseen, which forgets its earlier calls",
        ],
        other: misread,
        at_exit: misread,
    }
    for thread_id in (other, at_exit):
        values = move.here.runs.wait(thread_id, "calling", command={"resume": "yes"})
        assert values["log"] == ["hello", "yes"]

    def unread(request):
        return (400, {}) if both in request.path else move.forward(request)

    assert left_behind(move.run(through=unread, status=1))[both] == left[both]


def test_a_source_that_does_not_list_hidden_subgraphs_is_not_taken_to_have_none(move):
    thread_id = move.thread("chat", "one")

    def older(request):
        is_refused = "checkpoint" in (request.body or {})
        return (400, {"detail": "Subgraph not found"}) if is_refused else move.forward(request)

    ((line,),) = left_behind(move.run(through=older, status=1)).values()
    assert re.fullmatch("1 subgraph list: .* add --without hidden-subgraphs", line)
    report = move.run(thread_id, "--without", "hidden-subgraphs", through=older)
    assert "0 failed. Not asked for: hidden-subgraphs" in report


def test_a_goto_or_a_task_that_is_due_in_the_source_is_reported(move):
    beside, deferred = (move.thread(graph, jobs("goto")) for graph in ("steering", "deferring"))
    given = move.thread("asking", jobs("a", "b"), {"command": {"resume": "a", "goto": "aside"}})
    drawn = move.thread("drawing", jobs())
    move.thread("deferring", jobs("goto"), {"command": {"resume": "yes"}})
    abandoned = move.thread("drawing_within", jobs())
    move.there.threads.update_state(abandoned, {"log": []}, as_node="within")
    within = move.thread("drawing_within", jobs())

    left = left_behind(move.run(status=1))

    due = "2 pending steps: the API does not show whether steer has returned a `goto` that is due"
    assert left.keys() == {beside, deferred, given, drawn, within}
    assert left[beside] == left[deferred] == [due]
    assert "the `goto` in a run's `command`" in left[given][0]
    assert "the `@task`s that draw has called" in left[drawn][0]
    for thread_id, graph in {beside: "steering", deferred: "deferring", given: "asking"}.items():
        assert "aside" in move.there.runs.wait(thread_id, graph, command={"resume": "yes"})["log"]


def test_an_overloaded_source_is_asked_again_and_for_less(move):
    long = move.thread("chat", *"abc")
    for number in range(12):
        move.there.store.put_item(["many"], str(number), {"number": number})
    troubles = [(429, {}, {"Retry-After": "0"}), (503, "Away", {"Retry-After": "0"})]
    troubles = itertools.chain([None, (500, "Once")], itertools.cycle(troubles))
    tried = set()

    def overloaded(request):
        if request.key not in tried:
            tried.add(request.key)
            return next(troubles)
        is_large = (request.body or {}).get("limit", 0) > 6
        return (504, "Too slow") if is_large else move.forward(request)

    report = move.run(through=overloaded)

    assert "12 store items imported" in report
    assert "only what these credentials may see" in report.partition("Notes:")[2]
    move.assert_same(long)
    assert len(move.here.runs.list(long)) == 3


def test_deletions_between_two_pages_hide_no_other_thread(move):
    ids = [move.thread("chat") for _ in range(10)]

    def deleting(request):
        if (request.body or {}).get("limit", 0) > 6:
            return 413, {}
        if request.path == "/threads/search" and request.body["offset"] and len(ids) == 10:
            for _ in range(3):
                move.there.threads.delete(ids.pop(0))
        return move.forward(request)

    move.run(through=deleting)
    assert {thread["thread_id"] for thread in move.here.threads.search(limit=20)} >= {*ids}


def test_a_thread_in_use_comes_with_a_later_import(move):
    once, always, waiting = (move.thread("chat", "one") for _ in range(3))
    delayed = move.there.runs.create(waiting, "chat", input=prompt("two"), after_seconds=3600)
    changes = {once: 1, always: 9}

    def in_use(request):
        thread_id = request.path.split("/")[2]
        if request.path.endswith("/state") and changes.get(thread_id):
            changes[thread_id] -= 1
            move.there.runs.wait(thread_id, "chat", input=prompt("more"))
        return move.forward(request)

    report = move.run(through=in_use, status=1)
    assert f"skipped {always}: it is running" in report
    assert f"failed run of {waiting}: its status is pending" in report
    assert "1 skipped, 2 failed." in report
    assert move.here.threads.get(waiting)["status"] == "idle"
    move.assert_same(once)

    move.there.runs.cancel(waiting, delayed["run_id"], wait=True)
    assert "2 threads imported, 1 unchanged" in move.run()
    assert [run["status"] for run in move.here.runs.list(waiting)] == ["interrupted", "success"]
    move.assert_same(always)


def test_a_later_import_keeps_what_was_done_here(move):
    pruned, titled, diverged = (move.thread("chat", "one", "ready?") for _ in range(3))
    assistant = move.there.assistants.create("chat")["assistant_id"]
    move.there.store.put_item(["notes"], "key", {"side": "there"})
    cron = move.there.crons.create("chat", schedule="@yearly", input=prompt("tick"))["cron_id"]
    move.run()

    move.here.threads.update(titled, metadata={"title": "Mine"})
    move.here.runs.wait(diverged, "chat", command={"resume": "here"})
    move.here.store.put_item(["notes"], "key", {"side": "here"})
    move.here.crons.update(cron, enabled=True)
    for thread_id in (pruned, titled, diverged):
        move.there.runs.wait(thread_id, "chat", command={"resume": "there"})
    move.there.threads.prune([pruned], strategy="keep_latest")
    for sdk in (move.here, move.there):
        sdk.assistants.update(assistant, name="Renamed")
    report = move.run(status=1)

    assert f"failed {diverged}: Thread {diverged} exists here with a different history" in report
    assert f"Assistant {assistant} has other versions here" in report
    assert "a newer one is here" in report and "crons enable" not in report
    assert texts(move.here.threads.get(diverged)["values"])[-1].endswith("here")
    assert move.here.store.get_item(["notes"], "key")["value"] == {"side": "here"}
    assert move.here.threads.get(titled)["metadata"]["title"] == "Mine"
    move.assert_same(titled)
    assert len(move.here.runs.list(titled)) == 3
    assert move.here.threads.get(pruned)["values"] == move.there.threads.get(pruned)["values"]


def test_credentials_come_from_a_file_or_the_environment_and_are_never_printed(tmp_path):
    (file := tmp_path / "headers").write_bytes(b"\xef\xbb\xbfX-Team : Bearer ZZ1 \r\n\r\n")
    env = {"DEERFLOW_SOURCE_API_KEY": " ZZ2\n"}
    with Proxy(lambda request: (401, {"detail": f"Unknown: {request.headers}"})) as proxy:
        url = proxy.url.replace("//", "//me:ZZ3@")
        printed = run_import(tmp_path, url, "--header", f"@{file}", env=env, status=1)
        (request,) = proxy.requests
        printed += run_import(tmp_path, url, "--header", "X-Team ZZ4", status=2)
    assert (request.headers["x-team"], request.headers["x-api-key"]) == ("Bearer ZZ1", "ZZ2")
    assert f"{proxy.url} answered 401" in printed and "DEERFLOW_SOURCE_API_KEY" in printed
    assert "ZZ" not in printed and request.headers["authorization"][6:] not in printed
    assert [*tmp_path.iterdir()] == [file]


def test_a_list_that_the_source_refuses_counts_as_left_behind(move):
    thread_id = move.thread("chat", "one")
    secret = {"config": {"configurable": {"x-api-key": "ZZ", "max_tokens": 5}}}
    move.there.runs.wait(thread_id, "chat", input=prompt("two"), **secret)

    def without_crons(request):
        return (403, {"detail": "No crons"}) if "crons" in request.path else move.forward(request)

    report = move.run(through=without_crons, status=1)
    assert "failed listing crons: the source answered 403: No crons" in report
    assert "0 failed. Not asked for: crons" in move.run("--without", "crons", through=without_crons)
    settings = move.here.runs.list(thread_id)[0]["kwargs"]["config"]["configurable"]
    assert settings == {"max_tokens": 5} and "ZZ'" not in str(contents(move.target.database))
