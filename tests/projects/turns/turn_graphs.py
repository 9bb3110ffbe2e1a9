"""Graphs with `messages` of several kinds. A prompt's first word says what they do."""

import asyncio
import operator
import uuid
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.config.app_config import get_app_config
from deerflow.runtime import get_checkpoint_mode
from deerflow.turns import HONEST_TURNS, TurnError, emit
from deerflow.turns.messages import compaction_marker

CALL = {"id": "call-1", "name": "look", "args": {"für": "ü"}}


async def answer(messages):
    text = convert_to_messages(messages[-1:])[0].text
    match text.split()[0]:
        case "fail":
            raise TurnError("kaputt", "Es ging nicht: ü", detail=[1])
        case "ask":
            interrupt("Sure?")
        case "wait":
            emit("waiting", {"für": text})
            await asyncio.sleep(100)
        case "emit":
            await asyncio.to_thread(emit, "progress", {"stück": 1})
        case "empty":
            return [AIMessage(" ")]
        case "call":
            return [AIMessage("Moment", tool_calls=[CALL])]
        case "result":
            artifact = {"out": "aus", "exit": 3, "truncated": True}
            result = ToolMessage("für dich", tool_call_id="call-1", artifact=artifact)
            return [AIMessage("Moment", tool_calls=[CALL]), result]
        case "marker":
            return [
                compaction_marker("Bisher", "", 0),
                *[AIMessage("So") for _ in text.split()[1:]],
            ]
    return [AIMessage(f"echo {text} #{uuid.uuid4().hex[:6]}")]


def one_node(schema, node):
    return StateGraph(schema).add_node("reply", node).add_edge(START, "reply").compile()


async def reply(state):
    return {"messages": await answer(state["messages"])}


def echo(config):
    async def reply_and_file(state):
        return await reply(state) | {"files": {state["messages"][-1].text: "written"}}

    return one_node(get_thread_state_schema(get_checkpoint_mode(config)), reply_and_file)


class Added(TypedDict):
    messages: Annotated[list, operator.add]


class Replaced(TypedDict):
    messages: list


class Count(TypedDict):
    count: int


async def reply_with_all(state):
    return {"messages": [*state["messages"], *await answer(state["messages"])]}


strict = one_node(MessagesState, reply).with_config(configurable=dict(HONEST_TURNS))
added = one_node(Added, reply)
replaced = one_node(Replaced, reply_with_all)
counter = one_node(Count, lambda _: {"count": 1})


async def slowly_built(config):
    await asyncio.sleep(0.3 if "run_id" in config["configurable"] else 0)
    return echo(config)


def unbuildable(config):
    raise RuntimeError("no such key")


@tool
async def work(how: str) -> str:
    """Work quickly, slowly or badly."""
    if how != "quickly":
        await asyncio.sleep(0.2)
        emit("working")
        await asyncio.sleep(100 if how == "slowly" else 0)
        raise RuntimeError("the tool broke")
    return "fertig ✓"


def model():
    settings = get_app_config().model
    return ChatOpenAI(model=settings.name, base_url=settings.base_url, api_key=settings.api_key)


def tool_node(config):
    """All calls in one task."""
    llm = model()

    async def think(state):
        return {"messages": [await llm.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([work]))
    builder.add_edge(START, "think").add_edge("tools", "think")
    return builder.add_conditional_edges("think", tools_condition).compile()


def tool_tasks(config):
    """A task for each call."""
    schema = get_thread_state_schema(get_checkpoint_mode(config))
    return create_agent(model(), [work], state_schema=schema)
