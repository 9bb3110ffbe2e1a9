"""The example project, as a new user meets it."""

import signal

import pytest
from support.servers import ROOT


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_conversation_streams_and_outlives_a_kill(serve, mode):
    server = serve(ROOT / "backend", mode=mode)
    thread = server.sdk.threads.create()["thread_id"]

    def say(text):
        parts = server.sdk.runs.stream(
            thread, "chat", input={"messages": [("user", text)]}, stream_mode="messages-tuple"
        )
        return [part.data[0]["content"] for part in parts if part.event == "messages"]

    assert say("Grüße")[:3] == ["I ", "am ", "a "]
    server.restart(signal.SIGKILL)
    assert "".join(say("again")).endswith('turn 2, and you said "again". You began with "Grüße".')
    assert server.sdk.threads.get(thread)["values"]["title"] == "Grüße"


def test_the_approval_graph_waits_for_an_answer(serve):
    sdk = serve(ROOT / "backend").sdk
    thread = sdk.threads.create()["thread_id"]
    paused = sdk.runs.wait(thread, "approval", input={"messages": "Hello"})
    assert paused["__interrupt__"][0]["value"]["draft"] == "Draft: Hello"
    done = sdk.runs.wait(thread, "approval", command={"resume": True})
    assert done["messages"][-1]["content"] == "Sent."
