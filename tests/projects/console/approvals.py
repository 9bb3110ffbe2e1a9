"""Graphs that ask a person, in the forms that are in common use."""

import asyncio
import os
from typing import Literal

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, TodoListMiddleware
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode


async def send_email(to: str, body: str = "", copies: int = 1) -> str:
    """Send an email."""
    if to == "broken":
        await asyncio.sleep(0.1)  # so that a call beside it has finished
        raise ConnectionError("The mail server is down")
    if to == "slow":
        await asyncio.Event().wait()
    return f"Sent {copies} to {to}: {body!r}"


def delete_file(path: str) -> str:
    """Delete a file."""
    return f"Deleted {path}"


def ask_user(question: str) -> str:
    """Ask the user."""
    raise NotImplementedError


async def look_up(word: str) -> str:
    """Look up a word. It needs no approval."""
    if word == "slow":
        await asyncio.Event().wait()
    return f"Found {word}"


def agent(config, *others, **options):
    model = ChatOpenAI(
        model="scripted",
        base_url=os.environ.get("DEERFLOW_MODEL_BASE_URL"),
        api_key="unused",
        max_retries=0,
    )
    allowed = {
        "send_email": {"allowed_decisions": ["approve", "edit", "reject"]},
        "delete_file": {
            "allowed_decisions": ["approve", "reject"],
            "description": "This cannot be undone.",
        },
        "ask_user": {"allowed_decisions": ["respond"]},
    }
    middleware = [*others, HumanInTheLoopMiddleware(allowed, **options)]
    tools = [send_email, delete_file, ask_user, look_up]
    state = get_thread_state_schema(get_checkpoint_mode(config))
    return create_agent(model, tools, middleware=middleware, state_schema=state)


def side_by_side(**nodes):
    builder = StateGraph(MessagesState)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile()


def asks(value, **options):
    return lambda _: {"messages": [AIMessage(f"`{interrupt(value, **options)!r}`")]}


class Address(BaseModel):
    city: str
    code: str = Field(pattern=r"^\d{4}$")


class Booking(BaseModel):
    seats: int = Field(ge=1, le=9, description="For how many people")
    cabin: Literal["economy", "business"] = "economy"
    insured: bool
    address: Address
    meals: list[Literal["fish", "beans"]] = []
    remark: str | None = None


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Cash(BaseModel):
    kind: Literal["cash"]


REQUEST = {
    "action_request": {"action": "post", "args": {"text": "a\r\nb", "id": 2**60, "tags": ["x"]}},
    "config": {
        "allow_accept": True,
        "allow_edit": True,
        "allow_respond": False,
        "allow_ignore": True,
    },
    "description": "Post this?",
}


def batched(config):
    return agent(config)


def per_call(config):
    return agent(config, interrupt_mode="per_call")


def silent(config):
    """The list's middleware has a step between the question and the calls."""
    return agent(config, TodoListMiddleware(), edit_notice=None)


def silent_per_call(config):
    return agent(config, interrupt_mode="per_call", edit_notice=None)


def nested(config):
    return side_by_side(helper=agent(config))


inbox = side_by_side(ask=asks([REQUEST]))
booking = side_by_side(ask=asks({"question": "Book it?"}, response_schema=Booking))
parallel = side_by_side(
    pay=asks("How?", response_schema=Card | Cash), inner=side_by_side(ask=asks("Who?"))
)
