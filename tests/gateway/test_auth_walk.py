"""Every route refuses an anonymous caller, and hides one tenant's data from another."""

import uuid

import pytest
from fastapi.routing import iter_route_contexts
from support.auth_routes import BY_CAPABILITY, CALLS, ITEM, PUBLIC, SOCKETS, UNDOCUMENTED, attempt
from support.servers import eventually
from support.talking import user
from support.tenants import Tenant
from websockets.exceptions import InvalidStatus

from app.gateway.application import create_app
from app.gateway.auth.rules import Rule, rule_of

SECRET = "only-alice-knows"
#: What Studio sends, and what the SDK's calls from within the server look like.
NO_CREDENTIALS = [{}, {"x-auth-scheme": "langsmith", "x-api-key": "lsv2", "x-real-ip": "127.0.0.1"}]


@pytest.fixture(scope="module")
def server(shared_server):
    return shared_server("tenants")


@pytest.fixture(scope="module")
def routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    every = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    return [route for route in every if route not in BY_CAPABILITY]


def furnish(alice):
    """Give Alice one of everything, and return the ids."""
    made = {"graph_id": "nested", "name": SECRET, "context": {"key": SECRET}}
    ids = {"assistant_id": alice("POST", "/assistants", made)["assistant_id"]}
    ids["thread_id"], ids["busy"] = alice.thread(note=SECRET), alice.thread()
    path = f"/threads/{ids['thread_id']}"
    start = {"assistant_id": "chat", "input": user(SECRET), "stream_resumable": True}
    ids["run_id"] = alice("POST", f"{path}/runs", start)["run_id"]
    alice("GET", f"{path}/runs/{ids['run_id']}/join")
    ids["checkpoint_id"] = alice("GET", f"{path}/state")["checkpoint_id"]
    ids["answer_id"] = alice("GET", f"{path}/state")["values"]["messages"][-1]["id"]
    later = start | {"after_seconds": 3600}
    ids["pending"] = alice("POST", f"/threads/{ids['busy']}/runs", later)["run_id"]
    ids["cron_id"] = alice("POST", f"{path}/runs/crons", start | {"schedule": "@yearly"})["cron_id"]
    alice("PUT", "/store/items", ITEM | {"value": {"text": SECRET}})
    pair = {"thread_ids": [ids["thread_id"], ids["busy"]], "labels": [SECRET] * 2}
    ids["route_id"] = alice("POST", "/api/mailbox/pairs", pair)["routes"][0]["route_id"]
    return ids | {"namespace": "inner", "secret": SECRET}


def everything_of(alice, ids):
    searches = ("/threads/search", "/assistants/search", "/runs/crons/search")
    return [
        *(alice("POST", path, {"limit": 1000}) for path in (*searches, "/store/items/search")),
        *(alice("GET", f"/threads/{ids[name]}/runs") for name in ("thread_id", "busy")),
        alice("GET", f"/threads/{ids['thread_id']}/history", limit=100),
        alice("GET", f"/api/threads/{ids['thread_id']}/mailbox/routes"),
    ]


def test_the_walk_knows_every_route(routes):
    assert set(routes) == CALLS.keys() | PUBLIC, "say in auth_routes.py how to call a new route"
    served = list(iter_route_contexts(create_app().routes))
    assert {route.path for route in served if not route.methods} == SOCKETS
    rules = {
        f"{method} {route.path}": rule_of(route.endpoint)
        for route in served
        for method in route.methods or ()
    }
    assert rules.keys() - set(routes) == UNDOCUMENTED | BY_CAPABILITY
    public = {route for route, rule in rules.items() if rule is Rule.PUBLIC}
    assert public == PUBLIC | UNDOCUMENTED | BY_CAPABILITY


def test_every_route_refuses_an_anonymous_caller(server, routes):
    ids = furnish(Tenant(server, "alice"))
    for route in routes:
        if route in PUBLIC:
            assert server.http.request(*route.split()).status_code == 200
            continue
        for headers in NO_CREDENTIALS:
            assert attempt(server, route, ids, headers)[0] == 401, route
    for route in BY_CAPABILITY:
        for headers in (*NO_CREDENTIALS, Tenant(server, "alice").headers):
            assert server.http.request(*route.split(), headers=headers).status_code == 401, route
    for path in ("/threads/search/", "/noauth/threads/search", "//threads/search", "/nowhere"):
        assert server.http.post(server.url + path, content="not JSON").status_code == 401, path


def test_every_route_hides_another_tenants_data(server, routes):
    alice, bob = Tenant(server, "alice"), Tenant(server, "bob")
    ids = furnish(alice)
    before = everything_of(alice, ids)
    unknown = {name: str(uuid.uuid4()) for name in ids}
    for route in (route for route in routes if route not in PUBLIC):
        status, text = attempt(server, route, ids, bob.headers)
        assert status == CALLS[route].stranger, f"{route}: {text}"
        assert SECRET not in text, route
        if status < 300:
            assert not any(ids[name] in text for name in ids if name.endswith("_id")), route
        if route.endswith("/count"):
            assert text == "0", route
        if status == 404 and route.startswith(("GET", "DELETE", "PATCH")):
            for name, value in ids.items():  # word for word as if it did not exist
                text = text.replace(value, unknown[name])
            assert attempt(server, route, unknown, bob.headers) == (status, text), route
    assert everything_of(alice, ids) == before
    assert {name[0] for name in bob("POST", "/store/namespaces", {})["namespaces"]} <= {"bob"}


def test_the_same_calls_work_for_the_owner(server, routes):
    """Or Bob might have been refused for a mistake in the call."""
    alice = Tenant(server, "alice")
    ids = furnish(alice)
    for route in (route for route in routes if route not in PUBLIC):
        status, text = attempt(server, route, ids, alice.headers)
        is_right = status == CALLS[route].stranger if CALLS[route].absent else status < 300
        assert is_right, f"{route}: {text}"
        assert SECRET in text or not CALLS[route].shows, route
        if CALLS[route].spends:
            ids = furnish(alice)
        query = {"ids": [ids["thread_id"]], "status": "busy"}
        eventually(lambda query=query: alice("POST", "/threads/count", query) == 0)


@pytest.mark.parametrize("path", sorted(SOCKETS))
def test_every_websocket_refuses_strangers_before_its_handshake(server, path):
    alice, nobody = Tenant(server, "alice"), Tenant(server)
    path = path.format(thread_id=alice.thread())
    for nobody.headers, status in [
        *((headers, 401) for headers in NO_CREDENTIALS),
        (Tenant(server, "bob").headers, 404),
    ]:
        with pytest.raises(InvalidStatus) as refusal, nobody.socket(path):
            pass
        assert refusal.value.response.status_code == status
    nobody.headers = {}  # a browser cannot set one
    with nobody.socket(f"{path}?token=pass-for-alice") as socket:
        assert socket.command("subscription.subscribe", channels=["values"])["type"] == "success"
