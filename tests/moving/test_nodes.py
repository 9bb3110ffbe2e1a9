"""What a node's code tells of a `goto` or a `@task`, which an API does not show."""

from functools import partial
from typing import Any

import pytest
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from deerflow.moving.sources.nodes import calls_tasks, may_return_command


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


def test_a_task_is_found_behind_other_functions():
    @task
    def square(number):
        return number**2

    def squares(numbers):
        return [square(each).result() for each in numbers] if numbers else squares([1])

    assert calls_tasks(runnable(lambda state: {"squares": squares(state)}))
    assert not calls_tasks(runnable(either))
