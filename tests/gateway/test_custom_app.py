"""The key `http` of `langgraph.json`."""

import signal
from urllib.parse import urljoin

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from support.scratch_projects import answers, graph_source, write_project
from support.servers import deerflow, eventually
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from app.gateway.application import create_app
from deerflow.config.http import HeaderRules, HttpConfig

SHOP = {"Origin": "https://shop.example"}
RUN = {"assistant_id": "settings", "input": {}}


@pytest.fixture
def server(shared_server):
    return shared_server("website")


def test_custom_routes_have_their_lifespans_state_and_know_their_prefix(server):
    assert server.url.endswith("/agents/v1")
    assert server.http.get("/hello").json() == {
        "greeting": "hello",
        "assistants": 2,
        "url": f"{server.url}/hello",
    }


def test_a_custom_route_replaces_ours(server):
    assert server.http.get("/info").json() == {"owner": "the project"}


def test_custom_middleware_wraps_our_routes(server):
    assert server.http.post("/threads", json={}).headers["x-seen-by"] == "hello"
    assert server.http.post("/threads", json={}, headers={"x-banned": "1"}).status_code == 401


def test_our_errors_keep_their_form_inside_a_custom_app(server):
    response = server.http.post("/threads/search", json={"limit": "many"})
    assert response.status_code == 422
    assert response.json()["detail"].startswith("limit: ")
    assert server.http.put("/threads").status_code == 405
    assert server.http.get("/nothing").status_code == 404


def test_openapi_has_the_routes_of_both(server):
    document = server.http.get("/openapi.json").json()

    def fields_of(path):
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        return document["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]][
            "properties"
        ]

    assert list(fields_of("/jog")) == ["distance"]
    assert "assistant_id" in fields_of("/runs/wait")
    assert urljoin(f"{server.url}/openapi.json", document["servers"][0]["url"]) == f"{server.url}/"


def test_only_the_health_check_is_outside_the_prefix(server):
    assert httpx.get(urljoin(server.url, "/ok")).json() == {"ok": True}
    outside = httpx.post(urljoin(server.url, "/threads"), json={})
    assert (outside.status_code, "/agents/v1" in outside.text) == (404, True)
    assert httpx.get(urljoin(server.url, "/agents/v11/ok")).status_code == 404


def test_every_url_that_the_server_gives_leads_somewhere_under_the_prefix(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    for route in ("wait", "stream"):
        headers = server.http.post(f"/threads/{thread_id}/runs/{route}", json=RUN).headers
        for name in ("location", "content-location"):
            # The clients append these to their base URL.
            assert httpx.get(server.url + headers[name]).status_code == 200
    home = httpx.get(server.url, headers={"accept": "text/html"}, follow_redirects=True)
    assert (home.status_code, home.url) == (200, f"{server.url}/console")
    assert server.http.post("/threads/", json={}, follow_redirects=True).status_code == 200


def test_a_node_can_call_its_own_server_without_passing_on_its_config(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    config = {"configurable": {"x-parent": "1"}}
    answer = server.sdk.runs.wait(thread_id, "delegate", input={}, config=config)["answer"]
    assert list(answer) == ["thread_id"]
    assert answer["thread_id"] != thread_id


def test_a_relative_webhook_reaches_a_custom_route(server):
    run = server.sdk.runs.create(None, "settings", input={}, webhook="/hook")
    eventually(lambda: server.http.get("/hook").json() == run["run_id"])


def test_named_origins_replace_the_default_ones(server):
    for origin, status in [
        ("https://shop.example", 200),
        ("https://pr-7.preview.example", 200),
        (urljoin(server.url, "/").rstrip("/"), 200),
        ("https://pr-7.preview.example.evil.example", 403),
        ("http://localhost:3000", 403),
        ("https://smith.langchain.com", 403),
    ]:
        assert server.http.post("/threads", headers={"Origin": origin}).status_code == status


def test_custom_cors_still_exposes_where_a_run_is(server):
    headers = server.http.post("/runs/stream", json=RUN, headers=SHOP).headers
    exposed = set(headers["access-control-expose-headers"].split(", "))
    assert {"location", "content-location", "x-seen-by"} <= exposed
    assert headers["access-control-allow-credentials"] == "true"


def test_a_preflight_follows_the_projects_settings(server):
    def preflight(method, names):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": names}
        return server.http.options("/threads", headers=SHOP | asked)

    allowed = preflight("POST", "authorization,content-type,last-event-id")
    assert (allowed.status_code, allowed.headers["access-control-max-age"]) == (200, "60")
    assert preflight("DELETE", "content-type").status_code == 400
    assert preflight("POST", "x-other").status_code == 400


def test_a_websocket_is_open_only_to_allowed_pages(server):
    url = server.url.replace("http", "ws", 1) + "/echo"
    for origin in (None, SHOP["Origin"]):
        with connect(url, origin=origin, proxy=None) as socket:
            socket.send("hi")
            assert socket.recv() == "hi"
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, origin="https://evil.example", proxy=None)


def test_a_graph_gets_the_included_headers_and_no_credential_by_pattern(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    passed = {"x-org": "acme", "x-user-token": "named outright"}
    held_back = ("x-private-note", "x-api-key", "x-auth-token", "authorization", "thread_id")
    answer = server.sdk.runs.wait(
        thread_id,
        "settings",
        input={},
        config={"configurable": {"x-org": "claimed in the body"}},
        headers=passed | {name: "held back" for name in held_back if name != "x-api-key"},
    )["answer"]
    assert answer == passed | {"thread_id": thread_id}
    headers = dict.fromkeys(held_back, "held back")
    assert "held back" not in server.http.post("/runs/wait", json=RUN, headers=headers).text


def test_no_header_passes_by_default_and_no_wildcard_passes_credentials():
    assert not HeaderRules().admits("x-org")
    everything = HeaderRules(include=["*"])
    assert all(map(everything.admits, ["user-agent", "x-user-id", "x-author"]))
    for name in ("authorization", "cookie", "x-api-key", "x-service-key", "x-amz-security-token"):
        assert not everything.admits(name)


def paths(**switches):
    return {route.path for route in iter_route_contexts(create_app(HttpConfig(**switches)).routes)}


@pytest.mark.parametrize(
    ("switch", "gone", "kept"),
    [
        ("assistants", ["/assistants", "/assistants/search"], ["/threads", "/runs"]),
        ("threads", ["/threads", "/threads/{thread_id}/state", "/api/threads"], ["/runs/wait"]),
        ("runs", ["/runs/wait", "/threads/{thread_id}/runs/stream"], ["/threads", "/api/threads"]),
        ("runs", ["/runs/crons", "/threads/{thread_id}/runs/crons"], ["/store/items"]),
        ("store", ["/store/items", "/store/namespaces"], ["/threads"]),
        ("meta", ["/info", "/docs", "/openapi.json"], ["/ok", "/threads"]),
    ],
)
def test_a_switch_removes_its_routes(switch, gone, kept):
    left = paths(**{f"disable_{switch}": True})
    assert set(gone) <= paths() - left
    assert set(kept) <= left


def test_no_route_escapes_the_switches():
    switches = ("assistants", "threads", "runs", "store", "meta", "ui")
    assert paths(**{f"disable_{name}": True for name in switches}) == {"/ok", "/ready"}


def test_a_disabled_route_is_not_found(server):
    assert server.http.post("/store/items/search", json={"namespace_prefix": []}).status_code == 404


STARLETTE_APP = """
    import asyncio, contextlib
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.cors import CORSMiddleware

    pool = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        await asyncio.sleep(0.5)
        pool.append("connected")
        yield
        print("lifespan ended", flush=True)

    cors = Middleware(CORSMiddleware, allow_origins=["https://shop.example"], allow_methods=["*"])
    app = Starlette(lifespan=lifespan, middleware=[cors])
"""


def test_a_starlette_lifespan_spans_every_run_and_its_cors_middleware_counts(serve, tmp_path):
    waits = "(open('begun', 'w').close(), time.sleep(float(os.environ['NAP'])), pool[0])[2]"
    files = {"web.py": STARLETTE_APP, "agent.py": graph_source(waits, "from web import pool")}
    project = write_project(tmp_path / "project", files, http={"app": "./web.py:app"})
    server = serve(project, env={"NAP": "600"})
    thread_id = server.http.post("/threads", headers=SHOP).json()["thread_id"]
    assert server.http.post("/threads", headers={"Origin": "https://a.example"}).status_code == 403
    run = server.sdk.runs.create(thread_id, "agent", input={"answers": []})
    eventually((project / "begun").exists)

    process = server.process
    server.stop(signal.SIGINT)  # the node still blocks
    assert (process.returncode, "lifespan ended" in server.log) == (0, True)

    server.env["NAP"] = "0"
    assert server.start().sdk.runs.join(thread_id, run["run_id"]) == {"answers": ["connected"]}
    assert answers(server) == ["connected"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("app = 3", "expected a Starlette or FastAPI application"),
        ("raise KeyError('API_KEY')", "API_KEY"),
        (STARLETTE_APP.replace("await asyncio.sleep(0.5)", "raise OSError('no pool')"), "no pool"),
    ],
    ids=["no application", "import", "lifespan"],
)
def test_a_custom_app_that_fails_stops_the_start(tmp_path, source, cause):
    write_project(tmp_path, {"web.py": source}, http={"app": "./web.py:app"})
    result = deerflow("serve", "--port", 0, cwd=tmp_path)
    assert result.returncode == 1
    assert "langgraph.json: http.app: " in result.stderr.splitlines()[-1]
    assert cause in result.stderr
