"""Model retries, by the requests that the provider gets."""

import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from support.agent_talk import Chat, error_of, notices, server_fixture, shown
from support.fake_model import QUOTA, Fail, FakeModel, Say
from support.servers import eventually
from support.streams import Thread, data_of

server = server_fixture()


def test_429_429_ok_is_three_requests_and_completes(server, fake_model):
    chat, script = Chat(server), fake_model.script(Fail(429), Fail(429), "Grüß Gott")
    parts = chat.say("Servus")
    assert len(script.requests) == 3
    assert (shown(parts), chat.texts()) == (["Grüß Gott"], ["Servus", "Grüß Gott"])
    events = chat.events("model.", "turn.ended")
    assert [(event["type"], event["data"].get("retry")) for event in events] == [
        *(("model.retry", 1), ("model.retry_started", 1)),
        *(("model.retry", 2), ("model.retry_started", 2)),
        ("turn.ended", None),
    ]
    assert events[-1]["data"]["outcome"] == "completed"
    first, second = events[0]["data"], events[2]["data"]
    assert 8 <= first.pop("delay_ms") <= 12 and 16 <= second["delay_ms"] <= 24
    assert first == {
        "retry": 1,
        "max_retries": 2,
        "provider": fake_model.url.split("/")[2],
        "failure": {"code": "RATE_LIMIT", "status": 429},
    }


def test_a_503_stops_at_the_bound_and_the_next_turn_works(server, fake_model):
    chat, script = Chat(server), fake_model.script(otherwise=Fail(503, "Überlastet"))
    error = error_of(chat.say("eins"))
    assert len(script.requests) == 3 and len(chat.events("model.retry_started")) == 2
    assert (error["error"], error["failure"]) == ("model_error", {"code": "SERVER", "status": 503})
    assert "3 requests" in error["message"] and "Überlastet" in error["message"]
    assert chat.status() == "error"
    script = fake_model.script("Wieder da")
    assert shown(chat.say("zwei")) == ["Wieder da"] and "Überlastet" not in script.requests[0].text


@pytest.mark.parametrize(
    ("step", "code", "status"),
    [
        (Fail(408), "TIMEOUT", 408),
        (Fail(529), "SERVER", 529),
        (Fail(then="cut"), "TRANSPORT", None),
        (Say("Halb fertig", then="cut"), "TRANSPORT", None),
        (Say("Halb fertig", then="close"), "TRANSPORT", None),
        (Say("Halb fertig", then="garble"), "TRANSPORT", None),
        (Fail(200), "TRANSPORT", None),
        (Say("Halb fertig", then={"message": "Oh", "type": "server_error"}), "SERVER", None),
        (Say("Halb fertig", then={"message": "Oh", "code": 429}), "RATE_LIMIT", 429),
    ],
)
def test_each_passing_failure_is_retried_and_its_tokens_are_dropped(
    server, fake_model, step, code, status
):
    chat, script = Chat(server), fake_model.script(step, "Ganz schön")
    parts = chat.say("Los")
    assert len(script.requests) == 2 and script.requests[0].body == script.requests[1].body
    assert shown(parts) == chat.texts()[1:] == ["Ganz schön"]
    [notice] = notices(parts, "model.retry")
    assert notice["failure"] == {"code": code, "status": status}
    half = [p.data[0]["id"] for p in parts if p.event == "messages" and "Halb" in str(p.data[0])]
    assert notice.get("discard", []) == half and len(half) == isinstance(step, Say)


@pytest.mark.parametrize(
    ("step", "code"),
    [
        *((Fail(status), "REFUSED") for status in (400, 401, 404)),
        (QUOTA, "QUOTA"),
        (Fail(402), "QUOTA"),
        (Fail(429, retry_after=3600), "RATE_LIMIT"),
    ],
)
def test_what_waiting_would_not_mend_is_not_retried(server, fake_model, step, code):
    chat, script = Chat(server), fake_model.script(otherwise=step)
    assert error_of(chat.say("Los"))["failure"] == {"code": code, "status": step.status}
    assert len(script.requests) == 1 and not chat.events("model.")


def test_the_last_attempts_tokens_are_dropped_too(server, fake_model):
    chat = Chat(server)
    fake_model.script(otherwise=Say("Halb fertig", then="cut"))
    parts = chat.say("Los", ["messages-tuple", "messages"])
    assert error_of(parts) and shown(parts) == [] and chat.texts() == ["Los"]
    partial = {p.data[0]["id"] for p in parts if p.event == "messages/partial"}
    removed = [p.data[0] for p in parts if p.event == "messages/complete"]
    assert {(m["type"], m["id"]) for m in removed} == {("remove", id) for id in partial}
    told = [id for event in chat.events("model.") for id in event["data"].get("discard", ())]
    assert sorted(told) == sorted(partial) and len(told) == 3


@pytest.mark.parametrize(
    ("how", "ending"), [({"then": "cut"}, "error"), ({"finish_reason": "error"}, "message-finish")]
)
def test_the_thread_protocol_withdraws_a_failed_reply_before_the_next(
    server, fake_model, how, ending
):
    fake_model.script(Say("Halb fertig", **how), "Ganz schön")
    story = []
    for event in Thread(server).turn("lead_agent", "Los"):
        data = event["params"]["data"]
        if event["method"] == "values":
            story.append(len(data["messages"]))
        elif data_of([event], "messages") and not data["event"].startswith("content"):
            story.append(data["event"])
    # A page drops what one `values` event has, and the next has not.
    assert story[story.index("message-start") :][:7] == [
        *("message-start", ending, 2, 1),
        *("message-start", "message-finish", 2),
    ]


def test_retry_after_is_waited_for(agent_server, fake_model):
    times = []

    def timed(step):
        return lambda _: times.append(time.monotonic()) or step

    fake_model.script(timed(Fail(503, retry_after=0.3)), timed("Gut"))
    [notice] = notices(Chat(agent_server()).say("Los"), "model.retry")
    assert notice["delay_ms"] == 300 and times[1] - times[0] >= 0.29


def test_a_cancel_in_the_wait_sends_nothing_more(server, fake_model):
    due = format_datetime(datetime.now(UTC) + timedelta(seconds=200), usegmt=True)
    chat = Chat(server)
    script = fake_model.script(Say("Halb fertig", then="cut"), Fail(429, retry_after=due))
    run = server.sdk.runs.create(chat.id, "lead_agent", input={"messages": "Los"})
    eventually(lambda: len(chat.events("model.")) == 3)
    server.sdk.runs.cancel(chat.id, run["run_id"], wait=True)
    *_, notice, ending = chat.events("model.", "turn.ended")
    assert 100_000 < notice["data"]["delay_ms"] <= 200_000
    assert ending["data"]["outcome"] == "cancelled"
    assert len(script.requests) == 2 and chat.texts() == ["Los"]


@pytest.mark.parametrize(("mode", "protocol"), [("full", "text"), ("delta", "native")])
def test_a_stall_stops_at_the_bound(serve, mode, protocol):
    with FakeModel() as model:
        env = model.environment(tool_protocol=protocol, retry_stream_timeout_s=0.5)
        chat = Chat(serve("agent", mode=mode, env=env))
        script = model.script(Fail(then="stall"), otherwise=Say("Halb fertig", then="stall"))
        parts = chat.say("Los")
        assert [n["failure"]["code"] for n in notices(parts, "model.retry")] == ["TIMEOUT"] * 2
        assert error_of(parts)["failure"] == {"code": "TIMEOUT", "status": None}
        assert "stream_chunk_timeout" not in error_of(parts)["message"]
        eventually(lambda: len(script.requests) == 3)
        assert shown(parts) == [] and chat.texts() == ["Los"]
