import asyncio
import os

from langgraph.graph import START, StateGraph

from deerflow.agents.thread_state import get_thread_state_schema

if os.environ.get("GRAPH_IS_BROKEN"):
    raise ImportError("no module named the_model")


async def draft(_):
    return {"messages": ("ai", "draft")}


async def finish(_):
    await asyncio.sleep(float(os.environ.get("SECONDS_TO_FINISH", "0")))
    return {"messages": ("ai", "done")}


slow = StateGraph(get_thread_state_schema("delta")).add_sequence([draft, finish])
slow.add_edge(START, "draft")
