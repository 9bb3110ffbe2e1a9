"""What the console's routes give, and when they are there."""

import random
import re
from itertools import pairwise
from urllib.parse import urljoin

import pytest
from fastapi.routing import iter_route_contexts
from langchain_core.messages import convert_to_messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from support.talking import new_thread, server_fixture, user
from support.variants import variant

from app.gateway.application import create_app
from deerflow.config.http import HttpConfig
from deerflow.console.markdown import trees_of
from deerflow.console.search import rank_of

server = server_fixture()


def get(server, thread, path="", **query):
    return server.http.get(f"/api/console/threads/{thread}{path}", params=query).json()


def find(server, **body):
    return server.http.post("/api/console/threads", json=body).json()


def test_the_tree_is_the_history_without_values_page_by_page(server):
    thread = new_thread(server.sdk, "a", "b", "c")
    fork = server.sdk.threads.get_history(thread)[4]["checkpoint"]
    server.sdk.threads.update_state(thread, user("edited"), checkpoint=fork)
    steps = get(server, thread, "/checkpoints", limit=3)
    while page := get(server, thread, "/checkpoints", limit=3, before=steps[-1]["checkpoint_id"]):
        steps += page
    assert [(s["checkpoint_id"], s["parent_id"], s["step"]) for s in steps] == [
        (state["checkpoint_id"], state["parent_checkpoint_id"], state["metadata"]["step"])
        for state in server.sdk.threads.get_history(thread, limit=100)
    ]
    assert [step["nodes"] for step in steps[:4]] == [[], ["reply"], ["__start__"], []]


def test_changes_are_from_the_parent_or_from_nothing_once_that_is_pruned(server):
    thread = new_thread(server.sdk, "a", "b")
    path = f"/checkpoints/{server.sdk.threads.get_state(thread)['checkpoint_id']}/changes"
    (change,) = get(server, thread, path)["changes"]
    assert (change["change"], change["path"]) == ("added", ["messages", 3])
    assert change["value"]["content"] == "echo b"
    server.sdk.threads.prune([thread], strategy="keep_latest")
    assert ["messages"] in [change["path"] for change in get(server, thread, path)["changes"]]
    assert get(server, thread, "/checkpoints")[0]["parent_id"] is None
    assert get(server, thread, "/checkpoints/x/changes") == {"detail": "Checkpoint x not found"}


def test_storage_agrees_with_the_serializer_and_with_the_threads_size(server):
    words = random.Random(1)
    thread = new_thread(server.sdk, *(words.randbytes(2000).hex() for _ in range(8)))
    growth, history = (
        get(server, thread, "/storage"),
        server.sdk.threads.get_history(thread, limit=99),
    )
    points, serde = growth["points"], JsonPlusSerializer()
    assert [point["checkpoints"] for point in points] == [*range(1, len(history) + 1)]
    assert all(a["stored"] < b["stored"] for a, b in pairwise(points))

    def whole(values):
        return values | {"messages": convert_to_messages(values["messages"])}

    states = sum(len(serde.dumps_typed(whole(state["values"]))[1]) for state in history)
    assert states < points[-1]["snapshots"] < 1.3 * states  # it has the writes too
    assert 8 * 2000 < points[-1]["stored"] <= growth["total"] < 0.1 * states
    assert growth["total"] == get(server, thread)["bytes"]


def test_a_search_pages_through_titles_and_ids(server):
    ids = [new_thread(server.sdk, f"Zoë {'even' if n % 2 else 'odd'} {n}") for n in range(5)]
    first = find(server, text="ZOË odd", limit=2)
    second = find(server, text="ZOË odd", limit=2, offset=first["next"])
    assert [t["title"][-1] for t in first["threads"] + second["threads"]] == ["4", "2", "0"]
    assert second["next"] is None
    (found,) = find(server, text=ids[1][:13])["threads"]
    assert (found["thread_id"], found["mode"], found["status"]) == (ids[1], server.mode, "idle")


def test_a_short_word_is_not_looked_for_inside_a_uuid():
    uuid = "77777777-aaaa-4bbb-8ccc-0123456789ab"
    titles = ["Report 7", "The report (7)", "Report 17", "Report 8"]
    assert [rank_of("report 7", title, uuid) for title in titles] == [0, 1, 2, None]
    words = [uuid.upper(), "7777", "01234567", "aaaa"]
    assert [rank_of(word, "", uuid) for word in words] == [0, 2, 2, None]
    assert rank_of("7", "", "ticket-7") == 2


def test_a_project_with_its_own_checkpointer_has_a_history_and_no_plot(serve, tmp_path):
    server = serve(variant(tmp_path, checkpointer={"path": "./service_parts.py:stock_saver"}))
    thread = server.sdk.threads.create()["thread_id"]
    server.sdk.runs.wait(thread, "echo", input={"log": ["a"]})
    steps = get(server, thread, "/checkpoints")
    assert [step["step"] for step in steps] == [1, 0, -1]
    changes = get(server, thread, f"/checkpoints/{steps[0]['checkpoint_id']}/changes")["changes"]
    assert {"change": "added", "path": ["log", 1], "value": "done"} in changes
    assert "checkpointer of its own" in get(server, thread, "/storage")["detail"]


@pytest.mark.parametrize(
    "path", ["/console", "/console/", "/console/threads/a%3F", "/console/threads/a/"]
)
def test_the_page_finds_its_files_from_any_of_its_addresses(shared_server, path):
    server = shared_server("core")
    page = server.http.get(path)
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    urls = {urljoin(str(page.url), url) for url in re.findall(r'(?:href|src)="(.+?)"', page.text)}
    assert {url.rsplit("/", 2)[0] for url in urls} == {f"{server.url}/console/static"}


def test_files_are_cached_under_their_version_and_no_others_are_served(shared_server):
    http = shared_server("core").http
    url = re.search(r'src="(.+)/main.js"', http.get("/console").text)[1]
    assert "immutable" in http.get(f"{url}/main.js").headers["cache-control"]
    assert http.get(f"{url}0/main.js").headers["cache-control"] == "no-cache"
    for name in ("none.js", "..%2Fpage.py", "%2E%2E", "%00"):
        assert http.get(f"{url}/{name}").status_code == 404, name


@pytest.mark.parametrize("switch", ["ui", "meta", "threads"])
def test_a_switch_removes_the_console(switch):
    app = create_app(HttpConfig.model_validate({f"disable_{switch}": True}))
    assert [
        route.path for route in iter_route_contexts(app.routes) if "console" in route.path
    ] == []


@pytest.mark.parametrize(
    ("text", "inside"),
    [
        ("<b>a</b>", ["<b>a</b>"]),
        ("[a](https://a.example/?b)", [["a", {"href": "https://a.example/?b"}, "a"]]),
        ("[a](/threads/x/stream)", [["span", {}, "a"]]),
        ("[a](javascript:b)", ["[a](javascript:b)"]),
        ("![a](https://a.example/b)", [["a", {"href": "https://a.example/b"}, "Image: a"]]),
        ("![a](//a.example/b)", ["Image: a"]),
        (
            "![a](data:image/png;base64,AA)",
            [["img", {"src": "data:image/png;base64,AA", "alt": "a"}]],
        ),
    ],
)
def test_markdown_makes_no_markup_and_loads_nothing(text, inside):
    assert trees_of([text]) == [[["p", {}, *inside]]]


def test_markdown_is_bounded_in_depth_and_length(shared_server):
    def render(*texts):
        return shared_server("core").http.post("/api/console/markdown", json={"texts": texts})

    assert '"a"' in render("*" * 2000 + "a" + "*" * 2000).text
    assert "deep" in render("> " * 500 + "deep").text
    assert render("a" * 30_000, "b" * 30_000).status_code == 413
