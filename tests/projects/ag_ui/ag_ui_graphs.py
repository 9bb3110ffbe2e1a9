"""Graphs for the tests of AG-UI."""

import asyncio
import json
import operator
import uuid
from datetime import date
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.callbacks import adispatch_custom_event
from langchain_core.language_models.chat_models import BaseChatModel, agenerate_from_stream
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    AnyMessage,
    RemoveMessage,
    convert_to_messages,
)
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Send, interrupt

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.runtime import get_checkpoint_mode

USAGE = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}


class Model(BaseChatModel):
    """Streams what `script` makes of the messages. A path among that is waited for."""

    script: Any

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
        for piece in self.script(messages):
            while isinstance(piece, Path) and not await asyncio.to_thread(piece.exists):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            if not isinstance(piece, Path):
                chunk = AIMessageChunk(piece) if isinstance(piece, str) else piece
                yield ChatGenerationChunk(message=chunk)
                await asyncio.sleep(0)


def calling(*calls):
    """Stream the calls interleaved."""
    texts = [json.dumps(args) for _, args in calls]
    for index, (name, _) in enumerate(calls):
        call = {"index": index, "id": f"call-{uuid.uuid4()}", "name": name}
        yield AIMessageChunk("", tool_call_chunks=[call | {"args": texts[index][:3]}])
    for index, text in enumerate(texts):
        yield AIMessageChunk("", tool_call_chunks=[{"index": index, "args": text[3:]}])


def calls_then_sums_up(*calls):
    def script(messages):
        if messages[-1].type != "tool":
            return calling(*calls)
        return ["got ", " and ".join(m.text for m in messages[-len(calls) :])]

    return Model(script=script)


def single(node, state=MessagesState, **options):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(**options)


def echo(messages):
    return ["heard ", messages[-1].text, AIMessageChunk("", usage_metadata=USAGE)]


async def answer(state):
    return {"messages": [await Model(script=echo).ainvoke(state["messages"])]}


def chat(config):
    return single(answer, get_thread_state_schema(get_checkpoint_mode(config)))


class Dicts(TypedDict):
    messages: Annotated[list, operator.add]


class Objects(TypedDict):
    messages: list[AnyMessage]


def answer_plainly(state):
    (last,) = convert_to_messages(state["messages"][-1:])
    return {"messages": [{"role": "assistant", "content": f"heard {last.text}"}]}


def answer_whole(state):
    return {"messages": [*state["messages"], AIMessage(f"heard {state['messages'][-1].text}")]}


async def answer_and_trim(state):
    gone = [RemoveMessage(message.id) for message in state["messages"][:-1]]
    return {"messages": [*gone, AIMessage(f"saw {len(state['messages'])}")]}


plain_list, own_list = single(answer_plainly, Dicts), single(answer_whole, Objects)
trimming = single(answer_and_trim)


def thinking(messages):
    provider = messages[-1].text
    about = {"response_metadata": {"model_provider": provider}}
    for word in "let me ", "think":
        if provider == "anthropic":
            yield AIMessageChunk([{"type": "thinking", "thinking": word, "index": 0}], **about)
        elif provider == "openai":
            summary = [{"type": "summary_text", "text": word, "index": 0}]
            yield AIMessageChunk([{"type": "reasoning", "summary": summary, "index": 0}], **about)
        else:
            yield AIMessageChunk("", additional_kwargs={"reasoning_content": word}, **about)
    if provider == "anthropic":
        yield AIMessageChunk([{"type": "thinking", "signature": "signed", "index": 0}], **about)
    text = "done" if provider == "deepseek" else [{"type": "text", "text": "done", "index": 1}]
    yield AIMessageChunk(text, **about)


async def think(state):
    return {"messages": [await Model(script=thinking).ainvoke(state["messages"])]}


thinker = single(think)


@tool
def weather(city: str) -> str:
    """Tell the weather."""
    return f"rain in {city}"


OSLO, ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
agent = create_agent(calls_then_sums_up(OSLO, ROME), [weather])
approving = create_agent(
    calls_then_sums_up(OSLO), [weather], middleware=[HumanInTheLoopMiddleware({"weather": True})]
)
nested = single(approving)


@tool
async def delegate(careful: bool) -> str:
    """Ask another agent."""
    return (await (approving if careful else agent).ainvoke({"messages": "go"}))["messages"][
        -1
    ].text


boss = create_agent(
    calls_then_sums_up(("delegate", {"careful": False}), ("delegate", {"careful": True})),
    [delegate],
)

crowd = StateGraph(MessagesState).add_node("voice", single(answer))
crowd.add_conditional_edges(START, lambda _: [Send("voice", {"messages": name}) for name in "abc"])


class Board(MessagesState):
    log: Annotated[list, operator.add]
    total: Annotated[int, operator.add]
    notes: Annotated[dict, operator.or_]
    day: date
    title: str
    kind: str


def first(state):
    return {"log": ["ran"], "total": 1, "kind": type(state.get("day")).__name__}


def second(state):
    return {"day": date(2020, 1, 2), "messages": [AIMessage("ok")]}


board = StateGraph(Board).add_sequence([first, second]).add_edge(START, "first")

FrontEnd = TypedDict(
    "FrontEnd",
    {
        "messages": Annotated[list, add_messages],
        "tools": list,
        "ag-ui": dict,
        "copilotkit": dict,
        "user_name": str,
        "seen": dict,
    },
)


async def use_front_end(state, config):
    seen = {key: state.get(key) for key in ("tools", "ag-ui", "copilotkit", "user_name")}
    seen["settings"] = {key: config["configurable"].get(key) for key in ("copilotkit", "tone")}
    model = calls_then_sums_up(("paint", {"colour": "red"}))
    return {"seen": seen, "messages": [await model.ainvoke(state["messages"])]}


front_end = single(use_front_end, FrontEnd)


async def speak(state, config):
    said = {"message_id": str(uuid.uuid4()), "message": "working"}
    await adispatch_custom_event("copilotkit_manually_emit_message", said, config=config)
    call = {"id": str(uuid.uuid4()), "name": "spin", "args": {"fast": True}}
    await adispatch_custom_event("manually_emit_tool_call", call, config=config)
    await adispatch_custom_event("manually_emit_state", {"progress": 1}, config=config)
    get_stream_writer()({"step": 1})
    hidden = {"copilotkit:emit-messages": False, "emit-tool-calls": False}
    quiet = Model(script=lambda _: ["secret", *calling(OSLO)])
    await quiet.ainvoke("go", config | {"metadata": config["metadata"] | hidden})
    predicted = {"predict_state": [{"state_key": "city", "tool": "weather"}]}
    await calls_then_sums_up(OSLO).ainvoke(
        "go", config | {"metadata": config["metadata"] | predicted}
    )
    return {"messages": [AIMessage("spoken")]}


def ask(state):
    return {"messages": [AIMessage(f"you said {interrupt({'message': 'May I?'})!r}")]}


def fail(state):
    def script(_):
        yield "half"
        raise ValueError("the oven is cold")

    return asyncio.run(Model(script=script).ainvoke("go"))


speaker, asker, broken = single(speak), single(ask), single(fail)
two_askers = StateGraph(MessagesState).add_node("a", ask).add_node("b", ask)
two_askers.add_edge(START, "a").add_edge(START, "b")
stepwise = single(answer, interrupt_before=["node"])


async def begin(state):
    return {"messages": [await Model(script=lambda _: ["begun"]).ainvoke("go")]}


async def hold(state):
    """The prompt is the path of a file, without which the reply stops after its first word."""
    model = Model(script=lambda _: ["before ", Path(state["messages"][-2].text), "after"])
    return {"messages": [await model.ainvoke("go")]}


def held(config):
    return (
        StateGraph(get_thread_state_schema(get_checkpoint_mode(config)))
        .add_sequence([begin, hold])
        .add_edge(START, "begin")
    )


@entrypoint()
def functional(given):
    return {"double": given["n"] * 2}
