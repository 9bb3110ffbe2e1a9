"""Graphs that know nothing of compaction."""

from typing import TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


def reply(state):
    text = state["messages"][-1].text
    return {"messages": [AIMessage(interrupt("Sure?") if text == "ask" else f"echo {text}")]}


class Count(TypedDict):
    count: int


echo = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
counter = StateGraph(Count).add_node("add", lambda _: {"count": 1}).add_edge(START, "add")
