"""A graph that answers with a card about the city that it is told."""

from typing import Annotated
from uuid import uuid4

from langchain_core.messages import AIMessage
from langgraph.graph import StateGraph
from langgraph.graph.ui import AnyUIMessage, push_ui_message, ui_message_reducer

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode


def forecast(state):
    city = state["messages"][-1].text
    message = AIMessage(f"Here is the weather in {city}.", id=str(uuid4()))
    card = push_ui_message("weather", {"city": city}, message=message)
    push_ui_message("weather", {"degrees": 21}, id=card["id"], message=message, merge=True)
    return {"messages": [message]}


def graph(config):
    class State(get_thread_state_schema(get_checkpoint_mode(config))):
        ui: Annotated[list[AnyUIMessage], ui_message_reducer]

    return StateGraph(State).add_node(forecast).add_edge("__start__", "forecast").compile()
