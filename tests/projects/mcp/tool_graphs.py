"""Graphs of every shape that a tool has to describe."""

import asyncio
import operator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode


def single(node, state=MessagesState, **schemas):
    return StateGraph(state, **schemas).add_node("work", node).add_edge(START, "work")


def say(text):
    return {"messages": [AIMessage(text)]}


async def converse(state):
    """`wait FOLDER` waits until that has a file `open`, and `ask` asks twice."""
    word, _, rest = state["messages"][-1].text.partition(" ")
    if word == "wait":
        get_stream_writer()("At the gate")
        await asyncio.to_thread(Path(rest, "reached").touch)
        while not await asyncio.to_thread(Path(rest, "open").exists):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    if word == "ask":
        return say(f"{interrupt('Who?')} and {interrupt({'question': 'Where?'})}")
    if word == "fail":
        raise ValueError("the oven is cold")
    if word == "linger":
        try:
            await asyncio.to_thread(Path(rest, "reached").touch)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.2)
    if word == "garble":
        call = {"name": "pay", "args": "{oops", "id": "garbled", "error": None}
        return {"messages": [AIMessage("", invalid_tool_calls=[call])]}
    if word == "ramble":
        return say("x" * 2**20)
    if word == "scribble":
        return say([{"type": "image", "base64": 7, "mime_type": "image/png"}])
    if word == "draw":
        blocks = [
            {"type": "reasoning", "reasoning": "A square will do"},
            {"type": "text", "text": "Here"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            {"type": "image", "url": "https://pictures.invalid/a.png"},
            {"type": "audio", "base64": "BBBB", "mime_type": "audio/wav"},
            {"type": "file", "base64": "CCCC", "mime_type": "application/pdf"},
        ]
        return say(blocks)
    return say(f"{word} {len(state['messages'])}")


def chat(config):
    return single(converse, get_thread_state_schema(get_checkpoint_mode(config)))


def unbuildable(config):
    raise RuntimeError("the key is missing")


class Line(BaseModel):
    item: str
    count: int = Field(1, ge=1)


class Order(BaseModel):
    lines: list[Line]
    total: int = 0


class Untidy(TypedDict):
    topic: str
    count: int
    note: str
    at: datetime


@dataclass
class Clash:
    thread_id: int
    resume: str = ""


class Answers(TypedDict):
    answers: Annotated[list, operator.add]


class Summary(TypedDict):
    summary: str


class Summarized(MessagesState):
    summary: str


class Booking(BaseModel):
    seats: int
    meal: Literal["fish", "none"] | None = None
    extras: list[Literal["wine", "cake"]] = []


def asks(question):
    return lambda _: {"answers": [f"{question} {interrupt(question)}"]}


def book(_):
    return {"answers": [interrupt("Book?", response_schema=Booking).seats]}


@entrypoint()
def double(number: int) -> int:
    return 2 * number


@entrypoint()
def untyped(given):
    return [given]


class Plain(TypedDict):
    messages: list


def count(messages):
    return {"messages": [*messages, AIMessage(f"saw {len(messages)}")]}


no_reducer = single(lambda state: count(state["messages"]), Plain)


@entrypoint()
def remembering(given: MessagesState, *, previous=None) -> MessagesState:
    return count([*(previous["messages"] if previous else ()), *given["messages"]])


class Caller(BaseChatModel):
    """Makes one call of a tool, and then repeats its result."""

    call: dict

    @property
    def _llm_type(self):
        return "caller"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        if messages[-1].type == "tool":
            reply = AIMessage(messages[-1].text)
        else:
            reply = AIMessage("", tool_calls=[self.call | {"id": f"call-{len(messages)}"}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def pay(amount: int):
    """Pay a bill."""
    return f"paid {amount}"


order = single(lambda order: {"total": sum(line.count for line in order.lines)}, Order)
untidy = single(lambda _: {"count": "many", "note": None, "at": datetime(2020, 1, 2)}, Untidy)
clash = single(lambda state: {"resume": interrupt("CV?")}, Clash)
summary = single(lambda _: {"summary": "short"}, Summarized, output_schema=Summary)
silent = single(lambda _: {"summary": "short"}, Summarized)
poet = single(lambda _: say("A poem"), input_schema=Summary, output_schema=MessagesState)
form = single(asks("Name?"), Answers)
both = single(asks("Left?"), Answers).add_node("other", asks("Right?")).add_edge(START, "other")
booking = single(book, Answers)
stepwise = single(lambda _: {"answers": ["done"]}, Answers).compile(interrupt_before=["work"])
structured = create_agent(
    Caller(call={"name": "Line", "args": {"item": "tea"}}), response_format=ToolStrategy(Line)
)
direct = create_agent(
    Caller(call={"name": "pay", "args": {"amount": 5}}), [tool(return_direct=True)(pay)]
)
payer = create_agent(
    Caller(call={"name": "pay", "args": {"amount": 5}}),
    [pay],
    middleware=[HumanInTheLoopMiddleware({"pay": True})],
)
