"""Graphs for the tests of A2A."""

import asyncio
import json
from pathlib import Path
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import interrupt

from deerflow.langgraph_private import DeltaChannel


def merge(messages, writes):
    for write in writes:
        messages = add_messages(messages, write)
    return messages


class Chat(TypedDict, total=False):
    messages: Annotated[list, DeltaChannel(merge)]
    tone: str


def chain(*nodes, schema=Chat, **options):
    builder = StateGraph(schema).add_sequence([(f"n{i}", node) for i, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(**options)


async def say(text):
    return {"messages": [await GenericFakeChatModel(messages=iter([text])).ainvoke("")]}


async def answer(state):
    prompts = [message for message in state["messages"] if message.type == "human"]
    return await say(f"turn {len(prompts)} heard {prompts[-1].text}")


async def muse(state):
    await say("let me think")


def look_up(state):
    """End the turn as tools with `return_direct` do."""
    calls = [{"name": "look", "args": {}, "id": name} for name in ("a", "b")]
    picture = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    results = [ToolMessage("rain", tool_call_id="a"), ToolMessage([picture], tool_call_id="b")]
    return {"messages": [AIMessage("Let me look", tool_calls=calls), *results]}


async def draft(state):
    """Stream what never becomes a reply, and go on once the client has seen it."""
    await muse(state)
    folder = Path(state["messages"][-1].text)
    while not (folder / "open").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    if state["tone"] == "fail":
        raise ValueError("the oven is cold")
    interrupt("Good?")


def reflect(state):
    seen = {"content": state["messages"][-1].content, "tone": state.get("tone")}
    picture = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    return {"messages": [AIMessage([{"type": "text", "text": json.dumps(seen)}, picture])]}


async def ask(state):
    return await say(f"{interrupt('Name?')} from {interrupt({'question': 'City?'})}")


async def wait(state):
    """The prompt is a folder. It notes its visit there, and waits for the file `open`."""
    folder = Path(state["messages"][-1].text)
    (folder / "reached").touch()
    while not (folder / "open").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return await say("it is open")


class Mailing(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        call = {"name": "send_mail", "args": {"to": "Ada"}, "id": f"call-{len(messages)}"}
        is_asked = messages[-1].text == "mail"
        reply = AIMessage("", tool_calls=[call]) if is_asked else AIMessage(_results(messages))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _results(messages):
    return " ".join(message.status for message in messages if message.type == "tool")


def send_mail(to: str) -> str:
    """Send a mail."""
    return "sent"


class Repeat(TypedDict):
    text: str
    times: int


class Shout(TypedDict):
    text: str


chat = chain(answer)
nested = chain(chain(muse, answer, schema=MessagesState), schema=MessagesState)
mirror = chain(reflect)
looker = chain(look_up)
drafter = chain(draft)
asker = chain(ask)
careful = chain(answer, interrupt_before=["n0"])
gated = chain(wait)
pair = (
    StateGraph(Chat)
    .add_node("left", lambda _: {"messages": [AIMessage(interrupt("Left?"))]})
    .add_node("right", lambda _: {"messages": [AIMessage(interrupt("Right?"))]})
    .add_edge(START, "left")
    .add_edge(START, "right")
    .compile()
)
mailer = create_agent(
    Mailing(messages=iter(()), disable_streaming=True),
    [send_mail],
    middleware=[HumanInTheLoopMiddleware({"send_mail": True})],
)
repeater = chain(lambda state: {"text": state["text"] * state["times"]}, schema=Repeat)
shouter = chain(lambda state: {"text": state["text"].upper()}, schema=Shout)
