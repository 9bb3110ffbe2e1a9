"""What was spent outlasts a crash, an outage, encryption, a move and a new price."""

import signal
import threading

import sqlalchemy as sa
from support.clusters import cut_connections
from support.encrypting import WITH_KEY, connected, run_command
from support.fake_model import Fail, Say
from support.servers import PROJECTS, eventually
from support.spending import REPLY, Spender, brief, environment

from deerflow.persistence import tables


def test_a_crash_and_then_encryption_and_a_move(serve, fake_model, postgres_url, tmp_path):
    def command(url, *arguments):
        return run_command(tmp_path, url, *arguments, env=WITH_KEY, project=PROJECTS / "usage")

    def seen():
        return ann("GET", run), ann.on_thread(), ann("GET", "/api/usage", group_by="user,model")

    server = serve("usage", env=environment(fake_model))
    ann = Spender(server, fake_model, REPLY, Fail(then="stall"))
    run = ann.start("twice", durability="exit")
    eventually(lambda: len(ann.script.requests) == 2 and ann.total()["calls"] == 1)
    server.restart(signal.SIGKILL)
    assert brief(ann.finish(run)["usage"]) == brief(ann.total()) == (3, 0, 0, 300, 6)
    before = seen()
    assert before[2]["groups"][0]["user"] == ann.name
    server.stop()

    source = server.database
    command(source, "encrypt")
    assert "df_usage_calls: 3 rows" in command(postgres_url, "import", "--from", source)
    assert "df_usage_calls: 0 rows" in command(postgres_url, "import", "--from", source)
    for url in source, postgres_url:
        with connected(url) as connection:
            (name,) = connection.execute(sa.select(tables.usage_users.c.identity)).scalars()
        assert ann.name not in name
    dearer = {"DEERFLOW_USAGE_PRICES": '{"scripted": {"input": 1000, "output": 0}}'}
    server.database, server.env = postgres_url, server.env | WITH_KEY | dearer
    server.start()
    assert seen() == before
    bob = Spender(server, fake_model)
    assert bob.spend()["cost"] == "0.1"
    assert bob("GET", "/api/usage", group_by="user")["groups"][0]["user"] == bob.name


def test_an_outage_and_a_timeout(serve, fake_model, postgres_url):
    env = environment(fake_model, DEERFLOW_SERVER_MAX_RUN_SECONDS="2")
    server, gate = serve("usage", database=postgres_url, env=env), threading.Event()
    Spender(server, fake_model).spend()  # the first call imports much, and may use up its time
    reply = Say("two words", prompt_tokens=100, gate=gate)
    ann = Spender(server, fake_model, reply, Fail(then="stall"))
    run = ann.start("twice")
    eventually(lambda: ann.script.requests)
    cut_connections(postgres_url)
    gate.set()
    eventually(lambda: ann.send("GET", run).json().get("status") == "timeout")
    assert brief(ann("GET", run)["usage"]) == brief(ann.total()) == (2, 1, 1, 100, 2)
