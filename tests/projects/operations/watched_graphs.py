"""Graphs that log, call a model and a tool, wait, and make values that JSON or SQL dislike."""

import asyncio
import logging

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.config import get_store, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from prometheus_client import Counter

GREETINGS = Counter("greetings", "A project's own metric.")
ODD = {
    "nul": "a\0b",
    "surrogate": "cut \ud83d",
    "long surrogate": "cut \ud83d" * 300,
    "huge": 10**30 + 1,
    "vast": 10**5000,
    "nan": float("nan"),
    "infinity": float("-inf"),
}


class State(MessagesState):
    note: object


def graph_of(node):
    return StateGraph(State).add_node(node).add_edge(START, node.__name__).compile()


def speak(state):
    logging.getLogger("mine").warning("said %s", "hello\n\ud83d", extra={"mood": "fine"})
    GREETINGS.inc()
    if state.get("note") == "fail":
        raise ValueError("asked to fail")
    if state.get("note") == "ask":
        interrupt("well?")


async def wait(state):
    get_stream_writer()("waiting")
    await asyncio.Event().wait()


async def produce(state, config):
    """Put the odd value that the run names in the place that it names."""
    settings = config["configurable"]
    value = ODD.get(settings.get("value"))
    text = value if isinstance(value, str) else "text"
    match settings.get("place"):
        case "state":
            return {"note": {"value": value, text: [value]}}
        case "key":
            return {"note": {value: 1}}
        case "message":
            return {"messages": [AIMessage(text, id=text, additional_kwargs={"value": value})]}
        case "tool":
            return {"messages": [ToolMessage(text, tool_call_id=text, artifact=value)]}
        case "custom":
            get_stream_writer()({text: value})
        case "interrupt":
            interrupt({text: value})
        case "error":
            raise ValueError(value)
        case "store":
            await get_store().aput(("odd", settings["thread_id"]), text, {text: value})
    return {"messages": [AIMessage("fine")]}


class Model(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def look_up(word: str) -> str:
    """Look a word up."""
    return f"{word} is private"


def agent():
    usage = {"input_tokens": 7, "output_tokens": 2, "total_tokens": 9}
    call = {"name": "look_up", "args": {"word": "private"}, "id": "1"}
    replies = [AIMessage("", tool_calls=[call], usage_metadata=usage), AIMessage("private")]
    return create_agent(Model(messages=iter(replies)), [look_up])


async def hangs():
    await asyncio.Event().wait()


logs, odd, waits = graph_of(speak), graph_of(produce), graph_of(wait)
