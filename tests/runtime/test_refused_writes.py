"""A write that a reducer refuses hides no state. tests/turns/test_turns.py goes on from one."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config


def one_node(node):
    return StateGraph(MessagesState).add_node("only", node).add_edge(START, "only").compile()


def test_a_subgraph_with_a_refused_write_is_read():
    graph = one_node(one_node(lambda _: {"messages": [{"text": "no role"}]}))
    accessor, config = CheckpointStateAccessor.bind(graph, InMemorySaver()), thread_config("t")
    with pytest.raises(ValueError, match="role"):
        asyncio.run(accessor.graph.ainvoke({"messages": "Grüße"}, config))
    inner = asyncio.run(accessor.aget(config, subgraphs=True)).tasks[0].state
    assert [message.text for message in inner.values["messages"]] == ["Grüße"]
    assert "role" in str(inner.tasks[0].error) and inner.next == ("only",)
