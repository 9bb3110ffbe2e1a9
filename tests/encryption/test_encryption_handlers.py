"""A project's handlers give each tenant a key, which can be withdrawn."""

import base64
import json
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from support.a2a_calls import Agent
from support.command_helpers import connected
from support.encrypting import (
    PROJECT,
    last_text,
    plant,
    prompt,
    run_command,
    seen_by,
    stored_markers,
)
from support.mailing import Box
from support.receivers import receiver as receiver
from support.servers import eventually
from support.tenants import Tenant

from deerflow.errors import KeyUnavailableError
from deerflow.persistence import tables
from deerflow.persistence.encryption import handlers
from deerflow.persistence.encryption.primitives import key_id_in

HANDLERS = PROJECT / "handlers.json"


@pytest.fixture
def kms(tmp_path):
    (folder := tmp_path / "kms").mkdir()
    for tenant in ("acme", "bolt"):
        (folder / tenant).write_bytes(Fernet.generate_key())
    return folder


def environment(kms, seconds=60):
    return {"KMS": str(kms), "DEERFLOW_ENCRYPTION_CACHE_SECONDS": str(seconds)}


def contexts(url):
    with connected(url) as connection:
        return [*map(json.loads, connection.scalars(sa.select(tables.tenant_keys.c.context)))]


def test_all_content_is_encrypted_and_the_kms_is_asked_once(serve, database_url, receiver, kms):
    server = serve(HANDLERS, database=database_url, env=environment(kms))
    threads = plant(server, receiver)
    ann = Tenant(server, "acme.ann")
    before = seen_by(ann, threads)
    assert stored_markers(database_url) == set()
    assert (kms / "calls").read_text().splitlines() == ["encrypt acme", "decrypt acme"]
    server.restart(signal.SIGKILL)
    assert seen_by(ann, threads) == before
    assert len((kms / "calls").read_text().splitlines()) == 3

    made = last_text(ann.run(threads[0], "chat", prompt("delegate")))
    assert ann.status("GET", f"/threads/{made}") == 200
    assert contexts(database_url) == [{"tenant": "acme"}]


def test_a_withdrawn_key_stops_one_tenant(serve, database_url, receiver, kms, tmp_path):
    env = environment(kms, seconds=1)
    server = serve(HANDLERS, database=database_url, env=env)
    threads = plant(server, receiver)
    ann, bob = Tenant(server, "acme.ann"), Tenant(server, "bolt.bob")
    bob.run(bobs := bob.thread(), "chat", prompt("say one"))
    before = seen_by(ann, threads)
    assert "fail" in str(ann("POST", "/api/threads/search", {}))  # a title from a first prompt
    (kms / "acme").rename(kms / "withdrawn")

    eventually(lambda: ann.status("GET", f"/threads/{threads[0]}/state") == 409, timeout=5)
    for method, path, body in [
        *[("GET", f"/threads/{threads[0]}{end}", None) for end in ("", "/history", "/runs")],
        ("POST", f"/threads/{threads[0]}/runs/wait", {"assistant_id": "chat", "input": {}}),
        ("POST", f"/threads/{threads[0]}/copy", None),
        ("PATCH", f"/threads/{threads[0]}", {"metadata": {"a": 1}}),
        ("POST", "/threads", {}),
        ("POST", "/store/items/search", {"namespace_prefix": ["n"]}),
    ]:
        answer = ann.send(method, path, body)
        assert answer.status_code == 409, path
        assert 'key for {"tenant":"acme"} is not available' in answer.json()["detail"]
    listed = ann("POST", "/threads/search", {})
    assert (len(listed), "MARK" in str(listed)) == (len(threads), False)
    assert not any(each["values"].get("title") for each in ann("POST", "/api/threads/search", {}))
    assert len(bob.run(bobs, "chat", prompt("say two"))["messages"]) == 4
    printed = run_command(tmp_path, database_url, "doctor", env=env, project=HANDLERS, status=1)
    assert f"Thread {threads[0]} cannot be read" in printed

    server.restart()
    assert len(bob.run(bobs, "chat", prompt("say three"))["messages"]) == 6
    (kms / "withdrawn").rename(kms / "acme")
    eventually(lambda: ann.status("GET", f"/threads/{threads[0]}/state") == 200, timeout=5)
    assert seen_by(ann, threads) == before

    (kms / "acme").unlink()
    eventually(lambda: ann.status("GET", f"/threads/{threads[0]}") == 409, timeout=5)
    assert bob.status("DELETE", f"/threads/{threads[0]}") == 404
    for path in [
        *(f"/threads/{each}" for each in threads),
        f"/assistants/{before['/assistants/search'][0]['assistant_id']}",
        f"/runs/crons/{before['/runs/crons/search'][0]['cron_id']}",
    ]:
        assert ann.status("DELETE", path) == 204, path
    assert ann.status("DELETE", "/store/items", {"namespace": ["n"], "key": "k"}) == 204
    assert ann("POST", "/threads/search", {}) == []


def test_a_run_waits_for_its_key_and_goes_on(serve, database_url, kms):
    server = serve(HANDLERS, database=database_url, env=environment(kms, seconds=1))
    ann = Tenant(server, "acme.ann")
    body = {"assistant_id": "chat", "input": prompt("await go"), "durability": "sync"}
    run_id = ann("POST", f"/threads/{(thread := ann.thread())}/runs", body)["run_id"]
    eventually(lambda: ann("GET", f"/threads/{thread}/state")["next"] == ["answer"])
    (kms / "acme").rename(kms / "withdrawn")
    eventually(lambda: ann.status("GET", f"/threads/{thread}") == 409, timeout=5)
    (kms / "go").touch()

    def status():
        with connected(database_url) as connection:
            return connection.scalar(sa.select(tables.runs.c.status))

    eventually(lambda: status() == "pending")
    (kms / "withdrawn").rename(kms / "acme")
    eventually(lambda: status() == "success")
    values = ann("GET", f"/threads/{thread}/runs/{run_id}/join")
    assert [message["content"] for message in values["messages"]] == ["await go", "go"]


def test_runs_are_cancelled_without_their_key(serve, database_url, receiver, kms):
    env = environment(kms, seconds=1) | {"DEERFLOW_SERVER_SWEEP_SECONDS": "0.1"}
    server = serve(HANDLERS, database=database_url, env=env)
    ann = Tenant(server, "acme.ann")
    kept, deleted = ann.thread(), ann.thread()
    before = ann.run(kept, "chat", prompt("say one"))

    def start(thread, text, **options):
        body = {"assistant_id": "chat", "input": prompt(text), "multitask_strategy": "enqueue"}
        run = ann("POST", f"/threads/{thread}/runs", body | options)
        return f"/threads/{thread}/runs/{run['run_id']}"

    def busy():
        return {each["thread_id"] for each in ann("POST", "/threads/search", {"status": "busy"})}

    running = start(kept, "await MARK-prompt", durability="sync", stream_mode=["custom"])
    waiting = start(kept, "say never", after_seconds=3600, webhook=receiver.url)
    start(deleted, "say never", after_seconds=3600)
    sender, mailed = (Box(server, "chat", headers=ann.headers) for _ in range(2))
    start(mailed.id, "say never", after_seconds=3600)
    sender.pair(mailed)
    sender.send("hello")
    eventually(lambda: ann("GET", f"/threads/{kept}/state")["next"] == ["answer"])
    (kms / "acme").rename(kms / "withdrawn")
    eventually(lambda: ann.status("GET", f"/threads/{kept}") == 409, timeout=5)

    assert Tenant(server, "bolt.bob").status("POST", f"{running}/cancel") == 404
    ann("POST", f"{running}/cancel", action="rollback", wait="true")
    assert busy() == {kept, deleted, mailed.id}
    ann("POST", f"/api{waiting}/cancel", wait="true")
    assert busy() == {deleted, mailed.id}
    ann("POST", "/runs/cancel", {"status": "all"})
    assert busy() == set()
    assert stored_markers(database_url) == set()
    assert ann.status("DELETE", f"/threads/{deleted}") == 204

    (kms / "withdrawn").rename(kms / "acme")
    eventually(lambda: ann.status("GET", f"/threads/{kept}") == 200, timeout=5)
    *old, asked, answered = ann.run(kept, "chat", prompt("say two"))["messages"]
    assert (old, asked["content"], answered["content"]) == (before["messages"], "say two", "two")
    assert (ann.status("GET", running), ann("GET", waiting)["status"]) == (404, "interrupted")
    assert receiver.next_payload()["status"] == "interrupted"
    eventually(lambda: mailed.states() == ["delivered"])


def test_a_kms_that_hangs_holds_up_no_other_tenant(serve, database_url, kms):
    env = environment(kms) | {"DEERFLOW_SERVER_MAX_CONCURRENT_RUNS": "1"}
    server = serve(HANDLERS, database=database_url, env=env)
    ann, bob = Tenant(server, "acme.ann"), Tenant(server, "bolt.bob")
    threads = [ann.thread(secret=number) for number in range(12)]
    body = {"assistant_id": "chat", "input": prompt("await go")}
    run = f"/threads/{threads[0]}/runs/{ann('POST', f'/threads/{threads[0]}/runs', body)['run_id']}"
    (kms / "acme.hangs").touch()
    server.restart()  # which has no key cached, and resumes the run
    (kms / "go").touch()
    with ThreadPoolExecutor(len(threads)) as pool:
        reads = [pool.submit(ann.status, "GET", f"/threads/{each}/history") for each in threads]
        bob.run(bobs := bob.thread(), "chat", prompt("say one"), after_seconds=1)
        assert last_text(bob("GET", f"/threads/{bobs}/history")[0]["values"]) == "one"
        assert not any(read.done() for read in reads)
        (kms / "acme.hangs").unlink()
        assert {read.result() for read in reads} == {200}
    assert last_text(ann("GET", f"{run}/join")) == "go"

    server.restart()  # so that a page needs more answers than it steps back for
    found = ann("POST", "/threads/search", {"limit": 20})
    assert sorted(each["metadata"]["secret"] for each in found) == [*range(12)]


def test_a_handler_that_blocks_is_given_up_and_not_waited_for_again(monkeypatch):
    monkeypatch.setattr(handlers, "_TIMEOUT_SECONDS", 0.05)
    calls, back = handlers.HandlerCalls(cache_seconds=0.001), threading.Event()

    async def blocking(_, given):
        back.wait()
        return given

    def ask(may_wait=False):
        try:
            return calls.ask(blocking, {}, ("a", "b"), b"key", may_wait=may_wait).value
        except KeyUnavailableError as error:
            return str(error)

    assert "has not returned" in ask(may_wait=True)
    threading.Event().wait(0.002)  # after which it is asked again
    assert "has not returned" in ask()
    back.set()
    eventually(lambda: ask(may_wait=True) == b"key")
    calls.close()


def test_pruning_waits_for_a_key_and_other_threads_expire(serve, kms):
    env = environment(kms) | {"DEERFLOW_SERVER_SWEEP_SECONDS": "0.05"}
    server = serve(HANDLERS, env=env)
    ann = Tenant(server, "acme.ann")
    for strategy in ("keep_latest", "delete"):
        ann("POST", "/threads", {"ttl": {"ttl": 60, "strategy": strategy}})
    server.stop()
    (kms / "acme").unlink()
    with connected(server.database) as connection:
        connection.execute(sa.update(tables.threads).values(expires_at=tables.threads.c.created_at))
    server.start()

    def are_due():
        with connected(server.database) as connection:
            due = tables.threads.c.expires_at == tables.threads.c.created_at
            return connection.scalars(sa.select(due)).all()

    eventually(lambda: are_due() == [False])
    assert "cannot expire" not in server.log


def test_every_way_to_a_new_thread_has_its_tenant(serve, kms):
    server = serve(HANDLERS, env=environment(kms))
    for name in ("acme.ann", "bolt.bob"):
        user, context = Tenant(server, name), base64.b64encode(b'{"region": "eu"}').decode()
        user.headers["X-Encryption-Context"] = context
        call = {"name": "chat", "arguments": prompt("ask")}
        rpc = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        user.send("POST", "/mcp", rpc, {"accept": "application/json, text/event-stream"})
        (agent := Agent(server, "chat", name)).user.headers |= user.headers
        agent.send("say so")
        said = [{"id": "m", "role": "user", "content": "say so"}]
        user.send("POST", "/ag-ui/chat", {"threadId": name, "runId": name, "messages": said})
        with user.socket(f"/threads/{uuid.uuid4()}/stream/events") as socket:
            socket.command("run.start", assistant_id="chat", input=prompt("say so"))
        user("POST", "/own")
    with connected(server.database) as connection:
        keys = tables.tenant_keys.c
        named = dict(connection.execute(sa.select(keys.key_id, keys.context)).all())
        wrapped = connection.scalars(sa.select(tables.data_keys.c.wrapped).order_by("thread_key"))
        found = [json.loads(named[key_id_in(each)]) for each in wrapped]
    assert found == [{"tenant": each, "region": "eu"} for each in ["acme"] * 5 + ["bolt"] * 5]


@pytest.mark.parametrize("asked", [{"query": "any"}, {"filter": {"text": "a"}}])
def test_a_search_of_the_store_finds_its_keys_on_the_way(serve, postgres_url, kms, asked):
    server = serve(HANDLERS, database=postgres_url, env=environment(kms))
    ann = Tenant(server, "acme.ann")
    ann("PUT", "/store/items", {"namespace": ["n"], "key": "k", "value": {"text": "a"}})
    server.restart()
    assert len(ann("POST", "/store/items/search", {"namespace_prefix": [], **asked})["items"]) == 1


def test_the_header_reaches_the_handlers(serve, kms):
    server = serve(HANDLERS, env=environment(kms))
    ann, context = Tenant(server, "acme.ann"), {"tenant": "bolt", "region": "eu"}
    header = {"X-Encryption-Context": base64.b64encode(json.dumps(context).encode()).decode()}
    thread = ann("POST", "/threads", {"metadata": {"secret": [1]}}, header)["thread_id"]
    ann.run(thread, "chat", prompt("remember this"))  # for the thread's tenant, and not the user's
    assert ann("GET", f"/threads/{thread}")["metadata"]["secret"] == [1]
    assert contexts(server.database) == [context]
    for bad in ("not base64", base64.b64encode(b"[]").decode()):
        answer = ann.send("POST", "/threads", {}, {"X-Encryption-Context": bad})
        assert (answer.status_code, "X-Encryption-Context" in answer.text) == (422, True)
    assert Tenant(server, "nowhere.eve").status("POST", "/threads", {}) == 409


def test_a_clear_database_gets_its_tenants_and_their_keys_are_rotated(serve, kms, tmp_path):
    def command(*arguments, status=0, project=HANDLERS):
        env = environment(kms)
        return run_command(tmp_path, url, *arguments, env=env, project=project, status=status)

    server = serve("encrypted", env=environment(kms))
    ann, url = Tenant(server, "acme.ann"), server.database
    threads = ann.thread(tenant="bolt"), ann.thread()
    before = [ann.run(each, "chat", prompt("mark MARK-prompt")) for each in threads]
    server.stop()
    assert "go back with `deerflow decrypt`" in command("encrypt", status=1)
    command("encrypt", "--context", '{"tenant": "acme"}', "--context-from", "tenant")
    assert stored_markers(url) == set()
    assert sorted(each["tenant"] for each in contexts(url)) == ["acme", "bolt"]
    assert "its key is missing" in command("threads", "list", project=PROJECT, status=1)

    new = {tenant: Fernet.generate_key() for tenant in ("acme", "bolt")}
    for tenant, key in new.items():
        (kms / tenant).write_bytes(key + b"\n" + (kms / tenant).read_bytes())
    assert "2 keys wrapped anew, 0 tenants failed" in command("rotate")
    for tenant, key in new.items():
        (kms / tenant).write_bytes(key)
    server.restart(project=HANDLERS)
    assert [ann("GET", f"/threads/{each}/state")["values"] for each in threads] == before
