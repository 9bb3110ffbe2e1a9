"""What a node's code tells of a `goto` or a `@task`, which an API does not show."""

from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any

import pytest
from langchain_core.tools import BaseTool
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from deerflow.moving.sources.nodes import may_return_command
from deerflow.moving.sources.reach import _Walk, reach_of


def runnable(node):
    return StateGraph(MessagesState).add_node("node", node).nodes["node"].runnable


def helper(state):
    return Command(goto="elsewhere")


def returning(hint):
    def node(state):
        """A tool needs a description."""
        return helper(state)

    node.__annotations__["return"] = hint
    return node


async def literal(state):
    if state:
        return {"messages": [each async for each in state], "more": 1}
    return None


def mistyped(state) -> dict:
    return Command(goto="elsewhere")


def either(state):
    """Only one of its branches is a literal."""
    result = (helper(state) if state else {},)
    return result[0] or {}


SUBGRAPH = StateGraph(MessagesState).add_node(literal).add_edge(START, "literal").compile()


@pytest.mark.parametrize(
    "node",
    [
        literal,
        lambda state: {**state},
        *map(returning, [dict, dict[str, Any], MessagesState, MessagesState | None]),
        ToolNode([returning(str)]),
        SUBGRAPH,
    ],
)
def test_a_literal_or_a_type_rules_out_a_command(node):
    assert not may_return_command(runnable(node))


@pytest.mark.parametrize(
    "node",
    [
        *(helper, mistyped, either, partial(literal)),
        lambda state: helper(state) if state else {},
        lambda state: [helper(state)],
        *map(returning, [Any, object, list, list[Command], dict | Command, "Unknown"]),
        ToolNode([returning(str), either]),
        ToolNode([returning(str)], wrap_tool_call=lambda request, call: call(request)),
    ],
)
def test_any_other_node_may_return_one(node):
    assert may_return_command(runnable(node))


@task
def square(number):
    return number**2


def squares(numbers):
    return [square(each).result() for each in numbers] if numbers else squares([1])


SUMS = ModuleType("sums")
vars(SUMS).update(square=square, literal=literal)
BY_NAME = {"squares": [partial(cache(squares))]}


class Calculator:
    def square(self, state):
        return self._square(state)

    @staticmethod
    def _square(state):
        return square(state)

    def rest(self, state):
        return either(state)


class Squaring(BaseTool):
    name: str = "squaring"
    description: str = "Square a number."

    def _run(self, number: int):
        return square(number).result()


@dataclass
class Context:
    calculator: Calculator


def making_a_task(state):
    return task(either)(state).result()


def calls_tasks(node):
    builder = StateGraph(MessagesState, Context).add_node("node", node)
    return reach_of(builder.add_edge(START, "node").compile(), "node").calls_tasks


@pytest.mark.parametrize(
    "node",
    [
        lambda state: {"squares": squares(state)},
        lambda state: SUMS.square(state),
        lambda state: BY_NAME[state["name"]][0](state),
        lambda state, runtime: runtime.context.calculator.square(state),
        *(Calculator().square, partial(squares), making_a_task),
        ToolNode([Squaring()]),
        ToolNode([either], wrap_tool_call=lambda request, call: square(request)),
    ],
)
def test_a_task_is_found_wherever_the_code_leads(node):
    assert calls_tasks(node)


@pytest.mark.parametrize(
    "node",
    [
        *(either, Calculator().rest, ToolNode([either])),
        lambda state: SUMS.literal(state),
        StateGraph(MessagesState).add_node(squares).add_edge(START, "squares").compile(),
    ],
)
def test_a_task_that_the_nodes_own_code_does_not_use_is_not(node):
    assert not calls_tasks(node)


@pytest.mark.parametrize("row", [lambda n: {"scores": [n]}, lambda n: Context([n]), str])
def test_a_large_table_is_not_walked_row_by_row(row):
    table = [*map(row, range(20_000)), partial(squares)]
    assert len([*_Walk([table])]) < 5000
    assert calls_tasks(lambda state: table[-1](state))


def test_each_of_many_functions_is_looked_into():
    functions = [*(partial(literal) for _ in range(2000)), partial(squares)]
    assert calls_tasks(lambda state: functions[state["number"]](state))
