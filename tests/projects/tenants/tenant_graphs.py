import asyncio
import hashlib
from typing import Any, TypedDict

from langchain_core.messages import AIMessage
from langchain_core.tools import tool as as_tool
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph_sdk import get_client


class State(TypedDict, total=False):
    pause: float
    note: Any
    answer: Any


def single(node, state=State):
    return StateGraph(state).add_node("node", node).add_edge("__start__", "node").compile()


def digest(secret):
    return secret and hashlib.sha256(secret.encode()).hexdigest()


async def reply(state):
    return {"messages": [AIMessage("Noted")]}


async def introduce(state, config, runtime):
    if state.get("note") == "fail":
        raise ValueError(f"Cannot go on with {config} and {runtime}")
    await asyncio.sleep(state.get("pause", 0))
    settings, user = config["configurable"], runtime.server_info.user
    answer = {
        "identity": user.identity,
        "id": settings["langgraph_auth_user_id"],
        "user_id": settings["user_id"],
        "permissions": settings["langgraph_auth_permissions"],
        "vault": digest(settings["langgraph_auth_user"].get("vault_token")),
        "upstream": digest(settings.get("x-upstream-token")),
        "threads": await get_client().threads.count(),
    }
    return {"answer": answer}


def remember(state, runtime):
    runtime.store.put(("notes",), "sync", {"note": state["note"]})
    return {}


async def recall(state, runtime):
    await runtime.store.aput(("notes",), "async", {"note": state["note"]})
    runtime.store.put(("notes",), "blocking", {"note": state["note"]})
    await get_client().store.put_item(["notes"], "client", {"note": state["note"]})
    found = await runtime.store.asearch((), limit=100)
    return {"answer": {item.key: item.value["note"] for item in found}}


def tailored(runtime):
    name = runtime.ensure_user().identity
    if name == "unlucky":
        raise ConnectionError("the tools are away")
    builder = StateGraph(State).add_node(f"for_{name}", lambda state: {"answer": name})
    return builder.add_edge("__start__", f"for_{name}")


@as_tool
def look(runtime: ToolRuntime) -> str:
    """Name the user."""
    return runtime.server_info.user.identity


def call(state):
    return {"messages": [AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "1"}])]}


async def route(state, config, runtime):
    settings, user = config["configurable"], runtime.server_info.user
    seen = {"user": user.identity, "id": settings["langgraph_auth_user_id"]}
    await runtime.store.aput(("edges",), state["note"], seen | {"context": runtime.context})
    return settings.get("way", "__end__")


chat = single(reply, MessagesState)
nested = StateGraph(MessagesState).add_node("inner", chat).add_edge("__start__", "inner")
who = single(introduce)
memory = StateGraph(State).add_sequence([remember, recall]).add_edge("__start__", "remember")
tool = StateGraph(MessagesState).add_sequence([call, ToolNode([look])])
tool.add_edge("__start__", "call")
routed = StateGraph(State).add_node("fork", lambda state: {}).add_node("left", lambda state: {})
routed.add_edge("__start__", "fork").add_conditional_edges("fork", route)
