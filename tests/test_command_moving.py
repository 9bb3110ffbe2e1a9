"""`deerflow import` and `deerflow export`, judged by what the stock savers read."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa
from command_helpers import (
    PROJECT,
    command,
    connected,
    contents,
    converse,
    eventful,
    message,
    seen,
)
from conftest import new_postgres_database
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from servers import clean_environment

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver
from deerflow.persistence import tables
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


def bound(name, saver):
    return getattr(command_graphs, name).copy({"checkpointer": saver})


@contextmanager
def stock(url, name):
    """Yield a graph on the stock saver of `url`."""
    is_sqlite = url.startswith("sqlite")
    kind, address = (SqliteSaver, url[len("sqlite:///") :]) if is_sqlite else (PostgresSaver, url)
    with kind.from_conn_string(address) as saver:
        saver.setup()
        yield bound(name, saver)


def at(thread_id, graph_id=None):
    return {"configurable": {"thread_id": thread_id}, "metadata": {"graph_id": graph_id}}


def play(graph, config, **options):
    for text in ("one", "forget", "three"):
        graph.invoke(message(text), config, **options)
    fork = list(graph.get_state_history(config))[1].config
    graph.invoke(message("fork"), config | fork, **options)
    graph.invoke(message("ask"), config, **options)


def states(graph, thread_id):
    """Return each checkpoint's id, values, next nodes and interrupts, as JSON."""
    return [
        json.loads(
            jsonio.dumps(
                [s.config["configurable"]["checkpoint_id"], s.values, s.next, s.interrupts]
            )
        )
        for s in graph.get_state_history(at(thread_id))
        if s.metadata["step"] != -2
    ]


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


def test_a_killed_import_can_be_run_again(own_url, tmp_path):
    url = f"sqlite:///{tmp_path / 'stock.db'}"
    ids = [f"thread-{number}" for number in range(25)]
    with stock(url, "plain") as graph:
        for thread_id in ids:
            graph.invoke(message("one"), at(thread_id))
    arguments = ["-m", "deerflow_cli", "import", "--from", url, "--database", own_url]
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=tmp_path, env=clean_environment(), stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().startswith(b"imported")
        process.send_signal(signal.SIGKILL)

    assert "0 skipped, 0 failed" in command(
        tmp_path, own_url, "import", "--from", url, project=None
    )

    with stock(url, "plain") as graph, SqlSaver.from_conn_string(own_url) as saver:
        for thread_id in ids:
            assert states(bound("plain", saver), thread_id) == states(graph, thread_id)


def test_a_long_full_thread_shrinks(own_url, tmp_path):
    url = f"sqlite:///{tmp_path / 'stock.db'}"
    with stock(url, "plain") as graph:
        for number in range(30):
            graph.invoke(message(f"This is turn {number} of a conversation"), at("long"))
    command(tmp_path, own_url, "import", "--from", url, project=None)
    assert (tmp_path / "stock.db").stat().st_size > 5 * (tmp_path / "threads.db").stat().st_size


def test_everything_moves_from_sqlite_to_postgres(serve, postgres_url, tmp_path):
    server = serve("commands", mode="delta")
    source, thread_id = server.database, eventful(server, "delta")
    assistant = server.sdk.assistants.create("plain", name="Mine")["assistant_id"]
    server.sdk.store.put_item(["notes"], "key", {"text": "a\0b"})
    server.sdk.crons.create_for_thread(thread_id, "delta", schedule="0 0 1 1 *")

    def everything():
        sdk = server.sdk
        return (
            seen(server, thread_id),
            sdk.threads.search(metadata={"topic": "delta"}),
            sdk.runs.list(thread_id),
            sdk.assistants.get(assistant),
            sdk.store.get_item(["notes"], "key"),
            sdk.crons.search(),
        )

    before = everything()
    server.stop()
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
