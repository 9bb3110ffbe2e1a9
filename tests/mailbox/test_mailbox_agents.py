"""Agents that use the mailbox through their tools, on a scripted model."""

import json
import signal

import pytest
from support.fake_model import FakeModel, Say
from support.mailing import mail_server, ok, paired
from support.servers import eventually


@pytest.fixture(scope="module")
def model():
    with FakeModel() as model:
        yield model


@pytest.fixture(scope="module", params=["full", "delta"])
def server(request, model, tmp_path_factory):
    env = model.environment() | {"DEERFLOW_MAILBOX_MAX_HOPS": "4"}
    folder, project = tmp_path_factory.mktemp("agents"), "mailbox/agents.json"
    with mail_server(folder, env, project=project, mode=request.param) as server:
        yield server


def call(name, **arguments):
    return Say(calls=[(f"mailbox_{name}", arguments)])


def result_in(request):
    return json.loads(request.messages[-1]["content"])


def results(box):
    return [message["content"] for message in box.messages() if message["type"] == "tool"]


def test_two_lead_agents_hold_a_question_and_its_answer(server, model):
    a, b = paired(server, "lead_agent", "lead_agent", labels=["planner", "Bücherwurm"])
    question, answer = 'Wer schrieb "Faust"?\n<kurz>', "Goethe — 1808"

    def ask(request):
        (route,) = result_in(request)["routes"]
        assert route["target_label"] == "Bücherwurm"
        return call("ask", route_id=route["route_id"], body=question)

    answerer = model.script(call("reply", body=answer), "I have answered.")
    steps = call("routes"), ask, "I have asked.", call("inbox"), "Goethe."
    asker = model.script(*steps, when="Find the author")
    a.run("Find the author")
    eventually(lambda: a.messages()[-1]["content"] == "Goethe.")
    assert (a.settled(), b.settled()) == ([answer], [question])
    (asked,), (answered,) = b.inbox(), a.inbox()
    assert (asked["expects_reply"], answered["expects_reply"]) == (True, False)
    assert (answered["reply_to_message_id"], answered["hops"]) == (asked["message_id"], 2)
    assert (len(asker.requests), len(answerer.requests)) == (5, 2)
    assert question in answerer.requests[0].messages[-1]["content"]
    assert [m["body"] for m in result_in(asker.requests[-1])["messages"]] == [answer]
    assert [run["status"] for box in (a, b) for run in box.wakes()] == ["success"] * 2

    # The transcript tells mail, and to titles and retry it is no prompt.
    rows = ok(b.as_user("GET", f"/api/threads/{b.id}/transcript"))["messages"]
    assert (rows[0]["text"], rows[0]["note"], rows[0]["sender"]) == (question, True, a.id)
    assert rows[0]["mail"]["label"] == "planner"
    assert b.as_user("POST", f"/api/threads/{b.id}/retry", {}).status_code == 409
    assert not ok(b.as_user("POST", f"/api/threads/{b.id}/rename", {"title": ""}))["title"]
    model.script("Again.", when="Find the author")
    assert ok(a.as_user("POST", f"/api/threads/{a.id}/retry", {}))["text"] == "Find the author"
    a.settled()


def test_agents_that_never_stop_answering_are_stopped(server, model):
    a, b = paired(server, "lead_agent", "blocking")

    def chatter(request):
        if request.messages[-1]["role"] == "tool":
            return "Done."
        is_a = "Start chatting" in request.text
        return call("send", route_id=(a if is_a else b).route, body="And you?")

    model.script(otherwise=chatter)
    a.run("Start chatting")
    (event,) = eventually(lambda: a.events("mailbox.hop_limit"))
    assert (event["hops"], event["source_thread_id"]) == (5, a.id)
    assert len(a.settled()) == len(b.settled()) == 2
    assert "mailbox.max_hops" in results(a)[-1]
    a.run("Go on")
    eventually(lambda: len(a.events("mailbox.hop_limit")) == 2)
    assert len(a.settled()) == len(b.settled()) == 4


def test_a_refusal_is_the_tools_result_and_waiting_mail_is_not_shown(server, model):
    a, b = paired(server, "lead_agent")

    def meanwhile(_):
        b.send("not yet")
        return call("inbox")

    model.script(
        call("send", route_id=b.route, body="on your route"),
        call("send", route_id="a\0b", body="odd"),
        call("ask", route_id=a.route, body=" "),
        call("reply", body="to nothing"),
        meanwhile,
        otherwise="Done.",
    )
    a.run("Try things")
    assert a.settled() == ["not yet"]
    causes = ["not found", "is no id", "blank", "no message to answer", '[],"waiting":1']
    assert [cause in text for cause, text in zip(causes, results(a), strict=True)] == [True] * 5
    assert b.inbox() == []


def test_a_run_that_is_resumed_after_a_crash_does_not_send_twice(server, model):
    a, b = paired(server, "hesitant")
    script = model.script(call("send", route_id=a.route, body="once"), "Sent.")
    with a.switch("sent"):
        a.start("Send it")
        eventually(b.inbox)
        assert a.messages()[-1]["tool_calls"]  # the call was on disk first
        server.stop(signal.SIGKILL)
    server.start()
    assert (a.settled(), b.settled()) == ([], ["once"])
    assert [json.loads(text)["duplicate"] for text in results(a)] == [True]
    assert len(script.requests) == 2
