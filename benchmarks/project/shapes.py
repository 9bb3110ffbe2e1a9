"""State in other shapes than a list of messages. The peers are not given these."""

import operator
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

import corpus
from graphs import Update, single_node
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.graph.message import add_messages
from pydantic import BaseModel


class Draft(TypedDict):
    turn: int
    body: Annotated[str, operator.add]


async def write(state: Draft) -> Update:
    return {"body": corpus.passage(state["turn"])}


string = single_node(Draft, write)


# Files, in both of the shapes that deepagents has kept them in.


class Desk(TypedDict):
    turn: int
    path: str
    size: int
    as_lines: bool
    files: Annotated[dict[str, Any], operator.or_]


async def edit(state: Desk) -> Update:
    path, as_lines = state["path"], state["as_lines"]
    if file := state["files"].get(path):
        text = "\n".join(file["content"]) if as_lines else file["content"]
        text = corpus.small_edit(text, state["turn"])
    else:
        text = corpus.source_file(path, state["size"])
    content = text.split("\n") if as_lines else text
    return {"files": {path: {"content": content, "encoding": "utf-8"}}}


files = single_node(Desk, edit)


# A subgraph is given its whole state as one object.


class ModelChat(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages] = []


@dataclass
class DataclassChat:
    messages: Annotated[list[AnyMessage], add_messages] = field(default_factory=list)


async def answer(state: Any) -> Update:
    return {"messages": [AIMessage(corpus.reply(state.messages[-1].text, len(state.messages)))]}


model_subgraph = single_node(ModelChat, single_node(ModelChat, answer))
dataclass_subgraph = single_node(DataclassChat, single_node(DataclassChat, answer))


class Session(TypedDict):
    prompt: str
    chat: ModelChat


async def converse(state: Session) -> Update:
    asked = [*state.get("chat", ModelChat()).messages, HumanMessage(state["prompt"])]
    reply = AIMessage(corpus.reply(state["prompt"], len(asked)))
    return {"chat": ModelChat(messages=[*asked, reply])}


model_history = single_node(Session, converse)
