"""`store.path`: a store of the project's own."""

import sqlite3
from contextlib import closing

import pytest
from support.forked import Forked
from support.scratch_projects import write_project

GRAPH = """
    from langgraph.graph import StateGraph

    def write(state, *, store):
        store.put(("notes",), "sync", {"by": "graph"})

    async def read(state, *, store):
        return {"keys": sorted(item.key for item in await store.asearch(("notes",)))}

    graph = StateGraph(dict).add_sequence([write, read]).add_edge("__start__", "write")
"""
STORES = """
    from contextlib import asynccontextmanager, contextmanager
    from pathlib import Path
    from langgraph.store.base import SearchOp
    from langgraph.store.memory import InMemoryStore
    from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

    @asynccontextmanager
    async def on_disk():
        async with AsyncSqliteStore.from_conn_string("memories.db") as store:
            await store.setup()
            yield store
        Path("closed").touch()

    class ByText(InMemoryStore):
        '''Compares a prefix as text, as `LIKE 'ann%'` does.'''

        async def abatch(self, ops):
            [op] = ops
            if not isinstance(op, SearchOp):
                return await super().abatch([op])
            [items] = await super().abatch([op._replace(namespace_prefix=())])
            prefix = ".".join(op.namespace_prefix)
            return [[item for item in items if ".".join(item.namespace).startswith(prefix)]]

    by_text = ByText()
    sync_only = lambda: SqliteStore.from_conn_string(":memory:")
    no_store = {}
"""
AUTH = """
    from langgraph_sdk import Auth

    auth = Auth()

    @auth.authenticate
    async def by_name(authorization):
        return authorization

    @auth.on.store
    async def own_namespace(ctx, value):
        value["namespace"] = (ctx.user.identity, *(value["namespace"] or ()))
"""


def project(folder, name, **keys):
    files = {"agent.py": GRAPH, "stores.py": STORES, "users.py": AUTH}
    store = {"path": f"./stores.py:{name}"} | keys.pop("store", {})
    return write_project(folder, files, store=store, **keys)


def test_graphs_and_routes_share_it_and_it_is_closed_at_the_stop(serve, tmp_path):
    server = serve(project(tmp_path, "on_disk", store={"ttl": {"default_ttl": 1}}))
    store = server.sdk.store
    store.put_item(["notes"], "route", {"by": "client"})
    assert server.sdk.runs.wait(None, "agent", input={"a": 1}) == {"keys": ["route", "sync"]}
    assert store.get_item(["notes"], "sync")["value"] == {"by": "graph"}
    assert store.list_namespaces() == {"namespaces": [["notes"]]}
    [found] = store.search_items(["notes"], filter={"by": "client"})["items"]
    store.delete_item(["notes"], found["key"])
    refused = server.http.post("/store/items/search", json={"filter": {"by": {"$like": "c"}}})
    assert (refused.status_code, "$like" in refused.text) == (422, True)
    assert "store.ttl is ignored" in server.log

    server.stop()
    assert (tmp_path / "closed").exists()
    with closing(sqlite3.connect(tmp_path / "memories.db")) as database:
        assert database.execute("SELECT key FROM store").fetchall() == [("sync",)]


def test_users_are_kept_apart_in_it(serve, tmp_path):
    server = serve(project(tmp_path, "by_text", auth={"path": "./users.py:auth"}))

    def post(user, path, method="POST", **body):
        return server.http.request(method, path, json=body, headers={"authorization": user})

    item = {"namespace": ["notes"], "key": "secret", "value": {}}
    assert post("anna", "/store/items", "PUT", **item).status_code == 204
    run = {"assistant_id": "agent", "input": {"a": 1}}
    assert post("ann", "/runs/wait", **run).json() == {"keys": ["sync"]}
    for user, key in {"ann": "sync", "anna": "secret"}.items():
        [found] = post(user, "/store/items/search").json()["items"]
        assert (found["namespace"], found["key"]) == ([user, "notes"], key)
        assert post(user, "/store/namespaces").json() == {"namespaces": [[user, "notes"]]}
    refused = post("ann", "/store/items", "PUT", **item, ttl=1)
    assert (refused.status_code, "does not expire items" in refused.text) == (422, True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no_store", "expected a BaseStore"), ("sync_only", "async"), ("absent", "no variable")],
)
def test_one_that_cannot_be_used_stops_the_start(tmp_path, name, cause):
    with Forked("serve", "--port", 0, cwd=project(tmp_path, name)) as refused:
        assert refused.wait() == 1
        assert f"store.path: cannot use ./stores.py:{name}" in refused.output
        assert cause in refused.output
