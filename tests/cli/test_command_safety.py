"""What each writing command promises: a dry run, a harmless kill, and no running thread touched."""

import pytest
from support.command_helpers import (
    PROJECT,
    at,
    bound,
    command,
    contents,
    converse,
    message,
    states,
    stock,
)
from support.forked import Forked
from support.servers import eventually

from deerflow.checkpoint import SqlSaver

THREADS = [f"thread-{number}" for number in range(5)]


def test_each_command_can_be_tried_killed_and_run_again(database_url, tmp_path):
    source, target = (f"sqlite:///{tmp_path / name}" for name in ("source.db", "target.db"))
    with stock(source, "delta") as graph:
        for thread_id in THREADS:
            for text in ("one", "ask"):
                graph.invoke(message(text), at(thread_id, "delta"))
        expected = [states(graph, thread_id) for thread_id in THREADS]
    SqlSaver.from_conn_string(database_url).close()

    def stored():
        with SqlSaver.from_conn_string(database_url) as saver:
            return [states(bound("delta", saver), thread_id) for thread_id in THREADS]

    def exported():
        with stock(target, "delta") as graph:
            return [states(graph, thread_id) for thread_id in THREADS]

    for verb, arguments, read, wanted in [
        ("imported", ["import", "--from", source], stored, expected),
        ("converted", ["convert", "--to", "full", "--all"], stored, expected),
        ("exported", ["export", "--to", target], exported, expected),
        ("pruned", ["prune", "--keep-last", "2"], stored, [rows[:2] for rows in expected]),
    ]:
        rows, before = contents(database_url), read()
        output = command(tmp_path, database_url, *arguments, "--dry-run")
        assert f"{len(THREADS)} threads would be {verb}" in output
        assert (contents(database_url), read()) == (rows, before)

        where = "--database", database_url, "--project", PROJECT
        with Forked(*arguments, *where, cwd=tmp_path) as started:
            eventually(lambda: f"{verb} thread-" in started.output)  # noqa: B023
        assert all(now in either for now, *either in zip(read(), before, wanted, strict=True))

        assert "0 skipped, 0 failed" in command(tmp_path, database_url, *arguments)
        assert read() == wanted
    assert "0 errors" in command(tmp_path, database_url, "doctor")


@pytest.fixture
def running(shared_server, tmp_path):
    """A thread whose run goes on for the length of the test, and then has to end well."""
    sdk = (server := shared_server("commands", "delta")).sdk
    thread_id = converse(server, "delta", "one")
    run_id = sdk.runs.create(thread_id, "delta", input=message(f"wait {tmp_path / 'go'}"))["run_id"]
    eventually(lambda: sdk.runs.get(thread_id, run_id)["status"] == "running")
    yield thread_id
    (tmp_path / "go").touch()
    assert len(sdk.runs.join(thread_id, run_id)["messages"]) == 4


def test_a_running_thread_is_skipped_and_named(shared_server, running, tmp_path):
    server = shared_server("commands", "delta")
    idle, source = converse(server, "delta", "one"), f"sqlite:///{tmp_path / 'source.db'}"
    with stock(source, "delta") as graph:
        for thread_id in (running, "newcomer"):
            graph.invoke(message("one"), at(thread_id, "delta"))

    for verb, database, arguments, other in [
        ("imported", server.database, ["import", "--from", source], "newcomer"),
        ("imported", "sqlite:///copy.db", ["import", "--from", server.database], idle),
        ("converted", server.database, ["convert", "--to", "full"], idle),
        ("exported", server.database, ["export", "--to", "sqlite:///target.db"], idle),
        ("pruned", server.database, ["prune", "--keep-last", "1"], idle),
    ]:
        output = command(tmp_path, database, *arguments, running, "missing", other, fails=True)
        assert f"skipped {running}: it is running" in output
        assert "failed missing: Thread missing not found" in output
        assert f"{verb} {other}" in output
    answer = server.http.post(f"/api/threads/{running}/convert", json={"to": "full"})
    assert answer.status_code == 409


def test_the_thread_of_a_stateless_run_fails_no_command(shared_server, tmp_path):
    server = shared_server("commands", "delta")
    server.sdk.runs.wait(None, "delta", input=message("one"))
    output = command(tmp_path, server.database, "convert", "--to", "full", "--all", "--dry-run")
    assert " 0 failed" in output
