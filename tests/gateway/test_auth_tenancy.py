"""What users of one server can and cannot do to each other, and what is kept of them."""

import hashlib
import signal
import uuid

import pytest
import sqlalchemy as sa
from langgraph.checkpoint.base import empty_checkpoint
from langgraph_sdk import get_sync_client
from langgraph_sdk.errors import NotFoundError
from support.servers import Worker, eventually
from support.streams import ALL_CHANNELS, is_ending, through
from support.talking import user
from support.tenants import Tenant
from websockets.exceptions import ConnectionClosed

from deerflow.checkpoint import SqlSaver
from deerflow.persistence.database import Database, parse_url
from deerflow.runtime.assistants import default_assistant_id

UPSTREAM = {"x-upstream-token": "upstream-credential", "x-org": "acme"}


@pytest.fixture
def server(shared_server):
    return shared_server("tenants")


@pytest.fixture
def alice(server):
    return Tenant(server)


@pytest.fixture
def bob(server):
    return Tenant(server)


def digest(secret):
    return hashlib.sha256(secret.encode()).hexdigest()


def stored(server, query):
    engine = sa.create_engine(parse_url(server.database), poolclass=sa.NullPool)
    with engine.connect() as connection:
        return connection.exec_driver_sql(query).scalars().all()


def test_the_sdk_works_with_a_token_and_finds_no_thread_of_another(server, alice, bob):
    with (
        get_sync_client(url=server.url, api_key=None, headers=alice.headers) as hers,
        get_sync_client(url=server.url, api_key=None, headers=bob.headers) as his,
    ):
        thread = hers.threads.create(metadata={"owner": bob.name})
        assert thread["metadata"] == {"owner": alice.name}
        assert len(hers.runs.wait(thread["thread_id"], "chat", input=user("Hi"))["messages"]) == 2
        assert his.threads.search() == []
        with pytest.raises(NotFoundError):
            his.threads.get_state(thread["thread_id"])


def test_a_refusal_has_the_handlers_words_and_headers_but_not_the_token(server):
    response = server.http.post("/threads", headers={"authorization": "Bearer stolen-token"})
    assert (response.status_code, response.headers["x-hint"]) == (401, "sign in")
    assert response.json() == {"detail": "[credential] is unknown"}
    assert "stolen-token" not in server.log


def test_a_malformed_id_is_refused_as_it_is_without_auth(alice):
    assert [alice.status("GET", f"/threads/{name}") for name in ("a b", "a%00b")] == [422, 422]


def test_a_patch_cannot_change_the_owner(alice, bob):
    thread_id = alice.thread()
    for path in (
        f"/threads/{thread_id}",
        f"/api/threads/{thread_id}",
        f"/threads/{thread_id}/state",
    ):
        alice("PATCH", path, {"metadata": {"owner": bob.name}})
    assert alice("GET", f"/threads/{thread_id}")["metadata"] == {"owner": alice.name}
    before = alice("GET", f"/api/threads/{thread_id}")["updated_at"]
    pinned = alice("PATCH", f"/api/threads/{thread_id}", {"metadata": {"deerflow_pinned": True}})
    assert pinned["updated_at"] == before


def test_a_reader_may_follow_and_copy_a_shared_thread_but_not_change_it(alice, bob):
    thread_id = alice.thread(readers=[bob.name])
    alice.run(thread_id, "chat", user("Hi"))
    path = f"/threads/{thread_id}"
    copy = bob("POST", f"{path}/copy")
    assert (copy["metadata"]["owner"], len(copy["values"]["messages"])) == (bob.name, 2)
    assert bob("POST", "/threads/count", {}) == 2
    later = {"assistant_id": "chat", "input": user("Later"), "after_seconds": 3600}
    run = f"{path}/runs/{alice('POST', f'{path}/runs', later)['run_id']}"
    assert bob("GET", run)["status"] == "pending"
    for ending in ("join", "stream"):
        assert bob.status("GET", f"{run}/{ending}", cancel_on_disconnect=True) == 404
    assert bob.status("GET", f"/api{run}/stream", action="rollback") == 404
    assert bob.status("POST", "/runs/cancel", {"thread_id": thread_id, "status": "all"}) == 404
    assert bob.status("POST", f"{path}/runs", later) == 404
    assert bob.status("PATCH", path, {"metadata": {"owner": bob.name}}) == 404
    refusal = bob("POST", f"{path}/commands", {"id": 1, "method": "run.start", "params": later})
    assert refusal["type"] == "error"
    assert [each["status"] for each in alice("GET", f"{path}/runs")] == ["pending", "success"]


def test_a_thread_that_a_run_makes_is_its_users(alice, bob):
    thread_id, planted = str(uuid.uuid4()), {"metadata": {"owner": bob.name}}
    alice.run(thread_id, "chat", user("Hi"), if_not_exists="create", **planted)
    alice.run(None, "chat", user("Hi"), on_completion="keep", **planted)
    assert [each("POST", "/threads/count", {}) for each in (alice, bob)] == [2, 0]
    run = alice("POST", "/runs", {"assistant_id": "chat", "input": user("Hi")})
    join = f"/threads/{run['thread_id']}/runs/{run['run_id']}/join"
    assert (alice.status("GET", join), bob.status("GET", join)) == (200, 404)
    assert bob.status("GET", f"/runs/{run['run_id']}/stream") == 404


def test_a_batch_with_one_foreign_thread_makes_no_run(alice, bob):
    own = bob.thread()
    batch = [{"assistant_id": "chat", "thread_id": each} for each in (own, alice.thread())]
    assert bob.status("POST", "/runs/batch", batch) == 404
    assert bob("GET", f"/threads/{own}/runs") == []


def test_an_idempotency_key_does_not_fetch_the_run_of_another(alice, bob):
    body, key = {"assistant_id": "chat", "input": user("Hi")}, {"idempotency-key": "same"}
    first, his, again = (
        tenant("POST", "/runs", body, key)["run_id"] for tenant in (alice, bob, alice)
    )
    assert first == again != his


def test_deleting_an_assistant_spares_the_threads_of_others_that_name_it(alice, bob):
    assistant_id = alice("POST", "/assistants", {"graph_id": "tailored"})["assistant_id"]
    alice.thread(assistant_id=assistant_id)
    his = bob.thread(assistant_id=assistant_id)
    edit = bob.send("POST", f"/threads/{his}/state", {"values": {"note": 1}})
    assert "has no graph" in edit.text  # nor does naming it let him use it
    alice("DELETE", f"/assistants/{assistant_id}", delete_threads=True)
    assert [each("POST", "/threads/count", {}) for each in (alice, bob)] == [0, 1]


def test_a_thread_with_only_checkpoints_is_nobodys_until_an_admin_gives_it_away(server, alice):
    thread_id = str(uuid.uuid4())
    with Database(server.database) as database:
        config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
        SqlSaver(database).put(config, empty_checkpoint(), {"owner": alice.name, "step": 0}, {})
    path, claim = f"/threads/{thread_id}", {"thread_id": thread_id, "if_exists": "do_nothing"}
    assert alice.status("GET", f"{path}/state") == alice.status("PATCH", path, {}) == 404
    assert [alice.status("POST", at, claim) for at in ("/threads", "/api/threads")] == [409, 409]
    run = {"assistant_id": "chat", "if_not_exists": "create"}
    assert alice.status("POST", f"{path}/runs", run) == 404
    Tenant(server, "root")("PATCH", path, {"metadata": {"owner": alice.name}})
    assert alice.status("GET", f"{path}/state") == 200


def test_a_degraded_read_is_no_more_open_than_another(server, alice, bob):
    thread_id = alice.thread(readers=["unlucky"])
    alice.run(thread_id, "tailored", {})
    path = f"/threads/{thread_id}/state"
    assert Tenant(server, "unlucky").send("GET", path).headers["x-deerflow-degraded"] == "true"
    assert bob.status("GET", path) == 404


def test_listening_to_an_unused_id_does_not_show_whoever_takes_it(alice, bob):
    thread_id = str(uuid.uuid4())
    path, selection = f"/threads/{thread_id}/stream/events", {"channels": ALL_CHANNELS}
    with (
        bob.stream("POST", path, selection) as overheard,
        bob.socket(path) as socket,
        alice.stream("POST", path, selection) as own,
    ):
        assert socket.command("subscription.subscribe", **selection)["type"] == "success"
        start = {"assistant_id": "chat", "input": user("Hi")}
        alice(
            "POST",
            f"/threads/{thread_id}/commands",
            {"id": 1, "method": "run.start", "params": start},
        )
        assert len(through((frame.data for frame in own if frame.data), is_ending)) > 2
        assert [frame for frame in overheard if frame.data] == []
        with pytest.raises(ConnectionClosed, match="1008"):
            next(socket)


def test_a_stream_ends_when_its_thread_is_no_longer_shared(alice, bob):
    thread_id = alice.thread(readers=[bob.name])
    with bob.stream("GET", f"/threads/{thread_id}/stream") as frames:
        alice("PATCH", f"/threads/{thread_id}", {"metadata": {"readers": []}})
        alice.run(thread_id, "chat", user("Hi"))
        assert [frame for frame in frames if frame.data] == []


def test_a_websocket_takes_no_command_after_its_token_is_revoked(alice, tmp_path):
    alice.headers["authorization"] += f"@{tmp_path / 'revoked'}"
    with alice.socket(f"/threads/{alice.thread()}/stream/events") as socket:
        assert (
            socket.command("run.start", assistant_id="chat", input=user("Hi"))["type"] == "success"
        )
        (tmp_path / "revoked").touch()
        answer = socket.command("run.start", assistant_id="chat", input=user("Hi"))
        assert answer["error"] == "permission_denied"


def test_a_graph_gets_its_user_whatever_the_request_claims(alice, bob):
    bob.thread()
    claimed = {"langgraph_auth_user": {"identity": "root"}, "langgraph_auth_user_id": "root"}
    claimed["langgraph_auth_permissions"] = ["admin"]
    assistant = alice("POST", "/assistants", {"graph_id": "who", "context": claimed})
    thread_id = alice.thread(**claimed)
    config = {"configurable": claimed, "metadata": claimed, **claimed}
    answer = alice.run(thread_id, assistant["assistant_id"], {}, config=config, metadata=claimed)
    assert answer["answer"] == {
        **dict.fromkeys(["identity", "id", "user_id"], alice.name),
        "permissions": ["user"],
        "vault": digest(f"vault-of-{alice.name}"),
        "upstream": None,
        "threads": 1,
    }
    assert not claimed.keys() & alice("GET", f"/threads/{thread_id}/state")["metadata"].keys()
    assert alice.run(None, "tool", user("Hi"))["messages"][-1]["content"] == alice.name


def test_an_edge_gets_the_user_and_the_settings_in_a_state_update_too(alice):
    thread_id = alice.thread()
    path = f"/threads/{thread_id}/state"
    alice.run(thread_id, "routed", {"note": "run"}, context={"way": "left"})
    answer = alice("POST", path, {"values": {"note": "update"}, "as_node": "fork"})
    steps = [{"updates": [{"values": {"note": "seed"}, "as_node": "fork"}]}]
    alice("POST", "/threads", {"metadata": {"graph_id": "routed"}, "supersteps": steps})
    state = alice("GET", path)
    assert state["next"] == ["left"]
    assert "vault-of-" not in str([answer, state])
    seen = {item["key"]: item["value"] for item in alice("POST", "/store/items/search")["items"]}
    expected = {"user": alice.name, "id": alice.name, "context": {"way": "left"}}
    assert seen == {"run": expected, "update": expected, "seed": expected | {"context": None}}


def test_nobody_can_prepare_the_assistant_of_a_graph_that_is_yet_to_come(server, alice, bob):
    """A deleted assistant of a graph is made again, as that of a new graph is at the start."""
    root, path = Tenant(server, "root"), f"/assistants/{default_assistant_id('routed')}"
    root("DELETE", path)
    bob("POST", "/assistants", {"graph_id": "routed", "assistant_id": path.split("/")[-1]})
    bob("PATCH", path, {"context": {"way": "left"}})
    root("DELETE", "/assistants/nested")
    root("GET", "/assistants/nested")
    alice.run(None, "routed", {"note": "run"})
    assert alice("GET", "/store/items", namespace="edges", key="run")["value"]["context"] is None
    assert bob.status("PATCH", path, {"name": "Mine"}) == 404


def test_a_factory_builds_for_each_user(server, alice):
    assert alice.run(alice.thread(), "tailored", {})["answer"] == alice.name
    path = f"/assistants/{alice('POST', '/assistants', {'graph_id': 'tailored'})['assistant_id']}"
    for tenant in (alice, Tenant(server, "root")):
        assert f"for_{tenant.name}" in [
            node["id"] for node in tenant("GET", f"{path}/graph")["nodes"]
        ]


def test_a_graph_uses_the_store_as_its_user(server, alice, bob):
    for tenant in (alice, bob):
        notes = dict.fromkeys(["sync", "async", "blocking", "client"], tenant.name)
        assert tenant.run(None, "memory", {"note": tenant.name})["answer"] == notes
    item = alice("GET", "/store/items", namespace="notes", key="sync")
    assert (item["namespace"], item["value"]) == ([alice.name, "notes"], {"note": alice.name})
    for name in ("*", "ada.lovelace"):
        response = Tenant(server, name).send("POST", "/store/namespaces", {})
        assert (response.status_code, repr(name) in response.text) == (403, True)


def test_no_credential_reaches_a_client_a_checkpoint_or_the_log(server, alice):
    thread_id, seen = alice.thread(), []
    path = f"/threads/{thread_id}"
    modes = ["values", "updates", "messages-tuple", "tasks", "checkpoints", "debug", "events"]
    for graph, given in [("tool", user("Hi")), ("who", {}), ("who", {"note": "fail"})]:
        body = {"assistant_id": graph, "input": given, "stream_mode": [*modes, "tools"]}
        seen.append(alice.send("POST", f"{path}/runs/stream", body, UPSTREAM).text)
    assert digest(UPSTREAM["x-upstream-token"]) in seen[1]
    assert "Cannot go on" in seen[2]
    later = {"assistant_id": "who", "after_seconds": 3600}
    pending = alice("POST", f"{path}/runs", later, UPSTREAM)
    assert pending["kwargs"]["config"]["configurable"] == {"x-org": "acme"}
    cron = alice("POST", "/runs/crons", later | {"schedule": "@yearly"}, UPSTREAM)
    seen += [pending, cron, alice("GET", f"{path}/runs"), alice("GET", f"{path}/history", limit=99)]
    seen.append(alice("POST", "/threads/search", {"select": ["config", "context", "metadata"]}))
    with Database(server.database) as database:
        seen += SqlSaver(database).list({"configurable": {"thread_id": thread_id}})
    seen += stored(server, "SELECT owner FROM df_threads UNION SELECT settings FROM df_threads")
    for secret in ("pass-for-", "vault-of-", UPSTREAM["x-upstream-token"]):
        assert [each for each in (*seen, server.log) if secret in str(each)] == []

    kept = "SELECT caller FROM df_runs UNION ALL SELECT caller FROM df_crons"
    assert sum(alice.name in str(caller) for caller in stored(server, kept)) == 2
    alice("POST", f"{path}/runs/{pending['run_id']}/cancel")
    alice("DELETE", f"/runs/crons/{cron['cron_id']}")
    assert alice.name not in str(stored(server, kept))


def test_a_cron_runs_as_its_owner_until_another_user_changes_its_input(server, alice):
    body = {"assistant_id": "who", "schedule": "* * * * * *", "input": {}}
    cron = alice("POST", "/runs/crons", body | {"on_run_completed": "keep"}, UPSTREAM)
    path, root = f"/runs/crons/{cron['cron_id']}", Tenant(server, "root")
    query = {"values": {"answer": {"identity": alice.name}}}
    answer = eventually(lambda: alice("POST", "/threads/search", query))[0]["values"]["answer"]
    assert root("PATCH", path, {"enabled": False})["user_id"] == alice.name
    assert answer["vault"] == digest(f"vault-of-{alice.name}")
    assert answer["upstream"] == digest(UPSTREAM["x-upstream-token"])
    assert root("PATCH", path, {"input": {"note": "theirs"}})["user_id"] == "root"


def test_a_cron_stops_using_a_thread_that_its_owner_has_lost(server, alice, bob):
    thread_id, root = alice.thread(), Tenant(server, "root")
    body = {"assistant_id": "who", "schedule": "* * * * * *", "input": {}, "enabled": False}
    cron_id = alice("POST", f"/threads/{thread_id}/runs/crons", body)["cron_id"]
    root("PATCH", f"/threads/{thread_id}", {"metadata": {"owner": bob.name}})
    alice("PATCH", f"/runs/crons/{cron_id}", {"enabled": True})
    eventually(lambda: cron_id in server.log)
    alice("DELETE", f"/runs/crons/{cron_id}")
    assert bob("GET", f"/threads/{thread_id}/runs") == []


def test_a_webhook_to_the_servers_own_api_has_no_rights(server, alice, bob):
    thread_id = alice.thread()
    body = {"assistant_id": "chat", "input": user("Hi"), "webhook": f"/threads/{thread_id}/runs"}
    run_id = bob("POST", "/runs", body)["run_id"]
    line = eventually(
        lambda: [line for line in server.log.splitlines() if run_id in line and "webhook" in line]
    )
    assert "401" in line[0]
    assert alice("GET", f"/threads/{thread_id}/runs") == []


def test_a_projects_routes_and_middleware_get_the_user(server, alice, bob):
    alice.thread()
    bob.thread()
    assert alice("GET", "/mine") == {"user": alice.name, "threads": 1}
    assert alice.send("GET", "/info").headers["x-middleware-saw"] == alice.name
    assert server.http.get("/ok").headers["x-middleware-saw"] == "nobody"
    assert "x-middleware-saw" not in server.http.get("/info").headers


def start_two_runs(alice):
    path = f"/threads/{alice.thread()}/runs"
    bodies = [{"assistant_id": "who", "input": {"pause": pause}} for pause in (0.5, 0)]
    return [f"{path}/{alice('POST', path, body, UPSTREAM)['run_id']}" for body in bodies]


def check_that_they_ran_as(alice, runs):
    for run in runs:
        answer = alice("GET", f"{run}/join")["answer"]
        assert (answer["identity"], answer["threads"]) == (alice.name, 1)
        assert answer["vault"] == digest(f"vault-of-{alice.name}")
        assert answer["upstream"] == digest(UPSTREAM["x-upstream-token"])
    assert stored(alice.server, "SELECT caller FROM df_runs") == [None, None]


def test_a_run_keeps_its_user_through_a_crash(serve):
    alice = Tenant(server := serve("tenants"))
    runs = start_two_runs(alice)
    server.restart(signal.SIGKILL)
    check_that_they_ran_as(alice, runs)


def test_a_worker_executes_a_run_as_its_user(serve, postgres_url, tmp_path_factory):
    server = serve("tenants", database=postgres_url, arguments=["--no-worker"])
    Tenant(server).thread()
    runs = start_two_runs(alice := Tenant(server))
    with Worker("tenants", tmp_path_factory.mktemp("worker"), database=postgres_url):
        check_that_they_ran_as(alice, runs)
