"""What a graph is given for a run, and what a client then finds, as on LangChain's Agent Server."""

import asyncio
import ipaddress
import re
import zoneinfo
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pydantic
import pytest
import typing_extensions
from langgraph.config import get_config, get_store
from langgraph.graph import START, StateGraph
from langgraph_sdk.runtime import ServerRuntime
from langsmith import RunTree
from langsmith.client import _dumps_json as dumps_json
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from support.in_process import Gateway, without_logs

from deerflow import jsonio
from deerflow.runtime.auth.users import User


class State(TypedDict, total=False):
    seen: Any


@dataclass
class Plain:
    model: str = "small"


class Model(BaseModel):
    model: str = "small"


class Strict(Model):
    model_config = ConfigDict(extra="forbid")


def graph_of(node, context=None, state=State, **options):
    builder = StateGraph(state, context).add_node("node", node).add_edge(START, "node")
    return builder.compile(**options)


def tells_model(state, runtime):
    return {"seen": runtime.context.model}


def tells_metadata(state, config):
    if state["seen"] == "fail":
        raise LookupError("no such thing")
    return {"seen": config["metadata"]}


@pytest.fixture
def within(tmp_path):
    """Run `scenario(gateway)` against these graphs."""

    def run(scenario, **graphs):
        async def main():
            async with Gateway(tmp_path / "threads.db", "full", graphs) as gateway:
                await scenario(gateway)

        with without_logs():
            asyncio.run(main())

    return run


async def seen(gateway, graph, path="/runs/wait", given=1, **options):
    body = {"assistant_id": graph, "input": {"seen": given}, **options}
    result = await gateway.json(path, body)
    return result.get("seen", result)


def test_a_context_class_is_built_with_its_defaults(within):
    def factory(runtime: ServerRuntime[Plain]):
        model = (running := runtime.execution_runtime) and running.context.model
        return graph_of(lambda _: {"seen": model})

    def postponed(server: "ServerRuntime[Model]", config: "NotImported"):  # noqa: F821
        assert (config["tags"], config["callbacks"]) == ([], None)
        return factory(server)

    graphs = {kind.__name__: graph_of(tells_model, kind) for kind in (Plain, Model, Strict)}
    graphs |= {"factory": factory, "postponed": postponed}

    async def scenario(gateway):
        for name in graphs:
            assert await seen(gateway, name) == "small"
            for given, model in [({"other": 1}, "small"), ({"other": 1, "model": "big"}, "big")]:
                assert await seen(gateway, name, config={"configurable": given}) == model
                if name != "Strict":
                    assert await seen(gateway, name, context=given) == model

    within(scenario, **graphs)


def test_a_context_key_that_the_schema_forbids_fails_the_run_by_name(within):
    forbid = ConfigDict(extra="forbid")

    class Aliased(Strict):
        model: str = Field("small", validation_alias=AliasChoices("model", "llm"))

    @pydantic.dataclasses.dataclass(config=forbid)
    class Checked:
        model: str = "small"

    @pydantic.with_config(forbid)
    @dataclass
    class Configured(Plain):
        pass

    class Closed(typing_extensions.TypedDict, total=False, closed=True):
        model: str

    def factory(runtime: ServerRuntime[Strict]):
        return graph_of(lambda _: {"seen": "big"})

    graphs = {k.__name__: graph_of(tells_model, k) for k in (Strict, Aliased, Checked, Configured)}
    graphs |= {"Closed": graph_of(lambda _: {"seen": "big"}, Closed), "factory": factory}
    sound = {"model": "big", "thread_id": "t", "langgraph_request_id": "r", "__marker": True}

    async def scenario(gateway):
        for name in graphs:
            assert await seen(gateway, name, context=sound) == "big"
            for wait in (0, 0.01):  # a run that waits is read back from the database
                result = await seen(gateway, name, context={"modle": "big"}, after_seconds=wait)
                assert "does not allow modle" in result["__error__"]["message"]
        assert await seen(gateway, "Aliased", context={"llm": "big"}) == "big"
        both = {"model": "big", "other": 1}  # as a retry sends the settings of a run again
        assert await seen(gateway, "Strict", context=both, config={"configurable": both}) == "big"
        made = await gateway.json("/assistants", {"graph_id": "Strict", "context": {"modle": 1}})
        assert "modle" in (await seen(gateway, made["assistant_id"]))["__error__"]["message"]

    within(scenario, **graphs)


def test_a_graph_gets_the_requests_id_and_its_callers_private_keys(within):
    def tells(state, config, runtime):
        at = config["configurable"]
        return {"seen": [at["langgraph_request_id"], at["run_id"], at.get("__a"), runtime.context]}

    async def scenario(gateway):
        request_id, run_id, *_ = await seen(gateway, "g", context={"langgraph_request_id": "mine"})
        assert request_id == run_id
        gateway._http.headers["X-Request-ID"] = "from-proxy"
        options = {"context": {"b": 2}, "config": {"configurable": {"__a": 1}}}
        request_id, _, *rest = await seen(gateway, "g", after_seconds=0.01, **options)
        assert (request_id, rest) == ("from-proxy", [1, {"__a": 1, "b": 2}])

    within(scenario, g=graph_of(tells))


def test_an_exception_group_reports_its_causes(within):
    async def fail(error):
        raise error

    async def in_group(*errors):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(error if asyncio.iscoroutine(error) else fail(error))

    async def node(state):
        if state["seen"] == "base":
            raise BaseExceptionGroup("stopped", [SystemExit("quit")])
        more = [KeyError("k"), KeyError("k")] if state["seen"] == "many" else []
        await in_group(in_group(ConnectionError("gone"), *more))

    async def factory():
        await in_group(ConnectionError("gone"))

    async def scenario(gateway):
        for given, error, message in [
            ("one", "ConnectionError", "gone"),
            ("many", "ConnectionError", "gone (also KeyError: 'k')"),
            ("base", "SystemExit", "quit"),
        ]:
            result = await seen(gateway, "g", given=given)
            assert result["__error__"] == {"error": error, "message": message}
        assert "ConnectionError: gone" in (await seen(gateway, "factory"))["__error__"]["message"]
        body = {"assistant_id": "g", "input": {"seen": 1}, "stream_mode": ["tasks", "debug"]}
        assert "ExceptionGroup" not in (await gateway.send("/runs/stream", body)).text

    within(scenario, g=graph_of(node), factory=factory)


def test_a_user_can_be_read_as_a_mapping_and_a_model_but_a_trace_gets_no_token():
    user = User.of({"identity": "ada", "token": "secret"})
    assert user.dict() == user.model_dump() == user.model_dump(mode="json") == dict(user)
    assert (len(user), user.values(), user.dict()["token"]) == (5, [*dict(user).values()], "secret")
    user.dict().clear()
    traced = dumps_json({"langgraph_auth_user": user})
    assert (b"ada" in traced, b"secret" in traced) == (True, False)


def test_a_context_may_have_keys_that_the_server_sets_in_configurable(within):
    def tells_both(state, config, runtime):
        return {"seen": [runtime.context["thread_id"], config["configurable"]["thread_id"]]}

    async def scenario(gateway):
        options = {"if_not_exists": "create", "context": {"thread_id": "mine"}}
        assert await seen(gateway, "g", "/threads/t/runs/wait", **options) == ["mine", "t"]

    within(scenario, g=graph_of(tells_both))


def test_a_factory_has_the_store_and_knows_a_run_from_a_read(within):
    calls = []

    def plain(config):
        calls.append(config["configurable"]["__is_for_execution__"])
        word = get_store().get(("settings",), get_config()["configurable"]["graph_id"]).value
        return graph_of(lambda _: {"seen": word}).with_config(config)

    @asynccontextmanager
    async def managed(config):
        yield await asyncio.to_thread(plain, config)

    async def scenario(gateway):
        for name in ("plain", "managed"):
            calls.clear()
            await gateway._app.state.store.aput(("settings",), name, {"name": name})
            path = f"/threads/{name}/runs/wait"
            assert await seen(gateway, name, path, if_not_exists="create") == {"name": name}
            await gateway.json(f"/assistants/{name}/graph")
            assert calls == [True, False]

    within(scenario, plain=plain, managed=managed)


def test_a_field_without_a_json_form_leaves_the_others_in_the_schema(within):
    class Typed(TypedDict):
        count: int
        signal: asyncio.Event

    class Modelled(BaseModel, arbitrary_types_allowed=True):
        count: int
        signal: asyncio.Event

    kinds = {"typed": Typed, "modelled": Modelled}

    async def scenario(gateway):
        for name in kinds:
            schemas = await gateway.json(f"/assistants/{name}/schemas")
            for part in ("input_schema", "state_schema"):
                fields = schemas[part]["properties"]
                assert (fields["count"]["type"], fields["signal"].get("type")) == ("integer", None)

    within(scenario, **{name: graph_of(lambda _: {}, state=kind) for name, kind in kinds.items()})


def test_a_graph_that_cannot_be_drawn_says_why(within):
    async def scenario(gateway):
        response = await gateway.send("/assistants/g/graph")
        assert (response.status_code, "KeyError: 'id'" in response.text) == (400, True)

    state = Annotated[list, lambda old, new: [*old, (new or {})["id"]]]
    within(scenario, g=graph_of(lambda _: {"id": 1}, state=state))


def test_a_batch_takes_options_as_the_javascript_client_spells_them(within):
    async def scenario(gateway):
        send = {"lg_name": "Send", "node": "node", "args": {"seen": "sent"}}
        await seen(gateway, "g", "/threads/t/runs/wait", if_not_exists="create")
        batch = [
            {"assistantId": "g", "input": {"seen": 1}, "interruptBefore": "*"},
            {"assistantId": "g", "threadId": "t", "command": {"goto": send}},
        ]
        results = [
            await gateway.json(f"/threads/{run['thread_id']}/runs/{run['run_id']}/join")
            for run in await gateway.json("/runs/batch", batch)
        ]
        assert results == [{"seen": 1}, {"seen": ["sent"]}]

    within(scenario, g=graph_of(lambda state: {"seen": [state["seen"]]}))


def test_a_callers_trace_reaches_the_graph(within):
    def tells_trace(state, config):
        return {"seen": {k: v for k, v in config["configurable"].items() if "langsmith" in k}}

    async def scenario(gateway):
        parent = RunTree(name="a", session_name="my app", tags=["x", "y"])
        parent.add_metadata({"note": "a,b=c"})
        gateway._http.headers.update(parent.to_headers())
        assert await seen(gateway, "g") == {
            "langsmith-trace": parent.dotted_order,
            "langsmith-project": "my app",
            "langsmith-tags": ["x", "y"],
            "langsmith-metadata": {"note": "a,b=c"},
        }

    within(scenario, g=graph_of(tells_trace))


def test_a_threads_metadata_reaches_its_runs_below_their_own(within):
    async def scenario(gateway):
        metadata = {"user": "ada", "topic": "old", "run_id": "x", "checkpoint_ns": "x", "step": 9}
        await gateway.json("/threads", {"thread_id": "t", "metadata": metadata})
        given = await seen(gateway, "g", "/threads/t/runs/wait", metadata={"topic": "new"})
        (run,), state = (
            await gateway.json("/threads/t/runs"),
            await gateway.json("/threads/t/state"),
        )
        for found in (given, run["metadata"], state["metadata"]):
            assert (found["user"], found["topic"]) == ("ada", "new")
        assert (given["run_id"], state["metadata"]["step"]) == (run["run_id"], 1)
        assert (await gateway.json("/threads/t"))["metadata"]["topic"] == "old"

    within(scenario, g=graph_of(tells_metadata))


def test_a_thread_that_a_run_makes_is_found_by_the_runs_metadata(within):
    async def scenario(gateway):
        mine = {"metadata": {"user": "ada"}}
        await seen(gateway, "g", "/threads/t/runs/wait", if_not_exists="create", **mine)
        await seen(gateway, "g", on_completion="keep", **mine)
        await seen(gateway, "g", **mine)
        assert await gateway.json("/threads/count", mine) == 2
        claim = {"metadata": {"user_id": "ada", "topic": "a"}, "if_not_exists": "create"}
        await seen(gateway, "g", "/api/threads/u/runs/wait", **claim)
        kept = (await gateway.json("/api/threads/u"))["metadata"]
        assert (kept["topic"], "user_id" in kept) == ("a", False)

    within(scenario, g=graph_of(tells_metadata))


def test_a_thread_has_its_last_runs_error_until_it_goes_on(within):
    async def scenario(gateway):
        await seen(gateway, "g", "/threads/t/runs/wait", "fail", if_not_exists="create")
        error = {"error": "LookupError", "message": "no such thing"}
        assert (await gateway.json("/threads/t"))["error"] == error
        assert (await gateway.json("/threads/search", {"status": "error"}))[0]["error"] == error
        await gateway.json("/threads/t/state", {"values": {"seen": 2}, "as_node": "node"})
        assert (await gateway.json("/threads/t"))["error"] is None
        assert (await gateway.json("/threads/t/state"))["metadata"]["graph_id"] == "g"

    within(scenario, g=graph_of(tells_metadata))


def test_a_stream_has_values_by_default_and_names_an_unnamed_graph_by_its_id(within):
    async def stream(gateway, graph, modes):
        body = {"assistant_id": graph, "input": {"seen": 1}, "stream_mode": modes}
        return (await gateway.send("/runs/stream", body)).text

    async def scenario(gateway):
        assert "event: values" in await stream(gateway, "g", [])
        assert '"name":"g"' in await stream(gateway, "g", ["events"])
        assert '"name":"Own"' in await stream(gateway, "named", ["events"])

    within(scenario, g=graph_of(tells_metadata), named=graph_of(tells_metadata, name="Own"))


def test_the_graphs_own_assistants_follow_the_project(within):
    graph = graph_of(tells_metadata)

    async def names(gateway):
        return {found["name"] for found in await gateway.json("/assistants/search", {})}

    async def scenario(gateway):
        await gateway.json("/assistants", {"graph_id": "old", "name": "mine"})
        await gateway.restart(graphs={"new": graph})
        assert await names(gateway) == {"new", "mine"}
        runtime = gateway._app.state.runtime
        runtime.graphs.descriptions["new"] = "Reads the web"
        await runtime.assistants.register_graphs()
        assert (await gateway.json("/assistants/new"))["description"] == "Reads the web"

    within(scenario, old=graph)


def test_what_a_checkpoint_can_hold_has_a_json_form():
    values = [re.compile("a+"), ipaddress.ip_interface("10.0.0.1/8"), zoneinfo.ZoneInfo("UTC")]
    assert jsonio.loads(jsonio.dumps(values)) == ["a+", "10.0.0.1/8", "UTC"]
