"""What web pages may do by default, and what travels compressed."""

import gzip
import json
import random
import re
import uuid
import zlib
from urllib.parse import urljoin

import httpx
import pytest
import zstandard
from support.scratch_projects import graph_source, write_project
from support.servers import Server
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

STUDIO = "https://smith.langchain.com"
EVIL = {"Origin": "https://evil.example"}
PROXIED = {"X-Forwarded-For": "203.0.113.7"}
RUN = {"assistant_id": "agent", "input": {"answers": []}}

WAITS_FOR_FILE = """
    def released(state):
        while state["answers"] == ["hold"] and not os.path.exists("released"):
            time.sleep(0.02)
        return "done"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browsers")
    write_project(folder, {"agent.py": graph_source("released(state)", WAITS_FOR_FILE)})
    settings = {
        "DEERFLOW_SERVER_ALLOWED_HOSTS": "agents.example, *.tunnel.example",
        "DEERFLOW_SERVER_HEARTBEAT_SECONDS": "0.1",
    }
    with Server(folder, folder, env=settings) as server:
        yield server


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:3000",
        "https://localhost",
        "http://ui.localhost:5173",
        "http://127.0.0.1:8080",
        "http://[::1]:3000",
        STUDIO,
        "https://eu.smith.langchain.com",
    ],
)
def test_local_pages_and_studio_can_run_and_learn_where_the_run_is(server, origin):
    response = server.http.post("/runs/stream", json=RUN, headers={"Origin": origin})
    assert response.headers["access-control-allow-origin"] == origin
    exposed = set(response.headers["access-control-expose-headers"].split(", "))
    assert {"content-location", "location", "x-pagination-next", "x-pagination-total"} <= exposed


@pytest.mark.parametrize(
    "origin",
    [
        "https://evil.example",
        "null",
        "",
        "http://localhost.evil.example",
        "http://127.0.0.1.evil.example",
        "http://evillocalhost",
        "http://smith.langchain.com",
        "https://smith.langchain.com.evil.example",
        "https://evilsmith.langchain.com",
        "http://192.168.1.5:3000",
    ],
)
def test_no_other_page_gets_an_answer(server, origin):
    response = server.http.get("/info", headers={"Origin": origin})
    assert response.status_code == 403
    assert "http.cors.allow_origins" in response.json()["detail"]
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "kind", [None, "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"]
)
def test_a_post_that_needs_no_preflight_stores_nothing(server, kind):
    before = server.sdk.threads.count()
    headers = EVIL | ({"Content-Type": kind} if kind else {})
    assert server.http.post("/threads", content=kind and "{}", headers=headers).status_code == 403
    assert server.sdk.threads.count() == before


def test_another_site_cannot_open_a_websocket(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    url = server.url.replace("http", "ws", 1) + f"/threads/{thread_id}/stream/events"
    with connect(url, origin=STUDIO, proxy=None) as socket:
        assert socket.response.status_code == 101
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, origin=EVIL["Origin"], proxy=None)


def test_studio_may_post_json_as_plain_text(server):
    thread_id = str(uuid.uuid4())
    headers = {"Origin": STUDIO, "Content-Type": "text/plain;charset=UTF-8"}

    def post(path, body):
        return server.http.post(path, content=json.dumps(body), headers=headers).json()

    assert post("/threads", {"thread_id": thread_id})["thread_id"] == thread_id
    assert post(f"/threads/{thread_id}/runs/wait", RUN) == {"answers": ["done"]}
    assert len(post(f"/threads/{thread_id}/history", {"limit": 1})) == 1
    assert post("/assistants/search", {"graph_id": "absent"}) == []


def test_a_private_network_preflight_passes_only_for_allowed_pages(server):
    asked = {
        "Access-Control-Request-Method": "PATCH",
        "Access-Control-Request-Headers": "x-api-key,content-type",
        "Access-Control-Request-Private-Network": "true",
    }
    allowed = server.http.options("/threads/a", headers=asked | {"Origin": STUDIO})
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-private-network"] == "true"
    assert allowed.headers["access-control-allow-headers"] == "x-api-key,content-type"
    refused = server.http.options("/threads/a", headers=asked | EVIL)
    assert refused.status_code == 403
    assert "access-control-allow-private-network" not in refused.headers


def test_a_page_can_read_an_error(server):
    response = server.http.get("/threads/absent", headers={"Origin": STUDIO})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (404, STUDIO)


BROWSER = {"Accept-Language": "en"}
EMBEDDED = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        # The server's own pages, under each kind of name.
        ({"Host": "192.168.1.5:2024", "Origin": "http://192.168.1.5:2024"}, 200),
        ({"Host": "agents.example", "Origin": "http://agents.example"}, 200),
        ({"Host": "a.tunnel.example:81", **BROWSER}, 200),
        ({"Host": "tls.example", "Origin": "https://tls.example", **PROXIED}, 200),
        ({"Origin": "https://tls.example", "Sec-Fetch-Site": "same-origin", **PROXIED}, 200),
        ({"Host": "tls.example", "Sec-Fetch-Mode": "navigate", **BROWSER, **PROXIED}, 200),
        # Programs, in a container and through a proxy.
        ({"Host": "host.docker.internal:2024"}, 200),
        ({"Host": "proxy.example", **PROXIED}, 200),
        # A site that has pointed its name at this machine. It can add headers of a proxy.
        ({"Host": "evil.example:2024", "Origin": "http://evil.example:2024"}, 403),
        ({"Host": "evil.example:2024"}, 403),
        ({"Host": "evil.example:2024", **BROWSER, **PROXIED}, 403),
        # A URL in a page, and a link that a person follows.
        ({**EMBEDDED, "Referer": "https://evil.example/"}, 403),
        ({**EMBEDDED, "Sec-Fetch-Dest": "iframe"}, 403),
        ({**EMBEDDED, "Referer": "http://localhost:3000/chat"}, 200),
        ({**EMBEDDED, "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_a_page_counts_as_the_servers_own_only_if_no_other_site_can_be_it(server, headers, status):
    assert server.http.get("/info", headers=headers).status_code == status


def test_the_docs_page_needs_no_other_host_and_no_knowledge_of_a_prefix(server):
    page = server.http.get("/docs").text
    urls = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert len(urls) == 4
    assert '"validatorUrl": null' in page
    for url in urls:
        assert not re.match(r"\w+:|/", url)
        assert httpx.get(urljoin(f"{server.url}/docs", url)).status_code == 200
    assert server.http.get("/docs/assets/__init__.py").status_code == 404


def test_a_trailing_slash_gets_no_redirect_that_would_lose_a_proxys_prefix(server):
    assert server.http.post("/assistants/search/", json={}).json()[0]["graph_id"] == "agent"
    assert server.http.get("/nothing/").status_code == 404


@pytest.fixture(scope="module")
def history(server):
    """The path of a history in which each entry repeats 100 kB."""
    thread_id = server.sdk.threads.create()["thread_id"]
    text = random.Random(0).randbytes(50_000).hex()
    for given in ([text], [], [], []):
        server.sdk.runs.wait(thread_id, "agent", input={"answers": given})
    return f"/threads/{thread_id}/history"


def raw(server, path, headers, body=None):
    with server.http.stream("POST", path, json=body or {"limit": 10}, headers=headers) as response:
        return response.headers, b"".join(response.iter_raw())


@pytest.mark.parametrize(
    ("offer", "encoding", "decode", "most"),
    [
        ("gzip, deflate, br, zstd", "zstd", zstandard.decompress, 70_000),
        ("GZIP;q=0.5, zstd;q=0", "gzip", gzip.decompress, 650_000),
    ],
)
def test_large_json_is_compressed_across_a_network(server, history, offer, encoding, decode, most):
    _, plain = raw(server, history, {})
    headers, body = raw(server, history, {"Accept-Encoding": offer, **PROXIED})
    assert (headers["content-encoding"], headers["vary"]) == (encoding, "Accept-Encoding")
    assert int(headers["content-length"]) == len(body) < most < len(plain)
    assert decode(body) == plain


def test_a_long_history_is_sent_in_chunks_that_are_compressed_as_one(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    for given in ([random.Random(1).randbytes(300_000).hex()], [], []):
        server.sdk.runs.wait(thread_id, "agent", input={"answers": given})
    path = f"/threads/{thread_id}/history"
    headers, plain = raw(server, path, {})
    assert headers["transfer-encoding"] == "chunked"
    states = json.loads(plain)
    assert len(states) == 9
    for state in states:
        assert (
            state["values"]
            == server.sdk.threads.get_state(thread_id, state["checkpoint"])["values"]
        )
    _, body = raw(server, path, {"Accept-Encoding": "zstd", **PROXIED})
    assert len(body) < 400_000
    assert zstandard.ZstdDecompressor().decompressobj().decompress(body) == plain


def test_nothing_is_compressed_where_it_does_not_pay_or_is_not_wanted(server, history):
    large_run = RUN | {"input": {"answers": ["word " * 5000]}}
    for path, headers, body in [
        (history, {"Accept-Encoding": "gzip"}, None),
        (history, {"Accept-Encoding": "identity", **PROXIED}, None),
        (history, {"Accept-Encoding": "gzip;q=0.0", **PROXIED}, None),
        ("/threads/count", {"Accept-Encoding": "gzip", **PROXIED}, {"status": "idle"}),
        ("/runs/stream", {"Accept-Encoding": "gzip", **PROXIED}, large_run),
    ]:
        assert "content-encoding" not in raw(server, path, headers, body)[0]


def test_a_compressed_wait_sends_its_heartbeats_as_they_come(server):
    held = RUN | {"input": {"answers": ["hold"]}}
    decoder, text = zlib.decompressobj(31), b""
    with server.http.stream("POST", "/runs/wait", json=held, headers=PROXIED) as response:
        for chunk in response.iter_raw():
            text += decoder.decompress(chunk)
            if text.startswith(b"\n\n"):
                (server.folder / "released").touch()  # only heartbeats let the run end
    assert decoder.eof
    assert json.loads(text) == {"answers": ["hold", "done"]}
