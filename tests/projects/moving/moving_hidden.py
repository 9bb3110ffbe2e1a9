"""Graphs with checkpoints, keys or results that no history names."""

import operator
from typing import Annotated

from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict


class Log(TypedDict):
    log: Annotated[list, operator.add]


class Diary(Log):
    diary: Annotated[list, operator.add]


def graph_of(node, schema=Log, **options):
    return StateGraph(schema).add_node("node", node).add_edge(START, "node").compile(**options)


def called(graph):
    return {"log": graph.invoke({"log": []})["log"][-1:]}


def count(state):
    """With memory, it tells how often it has been called."""
    return {"log": [len(state["log"]) + 1]}


def diarist():
    return graph_of(lambda state: {"diary": ["dear"]}, Diary, checkpointer=True)


_counter, _unstored = (graph_of(count, checkpointer=each) for each in (True, False))
_OTHERS = {"plain": graph_of(count), "counter": _counter}
_LOOKALIKES = {"first": diarist()}
_outer = graph_of(_counter)


@task
def delegate(name):
    return called(_OTHERS[name])


def in_task(state):
    delegate("plain").result()
    return delegate("counter").result()


def after_gap(state):
    called(_unstored)
    return called(_counter)


def hidden_after_gap(state):
    called(_unstored)
    return called(_OTHERS["counter"])


def twice(state):
    called(_outer)
    return called(_outer)


def lookalike(state):
    return called(_counter if state["log"] else _LOOKALIKES["first"])


def built(state):
    return called(_counter if state["log"] else diarist())


class Till:
    def __init__(self):
        self._charge = task(lambda: "charged")

    def charge(self):
        return self._charge().result()


def method(state):
    return {"log": [Till().charge(), interrupt("Sure?")]}


def looked_up(state):
    till = globals()["till".title()]
    return {"log": [till().charge(), interrupt("Sure?")]}


in_task, after_gap, hidden_after_gap, twice, lookalike, built, method, looked_up = map(
    graph_of, (in_task, after_gap, hidden_after_gap, twice, lookalike, built, method, looked_up)
)
at_exit = graph_of(lambda state: called(_counter))
undone = graph_of(diarist())
