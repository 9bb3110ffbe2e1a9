"""The example project's own tests. docs/testing.md explains the fixtures."""

import asyncio

import pytest

from deerflow_testing import assert_same_threads

# These settings are not beside langgraph.json, where they would be found anyway.
pytestmark = pytest.mark.deerflow(config="config.yaml")


def say(client, thread_id, text):
    """Return the pieces of the reply, as they were streamed."""
    parts = client.runs.stream(
        thread_id, "chat", input={"messages": [("user", text)]}, stream_mode="messages-tuple"
    )
    return [part.data[0]["content"] for part in parts if part.event == "messages"]


@pytest.mark.deerflow(mode="both")
def test_a_reply_is_streamed_word_by_word(deerflow_client):
    thread_id = deerflow_client.threads.create()["thread_id"]
    assert say(deerflow_client, thread_id, "Hello")[:3] == ["I ", "am ", "a "]


def test_a_conversation_outlives_a_kill(deerflow_server, deerflow_client):
    thread_id = deerflow_client.threads.create()["thread_id"]
    say(deerflow_client, thread_id, "Grüße")
    deerflow_server.restart(kill=True)
    reply = "".join(say(deerflow_client, thread_id, "again"))
    assert reply.endswith('turn 2, and you said "again". You began with "Grüße".')
    assert deerflow_client.threads.get(thread_id)["values"]["title"] == "Grüße"


@pytest.mark.parametrize(
    ("answer", "outcome"), [(True, "Sent."), (" Yes", "Sent."), ("no", "Discarded.")]
)
def test_a_draft_waits_for_approval(deerflow_async_client, answer, outcome):
    async def review(client):
        thread_id = (await client.threads.create())["thread_id"]
        paused = await client.runs.wait(thread_id, "approval", input={"messages": "Hello"})
        assert paused["__interrupt__"][0]["value"]["draft"] == "Draft: Hello"
        return await client.runs.wait(thread_id, "approval", command={"resume": answer})

    assert asyncio.run(review(deerflow_async_client))["messages"][-1]["content"] == outcome


def test_a_chat_is_the_same_in_both_modes(deerflow_serve):
    def converse(server):
        thread_id = server.client.threads.create()["thread_id"]
        for text in ("Hello", "Do you remember me?"):
            say(server.client, thread_id, text)
        return server.snapshot(thread_id)

    full, delta = deerflow_serve(mode="full"), deerflow_serve(mode="delta")
    assert_same_threads(converse(full), converse(delta))
