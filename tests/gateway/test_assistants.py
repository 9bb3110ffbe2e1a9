"""Assistants, and what their graphs look like."""

import uuid

from support import talking
from support.talking import new_thread, refusal

server = talking.server_fixture()


def total(sdk, assistant, **options):
    return sdk.runs.wait(None, assistant["assistant_id"], input={"total": 0}, **options)["total"]


def test_each_graph_has_an_assistant_with_the_same_id_everywhere(shared_server):
    full, delta = (shared_server("core", mode).sdk for mode in ("full", "delta"))
    (found,) = full.assistants.search(graph_id="chat", metadata={"created_by": "system"})
    assert found == full.assistants.get("chat")
    assert found["assistant_id"] == delta.assistants.get("chat")["assistant_id"]


def test_creation_refuses_a_taken_id_and_an_unknown_graph(server):
    assistants = server.sdk.assistants
    made = assistants.create("counter")
    same = {"assistant_id": made["assistant_id"], "name": "other"}
    assert (made["name"], made["version"]) == ("Untitled", 1)
    assert refusal(assistants.create, "counter", **same)[0] == 409
    assert assistants.create("counter", if_exists="do_nothing", **same) == made
    assert refusal(assistants.create, "nope")[0] == 404
    both = {"context": {"a": 1}, "config": {"configurable": {"b": 2}}}
    assert refusal(assistants.create, "counter", **both)[0] == 400


def test_runs_use_the_latest_version_and_may_override_it(server):
    sdk = server.sdk
    made = sdk.assistants.create("counter", context={"step": 2}, metadata={"a": 1})
    name = made["assistant_id"]
    assert (total(sdk, made), total(sdk, made, context={"step": 7})) == (2, 7)
    second = sdk.assistants.update(name, context={"step": 3}, metadata={"b": 2})
    assert (second["version"], second["metadata"], total(sdk, made)) == (2, {"a": 1, "b": 2}, 3)
    assert sdk.assistants.set_latest(name, 1)["context"] == {"step": 2}
    assert total(sdk, made) == 2
    assert sdk.assistants.update(name, name="third")["version"] == 3
    assert [v["version"] for v in sdk.assistants.get_versions(name)] == [3, 2, 1]
    assert [v["version"] for v in sdk.assistants.get_versions(name, {"b": 2})] == [2]
    assert refusal(sdk.assistants.set_latest, name, 9)[0] == 404


def test_search_filters_sorts_selects_and_pages(server):
    assistants, mine = server.sdk.assistants, {"test": uuid.uuid4().hex}
    for graph, name in [("chat", "Beta"), ("counter", "Alpha"), ("chat", "Gamma")]:
        assistants.create(graph, name=name, metadata=mine)

    def names(**options):
        return [a["name"] for a in assistants.search(metadata=mine, select=["name"], **options)]

    assert names() == ["Gamma", "Alpha", "Beta"]
    assert names(sort_by="name", sort_order="asc", offset=1, limit=1) == ["Beta"]
    assert (names(graph_id="counter"), names(name="AMM")) == (["Alpha"], ["Gamma"])
    assert assistants.count(metadata=mine, graph_id="chat") == 2
    assert assistants.search(metadata=mine, limit=2, response_format="object")["next"] == "2"


def test_deletion_takes_the_threads_only_when_asked(server):
    sdk = server.sdk
    a, b = (sdk.assistants.create("chat")["assistant_id"] for _ in range(2))
    kept, gone = (new_thread(sdk, "hi", graph=assistant) for assistant in (a, b))
    sdk.assistants.delete(a)
    sdk.assistants.delete(b, delete_threads=True)
    assert refusal(sdk.assistants.get, a)[0] == refusal(sdk.threads.get, gone)[0] == 404
    assert sdk.threads.get(kept)["values"]["title"] == "hi"
    assert refusal(sdk.runs.create, kept, a)[0] == 404


def test_a_graph_is_drawn_with_or_without_its_subgraphs(server):
    def nodes(**options):
        return {n["id"] for n in server.sdk.assistants.get_graph("nested", **options)["nodes"]}

    assert nodes() == {"__start__", "child", "__end__"}
    assert nodes(xray=True) == nodes(xray=1) >= {"child:ask", "child:act"}
    assert list(server.sdk.assistants.get_subgraphs("nested")) == ["child"]
    assert list(server.sdk.assistants.get_subgraphs("nested", "child")) == ["child"]
    assert refusal(server.sdk.assistants.get_subgraphs, "nested", "nope")[0] == 404


def test_schemas_describe_state_and_context(server):
    schemas = server.sdk.assistants.get_schemas("counter")
    assert schemas["context_schema"]["properties"]["step"]["default"] == 1
    for name in ("input_schema", "output_schema", "state_schema"):
        assert schemas[name]["properties"]["total"]["type"] == "integer"
    assert "messages" in server.sdk.assistants.get_schemas("chat")["state_schema"]["properties"]
