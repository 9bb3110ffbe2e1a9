"""What a page of a transcript loads, counted in stored objects."""

import asyncio
import random

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from support.in_process import Gateway

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.records import Place
from deerflow.checkpoint.slices import read_slice
from deerflow.runtime import get_checkpoint_mode


def graph(config):
    builder = StateGraph(get_thread_state_schema(get_checkpoint_mode(config)))
    return builder.add_node("rest", lambda _: {}).add_edge(START, "rest").compile()


def no_graph(config):
    raise AssertionError("a page needs no graph")


async def loaded_for(gateway, path):
    """Return a page from an empty cache, and how many objects were read for it."""
    database = gateway._app.state.runtime.database
    database.spaces.discard("t")
    page = await gateway.json(f"/api/threads/t/transcript?{path}")
    return page, sum(bool(n.parts) and not n.inline for n in database.spaces["t"]._nodes.values())


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_page_loads_the_same_on_any_thread(tmp_path, mode):
    async def costs(length):
        async with Gateway(tmp_path / f"{length}.db", mode, {"chat": graph}) as gateway:
            messages = [{"role": "user", "content": f"Grüße {n}"} for n in range(length)]
            run = {"assistant_id": "chat", "input": {"messages": messages}}
            await gateway.json("/threads/t/runs/wait", run | {"if_not_exists": "create"})
            await gateway.restart(graphs={"chat": no_graph})
            newest, first = await loaded_for(gateway, "limit=20")
            assert newest["messages"][0]["text"] == f"Grüße {length - 20}"
            middle = await gateway.json(f"/api/threads/t/transcript?limit={length // 2}")
            older, second = await loaded_for(gateway, f"limit=20&before={middle['before']}")
            assert older["messages"][-1]["text"] == f"Grüße {length // 2 - 1}"
            return first, second

    short, long = asyncio.run(costs(100)), asyncio.run(costs(2000))
    assert max(short) <= 60
    assert all(many <= few + 11 for few, many in zip(short, long, strict=True))  # log2(2000)


def test_a_slice_of_a_stored_list_is_that_of_the_list():
    draw = random.Random(7).randint
    with SqlSaver.from_conn_string("sqlite://") as saver:
        for length in (0, 1, 8, 9, 16, 17, 31, 64, 107):
            place, items = Place(str(length)), [f"item {n}" for n in range(length)]
            checkpoint = empty_checkpoint() | {"channel_values": {"log": items}}
            checkpoint["channel_versions"] = {"log": 1}
            saver.put(place.config(), checkpoint, {}, {"log": 1})
            for _ in range(20):
                part = slice(draw(-length - 2, length + 2), draw(0, length + 2) or None)
                saver.database.spaces.discard(place.thread_id)
                assert asyncio.run(read_slice(saver, place, "log", part)).items == items[part]
                assert saver.get_tuple(place.config()).checkpoint["channel_values"]["log"] == items
