"""`deerflow prune`, `doctor` and `threads`."""

import json
import secrets
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from support.command_helpers import (
    command,
    connected,
    contents,
    converse,
    eventful,
    lose_largest_object,
    message,
    seen,
)
from support.servers import deerflow

from deerflow.checkpoint import SqlSaver
from deerflow.persistence import tables


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_prune_changes_no_state_that_it_keeps(shared_server, tmp_path, database):
    server = shared_server("commands", "delta", database)
    graphs = {}
    for graph in ("delta", "hidden", "plain"):
        thread_id = converse(server, graph, "ask")
        server.sdk.runs.wait(thread_id, graph, command={"resume": "no"})
        for text in ("two", "ask"):
            server.sdk.runs.wait(thread_id, graph, input=message(text))
        graphs[thread_id] = graph
    before = {thread_id: seen(server, thread_id) for thread_id in graphs}

    def prune(*arguments):
        return command(tmp_path, server.database, "prune", *arguments, *graphs, project=None)

    def namespaces():
        with connected(server.database) as connection:
            return set(connection.scalars(sa.select(tables.checkpoints.c.ns)))

    all_namespaces = namespaces()
    assert "0 threads pruned, 3 unchanged" in prune("--older-than", "1h")
    assert "3 threads would be pruned" in prune("--keep-last", "1", "--dry-run")
    assert "3 threads pruned" in prune("--keep-last", "5")
    for thread_id, (history, state) in before.items():
        assert seen(server, thread_id) == (history[:5], state)
    assert len(all_namespaces - namespaces()) == 3, "each first call of the subgraph"

    prune("--older-than", "0s", "--compact")
    for thread_id, (history, state) in before.items():
        assert seen(server, thread_id) == (history[:1], state)
        values = server.sdk.runs.wait(thread_id, graphs[thread_id], command={"resume": "yes"})
        assert values["log"][-2:] == ["draft", "approved: yes"]


def test_prune_shrinks_the_file(tmp_path):
    file = tmp_path / "threads.db"
    builder = StateGraph(MessagesState).add_edge(START, "rewrite")
    builder.add_node(
        "rewrite", lambda _: {"messages": AIMessage(secrets.token_hex(30_000), id="a")}
    )
    with SqlSaver.from_conn_string(f"sqlite:///{file}") as saver:
        graph = builder.compile(saver)
        for _ in range(40):
            graph.invoke({"messages": []}, {"configurable": {"thread_id": "one"}})
    size = file.stat().st_size

    command(tmp_path, f"sqlite:///{file}", "prune", "--keep-last", "1", project=None)

    assert file.stat().st_size < size / 4


def test_deleting_a_thread_deletes_its_text(serve, database_url):
    server = serve("commands", mode="delta", database=database_url)
    empty = contents(database_url)
    thread_id = eventful(server, "delta")
    server.sdk.threads.update(thread_id, metadata={"title": "a private matter"})
    with connected(database_url) as connection:
        stored = connection.scalars(sa.select(tables.objects.c.data)).all()

    def on_disk():
        files = b"".join(path.read_bytes() for path in server.folder.glob("threads.db*"))
        return [data for data in [*stored, b"a private matter"] if data in files]

    assert on_disk() or not database_url.startswith("sqlite")

    server.sdk.threads.delete(thread_id)

    left = contents(database_url)
    (notice,) = left["df_deletions"]
    assert thread_id in notice
    assert "private" not in notice
    assert left == empty | {"df_deletions": [notice]}
    assert not on_disk()


def test_a_damaged_id_is_reported_and_hides_no_thread(serve, database_url, tmp_path):
    server = serve("commands", database=database_url)
    thread_id = converse(server, "plain", "one")
    latest = server.sdk.threads.get_state(thread_id)["checkpoint_id"]
    with connected(database_url) as connection:
        for table in (tables.checkpoints, tables.threads):
            row = sa.update(table).filter_by(checkpoint_id=latest)
            connection.execute(row.values(checkpoint_id=sa.literal(b"\xff" * 5)))
    server.restart()

    named = f"Thread {thread_id} is damaged: the stored id ffffffffff is malformed"
    assert named in command(tmp_path, database_url, "doctor", project=None, fails=True)
    assert named in server.http.get(f"/threads/{thread_id}/state").json()["detail"]
    assert [thread["thread_id"] for thread in server.sdk.threads.search()] == [thread_id]
    server.sdk.threads.delete(thread_id)
    assert "0 errors" in command(tmp_path, database_url, "doctor", project=None)


def test_damage_is_named_by_every_command_and_over_http(serve, database_url, tmp_path):
    server = serve("commands", mode="delta", database=database_url)
    sound, damaged = converse(server, "plain", "one"), converse(server, "delta", "one")
    server.sdk.runs.wait(damaged, "delta", input=message(secrets.token_hex(500)))
    cut = converse(server, "plain", "one", "two")
    latest, lost = (server.sdk.threads.get_state(t)["checkpoint_id"] for t in (damaged, cut))
    report = command(tmp_path, database_url, "doctor")
    assert "every reference of 3 threads" in report
    assert report.endswith("\n\n0 errors\n")
    assert "a server in full mode refuses 1 delta thread" in report
    assert [line.split()[:2] for line in report.splitlines() if line[:4] in ("full", "delt")] == [
        ["full", "2"],
        ["delta", "1"],
    ]

    lose_largest_object(database_url, damaged)
    with connected(database_url) as connection:
        connection.execute(sa.delete(tables.checkpoints).filter_by(checkpoint_id=lost))
    server.restart()
    stored = contents(database_url)

    report = command(tmp_path, database_url, "doctor", project=None, fails=True)
    assert f"thread {sound} is damaged" not in report
    for thread_id, checkpoint_id in [(damaged, latest), (cut, lost)]:
        named = f"Checkpoint {checkpoint_id} of thread {thread_id} is damaged"
        assert report.count(named) == 1
        pruning = {"thread_ids": [thread_id], "strategy": "keep_latest"}
        for answer in (
            server.http.get(f"/threads/{thread_id}"),
            server.http.get(f"/threads/{thread_id}/state"),
            server.http.post(f"/threads/{thread_id}/history", json={}),
            server.http.post(f"/threads/{thread_id}/copy"),
            server.http.post("/threads/prune", json=pruning),
        ):
            assert answer.status_code == 500
            assert named in answer.json()["detail"]
        answer = server.http.post(f"/api/threads/{thread_id}/convert", json={"to": "full"})
        assert f"of thread {thread_id} is damaged" in answer.json()["detail"]
        for arguments in (
            ["threads", "show"],
            ["prune", "--keep-last", "1"],
            ["export", "--to", "sqlite:///stock.db"],
        ):
            output = command(
                tmp_path, database_url, *arguments, thread_id, project=None, fails=True
            )
            assert f"of thread {thread_id} is damaged" in output
    assert contents(database_url) == stored
    for thread_id in (damaged, cut):
        server.sdk.threads.delete(thread_id)
    assert "0 errors" in command(tmp_path, database_url, "doctor", project=None)


def test_doctor_reports_a_broken_graph_and_a_newer_schema(tmp_path):
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": {"lost": "./lost.py:graph"}}))
    done = deerflow("doctor", cwd=tmp_path)
    assert done.returncode == 1
    assert "error  graph lost" in done.stdout
    assert "no database yet" in done.stdout
    assert not (tmp_path / ".deerflow").exists()

    SqlSaver.from_conn_string(f"sqlite:///{tmp_path / 'new.db'}").close()
    with closing(sqlite3.connect(tmp_path / "new.db")) as connection, connection:
        connection.execute("UPDATE deerflow_schema SET version_num = '9999'")
    report = command(tmp_path, "sqlite:///new.db", "doctor", project=None, fails=True)
    assert "has schema version 9999" in report


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_threads_are_inspected_without_a_graph(shared_server, tmp_path, database):
    server = shared_server("commands", "delta", database)
    styled = "[bold]plain[/bold] \x1b[31mtext\0"
    plain, delta = converse(server, "plain", styled, "ask"), converse(server, "delta", "one", "two")
    history = server.sdk.threads.get_history(plain, limit=100)
    ids = [state["checkpoint"]["checkpoint_id"] for state in history]

    def view(*arguments, **options):
        return command(tmp_path, server.database, "threads", *arguments, project=None, **options)

    listed = json.loads(view("list", "--json", "--limit", "1000"))[:2]
    assert [(row["thread_id"], row["mode"], row["status"]) for row in listed] == [
        (delta, "delta", "idle"),
        (plain, "full", "interrupted"),
    ]

    state = json.loads(view("show", plain, "--json"))["state"]
    assert state["values"]["messages"] == history[0]["values"]["messages"]
    assert [interrupt["value"] for interrupt in state["interrupts"]] == ["Approve?"]
    assert r"human: [bold]plain[/bold] \x1b[31mtext\x00" in view("show", plain)

    assert [line.split()[0] for line in view("history", plain).splitlines()[1:]] == ids

    changes = json.loads(view("diff", plain, ids[2], ids[0], "--json"))["changes"]
    assert [(c["change"], c["path"]) for c in changes if c["path"][0] == "messages"] == [
        ("added", ["messages", 2]),
        ("added", ["messages", 3]),
    ]

    earlier = server.sdk.threads.get_history(delta)[1]["checkpoint"]["checkpoint_id"]
    state = json.loads(view("show", delta, earlier, "--json"))["state"]
    assert "log" not in state["values"], "a value that is not whole must not pass for one"
    assert state["unmerged"]["log"]["writes"][-1] == ["agent"]
    changes = json.loads(view("diff", delta, "--json"))["changes"]
    assert {(change["change"], change["path"][0]) for change in changes} == {("added", "log")}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["convert", "--to", "full"], "--all"),
        (["prune"], "--keep-last"),
        (["prune", "--keep-last", "0"], "--keep-last"),
        (["prune", "--older-than", "soon"], "as in 30d"),
        (["prune", "--keep-last", "1"], "does not exist"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, expected):
    assert expected in command(tmp_path, "sqlite:///none.db", *arguments, project=None, fails=True)
    assert not any(tmp_path.iterdir())
