"""A chat that does what the first word of a prompt says."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph, add_messages
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from langgraph_sdk import get_client


def refuse(_, given):
    raise ValueError(given)


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    note: str
    refused: Annotated[str, refuse]


async def answer(state: State, runtime: Runtime):
    verb, _, rest = state["messages"][-1].content.partition(" ")
    if verb == "fail":
        raise ValueError("MARK-" + "error")
    if verb == "ask":
        rest = interrupt("MARK-question")
    elif verb == "remember":
        await runtime.store.aput(("notes",), rest, {"text": "MARK-graph-item"})
    elif verb == "delegate":
        rest = (await get_client().threads.create())["thread_id"]
    elif verb == "await":
        runtime.stream_writer("waiting")
        while not Path(os.environ["KMS"], rest).exists():  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.02)
    elif verb == "refuse":
        return {"refused": rest}
    elif verb == "mark":
        runtime.stream_writer("MARK-event")
        return {"messages": [AIMessage("MARK-reply")], "note": "MARK-value"}
    return {"messages": [AIMessage(rest)]}


chat = StateGraph(State).add_node(answer).add_edge(START, "answer").compile()


def embed(texts):
    """Of length 1, so that it is stored as it is."""
    return [[0.25 if (0xB38D >> i) & 1 else -0.25 for i in range(16)] for _ in texts]
