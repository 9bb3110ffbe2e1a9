"""`deerflow import` and `deerflow export`, judged by what the stock savers read."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from support.clusters import sql
from support.command_helpers import (
    PROJECT,
    at,
    bound,
    command,
    connected,
    contents,
    converse,
    eventful,
    message,
    play,
    seen,
    states,
    stock,
)
from support.databases import new_postgres_database
from support.tenants import Tenant

from benchmarks.project.corpus import prose
from deerflow.checkpoint import SqlSaver
from deerflow.persistence import tables
from deerflow.persistence.assistants import AssistantStore, Definition
from deerflow.persistence.database import Database
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.checkpoint_mode import without_marker

command_graphs = pytest.importorskip("command_graphs")


@pytest.fixture(params=["sqlite", "postgres"])
def stock_url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'stock.db'}"
    else:
        with new_postgres_database() as url:
            yield url


@pytest.fixture
def own_url(tmp_path):
    return f"sqlite:///{tmp_path / 'threads.db'}"


def served_states(server, thread_id):
    return [
        [s["checkpoint"]["checkpoint_id"], s["values"], s["next"], s["interrupts"]]
        for s in server.sdk.threads.get_history(thread_id, limit=1000)
    ]


def without_interrupts(rows):
    return [[*row[:3], [interrupt["id"] for interrupt in row[3]]] for row in rows]


def assert_same_states(server, url, name, thread_id):
    with stock(url, name) as graph:
        expected = without_interrupts(states(graph, thread_id))
    assert without_interrupts(served_states(server, thread_id)) == expected


def test_a_thread_goes_in_and_out_with_a_turn_on_each_side(shared_server, stock_url, tmp_path):
    server = shared_server("commands", "delta")
    prefix = stock_url.partition(":")[0]
    cases = {
        f"{prefix}-{name}-{durability}": (name, durability)
        for name, durability in [
            ("plain", "sync"),
            ("delta", "sync"),
            ("delta", "exit"),
            ("hidden", "sync"),
        ]
    }
    for thread_id, (name, durability) in cases.items():
        with stock(stock_url, name) as graph:
            play(graph, at(thread_id, name), durability=durability)

    output = command(tmp_path, server.database, "import", "--from", stock_url)
    assert "4 threads imported" in output
    assert "bytes before" in output
    found = server.sdk.threads.search(ids=[*cases], status="interrupted")
    assert {row["thread_id"]: row["metadata"]["graph_id"] for row in found} == {
        thread_id: name for thread_id, (name, _) in cases.items()
    }
    for row in found:
        assert row["values"] == server.sdk.threads.get_state(row["thread_id"])["values"]
    for thread_id, (name, _) in cases.items():
        assert_same_states(server, stock_url, name, thread_id)
        values = server.sdk.runs.wait(thread_id, name, command={"resume": "here"})
        assert values["log"][-2:] == ["draft", "approved: here"]
        server.sdk.runs.wait(thread_id, name, input=message("more"))
        server.sdk.runs.wait(thread_id, name, input=message("ask"))

    output = command(tmp_path, server.database, "export", "--to", stock_url, *cases)
    assert "4 threads exported" in output
    output = command(tmp_path, server.database, "export", "--to", stock_url, *cases)
    assert "0 threads exported, 4 unchanged" in output
    for thread_id, (name, _) in cases.items():
        assert_same_states(server, stock_url, name, thread_id)
        with stock(stock_url, name) as graph:
            values = graph.invoke(Command(resume="there"), at(thread_id))
            assert values["log"][-2:] == ["draft", "approved: there"]
            messages = graph.invoke(message("last"), at(thread_id))["messages"]
            assert messages[:-2] == values["messages"]

    output = command(tmp_path, server.database, "export", "--to", stock_url, *cases, fails=True)
    assert "4 failed" in output, "the turns on the stock saver would be lost"
    assert "4 threads imported" in command(tmp_path, server.database, "import", "--from", stock_url)
    for thread_id, (name, _) in cases.items():
        assert_same_states(server, stock_url, name, thread_id)


@pytest.mark.parametrize("project", [PROJECT, None], ids=["graph", "no graph"])
def test_pruned_and_late_resumed_threads_export_rightly(
    shared_server, stock_url, tmp_path, project
):
    server = shared_server("commands", "delta")
    pruned, resumed = eventful(server, "hidden"), converse(server, "delta", "one", "ask")
    paused = server.sdk.threads.get_state(resumed)["checkpoint"]
    for answer in ("first", "second"):
        late = {"resume": answer, "update": {"log": [answer]}}
        server.sdk.runs.wait(resumed, "delta", command=late, checkpoint=paused)
    command(tmp_path, server.database, "prune", "--keep-last", "4", pruned)

    command(
        tmp_path, server.database, "export", "--to", stock_url, pruned, resumed, project=project
    )

    assert_same_states(server, stock_url, "delta", resumed)
    assert_same_states(server, stock_url, "hidden", pruned)
    with stock(stock_url, "hidden") as graph:
        log = graph.invoke(Command(resume="yes"), at(pruned))["log"]
    assert log[-3:] == ["hidden", "draft", "approved: yes"]


def test_import_needs_no_project_and_changes_neither_source_nor_objects(own_url, tmp_path):
    file, url = tmp_path / "stock.db", f"sqlite:///{tmp_path / 'stock.db'}"
    for name in ("plain", "delta"):
        with stock(url, name) as graph:
            play(graph, at(name))
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript("PRAGMA journal_mode = DELETE; ALTER TABLE writes DROP task_path")
    original = file.read_bytes()

    output = command(tmp_path, own_url, "import", "--from", url, "--dry-run", project=None)
    assert "2 threads would be imported" in output
    assert [path.name for path in tmp_path.iterdir()] == ["stock.db"]
    command(tmp_path, own_url, "import", "--from", url, "--graph", "delta", project=None)
    assert file.read_bytes() == original

    with SqlSaver.from_conn_string(own_url) as saver:
        assert isinstance(
            saver.get(at("plain"))["channel_values"]["receipt"], command_graphs.Receipt
        )
        for name in ("plain", "delta"):
            with stock(url, name) as graph:
                assert states(bound(name, saver), name) == states(graph, name)
                theirs = [row.metadata for row in graph.checkpointer.list(at(name))]
            ours = [row.metadata for row in saver.list(at(name))]
            assert [*map(without_marker, ours)] == [*map(without_marker, theirs)]


def test_damage_in_the_source_fails_that_thread_alone(stock_url, own_url, tmp_path):
    for thread_id in ("broken", "sound"):
        with stock(stock_url, "delta") as graph:
            graph.invoke(message("one"), at(thread_id))
            ids = [row[0] for row in states(graph, thread_id)]
        if thread_id == "broken":
            with connected(stock_url) as connection:
                delete = sa.text("DELETE FROM checkpoints WHERE checkpoint_id = :id")
                connection.execute(delete, {"id": ids[2]})
            orphan = ids[1]

    output = command(tmp_path, own_url, "import", "--from", stock_url, project=None, fails=True)

    assert f"Checkpoint {orphan} of thread broken is damaged" in output
    with connected(own_url) as connection:
        assert connection.scalars(sa.select(tables.thread_keys.c.thread_id)).all() == ["sound"]


def test_a_long_full_thread_shrinks(own_url, tmp_path):
    """The stock saver's size grows with the square of the turns, and so the ratio with them."""
    turns, url = int(os.environ.get("IMPORT_TURNS", "30")), f"sqlite:///{tmp_path / 'stock.db'}"
    builder = StateGraph(MessagesState).add_edge(START, "reply")
    builder.add_node("reply", lambda s: {"messages": ("ai", prose(str(len(s["messages"])), 1000))})
    with SqliteSaver.from_conn_string(tmp_path / "stock.db") as theirs:
        graph = builder.compile(theirs)
        for number in range(turns):
            graph.invoke({"messages": prose(f"prompt {number}", 200)}, at("long"))

        print(command(tmp_path, own_url, "import", "--from", url, project=None))

        with SqlSaver.from_conn_string(own_url) as ours:
            for pair in zip(ours.list(at("long")), theirs.list(at("long")), strict=True):
                assert pair[0] == pair[1]
    before, after = ((tmp_path / name).stat().st_size for name in ("stock.db", "threads.db"))
    assert before / after > turns / 6


def test_another_graphs_reducer_merges_nothing_and_the_graph_can_be_put_right(
    shared_server, tmp_path
):
    server, url = shared_server("commands", "delta"), f"sqlite:///{tmp_path / 'stock.db'}"
    with stock(url, "delta") as graph:
        log = graph.invoke(message("one"), at("misfiled"))["log"]

    def bring(graph_id):
        return command(tmp_path, server.database, "import", "--from", url, "--graph", graph_id)

    assert "check --graph" in bring("stranger")
    with SqlSaver.from_conn_string(server.database) as saver:
        assert bound("delta", saver).get_state(at("misfiled")).values["log"] == log
    assert "1 thread imported" in bring("delta")
    assert "1 unchanged" in bring("delta")
    thread = server.sdk.threads.get("misfiled")
    assert (thread["metadata"]["graph_id"], thread["values"]["log"]) == ("delta", log)


def test_a_tasks_second_answer_is_neither_overwritten_nor_missed(stock_url, own_url, tmp_path):
    with stock(stock_url, "interview") as graph:
        graph.invoke({"log": []}, at("one"))
        graph.invoke(Command(resume="first"), at("one"))
        command(tmp_path, own_url, "import", "--from", stock_url, project=None)
        graph.invoke(Command(resume="second"), at("one"))

    output = command(tmp_path, own_url, "export", "--to", stock_url, project=None, fails=True)
    assert "something that this database lacks" in output
    command(tmp_path, own_url, "import", "--from", stock_url, project=None)

    with SqlSaver.from_conn_string(own_url) as saver:
        values = bound("interview", saver).invoke(Command(resume="third"), at("one"))
    assert values["log"] == ["first", "second", "third"]


def test_everything_moves_from_sqlite_to_postgres(serve, postgres_url, tmp_path):
    server = serve("commands", mode="delta")
    source, thread_id = server.database, eventful(server, "delta")
    assistant = server.sdk.assistants.create("plain", name="Mine")["assistant_id"]
    server.sdk.assistants.update("plain", name="Edited")
    server.sdk.store.put_item(["notes"], "key", {"text": "a\0b"})
    server.sdk.crons.create_for_thread(thread_id, "delta", schedule="0 0 1 1 *")

    def everything():
        sdk = server.sdk
        return (
            seen(server, thread_id),
            sdk.threads.search(metadata={"topic": "delta"}),
            sdk.runs.list(thread_id),
            sdk.assistants.get(assistant),
            sdk.assistants.get("plain"),
            sdk.assistants.get_versions(default_assistant_id("plain")),
            sdk.store.get_item(["notes"], "key"),
            sdk.crons.search(),
        )

    before = everything()
    server.stop()
    with Database(postgres_url) as target:  # as a server does that is tried out on it
        made = AssistantStore(target).create(default_assistant_id("plain"), Definition("plain"))
        asyncio.run(made)
    assert "1 thread imported" in command(
        tmp_path, postgres_url, "import", "--from", source, project=None
    )
    stored = contents(postgres_url)
    output = command(tmp_path, postgres_url, "import", "--from", source, project=None)
    assert "0 threads imported, 1 unchanged" in output
    assert contents(postgres_url) == stored

    server.database = postgres_url
    server.start()
    assert everything() == before
    values = server.sdk.runs.wait(thread_id, "delta", command={"resume": "yes"})
    assert values["log"][-1] == "approved: yes"


def test_a_wrong_source_is_refused_before_anything_is_made(own_url, tmp_path):
    (tmp_path / "other.db").touch()
    for arguments, expected in [
        (["--from", "sqlite:///missing.db"], "does not exist"),
        (["--from", "sqlite:///other.db"], "has no tables of a SqliteSaver"),
        (["--from", "sqlite:///other.db", "--graph", "nope"], "has no graph nope"),
    ]:
        assert expected in command(tmp_path, own_url, "import", *arguments, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["other.db"]


def test_waiting_runs_keep_their_users_and_keys_on_the_way_to_postgres(
    serve, postgres_url, tmp_path
):
    alice = Tenant(server := serve("tenants"))
    going, delayed = alice.thread(), alice.thread()
    body, key = {"assistant_id": "who", "input": {}}, {"idempotency-key": "once"}
    alice("POST", f"/threads/{going}/runs", body | {"input": {"pause": 1}})
    queued = alice("POST", f"/threads/{going}/runs", body, key)
    later = alice("POST", f"/threads/{delayed}/runs", body | {"after_seconds": 2})
    cron = alice("POST", "/runs/crons", body | {"schedule": "@yearly"})
    server.stop()
    source, server.database = server.database, postgres_url
    assert "2 threads imported" in command(
        tmp_path, postgres_url, "import", "--from", source, project=None
    )
    owners = sql(postgres_url, "SELECT owner FROM df_threads")
    assert [alice.name in str(owner) for owner in owners] == [True, True]

    server.env = {"DEERFLOW_SERVER_SWEEP_SECONDS": "0.2"}
    server.start()
    for run in (queued, later):
        result = alice("GET", f"/threads/{run['thread_id']}/runs/{run['run_id']}/join")
        assert result["answer"]["identity"] == alice.name
    assert alice("POST", f"/threads/{going}/runs", body, key)["run_id"] == queued["run_id"]
    assert [run["status"] for run in alice("GET", f"/threads/{going}/runs")] == ["success"] * 2
    assert alice("GET", f"/runs/crons/{cron['cron_id']}")["user_id"] == alice.name
    assert Tenant(server).status("GET", f"/threads/{going}") == 404
