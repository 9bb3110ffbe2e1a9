"""A graph with a fan-out, a loop and a shortcut, and without messages."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send


class Review(TypedDict):
    topic: str
    findings: Annotated[list, operator.add]
    report: str


def sources(state):
    return [Send("search", {**state, "source": name}) for name in ("papers", "news")]


builder = StateGraph(Review)
builder.add_node("plan", lambda state: {})
builder.add_node("search", lambda task: {"findings": [f"{task['topic']} in {task['source']}"]})
builder.add_node("recall", lambda state: {})
builder.add_node("write", lambda state: {"report": f"{state['topic']}: {len(state['findings'])}"})
builder.add_edge(START, "plan").add_edge("plan", "recall").add_edge(["search", "recall"], "write")
builder.add_conditional_edges("plan", sources, ["search", END])
builder.add_conditional_edges("write", lambda state: "good", {"good": END, "thin": "plan"})
graph = builder.compile()
