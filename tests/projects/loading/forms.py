"""Every form in which a project may give a graph. Each answers with what it found."""

import asyncio
import os
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import StateGraph
from langgraph_sdk.runtime import ServerRuntime


class State(TypedDict, total=False):
    question: str
    answer: Any


def answering(answer):
    def respond(state):
        return {"answer": answer() if callable(answer) else answer}

    return StateGraph(State).add_node(respond).add_edge("__start__", "respond")


def _flavour(config):
    return config["configurable"].get("flavour")


compiled = answering("compiled").compile()
builder = answering("builder")
own_saver = answering("own_saver").compile(checkpointer=InMemorySaver())
made_with_asyncio_run = answering(asyncio.run(asyncio.sleep(0, "made_with_asyncio_run")))
surroundings = answering(
    lambda: (
        {"note": Path("note.txt").read_text().strip()}
        | {name: os.environ.get(name) for name in ("IN_FILE", "IN_BOTH")}
    )
)


def no_arguments():
    return answering("no_arguments").compile()


def with_defaults(answer="with_defaults"):
    return answering(answer)


def sync_factory(config):
    return answering(_flavour(config)).compile()


async def async_factory(config: RunnableConfig):
    return answering(_flavour(config))


partial_factory = partial(async_factory)


@contextmanager
def sync_manager(config):
    held = [_flavour(config)]
    yield answering(lambda: held[0]).compile()
    held.clear()


@asynccontextmanager
async def async_manager(config):
    held = [_flavour(config)]
    yield answering(lambda: held[0]).compile()
    held.clear()


def with_runtime(given: ServerRuntime):
    return answering([given.access_context, given.store is not None]).compile()


async def with_both(runtime: ServerRuntime, settings: RunnableConfig):
    return answering([runtime.execution_runtime is not None, _flavour(settings)]).compile()


@task
def shout(text):
    return text.upper()


@entrypoint()
def functional(given, *, previous=None):
    return {"answer": shout(given["question"]).result(), "before": previous and previous["answer"]}


not_a_graph = 3


def raises(config):
    raise RuntimeError("no model key")
