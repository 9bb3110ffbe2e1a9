import pytest
from support.command_helpers import command, contents, converse, eventful, seen


def test_threads_read_the_same_after_converting_both_ways(serve, database_url, tmp_path):
    server = serve("commands", mode="delta", database=database_url)
    graphs = {eventful(server, graph): graph for graph in ("delta", "hidden", "factory", "plain")}
    before = {thread_id: seen(server, thread_id) for thread_id in graphs}
    rows = server.sdk.threads.search()
    first = next(iter(graphs))

    server.restart(mode="full")
    refused = server.http.get(f"/threads/{first}/state")
    assert refused.status_code == 409
    assert f"deerflow convert --to full {first}" in refused.json()["detail"]

    stored = contents(database_url)
    output = command(tmp_path, database_url, "convert", "--to", "full", "--all", "--dry-run")
    assert "3 threads would be converted, 1 unchanged" in output
    assert contents(database_url) == stored

    output = command(tmp_path, database_url, "convert", "--to", "full", "--all")
    assert "3 threads converted, 1 unchanged" in output
    assert {thread_id: seen(server, thread_id) for thread_id in graphs} == before
    assert server.sdk.threads.search() == rows

    output = command(tmp_path, database_url, "convert", "--to", "delta", *graphs)
    assert "3 threads converted" in output
    assert "its graph has no DeltaChannel" in output
    assert server.http.get(f"/threads/{first}/state").status_code == 409

    for thread_id, graph in graphs.items():
        answer = server.http.post(f"/api/threads/{thread_id}/convert", json={"to": "full"})
        assert answer.json()["changed"] == (graph != "plain")
        assert seen(server, thread_id) == before[thread_id]
        values = server.sdk.runs.wait(thread_id, graph, command={"resume": "yes"})
        assert values["log"][-2:] == ["draft", "approved: yes"]


@pytest.mark.parametrize("graph", ["delta", "hidden", "factory"])
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_the_route_converts_and_can_be_repeated(shared_server, graph, durability):
    server = shared_server("commands", "delta")
    thread_id = converse(server, graph, "one", "two", "ask", durability=durability)
    before = seen(server, thread_id)
    for to, changed in [("full", True), ("full", False), ("delta", True), ("delta", False)]:
        answer = server.http.post(f"/api/threads/{thread_id}/convert", json={"to": to})
        assert answer.json()["changed"] == changed
        assert seen(server, thread_id) == before
    values = server.sdk.runs.wait(thread_id, graph, command={"resume": "yes"})
    assert values["log"][-2:] == ["draft", "approved: yes"]


def test_the_route_refuses_bad_requests(shared_server):
    server = shared_server("commands", "delta")
    assert server.http.post("/api/threads/nope/convert", json={"to": "full"}).status_code == 404
    answer = server.http.post("/api/threads/nope/convert", json={"to": "half"})
    assert answer.status_code == 422
    assert answer.json()["detail"].startswith("to: ")
    thread_id = server.http.post("/api/threads").json()["thread_id"]
    answer = server.http.post(f"/api/threads/{thread_id}/convert", json={"to": "delta"})
    assert (answer.status_code, "has no graph yet" in answer.text) == (400, True)


def test_converting_all_passes_over_a_thread_that_names_no_graph(serve, tmp_path):
    server = serve("commands")
    thread_id = server.http.post("/api/threads").json()["thread_id"]
    converse(server, "delta", "one")
    arguments = tmp_path, server.database, "convert", "--to", "delta"
    assert "1 thread converted, 1 unchanged, 0 skipped, 0 failed" in command(*arguments, "--all")
    assert "has no graph yet" in command(*arguments, thread_id, fails=True)


def test_without_its_graph_a_delta_thread_is_left_alone(shared_server, tmp_path):
    server = shared_server("commands", "delta")
    thread_id = converse(server, "delta", "one")
    arguments = "convert", "--to", "full", thread_id
    output = command(tmp_path, server.database, *arguments, project=None, fails=True)
    assert "--project" in output
    answer = server.http.post(f"/api/threads/{thread_id}/convert", json={"to": "delta"})
    assert not answer.json()["changed"]
