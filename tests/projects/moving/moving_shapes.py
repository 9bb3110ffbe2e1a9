"""Graphs whose checkpoints are hard to make again from what an API shows."""

import enum
import operator
from dataclasses import dataclass
from typing import Annotated

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from moving_graphs import Work, inner, logging, replying
from typing_extensions import TypedDict


class Scripted(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        calls = [
            {"name": "pay", "args": {"sum": int(word)}, "id": f"call-{len(messages)}-{word}"}
            for word in (messages[-1].content.split() if messages[-1].type == "human" else ())
        ]
        reply = AIMessage("" if calls else "Paid", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def pay(sum: int) -> str:
    """Pay a sum. A large one needs approval."""
    return f"{sum}: {interrupt(sum) if sum > 100 else 'paid'}"


agent = create_agent(Scripted(), [pay])
remembering = replying(MessagesState, inner.compile(checkpointer=True))
hidden = replying(MessagesState, lambda state: globals()["_unseen"].invoke(state))
_unseen = inner.compile()


def working(**nodes):
    """All start at once, but for `aside`, to which no edge leads."""
    builder = StateGraph(Work)
    for name, node in nodes.items():
        builder.add_node(name, node)
        if name != "aside":
            builder.add_edge(START, name)
    return builder


def ask(state):
    return {"log": [interrupt("Sure?"), *map(interrupt, state["jobs"][1:])]}


@task
def draw():
    return "drawn"


def ask_after_task(state):
    return {"log": [draw().result(), interrupt("Sure?")]}


def call(state):
    """LangGraph finds `_asking` alone."""
    if state["jobs"] == ["twice"]:
        return {"log": [_asking.invoke(state)["log"][-1], _asking.invoke(state)["log"][-1]]}
    return _OTHERS["other"].invoke(state) if state["jobs"] == ["other"] else {}


def call_unseen(state):
    for name in state["jobs"]:
        if name in ("plain", "keeping"):
            _OTHERS[name].invoke({})


def steer(state):
    return _going_aside() if state["jobs"] == ["goto"] else {}


def _going_aside():
    return Command(goto="aside")


_asking = working(greet=logging("greet")).add_node(ask).add_edge("greet", "ask").compile()
_OTHERS = {
    "other": working(hello=logging("hello")).add_node("q", ask).add_edge("hello", "q").compile(),
    "plain": working(plain=logging("plain")).compile(),
    "keeping": working(keeping=logging("keeping")).compile(checkpointer=True),
}
calling = working().add_sequence([call_unseen, call]).add_edge(START, "call_unseen").compile()
drawing = working(draw=ask_after_task).compile()
drawing_within = working(within=drawing).compile()
asking = working(ask=ask, aside=logging("aside")).compile()
steering = working(steer=steer, ask=ask, aside=logging("aside")).compile()
deferring = working(steer=steer).add_node(ask).add_edge("steer", "ask")
deferring = deferring.add_node("aside", logging("aside"), defer=True).compile()


@entrypoint()
def function(number, *, previous):
    return {"sum": number["add"] + (previous or {"sum": 0})["sum"]}


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Spot:
    colour: Colour


class Rich(TypedDict):
    spots: Annotated[list[Spot], operator.add]
    tags: set[str]
    found: list
    kinds: list[str]


def collect(state):
    old = [*state["spots"][:1], *(spot.colour for spot in state["spots"][:1])]
    kinds = [type(each).__name__ for each in (*old, state.get("tags"), *state.get("found", ()))]
    found = [Document("text"), {"type": "human", "content": "data"}]
    return {"spots": [Spot(Colour.RED)], "tags": {*"abcdefgh"}, "found": found, "kinds": kinds}


rich = StateGraph(Rich).add_node(collect).add_edge(START, "collect").compile()
