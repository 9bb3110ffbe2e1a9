"""A thread outlives its server's mode and its graph: it reads rightly, or with a precise error."""

import asyncio
import functools
import operator
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langgraph.types import interrupt
from support.in_process import Gateway, without_logs
from support.twin_graphs import chain, delta, hanging, plain, transcript_channel, workflow

from deerflow.checkpoint import SqlSaver

both_modes = pytest.mark.parametrize("mode", ["full", "delta"])


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        with without_logs():
            asyncio.run(test(**fixtures))

    return run


def broken():
    raise ImportError("no module named the_model")


async def start(gateway, **options):
    """Return the path of a new thread, after its first run."""
    thread = f"/threads/{await gateway.new_thread('graph')}"
    await run(gateway, thread, **options)
    return thread


async def run(gateway, thread, plan="chat", **options):
    given = {} if "command" in options else {"input": {"plan": plan, "messages": ["hi"]}}
    request = {"assistant_id": "graph", "config": {"configurable": {"word": "word"}}}
    result = await gateway.json(f"{thread}/runs/wait", request | given | options)
    assert "__error__" not in result
    return result


async def read_each(gateway, thread, history):
    """Return the causes of the refusals. Any state that is served has to be the right one."""
    causes = []
    for state in history:
        response = await gateway.send(f"{thread}/state/{state['checkpoint_id']}")
        if response.status_code == 503:
            causes.append(response.json()["detail"])
            assert state["checkpoint_id"] in causes[-1]
        else:
            assert written(response.json()) == written(state)
    return causes


def written(state):
    """Only the graph knows of the keys that nothing has written to."""
    return {key: value for key, value in state["values"].items() if value}


@both_modes
@pytest.mark.parametrize("plan", ["chat", "ask", "nested", "hidden"])
@in_a_loop
async def test_without_its_graph_a_thread_shows_its_latest_state(tmp_path, mode, plan):
    async with Gateway(tmp_path / "db", mode, {"graph": workflow(delta)}) as gateway:
        thread = await start(gateway)
        await gateway.json(f"{thread}/state", {"values": {"log": ["edit"]}})
        await run(gateway, thread, plan)
        history = await gateway.json(f"{thread}/history", {"limit": 100})
        record = await gateway.json(thread)
        await gateway.restart(graphs={"graph": broken})

        response = await gateway.send(f"{thread}/state")
        assert response.headers["X-Deerflow-Degraded"] == "true"
        assert response.json()["values"] == history[0]["values"]
        assert response.json()["interrupts"] == history[0]["interrupts"]
        assert len(history[0]["interrupts"]) == (plan != "chat")
        assert await gateway.json(thread) == record

        causes = await read_each(gateway, thread, history)
        assert bool(causes) == (mode == "delta")
        assert all("no module named the_model" in cause for cause in causes)
        whole = await gateway.send(f"{thread}/history", {"limit": 100})
        assert whole.status_code == (503 if causes else 200)


@both_modes
@in_a_loop
async def test_without_its_graph_a_paused_step_shows_what_its_tasks_returned(tmp_path, mode):
    async with Gateway(tmp_path / "db", mode, {"graph": workflow(delta)}) as gateway:
        thread = await start(gateway, plan="fan")
        tasks = (await gateway.json(f"{thread}/state"))["tasks"]
        await gateway.restart(graphs={"graph": broken})
        degraded = (await gateway.json(f"{thread}/state"))["tasks"]
    assert len(tasks) == 4
    assert {task["id"]: (task["result"], task["interrupts"]) for task in degraded} == {
        task["id"]: (task["result"], task["interrupts"]) for task in tasks
    }


@pytest.mark.parametrize("action", ["interrupt", "rollback"])
@pytest.mark.parametrize("durability", ["async", "exit"])
@in_a_loop
async def test_a_cancelled_run_leaves_a_state_that_needs_no_graph(tmp_path, action, durability):
    async with Gateway(tmp_path / "db", "delta", {"graph": workflow(delta)}) as gateway:
        thread = await start(gateway)
        reached = hanging[thread] = asyncio.Event()
        request = {"assistant_id": "graph", "input": {"messages": "more"}, "durability": durability}
        request["config"] = {"configurable": {"word": "late", "hang": thread}}
        run_id = (await gateway.json(f"{thread}/runs", request))["run_id"]
        await reached.wait()
        await gateway.json(f"{thread}/runs/{run_id}/cancel?wait=true&action={action}", {})
        values = (await gateway.json(f"{thread}/state"))["values"]
        assert len(values["messages"]) == (3 if action == "interrupt" else 2)
        await gateway.restart(graphs={"graph": broken})
        assert (await gateway.json(f"{thread}/state"))["values"] == values


@in_a_loop
async def test_a_deploy_that_stops_a_run_and_breaks_its_graph_hides_no_state(tmp_path):
    async with Gateway(tmp_path / "db", "delta", {"graph": workflow(delta)}) as gateway:
        thread = await start(gateway)
        reached = hanging[thread] = asyncio.Event()
        request = {"assistant_id": "graph", "input": {"messages": "more"}, "durability": "sync"}
        request["config"] = {"configurable": {"word": "late", "hang": thread}}
        await gateway.json(f"{thread}/runs", request)
        await reached.wait()
        values = (await gateway.json(f"{thread}/state"))["values"]
        assert values["log"] == ["note word", "note late"]
        await gateway.restart(graphs={"graph": broken})
        assert (await gateway.json(f"{thread}/state"))["values"] == values


def logging_graph(annotation, steps=3):
    class State(TypedDict):
        log: annotation
        messages: list

    return chain(State, *[lambda _: {"log": ["step"]}] * steps).compile()


def refuse(left, right):
    raise KeyError("schema_version")


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [(list, "no longer has one"), (delta(list, refuse), "KeyError: 'schema_version'")],
    ids=["removed", "raises"],
)
@in_a_loop
async def test_a_reducer_that_cannot_replay_any_more_gives_a_503(tmp_path, annotation, cause):
    graphs = {"graph": logging_graph(delta(list, operator.add))}
    async with Gateway(tmp_path / "db", "delta", graphs) as gateway:
        thread = await start(gateway)
        history = await gateway.json(f"{thread}/history", {"limit": 100})
        await gateway.restart(graphs={"graph": logging_graph(annotation)})
        assert (await gateway.json(f"{thread}/state"))["values"]["log"] == ["step"] * 3
        causes = await read_each(gateway, thread, history)
        assert [cause in detail for detail in causes] == [True, True]
        assert (await gateway.send(f"{thread}/history", {"limit": 100})).status_code == 503


@in_a_loop
async def test_a_plain_graph_takes_over_a_delta_thread(tmp_path):
    async with Gateway(tmp_path / "db", "delta", {"graph": workflow(delta)}) as gateway:
        thread = await start(gateway)
        history = await gateway.json(f"{thread}/history", {"limit": 100})
        await gateway.restart(graphs={"graph": workflow(plain)})
        assert await gateway.json(f"{thread}/history", {"limit": 100}) == history
        replay = {"input": None, "checkpoint_id": history[1]["checkpoint_id"]}
        assert (await run(gateway, thread, **replay))["log"] == ["note word"]


@in_a_loop
async def test_a_full_thread_goes_on_in_delta_mode_and_only_then_meets_the_gate(tmp_path):
    async with Gateway(tmp_path / "db", "full", {"graph": workflow(delta)}) as gateway:
        forged = {"deerflow_checkpoint_channel_mode": "delta"}
        forged["counters_since_delta_snapshot"] = {"log": [1, 1]}
        thread = await start(gateway, plan="hidden", metadata=forged)
        await run(gateway, thread, command={"resume": "yes"}, metadata=forged)
        history = await gateway.json(f"{thread}/history", {"limit": 100})
        assert not any(forged.keys() & state["metadata"].keys() for state in history)

        await gateway.restart("delta")
        assert await gateway.json(f"{thread}/history", {"limit": 100}) == history
        await gateway.restart("full")
        assert await gateway.json(f"{thread}/history", {"limit": 100}) == history

        await gateway.restart("delta")
        assert (await run(gateway, thread))["log"] == [*history[0]["values"]["log"], "note word"]
        await gateway.restart("full")
        assert (await gateway.send(f"{thread}/state")).status_code == 409


@in_a_loop
async def test_delta_mode_stores_a_whole_value_as_often_as_declared_and_at_the_end(tmp_path):
    graph = logging_graph(delta(list, operator.add, every=3), steps=5)
    async with Gateway(tmp_path / "db", "delta", {"graph": graph}) as gateway:
        await start(gateway)
    with SqlSaver.from_conn_string(f"sqlite:///{tmp_path / 'db'}") as saver:
        saved = [row for row in saver.list(None) if "log" in row.checkpoint["channel_values"]]
    assert [row.metadata["step"] for row in saved] == [5, 3]


@both_modes
@pytest.mark.parametrize("durability", ["async", "exit"])
@in_a_loop
async def test_a_transcript_in_a_hidden_subgraph_lasts_over_a_restart(tmp_path, mode, durability):
    class State(TypedDict):
        messages: Annotated[list, transcript_channel()]

    nodes = [lambda _: {"messages": "inside"}, lambda _: {"messages": interrupt("sure?")}]
    box = SimpleNamespace(graphs=[chain(State, *nodes).compile()])

    async def call(values):
        return await box.graphs[0].ainvoke(values)

    async with Gateway(tmp_path / "db", mode, {"graph": chain(State, call)}) as gateway:
        thread = await start(gateway, durability=durability)
        await gateway.restart()
        result = await run(gateway, thread, command={"resume": "yes"}, durability=durability)
    assert [message["content"] for message in result["messages"]] == ["hi", "inside", "yes"]
