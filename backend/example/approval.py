"""A graph that pauses for a person. Resume it with `command={"resume": "yes"}`, or `True`."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


def draft(state: MessagesState) -> MessagesState:
    return {"messages": [AIMessage(f"Draft: {state['messages'][-1].text}")]}


def review(state: MessagesState) -> MessagesState:
    answer = interrupt({"question": "Send this?", "draft": state["messages"][-1].text})
    is_approved = str(answer).strip().rstrip(".!").lower() in ("yes", "y", "true")
    return {"messages": [AIMessage("Sent." if is_approved else "Discarded.")]}


graph = StateGraph(MessagesState).add_sequence([draft, review]).add_edge(START, "draft").compile()
