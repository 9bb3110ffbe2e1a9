"""Turns across crashes, processes, tenants and savers."""

import json
import signal

import pytest
from support.clusters import together
from support.conversations import Chat, listening
from support.servers import PROJECTS, Server, Worker, eventually
from support.tenants import Tenant


def kinds(events):
    return [event["type"] for event in events]


def test_a_crash_a_timeout_and_the_other_mode(serve):
    server = serve("turns", mode="delta")
    chat, plain = Chat(server, "echo"), Chat(server, "added")
    plain.say("eins ü")
    run_id = chat.start("wait")
    before = eventually(lambda: chat.events()[1:] and chat.events())
    server.env = {"DEERFLOW_SERVER_MAX_RUN_SECONDS": "0.5"}
    server.restart(signal.SIGKILL)
    ending = chat.ending(run_id)
    assert (ending["outcome"], ending["error"]["type"]) == ("error", "RunTimeoutError")
    assert chat.events()[:2] == before
    assert kinds(chat.events("turn.")) == ["turn.started", "turn.resumed", "turn.ended"]
    assert [(row["role"], row["error"]) for row in chat.rows()] == [
        ("user", False),
        ("assistant", True),
    ]

    server.restart(mode="full", project="cluster")  # which has neither of the graphs
    assert plain.texts() == ["eins ü", "echo eins ü"]
    assert plain.get("export").startswith("# eins ü\n")
    titles = [t["values"] for t in server.http.post("/api/threads/search", json={}).json()]
    assert titles == [{}, {"title": "eins ü"}]
    for route in ("transcript", "export"):
        assert server.http.get(f"{chat.path}/{route}").status_code == 409
    for route in ("turns", "retry", "notes", "branches"):
        body = {"text": "a", "assistant_id": "work", "message_id": "a"}
        assert "delta mode" in chat.post(route, body, 409)["detail"]


def test_events_reach_readers_on_another_process(tmp_path_factory, postgres_url):
    roles = (Server, "--no-worker"), (Server, "--no-worker"), (Worker,)
    with (
        together(tmp_path_factory, postgres_url, {}, *roles) as (writer, reader, _),
        listening(reader, "/api/events") as of_all,
    ):
        chat = Chat(writer, "work")
        assert of_all()["type"] == "thread.created"
        with listening(reader, f"{chat.path}/events") as of_one:
            chat.say("Grüß Gott")
            chat.post("rename", {"title": "Neu"})
            events = chat.events()
            assert kinds(events) == ["turn.started", "turn.ended", "thread.renamed"]
            assert [of_one() for _ in events] == events
            assert [of_all() for _ in events] == [e | {"thread_id": chat.id} for e in events]
            writer.http.delete(chat.path)
            assert of_one()["type"] == of_all()["type"] == "thread.deleted"


def test_a_user_hears_only_of_the_threads_that_they_may_see(shared_server):
    server = shared_server("tenants")
    alice, bob = Tenant(server), Tenant(server)
    old = [alice.thread(), alice.thread(readers=[bob.name])]
    with listening(server, "/api/events", bob.headers) as read:
        hidden = Chat(server, "chat", headers=alice.headers)
        hidden.say("geheim")
        hidden.post("rename", {"title": "geheim"})
        for thread_id in (hidden.id, *old):
            alice("DELETE", f"/threads/{thread_id}")
        own = Chat(server, "chat", headers=bob.headers)
        own.say("meins")
        heard = [read() for _ in range(4)]
    assert [(event["thread_id"], event["type"]) for event in heard] == [
        (old[1], "thread.deleted"),
        *((own.id, kind) for kind in ("thread.created", "turn.started", "turn.ended")),
    ]
    made = own.post("branches", {"message_id": own.rows()[-1]["id"]})
    assert bob.status("GET", f"/threads/{made['thread_id']}") == 200
    assert alice.status("GET", f"/threads/{made['thread_id']}") == 404


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_the_routes_work_on_a_stock_saver(serve, tmp_path, fake_model, mode):
    project = {
        "graphs": {"echo": f"{PROJECTS}/turns/turn_graphs.py:echo"},
        "checkpointer": {"path": "langgraph.checkpoint.memory:InMemorySaver"},
    }
    (tmp_path / "langgraph.json").write_text(json.dumps(project))
    chat = Chat(serve(tmp_path, mode=mode, env=fake_model.environment()))
    fake_model.script(otherwise="Kurz")
    for text in ("eins " + "ü" * 90, "zwei", "drei"):
        chat.say(text)
    said = chat.texts()
    chat.compact(2)
    assert chat.retry() == ("drei", "completed")
    assert chat.texts() == said and len(chat.values()["messages"]) == 3
    made = chat.post("branches", {"message_id": chat.rows()[-1]["id"]})
    branch = Chat(chat.server, thread_id=made["thread_id"])
    branch.say("fail")
    branch.post("notes", {"text": "Notiz"})
    assert branch.texts() == [*said, "fail", "Es ging nicht: ü", "Notiz"]
    assert branch.rows(limit=2, before=branch.rows()[3]["id"]) == branch.rows()[1:3]
