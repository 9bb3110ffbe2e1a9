"""Graphs that know nothing of compaction."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


def reply(state):
    text = state["messages"][-1].text
    return {"messages": [AIMessage(interrupt("Sure?") if text == "ask" else f"echo {text}")]}


def reply_plainly(state):
    return {"messages": [{"role": "assistant", "content": f"echo {state['messages'][0]['role']}"}]}


class Dicts(TypedDict):
    messages: Annotated[list, operator.add]


class Count(TypedDict):
    count: int


echo = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
dicts = StateGraph(Dicts).add_node("reply", reply_plainly).add_edge(START, "reply")
counter = StateGraph(Count).add_node("add", lambda _: {"count": 1}).add_edge(START, "add")
