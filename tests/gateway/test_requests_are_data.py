"""Nothing in a request becomes an object of its choosing, or a setting of the server's."""

import asyncio
from typing import Annotated, Any, TypedDict

import ormsgpack
import pytest
from langgraph.graph import StateGraph, add_messages
from langgraph.types import interrupt
from support.in_process import Gateway, without_logs

from deerflow.runtime.checkpoint_mode import MARKER_KEY

built = []


class Canary:
    def __init__(self, *arguments, **named):
        built.append(arguments or named)


class State(TypedDict, total=False):
    data: Any
    seen: Any
    messages: Annotated[list, add_messages]


def types_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {type(value).__name__}.union(*map(types_in, inner))


async def look(state, config, runtime):
    item = await runtime.store.aget(("notes",), "a")
    settings = config["configurable"]
    given = [state.get("data"), item and item.value, settings.get("data"), runtime.context]
    if state.get("seen") == "ask":
        given.append(interrupt("?"))
    claims = sorted(key for key, value in settings.items() if value == "claimed")
    return {"seen": {"types": sorted(types_in(given)), "claims": claims}}


GRAPHS = {"look": StateGraph(State).add_node(look).add_edge("__start__", "look")}
PLAIN = {"dict", "list", "str", "int", "NoneType"}
EXTENSION = ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb([__name__, "Canary", "x"])))
PAYLOADS = [
    {"lc": 2, "type": "constructor", "id": [__name__, "Canary"], "args": ["x"]},
    {"lc": 1, "type": "constructor", "id": [__name__, "Canary"], "kwargs": {"a": "x"}},
    {"lc": 2, "type": "constructor", "id": ["langgraph", "types", "Send"], "args": ["look", {}]},
    {"lc": 2, "type": "constructor", "id": ["uuid", "UUID"], "args": ["0" * 32]},
    {"lc": 1, "type": "secret", "id": ["PATH"]},
    {"lg_name": "Command", "goto": "look", "update": {}},
    EXTENSION.decode("latin-1"),
    ["msgpack", list(EXTENSION)],
]


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_what_looks_like_a_serialized_object_stays_data(tmp_path, mode):
    data, path = {"all": PAYLOADS}, "/threads/t"
    run = {"assistant_id": "look", "context": {"data": data}, "metadata": {"data": data}}

    async def scenario():
        async with Gateway(tmp_path / "threads.db", mode, GRAPHS) as gateway:
            step = {"updates": [{"values": {"data": data}, "as_node": "look"}]}
            seeded = {"metadata": {"graph_id": "look", "data": data}, "supersteps": [step]}
            await gateway.json("/threads", {"thread_id": "t", **seeded})
            item = {"namespace": ["notes"], "key": "a", "value": data}
            assert (await gateway._http.put("/store/items", json=item)).is_success
            await gateway.json(f"{path}/runs/wait", run | {"input": {"seen": "ask"}})
            for given in [
                {"command": {"resume": data}},
                {"input": {"data": data}},
                {"command": {"update": {"data": data}, "goto": "look"}},
                {"command": {"goto": {"node": "look", "input": {"data": data}}}},
            ]:
                await gateway.restart()  # so that everything is decoded from the disk
                result = await gateway.json(f"{path}/runs/wait", run | given)
                assert set(result["seen"]["types"]) <= PLAIN
                assert result["data"] == data
            for payload in PAYLOADS[:3]:
                await gateway.send(f"{path}/runs/wait", run | {"input": {"messages": [payload]}})
            await gateway.json(f"/api{path}/state", {"values": {"data": data}})
            await gateway.restart()
            assert (await gateway.json(f"{path}/state"))["values"]["data"] == data
            await gateway.json(f"{path}/history", {"limit": 100})
            assert (await gateway.json(f"{path}/runs"))[0]["metadata"]["data"] == data
            packed = {"content-type": "application/msgpack"}
            refusal = await gateway._http.post(f"{path}/state", content=EXTENSION, headers=packed)
            assert refusal.status_code == 422

    with without_logs():
        asyncio.run(scenario())
    assert built == []


def test_no_request_sets_a_key_of_the_server_or_of_langgraph(tmp_path):
    names = [
        *("thread_id", "run_id", "assistant_id", "graph_id", "checkpoint_ns", "checkpoint_map"),
        *("__pregel_checkpointer", "__pregel_runtime", "__pregel_resuming", "__pregel_send"),
        *("__deerflow_checkpoint_channel_mode", "__deerflow_server_runtime"),
        *("langgraph_auth_user", "langgraph_auth_user_id", "langgraph_auth_permissions"),
        "harmless",
    ]
    claims = dict.fromkeys(names, "claimed")
    marks = {MARKER_KEY: "delta", "counters_since_delta_snapshot": {"messages": [1, 1]}}
    marks |= {"step": "claimed", "source": "claimed", "langgraph_auth_user_id": "claimed"}

    async def scenario():
        async with Gateway(tmp_path / "threads.db", "full", GRAPHS) as gateway:
            made = await gateway.json("/assistants", {"graph_id": "look", "context": claims})
            await gateway.json("/api/threads", {"thread_id": "t", "metadata": marks})
            for given in [
                {"assistant_id": made["assistant_id"]},
                {"config": {"configurable": claims, "metadata": marks}},
                {"config": claims},
                {"context": claims, "metadata": marks},
            ]:
                body = {"assistant_id": "look", "input": {}} | given
                result = await gateway.json("/threads/t/runs/wait", body)
                assert result["seen"]["claims"] == ["harmless"]
            for state in await gateway.json("/threads/t/history", {"limit": 100}):
                assert "claimed" not in state["metadata"].values()

            for channel in ("__pregel_tasks", "__interrupt__", "__error__", "__resume__"):
                command = {"update": {channel: [{"node": "look", "arg": {}}]}}
                await gateway.send(
                    "/threads/t/runs/wait", {"assistant_id": "look", "command": command}
                )
                await gateway.json("/threads/t/history", {"limit": 100})
                after = {"assistant_id": "look", "input": {"data": channel}}
                assert (await gateway.json("/threads/t/runs/wait", after))["data"] == channel

    with without_logs():
        asyncio.run(scenario())
