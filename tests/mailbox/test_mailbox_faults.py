"""Mail across crashes, processes, modes, databases and tenants."""

import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from support.command_helpers import command, connected
from support.mailing import Box, mail_server, ok, paired
from support.servers import Worker, eventually
from support.tenants import Tenant

from deerflow.persistence import tables


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_crash_at_any_point_neither_loses_nor_doubles_mail(tmp_path, mode):
    with mail_server(tmp_path, mode=mode) as server:
        a = Box(server)
        accepted, admitted, reading, busy = boxes = [Box(server) for _ in range(4)]
        with (
            accepted.switch("looking"),
            admitted.switch("building"),
            reading.switch("working"),
            busy.busy(),
        ):
            for box in boxes:
                a.pair(box)
                a.send("survive", box.id)
            eventually(lambda: (tmp_path / "looked").exists())
            eventually(lambda: admitted.wakes() and reading.mail())
            assert [box.states() for box in boxes] == [
                [state] for state in ("pending", "delivered", "delivered", "pending")
            ]
            server.stop(signal.SIGKILL)
        server.start()
        for box in boxes:
            a.pair(box)
            assert a.send("survive", box.id)["duplicate"]
            assert box.settled() == ["survive"]
            assert [run["status"] for run in box.wakes()] == ["success"]
            assert len(box.events("mailbox.received")) == 1


def test_twenty_senders_race_across_two_processes(tmp_path_factory, postgres_url):
    env = {"DEERFLOW_MAILBOX_MAX_HOPS": "1000"}  # what is sent during a wake counts as a hop
    one, two = (
        mail_server(tmp_path_factory.mktemp("server"), env, database=postgres_url) for _ in range(2)
    )
    with one, two:
        hub, senders, back = Box(one), [Box(two) for _ in range(20)], {}
        for sender in senders:
            sender.pair(hub)
            back[sender.id] = hub.route
            assert sender.token
        assert hub.token

        def talk(sender, server):
            hub.send("to you", sender.id, route=back[sender.id], via=server)
            return [sender.send(f"{sender.id} {n}", str(n), via=server) for n in range(3)]

        with ThreadPoolExecutor(41) as pool:
            user = pool.submit(lambda: [hub.run("a user's turn") for _ in range(3)])
            races = [[pool.submit(talk, box, via) for via in (one, two)] for box in senders]
        assert len(user.result()) == 3
        for here, there in races:
            for receipts in zip(here.result(), there.result(), strict=True):
                assert receipts[0]["message_id"] == receipts[1]["message_id"]
                assert receipts[0]["duplicate"] != receipts[1]["duplicate"]
        got = hub.settled()
        assert got == [message["body"] for message in hub.inbox(limit=200)]
        assert len(got) == len(hub.events("mailbox.received")) == 60
        assert sum(len(run["kwargs"]["input"]["messages"]) for run in hub.wakes()) == 60
        for sender in senders:
            assert [body[-1] for body in got if body.startswith(sender.id)] == ["0", "1", "2"]
            assert (sender.settled(), len(sender.wakes())) == (["to you"], 1)
        assert "mail has to wait" not in one.log + two.log


def test_mail_outlasts_the_wrong_mode_and_a_move_to_postgres(tmp_path_factory, postgres_url):
    folder = tmp_path_factory.mktemp("old")
    with mail_server(folder, mode="delta") as old:
        a, b = paired(old)
        a.send("first")
        b.settled()
        old.restart(mode="full")
        receipt = a.send("second", "key")
        (stall,) = eventually(lambda: b.events("mailbox.stalled"))
        assert "requires delta mode" in stall["reason"]
    command(folder, postgres_url, "import", "--from", old.database, project=None)
    options = {"mode": "delta", "database": postgres_url}
    with mail_server(folder, arguments=["--no-worker"], **options) as front:
        a.server = b.server = front
        assert a.send("second", "key") == receipt | {"duplicate": True}
        with mail_server(tmp_path_factory.mktemp("worker"), kind=Worker, **options):
            assert b.settled() == ["first", "second"]
            b.send("from a process that only answers")
            assert len(a.settled()) == 1
    assert "every reference of 2 threads" in command(folder, postgres_url, "doctor")


def test_the_text_is_stored_once_and_goes_with_its_recipient(tmp_path):
    body = secrets.token_urlsafe(45_000)  # 45,000 bytes, however it is compressed
    with mail_server(tmp_path) as server:
        a, b = paired(server)
        a.send(body)
        assert b.settled() == [body]
        with connected(server.database) as connection:
            sizes = [
                connection.scalar(sa.select(sa.func.sum(sa.func.length(column))))
                for column in (tables.objects.c.data, *tables.RECORD_COLUMNS)
            ]
        assert 45_000 < sum(sizes) < 55_000
        for box in (b, a):
            server.sdk.threads.delete(box.id)
    with connected(server.database) as connection:
        for table in (tables.objects, tables.mail, tables.mail_routes, tables.mail_capabilities):
            assert connection.execute(sa.select(table)).all() == []


def test_a_wake_runs_as_its_threads_owner_and_a_capability_opens_nothing_else(shared_server):
    server = shared_server("tenants")
    ada, bob, root = Tenant(server), Tenant(server), Tenant(server, "root")
    a, b = Box(server, "chat", headers=ada.headers), Box(server, "chat", headers=bob.headers)
    ada("PATCH", f"/threads/{a.id}", {"metadata": {"readers": [bob.name]}})
    pair = {"thread_ids": [a.id, b.id]}
    assert [user.status("POST", "/api/mailbox/pairs", pair) for user in (ada, bob)] == [404, 404]
    assert bob.status("POST", f"/api/threads/{a.id}/mailbox/capability") == 404
    a.route, b.route = (r["route_id"] for r in root("POST", "/api/mailbox/pairs", pair)["routes"])
    a.send("across tenants")
    assert b.settled() == ["across tenants"]
    metadata = bob("GET", f"/threads/{b.id}/state")["metadata"]
    assert b.wakes()[0]["metadata"]["owner"] == metadata["owner"] == bob.name

    holder = {"X-Mailbox-Capability": a.token}
    for method, path in [
        ("GET", f"/threads/{a.id}"),
        ("POST", f"/api/threads/{a.id}/mailbox/capability"),
        ("POST", "/api/mailbox/pairs"),
        ("DELETE", f"/api/mailbox/routes/{a.route}"),
    ]:
        assert server.http.request(method, path, headers=holder).status_code == 401
    assert ada.status("GET", "/api/mailbox/inbox") == 401
    ok(b.as_user("DELETE", f"/api/mailbox/routes/{a.route}"))  # a recipient may shut its door
    assert a.post("again").status_code == 404
