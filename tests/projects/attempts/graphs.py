"""Graphs that end their runs in awkward ways."""

import asyncio
import operator
import os
import signal
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph


class Log(TypedDict):
    log: Annotated[list, operator.add]


def chain(**nodes):
    builder = StateGraph(Log).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes))).compile()


@asynccontextmanager
async def make_guarded(config):
    """Kills the server, once, after the graph has stopped and before the run has ended."""
    yield chain(draft=lambda _: {"log": ["draft"]}, send=lambda _: {"log": ["send"]})
    marker = config["configurable"].get("crash_marker")
    if marker and not os.path.exists(marker):  # noqa: ASYNC240
        Path(marker).touch()  # noqa: ASYNC240
        os.kill(os.getpid(), signal.SIGKILL)


def make_lethal(config):
    """Kills the server each time that a run builds it, once the file `trigger` is there."""
    if trigger := config["configurable"].get("trigger"):
        while not os.path.exists(trigger):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return chain(work=lambda _: {"log": ["work"]})


async def sleep(state):
    while state["log"][-2] == "ignore":
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
    await asyncio.sleep(60 if state["log"][-2] == "obey" else 0)
    return {"log": ["woke"]}


stubborn = chain(begin=lambda _: {"log": ["begin"]}, sleep=sleep)
