"""The router in another application. That application is the example of docs/embedding.md."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.testclient import TestClient
from support.servers import ROOT, clean_environment
from support.talking import texts, user

from app.gateway import services
from app.gateway.routers import threads
from deerflow.checkpoint import SqlSaver
from deerflow.persistence.database import Database
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.runs.store.sql import SqlRunStore

THREAD = "/api/threads/t1"


@pytest.fixture
def api():
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.S)[1]
    exec(source, module := {})
    yield module["api"]
    services.use_graphs(GraphRegistry())


@pytest.fixture
def client(api):
    with TestClient(api, raise_server_exceptions=False) as client:
        yield client


def say(client, *prompts):
    for text in prompts:
        assert client.post("/say/t1", params={"text": text}).json() == f"You said: {text}"


def checkpoints(api):
    return list(api.state.checkpointer.list(None))


@pytest.mark.parametrize("mode", ["full", "delta"])
@pytest.mark.parametrize("storage", ["memory", "sql"])
def test_a_thread_without_a_row_is_read_edited_and_deleted(api, client, mode, storage, request):
    api.state.checkpoint_channel_mode = mode
    if storage == "sql":
        database = Database("sqlite://")
        request.addfinalizer(database.close)
        api.state.checkpointer = SqlSaver(database)
        api.state.thread_store = SqlThreadMetaStore(database)
        api.state.run_manager = RunManager(SqlRunStore(database))
    say(client, "a", "b")
    said = ["a", "You said: a", "b", "You said: b"]
    assert texts(client.get(THREAD).json()["values"]) == said
    history = client.post(f"{THREAD}/history").json()
    assert [texts(entry["values"]) for entry in history] == [said[:n] for n in (4, 3, 2, 2, 1, 0)]
    assert client.post("/api/threads/search").json() == []

    client.patch(THREAD, json={"metadata": {"k": 1}})
    client.post(f"{THREAD}/state", json={"values": user("only") | {"title": "T"}})
    say(client, "c")
    assert texts(client.get(f"{THREAD}/state").json()["values"]) == ["only", "c", "You said: c"]
    (found,) = client.post("/api/threads/search", json={"metadata": {"k": 1}}).json()
    assert found["values"] == {"title": "T"}

    assert client.delete(THREAD).json()["success"] is True
    assert (client.get(THREAD).status_code, checkpoints(api)) == (404, [])


def test_a_refresh_brings_search_up_to_date(api, client):
    async def refresh():
        service = services.thread_service(SimpleNamespace(app=api))
        await service.refresh(await service.get("t1"))

    made = client.post("/api/threads", json={"thread_id": "t1"}).json()
    say(client, "a")
    client.portal.call(refresh)
    assert client.post("/api/threads/search").json()[0]["updated_at"] > made["updated_at"]


def test_the_gate_stands_over_any_checkpointer(api, client):
    say(client, "a")
    before = checkpoints(api)
    api.state.checkpoint_channel_mode = "full"
    for answer in [
        client.get(THREAD),
        client.get(f"{THREAD}/state"),
        client.post(f"{THREAD}/history"),
        client.post(f"{THREAD}/state", json={"values": {"title": "x"}}),
    ]:
        assert (answer.status_code, "t1 requires delta mode" in answer.text) == (409, True)
    assert checkpoints(api) == before


def test_reads_degrade_and_writes_fail_once_the_factory_breaks(api, client):
    def broken(config):
        raise RuntimeError("no model")

    api.state.checkpoint_channel_mode = "full"
    say(client, "a")
    healthy = client.get(f"{THREAD}/state")
    services.use_graphs(GraphRegistry({"echo": broken}))
    degraded = client.get(f"{THREAD}/state")
    assert degraded.json()["values"]["messages"] == healthy.json()["values"]["messages"]
    assert degraded.headers["x-deerflow-degraded"] == "true"
    write = client.post(f"{THREAD}/state", json={"values": {"title": "x"}})
    assert (write.status_code, "no model" in write.text) == (503, True)


def test_a_write_fails_closed_if_the_threads_row_cannot_be_read(api, client):
    class Unreachable(type(api.state.thread_store)):
        async def get(self, thread_id):
            raise ConnectionError

    say(client, "a")
    before = checkpoints(api)
    api.state.thread_store = Unreachable(api.state.store)
    assert client.post(f"{THREAD}/state", json={"values": {"title": "x"}}).status_code == 500
    assert checkpoints(api) == before


def test_the_hosts_dependencies_guard_the_routes(api):
    def require_key(request: Request):
        if request.headers.get("x-key") != "k":
            raise HTTPException(401)

    host = FastAPI()
    host.state = api.state
    host.include_router(threads.router, dependencies=[Depends(require_key)])
    with TestClient(host) as client:
        assert client.post("/api/threads").status_code == 401
        assert client.post("/api/threads", headers={"x-key": "k"}).status_code == 200


def test_an_application_with_its_own_app_package_embeds_the_gateway_by_its_second_name(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.S)[1]
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").touch()
    (tmp_path / "app" / "main.py").write_text(example)
    script = """
from fastapi.testclient import TestClient
from app.main import api
with TestClient(api) as http:
    http.post("/say/t1?text=hello")
    print(http.get("/api/threads/t1/state").json()["values"]["messages"][-1]["content"])
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True)
    assert done.stdout == b"You said: hello\n", done.stderr.decode()
