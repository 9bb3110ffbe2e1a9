"""Calls a tool in a subgraph, and then asks. With `gate`, it waits until that file exists."""

import asyncio
import os
import uuid

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from . import model


class State(MessagesState):
    gate: str
    seen: dict


async def think(state, config):
    print("thinking about", state["messages"][-1].content)
    get_stream_writer()("thinking")
    while "gate" in state and not await asyncio.to_thread(os.path.exists, state["gate"]):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    call = {"name": "look", "args": {}, "id": f"call_{uuid.uuid4().hex}"}
    seen = {name: os.environ.get(name) for name in ("MODEL", "API_KEY", "COLOR")}
    seen["team"] = config["configurable"]["langgraph_auth_user"].get("team")
    seen["headers"] = [name for name in config["configurable"] if "deerflow-test" in name]
    return {"messages": [AIMessage(model.ask(), tool_calls=[call])], "seen": seen}


def look(state):
    call = state["messages"][-1].tool_calls[0]
    return {"messages": [ToolMessage(f"{call['id']} is done", tool_call_id=call["id"])]}


def confirm(state):
    return {"messages": [AIMessage(interrupt({"about": state["messages"][-1].id}))]}


inner = StateGraph(State).add_sequence([look, confirm]).add_edge(START, "look").compile()
graph = StateGraph(State).add_sequence([think, ("inner", inner)]).add_edge(START, "think").compile()
