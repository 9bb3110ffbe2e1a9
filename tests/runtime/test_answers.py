"""The answer that a person gave last is the one that is acted on, and it is acted on once."""

import os
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import pytest
from support.databases import new_postgres_database
from support.servers import PROJECTS, Server, eventually

ASK_AND_PAY = [
    "plain",
    "two_steps",
    "nested",
    "hidden",
    "nested_steps",
    "remembering",
    "calling",
    "functional",
    "functional_task",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    with ExitStack() as stack:
        url = stack.enter_context(new_postgres_database()) if "POSTGRES_URL" in os.environ else None
        yield stack.enter_context(
            Server("answers", folder, database=url, env={"ACTS": str(folder)})
        )


def name_of(question):
    return question if isinstance(question, str) else question.get("name", "calls")


def decision(name, word):
    """Any word but `approve` and `reject` is an edit of the call's argument."""
    if word in ("approve", "reject"):
        return {"type": word}
    return {"type": "edit", "edited_action": {"name": name, "args": {"to": word}}}


def decided(pay, b):
    return {"decisions": [decision("pay", pay), decision("b", b)]}


def refusal(values):
    assert values["__error__"]["error"] == "UnknownInterruptError"
    return values["__error__"]["message"]


class Asked:
    """A thread that waits at its graph's first question."""

    def __init__(self, server, graph, **options):
        self.server, self.graph, self.options = server, graph, options
        self.failures = []
        self.id = server.sdk.threads.create()["thread_id"]
        self.run(input={"heard": [], "messages": ["Go"]})
        self.checkpoint_id = self.state()["checkpoint"]["checkpoint_id"]
        self.ids = {name_of(each["value"]): each["id"] for each in self.state()["interrupts"]}

    def run(self, **body):
        body |= {"assistant_id": self.graph, **self.options}
        return self.server.http.post(f"/threads/{self.id}/runs/wait", json=body).json()

    def answer(self, resume, update=None, **more):
        return self.run(command={"resume": resume, "update": update}, **more)

    def by_id(self, **answers):
        return {self.ids[name]: answer for name, answer in answers.items()}

    def state(self, **options):
        return self.server.sdk.threads.get_state(self.id, **options)

    def questions(self):
        return sorted(each["value"] for each in self.state()["interrupts"])

    def in_console(self):
        return self.server.http.get(f"/api/console/threads/{self.id}").json()

    def acts(self):
        file = self.server.folder / self.id
        return sorted(file.read_text().split()) if file.exists() else []

    @contextmanager
    def switch(self, name):
        (file := self.server.folder / f"{self.id}.{name}").touch()
        yield
        file.unlink()

    def stop(self, resume):
        runs, hanging = self.server.sdk.runs, self.server.folder / f"{self.id}.hanging"
        with self.switch("pay.hang"):
            run = runs.create(self.id, self.graph, command={"resume": resume})
            eventually(hanging.exists)
            runs.cancel(self.id, run["run_id"], wait=True)
        hanging.unlink()

    def fail(self, name, resume, **more):
        with self.switch(f"{name}.fail"):
            message = self.answer(resume, **more)["__error__"]["message"]
        assert message.startswith(f"{name} is away for ")
        self.failures.append(message.split()[-1])


@pytest.mark.parametrize("graph", ASK_AND_PAY)
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_new_answer_replaces_one_that_has_failed(server, graph, durability):
    thread = Asked(server, graph, durability=durability)
    thread.fail("pay", "a")
    thread.fail("pay", thread.by_id(pay="b"))
    thread.fail("pay", thread.by_id(pay="c"), checkpoint_id=thread.checkpoint_id)
    thread.fail("pay", "d", checkpoint_id=thread.checkpoint_id)
    assert thread.answer("no")["heard"] == thread.acts() == ["pay:no"]
    assert thread.failures == ["a", "b", "c", "d"]
    assert server.sdk.threads.get(thread.id)["status"] == "idle"


@pytest.mark.parametrize("graph", ASK_AND_PAY)
def test_a_new_answer_replaces_one_that_was_stopped(server, graph):
    thread = Asked(server, graph)
    thread.stop("yes")
    assert thread.answer("no")["heard"] == thread.acts() == ["pay:no"]


@pytest.mark.parametrize("graph", ["plain", "nested", "calling"])
def test_going_on_after_a_stop_keeps_the_answer(server, graph):
    thread = Asked(server, graph)
    thread.stop("yes")
    thread.stop(thread.by_id(pay="no"))
    assert thread.run()["heard"] == thread.acts() == ["pay:no"]


@pytest.mark.parametrize("graph", ASK_AND_PAY)
def test_going_on_without_an_answer_keeps_the_last(server, graph):
    thread = Asked(server, graph)
    thread.fail("pay", "yes")
    thread.fail("pay", "no")
    assert thread.run()["heard"] == thread.acts() == ["pay:no"]


def test_an_answer_counts_that_its_node_never_reached(server):
    thread = Asked(server, "nested")
    thread.fail("pay", "yes")
    thread.fail("before_pay", "no")
    assert thread.run()["heard"] == ["pay:no"]


@pytest.mark.parametrize("graph", ASK_AND_PAY)
def test_another_answer_at_the_same_checkpoint_is_another_branch(server, graph):
    thread, ends = Asked(server, graph), {}
    for word in ("yes", "no", "hm"):
        answer = thread.by_id(pay=word) if word == "hm" else word
        assert thread.answer(answer, checkpoint_id=thread.checkpoint_id)["heard"] == [f"pay:{word}"]
        ends[word] = thread.state()["checkpoint"]["checkpoint_id"]
    for word, end in ends.items():
        assert thread.state(checkpoint_id=end)["values"]["heard"] == [f"pay:{word}"]


def test_earlier_answers_in_a_node_stay(server):
    thread = Asked(server, "several")
    thread.fail("between", "a")
    thread.run()
    thread.run()  # which must not give the stored answer to the next question
    assert thread.questions() == ["second"]
    thread.answer("b")
    thread.fail("between", "c")  # and so it has stored only its first answer
    thread.fail("pay", "d")
    assert thread.answer("e")["heard"] == ["pay:a+b+e"]
    assert thread.answer("f", checkpoint_id=thread.checkpoint_id)["heard"] == ["pay:a+b+f"]


def test_going_on_gives_an_answer_to_its_own_question(server):
    thread = Asked(server, "several")
    thread.answer("a")
    thread.answer("b")
    thread.fail("between", "c")
    assert thread.run()["heard"] == ["pay:a+b+c"]


@pytest.mark.parametrize("graph", ["parallel", "nested_parallel"])
def test_only_the_failed_one_of_two_questions_is_answered_anew(server, graph):
    thread = Asked(server, graph)
    thread.fail("b", thread.by_id(a="yes", b="yes"))
    assert sorted(thread.answer(thread.by_id(a="yes", b="no"))["heard"]) == ["a:yes", "b:no"]
    assert thread.acts() == ["a:yes", "b:no"]


@pytest.mark.parametrize("graph", ["three_steps", "nested_three_steps"])
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_the_same_answer_again_repeats_nothing_that_has_succeeded(server, graph, durability):
    thread = Asked(server, graph, durability=durability)
    thread.fail("tell", "yes")
    assert thread.answer("yes")["heard"] == thread.acts() == ["pay:yes"]


@pytest.mark.parametrize("graph", ["nested", "nested_steps"])
def test_an_edit_of_the_waiting_subgraph_stays(server, graph):
    thread = Asked(server, graph)
    inner = thread.state(subgraphs=True)["tasks"][0]["state"]["checkpoint"]
    edit = {"values": {"heard": ["edit"]}, "checkpoint": inner, "as_node": "__start__"}
    server.sdk.threads.update_state(thread.id, **edit)
    thread.fail("pay", "yes")
    assert thread.answer("no")["heard"] == ["edit", "pay:no"]


def test_an_answer_that_comes_too_late_is_refused(server):
    thread = Asked(server, "parallel")
    thread.fail("b", thread.by_id(a="yes", b="yes"))
    assert "has been acted on" in thread.answer(thread.by_id(a="no"))["__error__"]["message"]
    thread = Asked(server, "three_steps")
    thread.fail("tell", "yes")
    assert "has been acted on" in thread.answer("no")["__error__"]["message"]
    assert thread.run()["heard"] == thread.acts() == ["pay:yes"]


@pytest.mark.parametrize("graph", ["plain", "two_steps"])
def test_answers_that_python_holds_equal_are_different(server, graph):
    thread = Asked(server, graph)
    thread.fail("pay", True)
    thread.fail("pay", 1)
    thread.fail("pay", 0)
    assert thread.answer(False)["heard"] == ["pay:False"]
    assert thread.failures == ["True", "1", "0"]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_node_that_has_asked_and_acted_does_not_act_again(server, durability):
    thread = Asked(server, "pay_then_tell", durability=durability)
    thread.fail("tell", "yes")
    assert thread.answer({"a" * 32: "no"})["__error__"]["error"] == "UnknownInterruptError"
    assert thread.answer(thread.by_id(pay="yes"))["heard"] == thread.acts() == ["pay:yes"]


def test_a_new_answer_does_not_repeat_a_parallel_node(server):
    thread = Asked(server, "parallel_then_tell")
    thread.answer(thread.by_id(a="yes"))
    thread.fail("tell", thread.by_id(b="yes"))
    assert "has been acted on" in thread.answer(thread.by_id(b="no"))["__error__"]["message"]
    heard = thread.answer(thread.by_id(a="yes", b="yes"))["heard"]
    assert sorted(heard) == thread.acts() == ["a:yes", "b:yes"]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_new_answer_counts_in_a_copy_of_the_thread(server, is_stopped):
    thread = Asked(server, "two_steps")
    thread.stop("yes") if is_stopped else thread.fail("pay", "yes")
    thread.id = server.sdk.threads.copy(thread.id)["thread_id"]
    assert thread.answer("no")["heard"] == thread.acts() == ["pay:no"]


def test_a_new_answer_counts_after_a_retry_from_the_checkpoint(server):
    thread = Asked(server, "two_steps")
    thread.fail("pay", "yes")
    with thread.switch("pay.fail"):
        thread.run(checkpoint_id=thread.state()["checkpoint"]["checkpoint_id"])
    assert thread.answer("no")["heard"] == thread.acts() == ["pay:no"]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_answer_that_followed_an_edit_is_replaced(server, is_stopped):
    thread = Asked(server, "plain")
    server.sdk.threads.update_state(thread.id, {"heard": ["edit"]})
    thread.stop("yes") if is_stopped else thread.fail("pay", "yes")
    assert thread.answer("no")["heard"] == ["edit", "pay:no"]


@pytest.mark.parametrize(
    ("graph", "failing", "next_question"),
    [("several", "between", "second"), ("nested_twice", "pay", "mail")],
)
def test_an_answer_that_followed_an_edit_is_given_once(server, graph, failing, next_question):
    thread = Asked(server, graph)
    server.sdk.threads.update_state(thread.id, {"heard": ["edit"]})
    thread.fail(failing, "yes")
    thread.run()
    assert thread.questions() == [next_question]


def test_an_answer_that_an_edit_keeps_from_counting_is_refused(server):
    before, after = Asked(server, "nested"), Asked(server, "two_steps")
    after.fail("pay", "yes")
    for thread in before, after:
        server.sdk.threads.update_state(thread.id, {"heard": ["edit"]})
    before.fail("pay", "yes")
    for thread in before, after:
        assert thread.answer("no")["__error__"]["error"] == "UnknownInterruptError"
        assert thread.acts() == []


def test_a_resume_that_passed_a_breakpoint_was_no_answer(server):
    thread = Asked(server, "paused")
    thread.fail("tell", "go")
    assert thread.answer("again") == {"heard": ["prepared", "prepared"]}


@pytest.mark.parametrize("graph", ["plain", "nested_twice"])
def test_a_double_click_approves_once(server, graph):
    thread = Asked(server, graph)
    command = {"resume": thread.by_id(pay="yes")}
    runs = [server.sdk.runs.create(thread.id, graph, command=command) for _ in range(2)]
    server.sdk.runs.join(thread.id, runs[1]["run_id"])
    assert thread.acts() == ["pay:yes"]
    assert thread.questions() == ([] if graph == "plain" else ["mail"])


def test_a_retry_does_not_answer_the_next_question(server):
    thread = Asked(server, "nested_twice")
    thread.fail("pay", "yes")
    thread.answer("yes")
    thread.run()
    assert (thread.acts(), thread.questions()) == (["pay:yes"], ["mail"])


@pytest.mark.parametrize("graph", ["plain", "two_steps"])
def test_a_strict_answer_replaces_one_that_has_failed(server, graph):
    thread = Asked(server, graph, strict_resume=True)
    for word in ("yes", "yes", "hm"):
        thread.fail("pay", thread.by_id(pay=word))
    assert refusal(thread.answer({"a" * 32: "no"}))
    assert thread.answer(thread.by_id(pay="no"))["heard"] == ["pay:no"]
    assert refusal(thread.answer(thread.by_id(pay="no")))
    assert (thread.failures, thread.acts()) == (["yes", "yes", "hm"], ["pay:no"])


@pytest.mark.parametrize("graph", ["plain", "two_steps", "nested"])
def test_an_update_goes_with_its_answer(server, graph):
    thread = Asked(server, graph)
    thread.fail("pay", "yes", update={"heard": ["first"], "answer": "first"})
    thread.fail("pay", "hm", update={"heard": ["second"], "answer": "second"})
    thread.fail("pay", "hm", update={"heard": ["second"], "answer": "second"})
    assert thread.state()["values"]["heard"] == ["second"]
    assert thread.answer("no")["heard"] == ["pay:no"]


def test_an_update_stays_unless_it_came_with_the_replaced_answer(server):
    thread = Asked(server, "several")
    thread.answer("a", {"heard": ["with a"]})
    thread.answer("b")
    thread.fail("pay", "c", update={"heard": ["with c"]})
    with thread.switch("pay.fail"):
        thread.run(command={"update": {"heard": ["alone"]}})
    assert "refuses" in thread.answer("d", {"heard": 1})["__error__"]["message"]
    assert thread.state()["values"]["heard"] == ["with a", "with c", "alone"]
    assert thread.answer("e")["heard"] == ["with a", "alone", "pay:a+b+e"]


@pytest.mark.parametrize("graph", ["nested_twice", "deep_twice"])
def test_a_branch_that_has_not_left_its_step_is_the_latest_state(server, graph):
    thread = Asked(server, graph)
    thread.answer("yes")
    thread.answer("yes", {"answer": "with yes"})
    thread.fail("mail", "no", checkpoint_id=thread.checkpoint_id)
    assert thread.questions() == ["mail"]
    assert server.sdk.threads.get(thread.id)["status"] == "error"
    assert thread.answer("hm") == {"heard": ["pay:yes", "mail:hm"]}
    assert thread.acts() == ["mail:hm", "mail:yes", "pay:yes"]


def test_a_branch_that_asks_again_gets_the_next_answer(server):
    thread = Asked(server, "insisting")
    thread.answer("yes")
    edit = {"values": {"answer": "edit"}, "as_node": "__start__"}
    server.sdk.threads.update_state(thread.id, **edit, checkpoint_id=thread.checkpoint_id)
    thread.answer("yes", checkpoint_id=thread.checkpoint_id)
    first = thread.state()["checkpoint"]["checkpoint_id"]
    thread.answer("no", checkpoint_id=thread.checkpoint_id)
    assert thread.questions() == ["why"]
    assert thread.answer("dear")["heard"] == ["pay:no+dear"]
    assert thread.state(checkpoint_id=first)["values"]["heard"] == ["pay:yes"]


def test_a_branch_repeats_no_parallel_node_and_replays_no_answer(server):
    thread = Asked(server, "parallel")
    thread.answer(thread.by_id(a="yes", b="yes"))
    for unclear in ("no", {"a" * 32: "no"}):
        assert refusal(thread.answer(unclear, checkpoint_id=thread.checkpoint_id))
    heard = thread.answer(thread.by_id(b="no"), checkpoint_id=thread.checkpoint_id)["heard"]
    assert (sorted(heard), thread.acts()) == (["a:yes", "b:no"], ["a:yes", "b:no", "b:yes"])


def test_an_answer_to_an_unknown_question_does_not_retry_a_failed_one(server):
    thread = Asked(server, "plain")
    thread.fail("pay", "yes")
    assert refusal(thread.answer({"a" * 32: "no"}))
    assert thread.acts() == []


def test_an_answer_is_too_late_also_where_the_steps_between_are_not_stored(server):
    thread = Asked(server, "three_steps", durability="exit")
    thread.fail("tell", "yes")
    assert "has been acted on" in refusal(thread.answer("no"))


@pytest.mark.parametrize(
    ("graph", "durability"),
    [
        ("batched", "exit"),
        ("checked", "async"),
        ("nested_batched", "async"),
        ("nested_batched", "exit"),
    ],
)
def test_a_call_that_has_finished_is_neither_repeated_nor_taken_back(server, graph, durability):
    thread = Asked(server, graph, durability=durability)
    thread.fail("b", decided("ada", "approve"))
    thread.fail("b", thread.by_id(calls=decided("ada", "bob")))
    for changed in ("reject", "eve"):
        assert "pay has already run" in refusal(thread.answer(decided(changed, "reject")))
    messages = thread.answer(thread.by_id(calls=decided("approve", "reject")))["messages"]
    results = {each["name"]: each["status"] for each in messages[2:-1]}
    assert (len(messages), results) == (6, {"pay": "success", "free": "success", "b": "error"})
    assert (thread.failures, thread.acts()) == (["b", "bob"], ["free:free", "pay:ada"])


def over_thread_protocol(thread, answer):
    params = {"interrupt_id": thread.ids["calls"], "response": answer}
    body = {"id": 1, "method": "input.respond", "params": params}
    reply = thread.server.http.post(f"/threads/{thread.id}/commands", json=body).json()
    if reply["type"] == "success":
        thread.server.sdk.runs.join(thread.id, reply["result"]["run_id"])
    return reply["type"] == "success"


def over_ag_ui(thread, answer):
    resume = [{"interruptId": thread.ids["calls"], "status": "resolved", "payload": answer}]
    body = {"threadId": thread.id, "runId": str(uuid4()), "messages": [], "resume": resume}
    return "RUN_FINISHED" in thread.server.http.post(f"/ag-ui/{thread.graph}", json=body).text


def over_mcp(thread, answer):
    params = {"name": thread.graph, "arguments": {"thread_id": thread.id, "resume": answer}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    reply = thread.server.http.post("/mcp", json=body, headers={"Accept": "application/json"})
    return not reply.json()["result"]["isError"]


@pytest.mark.parametrize("send", [over_thread_protocol, over_ag_ui, over_mcp])
@pytest.mark.parametrize("graph", ["batched", "nested_batched"])
def test_each_protocol_can_reject_a_call_that_has_failed(server, graph, send):
    thread = Asked(server, graph)
    with thread.switch("b.fail"):
        send(thread, decided("approve", "approve"))
    assert send(thread, decided("approve", "reject"))
    assert thread.state()["values"]["messages"][-1]["content"] == "Finished"
    assert not send(thread, decided("approve", "approve"))
    assert thread.acts() == ["free:free", "pay:pay"]


@pytest.mark.parametrize("graph", ["checked", "nested_batched"])
def test_decisions_are_replaced_before_the_calls_and_not_after_them(server, graph):
    thread = Asked(server, graph)
    thread.fail("check", decided("approve", "approve"))
    thread.fail("tell", decided("approve", "reject"))
    assert thread.in_console()["interrupts"] == []
    assert refusal(thread.answer(decided("reject", "reject")))
    assert refusal(thread.answer(decided("approve", "approve")))
    assert thread.run()["messages"][-1]["content"] == "Finished"
    assert thread.acts() == ["free:free", "pay:pay"]


def test_a_subagents_call_that_was_approved_by_itself_runs_once(server):
    thread = Asked(server, "nested_per_call")
    approve, reject = decision("pay", "approve"), decision("b", "reject")
    thread.fail("b", thread.by_id(pay=approve, b=approve))
    assert [each["id"] for each in thread.in_console()["interrupts"]] == [thread.ids["b"]]
    edited = thread.by_id(pay=decision("pay", "eve"), b=reject)
    assert "has been acted on" in refusal(thread.answer(edited))
    assert thread.answer(thread.by_id(b=reject))["messages"][-1]["content"] == "Finished"
    assert thread.acts() == ["free:free", "pay:pay"]


def test_with_a_projects_own_checkpointer(serve, tmp_path):
    server = serve(PROJECTS / "answers/own_saver.json", env={"ACTS": str(tmp_path)})
    thread = Asked(server, "several")
    thread.fail("between", "a")
    thread.run()
    thread.answer("b")
    thread.fail("pay", "c")
    assert thread.answer("d")["heard"] == ["pay:a+b+d"]
    assert thread.answer("e", checkpoint_id=thread.checkpoint_id)["heard"] == ["pay:a+b+e"]

    thread = Asked(server, "nested")
    thread.fail("pay", "yes")
    assert "cannot take that back" in thread.answer("no")["__error__"]["message"]
    assert thread.answer("yes")["heard"] == thread.acts() == ["pay:yes"]

    thread = Asked(server, "batched")
    thread.fail("b", decided("approve", "approve"))
    thread.fail("b", decided("approve", "bob"))
    assert len(thread.answer(decided("approve", "reject"))["messages"]) == 6
    assert thread.acts() == ["free:free", "pay:pay"]
