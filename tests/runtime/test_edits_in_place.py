"""What a checkpoint holds does not depend on how long it takes to store."""

import asyncio
import sqlite3
from contextlib import closing
from typing import Any, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from support.in_process import Gateway, without_logs
from support.untidy_state import Row

from deerflow.persistence import journal


class Box(TypedDict, total=False):
    rows: Any


def taxing(count, before=None):
    """Each step adds 10 to every price, in place. The last one fails once, after its edit."""
    tries = []

    async def load(_):
        return {"rows": [Row(f"{number} " * 250, 100) for number in range(count)]}

    async def tax(state):
        for row in state["rows"]:
            row.price += 10
        tries.append(1)
        if len(tries) == 3:
            raise RuntimeError("try again")
        return {"rows": state["rows"]}

    steps = [*([("before", before)] if before else []), ("load", load)]
    steps += [(f"tax {number}", tax) for number in range(3)]
    return StateGraph(Box).add_sequence(steps).add_edge(START, steps[0][0]).compile()


def prices(tmp_path, graph, **options):
    """Return the prices in each checkpoint, newest first, after a failed run and its retry."""

    async def play():
        async with Gateway(tmp_path / "threads.db", "full", {"graph": graph}) as gateway:
            thread = f"/threads/{await gateway.new_thread('graph')}"
            request = {"assistant_id": "graph", **options}
            assert "__error__" in await gateway.json(f"{thread}/runs/wait", request | {"input": {}})
            await gateway.json(f"{thread}/runs/wait", request)
            await gateway.restart()
            states = await gateway.json(f"{thread}/history", {"limit": 4})
        return [{row["price"] for row in state["values"]["rows"]} for state in states]

    with without_logs():
        return asyncio.run(play())


EXPECTED = [{130}, {120}, {110}, {100}]


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_a_large_value_is_stored_before_the_next_step_edits_it(tmp_path, durability):
    assert prices(tmp_path, taxing(2000), durability=durability, stream_mode="updates") == EXPECTED


def test_a_database_that_lags_behind_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MAX_BACKLOG", 0)
    with closing(sqlite3.connect(tmp_path / "threads.db", isolation_level=None)) as other:

        async def lock_database(_):
            other.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_later(0.3, other.rollback)

        assert prices(tmp_path, taxing(3, lock_database), stream_mode="custom") == EXPECTED


def test_a_long_subgraph_before_the_edit_changes_nothing(tmp_path):
    class Count(TypedDict, total=False):
        steps: int

    async def count(state):
        return {"steps": state.get("steps", 0) + 1}

    loop = StateGraph(Count).add_node(count).add_edge(START, "count")
    loop.add_conditional_edges("count", lambda state: ["count"] * (state["steps"] < 300))
    graph = taxing(3, loop.compile())
    assert prices(tmp_path, graph, config={"recursion_limit": 1000}) == EXPECTED
