"""Graphs for the tests of streams. The last message is the script of the reply."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolRuntime
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime.checkpoint_mode import get_checkpoint_mode


async def until_exists(path):
    while not await asyncio.to_thread(Path(path).exists):  # noqa: ASYNC110
        await asyncio.sleep(0.02)


class Model(BaseChatModel):
    """Repeats each word. It raises at `boom`, and at a path it waits until that exists."""

    calls_tools: bool = False

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, *_, **__):
        raise NotImplementedError

    async def _agenerate(self, messages, *_, **__):
        return await agenerate_from_stream(self._astream(messages))

    async def _astream(self, messages, *_, **__):
        last = messages[-1]
        if self.calls_tools and last.type == "human":
            for chunk in call_chunks(*last.text.split(" ", 1)):
                yield ChatGenerationChunk(message=chunk)
            return
        for word in last.text.split():
            await asyncio.sleep(0)
            if word == "boom":
                raise ValueError("the model broke")
            if word.startswith("/"):
                await until_exists(word)
            else:
                yield ChatGenerationChunk(message=AIMessageChunk(f"{word} "))


def call_chunks(name, text):
    for piece in ("Let me ", "think"):
        yield AIMessageChunk([{"type": "reasoning", "reasoning": piece, "index": 0}])
    args = json.dumps({"text": text})
    head = {"index": 1, "id": "call_1", "name": name, "args": args[:5]}
    yield AIMessageChunk([], tool_call_chunks=[head])
    yield AIMessageChunk(
        [],
        tool_call_chunks=[{"index": 1, "args": args[5:]}],
        usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
        chunk_position="last",
    )


async def reply(state):
    get_stream_writer()({"name": "progress", "payload": "thinking"})
    get_stream_writer()("unnamed")
    return {"messages": [await Model().ainvoke(state["messages"])]}


def side_by_side(schema=MessagesState, **nodes):
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile()


def chat(config):
    """Carries the factory's config, with the mode in it, into everything that it runs."""
    schema = get_thread_state_schema(get_checkpoint_mode(config))
    return side_by_side(schema, reply=reply).with_config(metadata=config["metadata"])


async def two_replies(state):
    replies = Model().ainvoke("a b c"), Model().ainvoke("x y z")
    return {"messages": await asyncio.gather(*replies)}


gated = side_by_side(reply=reply)
pair = side_by_side(reply=two_replies)
nested = side_by_side(outer=side_by_side(inner=side_by_side(reply=reply)))


async def ask_remote(state, config):
    settings = config["configurable"]
    far = RemoteGraph("gated", url=settings["url"], api_key=None)
    # A thread has one run at a time, so the remote run needs a thread of its own.
    elsewhere = settings | {"thread_id": settings["run_id"]}
    return await far.ainvoke(state, config | {"configurable": elsewhere})


remote = side_by_side(far=ask_remote)


@tool
async def shout(text: str, runtime: ToolRuntime) -> str:
    """Return the text in capitals."""
    runtime.emit_output_delta("working")
    if text.startswith("/"):
        await until_exists(text)
    if text == "boom":
        raise ValueError("the tool broke")
    return text.upper()


@tool
async def delegate(text: str) -> str:
    """Ask a subagent."""
    return (await gated.ainvoke({"messages": text}))["messages"][-1].text


helper = create_agent(Model(), name="helper")


@tool
async def consult(text: str) -> str:
    """Ask a subagent that has a name."""
    return (await helper.ainvoke({"messages": text}))["messages"][-1].text


@dataclass
class Context:
    account: str = ""


agent = create_agent(Model(calls_tools=True), [shout, delegate, consult], context_schema=Context)


def asker(question):
    return lambda state: {"messages": [AIMessage(f"{question} {interrupt(question)}")]}


approvals = side_by_side(left=asker("Left?"), right=side_by_side(ask=asker("Right?")))


class Flood(TypedDict):
    count: int


async def pour(state):
    for number in range(state["count"]):
        get_stream_writer()({"number": number, "padding": "x" * 2000})
        await asyncio.sleep(0)


flood = side_by_side(Flood, pour=pour)


class Typed(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]


typed = side_by_side(Typed, reply=lambda state: {"messages": [AIMessage("ok")]})
