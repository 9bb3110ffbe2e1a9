"""A database that an earlier release wrote reads the same, and its threads go on."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa
from support.command_helpers import command, connected
from support.formats import FORMATS, TURNS, everything, restore, say, thread_of
from support.servers import PROJECTS

from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.persistence import tables
from deerflow.persistence.migrate import known_revisions

pytestmark = pytest.mark.parametrize("version", [folder.name for folder in FORMATS.iterdir()])


def revision(url):
    with closing(ReadOnlyDatabase(url)) as database:
        return database.revision()


def objects(url):
    with connected(url) as connection:
        return sorted(connection.execute(sa.select(tables.objects)))


def restored(version, url):
    """Return what the release read, as it reads today."""

    def today(part):
        if part.get("words") == 0:  # it rebuilt a subclass of a message without its text
            part["words"] = 90
        if "run_id" in part and "kwargs" in part:  # a run shows one more of its options
            part["kwargs"].setdefault("feedback_keys", None)
            part.setdefault("usage", None)  # nothing has counted its model calls
        return part

    return json.loads(json.dumps(restore(version, url)), object_hook=today)


def without_ids(values):
    return values | {"messages": [message | {"id": None} for message in values["messages"]]}


def test_every_checkpoint_reads_the_same_and_each_thread_goes_on(version, database_url, serve):
    expected, before = restored(version, database_url), objects(database_url)
    server = serve("formats", mode="delta", database=database_url)
    assert everything(server) == expected
    assert (revision(database_url), objects(database_url)) == (known_revisions()[-1], before)

    def go_on(graph, thread):
        if graph == "chat":
            server.sdk.runs.wait(thread, graph, command={"resume": "yes"})
        return [without_ids(say(server, graph, text, thread)) for text in "de"][-1]

    ends = {}
    for graph, texts in TURNS.items():
        new = server.sdk.threads.create()["thread_id"]
        for text in texts:
            say(server, graph, text, new)
        ends[graph] = go_on(graph, thread_of(graph))
        assert ends[graph] == go_on(graph, new)
    server.restart()
    for graph, values in ends.items():
        assert without_ids(server.sdk.threads.get_state(thread_of(graph))["values"]) == values
        earlier, history = expected[graph]["history"][1:], everything(server)[graph]["history"]
        assert history[-len(earlier) :] == earlier


def test_a_command_migrates_only_if_it_writes(version, database_url, tmp_path, serve):
    def run(*arguments):
        return command(tmp_path, database_url, *arguments, project=PROJECTS / "formats")

    expected = restored(version, database_url)
    assert thread_of("chat") in run("threads", "list")
    assert f"schema {version}" in run("doctor")
    assert "3 threads exported" in run("export", "--to", f"sqlite:///{tmp_path}/stock.db")
    run("convert", "--all", "--to", "full", "--dry-run")
    assert revision(database_url) == version
    run("convert", "--all", "--to", "full")
    assert revision(database_url) == known_revisions()[-1]
    seen = everything(serve("formats", database=database_url))
    for graph in TURNS:
        values = [
            [state["values"] for state in each[graph]["history"]] for each in (seen, expected)
        ]
        assert values[0] == values[1]


def test_it_is_imported_into_a_database_of_today(version, database_url, tmp_path, serve):
    expected, target = restored(version, database_url), f"sqlite:///{tmp_path}/today.db"
    printed = command(
        tmp_path, target, "import", "--from", database_url, project=PROJECTS / "formats"
    )
    assert "3 threads imported" in printed
    assert revision(database_url) == version
    assert everything(serve("formats", mode="delta", database=target)) == expected
