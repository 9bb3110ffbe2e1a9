"""Deterministic graphs for the benchmark and the fault test. No model, key or network."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, NotRequired, TypedDict

import corpus
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer, add_messages

Update = dict[str, Any]


def single_node(state: type, node: Any) -> Any:
    builder: Any = StateGraph(state).add_node("agent", node, input_schema=state)
    return builder.add_edge(START, "agent").compile()


# chat and chat_delta: one node, two ways to declare the message list.


class Chat(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]


class DeltaChat(TypedDict):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]


async def answer(state: dict[str, Any]) -> Update:
    messages = state["messages"]
    return {"messages": [AIMessage(corpus.reply(messages[-1].text, len(messages)))]}


chat = single_node(Chat, answer)
chat_delta = single_node(DeltaChat, answer)


# coder: each turn is a prompt, a tool call, its result and a short summary.


def merge_files(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    return {**old, **new}


class Coder(Chat):
    files: Annotated[dict[str, str], merge_files]


async def plan(state: Coder) -> Update:
    messages = state["messages"]
    if isinstance(messages[-1], ToolMessage):
        return {"messages": [AIMessage(corpus.reply(messages[-3].text, len(messages), 300))]}
    turn = len(messages) // 4
    call = corpus.plan_edit(messages[-1].text, turn, state["files"])
    calls = [{"id": f"call_{turn}", "name": call.name, "args": call.args}]
    return {"messages": [AIMessage("", tool_calls=calls)]}


async def run_tool(state: Coder) -> Update:
    request = state["messages"][-1]
    assert isinstance(request, AIMessage)
    call = request.tool_calls[0]
    changed, result = corpus.apply_edit(corpus.ToolCall(call["name"], call["args"]), state["files"])
    return {"messages": [ToolMessage(result, tool_call_id=call["id"])], "files": changed}


async def after_plan(state: Coder) -> str:
    return "tools" if getattr(state["messages"][-1], "tool_calls", None) else END


coder = (
    StateGraph(Coder)
    .add_node("agent", plan)
    .add_node("tools", run_tool)
    .add_edge(START, "agent")
    .add_conditional_edges("agent", after_plan, ["tools", END])
    .add_edge("tools", "agent")
    .compile()
)


# tokens: a model that streams `count` tokens, `pause` seconds apart.


class Tokens(Chat):
    count: int
    pause: NotRequired[float]


class WordModel(BaseChatModel):
    count: int
    pause: float

    @property
    def _llm_type(self) -> str:
        return "word-model"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        text = "".join(corpus.token_texts(messages[-1].text, self.count))
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text))])

    async def _astream(
        self, messages: list[BaseMessage], *_: Any, **__: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for text in corpus.token_texts(messages[-1].text, self.count):
            yield ChatGenerationChunk(message=AIMessageChunk(content=text))
            await asyncio.sleep(self.pause)  # even at 0, as a real model yields to the loop


async def speak(state: Tokens) -> Update:
    model = WordModel(count=state["count"], pause=state.get("pause", 0))
    return {"messages": [await model.ainvoke(state["messages"])]}


tokens = single_node(Tokens, speak)


# paced: after `pause` seconds, 40 tokens a second. Each token is the time at which it was due, so
# a server that holds the model up is charged for that too.


class PacedModel(WordModel):
    async def _astream(self, *_: Any, **__: Any) -> AsyncIterator[ChatGenerationChunk]:
        due = time.time() + self.pause + random.random() / 40
        for _token in range(self.count):
            due += 1 / 40
            await asyncio.sleep(max(0, due - time.time()))
            yield ChatGenerationChunk(message=AIMessageChunk(content=f"@{due:.4f} "))


async def speak_slowly(state: Tokens) -> Update:
    model = PacedModel(count=state["count"], pause=state.get("pause", 0))
    return {"messages": [await model.ainvoke(state["messages"])]}


paced = single_node(Tokens, speak_slowly)


# slow: two steps with a pause in each, which gives the fault test a run to interrupt.


class Slow(Chat):
    tag: str
    pauses: NotRequired[list[float]]


async def first(state: Slow) -> Update:
    await asyncio.sleep(state.get("pauses", [0, 0])[0])
    return {"messages": [AIMessage(f"{state['tag']}/first")]}


async def second(state: Slow) -> Update:
    await asyncio.sleep(state.get("pauses", [0, 0])[1])
    return {"messages": [AIMessage(f"{state['tag']}/second")]}


slow = StateGraph(Slow).add_sequence([first, second]).add_edge(START, "first").compile()
