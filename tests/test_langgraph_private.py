"""What this project assumes of LangGraph's private names. An upgrade has to keep these true."""

import asyncio
import operator
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, LastValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import UnknownInterruptError
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Overwrite, interrupt
from support.twin_graphs import chain, delta

from deerflow import langgraph_private as private

THREAD = {"configurable": {"thread_id": "t"}}


def logging_graph(every):
    class State(TypedDict):
        log: delta(list, operator.add, every)

    return chain(State, lambda _: {"log": ["a"]}).compile(InMemorySaver())


def test_counters_name_a_channel_whose_value_must_be_replayed():
    graph = logging_graph(every=100)
    graph.invoke({"log": ["in"]}, THREAD)
    saved = graph.checkpointer.get_tuple(THREAD)
    assert [*saved.metadata[private.COUNTERS_KEY]] == ["log"]
    assert "log" not in saved.checkpoint["channel_values"]
    replay = private.replay_channels(graph.channels, ["log", "gone"], saved, graph.checkpointer)
    assert asyncio.run(replay) == {"log": ["in", "a"]}


def test_a_snapshot_wraps_the_value_and_a_plain_channel_unwraps_it():
    graph = logging_graph(every=1)
    graph.invoke({"log": ["in"]}, THREAD)
    stored = graph.checkpointer.get_tuple(THREAD).checkpoint["channel_values"]["log"]
    assert type(stored) is private.DeltaSnapshot
    assert BinaryOperatorAggregate(list, operator.add).from_checkpoint(stored).get() == ["in", "a"]


def test_exit_durability_anchors_a_new_thread_on_a_placeholder():
    graph = logging_graph(every=100)
    graph.invoke({"log": ["in"]}, THREAD, durability="exit")
    *_, first = graph.checkpointer.list(THREAD)
    assert first.metadata["step"] == private.PLACEHOLDER_STEP


def test_a_channel_without_a_value_hands_over_missing():
    assert LastValue(int).checkpoint() is private.MISSING


def test_a_graph_starts_from_an_empty_checkpoint():
    graph, at = logging_graph(every=100), {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
    graph.checkpointer.put(at, private.empty_checkpoint(), {"source": "input", "step": -1}, {})
    assert graph.invoke({"log": ["in"]}, THREAD) == {"log": ["in", "a"]}


def test_a_transcript_hands_over_its_entries():
    channel = TranscriptChannel(list)
    channel.update([["one", "two"]])
    write = channel.checkpoint()
    assert isinstance(write, private.TranscriptWrite)
    assert (write.base, [entry.value.content for entry in write.entries]) == (0, ["one", "two"])


@pytest.mark.parametrize(
    ("channel", "expected"),
    [
        (BinaryOperatorAggregate(list, add_messages), True),
        (BinaryOperatorAggregate(list, add_messages(format="langchain-openai")), True),
        (DeltaChannel(private.messages_delta_reducer), True),
        (TranscriptChannel(list), True),
        (BinaryOperatorAggregate(list, partial(operator.add)), False),
        (DeltaChannel(operator.add), False),
        (LastValue(list), False),
    ],
)
def test_message_channels_are_recognised(channel, expected):
    assert private.holds_messages(channel) is expected


def test_an_overwrite_is_recognised_in_every_form():
    forms = [Overwrite([]), {"__overwrite__": []}, {"type": "__overwrite__", "value": []}]
    assert all(map(private.is_overwrite, forms))
    assert not any(map(private.is_overwrite, [[], {"value": []}, None]))


def test_written_messages_become_objects_with_ids():
    given = [{"role": "user", "content": "hi"}, "text"]
    [[message, text]] = private.with_message_ids(DeltaChannel(operator.add), [given])
    assert isinstance(message, HumanMessage)
    assert message.id
    assert text == "text"
    assert given[0] == {"role": "user", "content": "hi"}


def test_a_strict_resume_refuses_an_unknown_interrupt():
    class State(TypedDict):
        log: Annotated[list, operator.add]

    graph = chain(State, lambda _: {"log": [interrupt("?")]}).compile(InMemorySaver())
    graph.invoke({"log": []}, THREAD)
    strict = {"configurable": {"thread_id": "t", private.STRICT_RESUME_KEY: True}}
    with pytest.raises(UnknownInterruptError):
        graph.invoke(Command(resume={"0" * 32: "yes"}), strict)


def test_only_a_run_gets_an_execution_runtime():
    store = InMemoryStore()
    running = private.server_runtime("threads.create_run", store, {"model": "small"})
    reading = private.server_runtime("threads.read", store)
    assert running.execution_runtime.context == {"model": "small"}
    assert reading.execution_runtime is None
    assert running.store is reading.store is store


def test_a_checkpoint_shows_its_format_its_control_channels_and_what_is_scheduled():
    graph = logging_graph(every=1)
    for stop, is_scheduled in [(["a"], True), (None, False)]:
        graph.invoke({"log": []}, THREAD, interrupt_before=stop)
        checkpoint = graph.checkpointer.get_tuple(THREAD).checkpoint
        assert checkpoint["v"] == private.CURRENT_FORMAT
        assert private.has_scheduled_node(checkpoint["channel_values"]) is is_scheduled
    assert [name for name in graph.channels if not private.is_control_channel(name)] == ["log"]


def test_a_task_that_was_cancelled_beside_a_failed_one_has_not_failed():
    async def fail(_):
        raise ValueError("as planned")

    async def wait(_):
        await asyncio.Event().wait()

    builder = StateGraph(MessagesState).add_node(fail).add_node(wait)
    graph = builder.add_edge(START, "fail").add_edge(START, "wait").compile(InMemorySaver())
    with pytest.raises(ValueError, match="as planned"):
        asyncio.run(graph.ainvoke({"messages": []}, THREAD))
    failed = {task.name: private.has_failed(task) for task in graph.get_state(THREAD).tasks}
    assert failed == {"fail": True, "wait": False}


def test_the_functions_of_a_node_and_of_its_tools_are_found():
    async def look(text: str) -> str:
        """Look it up."""
        return text

    graph = StateGraph(MessagesState).add_node("plain", look).add_node(ToolNode([look]))
    nodes = graph.add_edge(START, "plain").compile().nodes
    assert all(look in private.functions_of(nodes[name].bound) for name in ("plain", "tools"))
