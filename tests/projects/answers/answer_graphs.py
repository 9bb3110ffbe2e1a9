"""Graphs that ask, and then act. A test sees each act, and can make it fail or hang."""

import asyncio
import operator
import os
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

saver = InMemorySaver()


class State(TypedDict, total=False):
    heard: Annotated[list, operator.add]
    answer: str


def note(file, line):
    with file.open("a") as acts:
        print(line, file=acts)


async def act(name, answer=None):
    await asyncio.sleep(0)
    file = Path(os.environ["ACTS"], get_config()["configurable"]["thread_id"])
    if file.with_suffix(f".{name}.fail").exists():
        await asyncio.sleep(0.05 if name == "b" else 0)  # so that the task's siblings finish
        raise ConnectionError(f"{name} is away for {answer}")
    if file.with_suffix(f".{name}.hang").exists():
        file.with_suffix(".hanging").touch()
        await asyncio.Event().wait()
    if answer is not None:
        note(file, f"{name}:{answer}")
    return {"heard": [f"{name}:{answer}"]}


def line(*nodes, **options):
    named = [(f"step{index}", node) for index, node in enumerate(nodes)]
    return StateGraph(State).add_sequence(named).add_edge(START, "step0").compile(**options)


def asking(name):
    async def node(state):
        await act(f"before_{name}")
        return await act(name, interrupt(name))

    return node


async def only_ask(state):
    return {"answer": interrupt("pay")}


async def only_act(state):
    return await act("pay", state["answer"])


async def prepare(state):
    return {"heard": ["prepared"]}


async def tell(state):
    await act("tell")


async def three_questions(state):
    first = interrupt("first")
    await act("between")
    return await act("pay", f"{first}+{interrupt('second')}+{interrupt('third')}")


async def ask_why_not(state):
    answer = interrupt("pay")
    return await act("pay", answer if answer == "yes" else f"{answer}+{interrupt('why')}")


acting = line(only_act)


async def ask_then_call(state):
    return {"heard": (await acting.ainvoke({"answer": interrupt("pay")}))["heard"]}


async def call_inside(state):
    return {"heard": (await nested.ainvoke({}))["heard"]}


plain = line(asking("pay"))
two_steps = line(only_ask, only_act)
three_steps = line(only_ask, only_act, tell)
pay_then_tell = line(asking("pay"), tell)
paused = line(prepare, prepare, tell, interrupt_before=["step1"])
several = line(three_questions)
insisting = line(ask_why_not)
nested = line(line(asking("pay")))
hidden = line(call_inside)
nested_steps = line(line(only_ask, only_act))
nested_three_steps = line(line(only_ask, only_act, tell))
remembering = line(line(only_ask, only_act, checkpointer=True))
calling = line(ask_then_call)
nested_twice = line(line(asking("pay"), asking("mail")))
deep_twice = line(line(line(asking("pay"), asking("mail"), checkpointer=True)))
both = StateGraph(State).add_node("a", asking("a")).add_node("b", asking("b"))
parallel = both.add_edge(START, "a").add_edge(START, "b").compile()
nested_parallel = line(parallel)
joined = StateGraph(State).add_node("a", asking("a")).add_node("b", asking("b")).add_node(tell)
joined.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "tell")
parallel_then_tell = joined.compile()


@task
async def ask():
    return interrupt("pay")


@task
async def decide(answer):
    return answer


@entrypoint()
async def functional(_):
    return await act("pay", await decide(interrupt("pay")))


@entrypoint()
async def functional_task(_):
    return await act("pay", await decide(await ask()))
