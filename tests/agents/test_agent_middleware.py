"""The middleware in someone else's `create_agent`, with no server."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import after_model
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from support.fake_model import OVERFLOW, Fail, Say

from deerflow.agents.middleware import (
    CompactionMiddleware,
    RetryMiddleware,
    ToolCallRepairMiddleware,
)
from deerflow.agents.text_tools import TextToolsModel
from deerflow.checkpoint import SqlSaver
from deerflow.config.model import RetryConfig
from deerflow.errors import ConfigError, TurnError
from deerflow.turns.text_protocol import format_call

THREAD = {"configurable": {"thread_id": "t"}}
TALK = [(role, f"{role} {n} ö") for n in range(8) for role in ("user", "ai")]


def agent_on(api, *more, text=False, max_retries=0, policy=None, **options):
    # The client is cached, and would keep connections open beyond the event loop of their test.
    closing = {"default_headers": {"Connection": "close"}, "max_retries": max_retries}
    model = ChatOpenAI(model="m", base_url=api.url, api_key="k", **closing)
    retry = RetryMiddleware(policy or RetryConfig(initial_delay_ms=1))
    middleware = [CompactionMiddleware(4000, retry=retry), ToolCallRepairMiddleware(), retry, *more]
    model = TextToolsModel(model=model) if text else model
    return create_agent(model, middleware=middleware, **options)


@pytest.fixture(params=["sync", "async"])
def stream(request):
    """Return the function that runs an agent to its end, and lists what it streamed."""

    async def collect(parts):
        return [part async for part in parts]

    def run(agent, messages, mode="custom", **options):
        arguments = {"input": {"messages": messages}, "config": THREAD, "stream_mode": mode}
        if request.param == "sync":
            return list(agent.stream(**arguments, **options))
        return asyncio.run(collect(agent.astream(**arguments, **options)))

    return run


def texts(agent, config=THREAD):
    return [message.text for message in agent.get_state(config).values["messages"]]


def test_retries_and_compactions_are_stored_with_the_reply(fake_model, stream, tmp_path):
    seen = []
    watcher = after_model(lambda state, runtime: seen.append(state["messages"][-1].text))
    replies = fake_model.script(Fail(429), OVERFLOW, OVERFLOW, "Schön.")
    summaries = fake_model.script(Fail(500), "Erste", "Zweite", when="You summarize")
    with SqlSaver.from_conn_string(f"sqlite:///{tmp_path / 'db'}") as saver:
        agent = agent_on(fake_model, watcher, checkpointer=saver)
        *retries, compaction = stream(agent, [*TALK, ("user", "Los")])
        assert [event["type"] for event in retries] == ["model.retry", "model.retry_started"] * 2
        assert (len(replies.requests), len(summaries.requests), seen) == (4, 3, ["Schön."])
        assert "Erste" in summaries.requests[2].text
        marker, *rest = texts(agent)
        assert marker.endswith("Zweite") and rest == ["Los", "Schön."]
        assert compaction["removed_message_count"] == len(TALK)
        saver.prune(["t"])
        _, snapshot = agent.get_state_history(THREAD)
        assert (
            snapshot.config["configurable"]["checkpoint_id"] == compaction["snapshot_checkpoint_id"]
        )
        assert texts(agent, snapshot.config) == [*(text for _, text in TALK), "Los"]


@pytest.mark.parametrize(("saver", "durability"), [(None, None), (InMemorySaver, "exit")])
def test_no_snapshot_is_named_where_none_is_stored(fake_model, stream, saver, durability):
    fake_model.script(OVERFLOW, otherwise="Kurz.")
    agent = agent_on(fake_model, checkpointer=saver and saver())
    [event] = stream(agent, [*TALK, ("user", "Los")], durability=durability)
    assert (event["type"], event["snapshot_checkpoint_id"]) == ("compaction", None)


def test_the_text_protocol_calls_tools_and_withdraws_a_cut_reply(fake_model, stream):
    def double(word: str) -> str:
        """Say a word twice."""
        return word * 2

    call = format_call("double", {"word": "ß"})
    script = fake_model.script(Say("Halb", then="cut"), f"Moment. {call}", "Fertig.")
    parts = stream(agent_on(fake_model, text=True, tools=[double]), "Los", "messages")
    said = [
        message.text or message.type
        for message, _ in parts
        if message.type != "AIMessageChunk" or message.text
    ]
    assert said == ["Halb", "remove", "Moment.", "ßß", "Fertig."] and len(script.requests) == 3


def test_waits_double_up_to_their_limit_with_jitter(fake_model):
    script = fake_model.script(otherwise=Fail(502))
    policy = RetryConfig(max_retries=12, initial_delay_ms=4, max_delay_ms=20, jitter=0.5)
    delays = []
    with pytest.raises(TurnError, match="13 requests"):
        for event in agent_on(fake_model, policy=policy).stream(
            {"messages": "a"}, stream_mode="custom"
        ):
            delays += [event["delay_ms"]] if "delay_ms" in event else []
    plain = [4, 8, 16, *[20] * 9]
    assert all(p / 2 <= d <= min(p * 1.5, 20) for p, d in zip(plain, delays, strict=True))
    assert delays != plain and len(script.requests) == 13


def test_a_client_that_retries_by_itself_is_refused(fake_model, stream):
    script = fake_model.script()
    with pytest.raises(ConfigError, match="max_retries=0"):
        stream(agent_on(fake_model, max_retries=None), "Los")
    assert not script.requests
