"""With a key, no content is readable at rest, and clients notice nothing."""

import signal
from contextlib import closing

import pytest
import sqlalchemy as sa
from support.command_helpers import connected
from support.encrypting import (
    KEY,
    MARKERS,
    OTHER_KEY,
    PROJECT,
    WITH_KEY,
    last_text,
    markers_in,
    plant,
    prompt,
    run_command,
    seen_by,
    stored_markers,
)
from support.forked import Forked
from support.receivers import receiver as receiver
from support.servers import eventually
from support.tenants import Tenant

from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.persistence import tables
from deerflow.persistence.encryption.state import state_of

#: What docs/encryption.md lists as readable, apart from numbers, flags and times.
READABLE = """
    thread_keys.thread_id thread_keys.holder objects.digest objects.base checkpoints.ns
    checkpoints.checkpoint_id checkpoints.parent_id checkpoints.run_id writes.ns
    writes.checkpoint_id writes.run_id threads.thread_id threads.status threads.rest_status
    threads.assistant_id threads.graph_id threads.checkpoint_id threads.ttl runs.run_id runs.status
    runs.traceparent runs.cancel runs.usage failures.run_id deletions.thread_id deletions.terms
    assistants.assistant_id assistant_versions.assistant_id store_items.namespace store_items.key
    crons.cron_id crons.assistant_id crons.thread_id crons.schedule crons.timezone
    crons.on_run_completed deliveries.run_id tasks.task_id tasks.assistant_id tasks.state
    tasks.run_ids tasks.run_id idempotency_keys.digest idempotency_keys.run_id
    mail_routes.target_id mail_routes.route_id mail_capabilities.digest mail.message_id
    mail.route_id mail.sender_id mail.state mail.reply_to mail.run_id encryption.phase
    encryption.done tenant_keys.context tenant_keys.wrapper tenant_keys.wrapped data_keys.wrapped
    runs.models thread_usage.models usage_calls.assistant_id usage_calls.graph_id usage_calls.model
    usage_hours.assistant_id usage_hours.graph_id usage_hours.model
    usage_calls.price usage_hours.price
"""


def test_each_column_is_content_or_known_to_be_readable():
    def holds_text(column):
        kind = getattr(column.type, "impl_instance", column.type)
        return not isinstance(kind, sa.Integer | sa.Boolean)

    readable = {
        column.info["label"].removeprefix("df_")
        for table in tables.metadata.tables.values()
        for column in table.c
        if holds_text(column) and "is_content" not in column.info
    }
    assert readable == set(READABLE.split())


def test_no_marker_is_found_anywhere(serve, database_url, receiver, tmp_path):
    env = WITH_KEY | {"DEERFLOW_LOG_LEVEL": "debug"}
    server = serve("encrypted", database=database_url, mode="delta", env=env)
    threads = plant(server, receiver)
    before = seen_by(Tenant(server, "acme.ann"), threads)
    assert "MARK-reply" in str(before)
    assert " (encrypted)\n" in server.log
    assert stored_markers(database_url) == set()
    if database_url.startswith("sqlite"):
        run_command(tmp_path, database_url, "backup", "copy.db", env=env)
        assert stored_markers(f"sqlite:///{tmp_path}/copy.db") == set()
    cy, body = Tenant(server, "acme.cy"), {"input": prompt("refuse MARK-value")}
    refusing = f"/threads/{cy.thread()}"
    assert "MARK" in str(cy("POST", f"{refusing}/runs/wait", body | {"assistant_id": "chat"}))
    cy.send("POST", f"{refusing}/state", {"values": {"refused": "MARK-value"}})
    assert ", in refuse\n" in server.log
    assert markers_in(server.log.encode()) == set()
    server.restart(signal.SIGKILL)
    assert seen_by(Tenant(server, "acme.ann"), threads) == before
    assert Tenant(server, "acme.bob")("POST", "/threads/search", {}) == []


def test_a_clear_database_is_encrypted_and_taken_back(serve, database_url, receiver, tmp_path):
    def command(*arguments, env=WITH_KEY, status=0):
        return run_command(tmp_path, database_url, *arguments, env=env, status=status)

    def seen_with(env):
        server.env = env
        seen = seen_by(Tenant(server.start(), "acme.ann"), threads)
        server.stop()
        return seen

    server = serve("encrypted", database=database_url)
    threads = plant(server, receiver)
    before = seen_by(Tenant(server, "acme.ann"), threads)
    assert stored_markers(database_url) == MARKERS
    assert "Another program is using" in command("encrypt", status=1)
    server.stop()
    assert "run `deerflow encrypt`" in command("serve", "--port", 0, status=1)
    assert "There is no key" in command("encrypt", env={}, status=1)

    assert "7 threads encrypted, 0 unchanged" in command("encrypt")
    assert stored_markers(database_url) == set()
    assert seen_with(WITH_KEY) == before
    assert "encrypted already" in command("encrypt")
    assert "0 errors" in command("doctor")

    assert "is decrypted" in command("decrypt")
    assert stored_markers(database_url) == MARKERS
    assert seen_with({}) == before


def phase_of(url):
    with closing(ReadOnlyDatabase(url)) as database, database.snapshot() as transaction:
        return state_of(transaction).phase


@pytest.mark.parametrize("then", ["encrypt", "decrypt"])
def test_a_killed_command_can_be_repeated_or_taken_back(serve, postgres_url, tmp_path, then):
    server = serve("encrypted", database=postgres_url)
    ann = Tenant(server, "ann")
    threads = [ann.thread() for _ in range(3)]
    before = [ann.run(each, "chat", prompt("mark MARK-prompt")) for each in threads]
    server.stop()
    keys, where = tables.thread_keys, ["--database", postgres_url, "--project", PROJECT]
    with connected(postgres_url) as blocking:  # the command gets as far as the last thread
        blocking.execute(sa.select(keys).filter_by(thread_id=threads[-1]).with_for_update())
        with Forked("encrypt", *where, cwd=tmp_path, env=WITH_KEY) as killed:
            eventually(lambda: killed.output.count("encrypted ") == 2)
    assert phase_of(postgres_url) == "encrypting"
    printed = run_command(tmp_path, postgres_url, "serve", "--port", 0, env=WITH_KEY, status=1)
    assert "is partly encrypted, since `deerflow encrypt` has not finished" in printed

    printed = run_command(tmp_path, postgres_url, then, env=WITH_KEY)
    assert (
        "1 thread encrypted, 2 un" if then == "encrypt" else "2 threads decrypted, 1"
    ) in printed
    assert ("MARK-prompt" in stored_markers(postgres_url)) == (then == "decrypt")
    server.env = WITH_KEY if then == "encrypt" else {}
    server.start()
    assert [ann("GET", f"/threads/{each}/state")["values"] for each in threads] == before


def test_a_missing_or_wrong_key_stops_every_command(serve, tmp_path):
    server = serve("encrypted", env=WITH_KEY)
    server.stop()
    for line in [
        "serve --port 0",
        "doctor",
        "threads list",
        "backup copy.db",
        "convert --all --to full",
        "prune --keep-last 1",
        "export --to sqlite:///stock.db",
        "decrypt",
        "rotate",
    ]:
        for env, cause in [({}, "its key is missing"), ({"LANGGRAPH_AES_KEY": OTHER_KEY}, "wrong")]:
            printed = run_command(tmp_path, server.database, *line.split(), env=env, status=1)
            assert cause in printed
            assert OTHER_KEY not in printed
    assert not (tmp_path / "copy.db").exists()


def test_rotation_beside_a_server_rewrites_no_thread(serve, database_url, tmp_path):
    def objects():
        with connected(database_url) as connection:
            return sorted(connection.execute(sa.select(tables.objects)))

    server = serve("encrypted", database=database_url, env=WITH_KEY)
    ann = Tenant(server, "ann")
    ann.run(thread := ann.thread(), "chat", prompt("remember this"))
    before = objects()
    (file := tmp_path / "keys").write_text(f"\ufeff{OTHER_KEY}\r\n\r\n{KEY}\r\n")
    printed = run_command(
        tmp_path, database_url, "rotate", env={"DEERFLOW_ENCRYPTION_KEY_FILE": str(file)}
    )
    assert "1 key wrapped anew" in printed
    assert objects() == before
    ann.run(later := ann.thread(), "chat", prompt("say meanwhile"))

    server.stop()
    assert "wrong" in run_command(tmp_path, database_url, "doctor", env=WITH_KEY, status=1)
    server.env = {"LANGGRAPH_AES_KEY": OTHER_KEY}
    server.start()
    assert len(ann.run(thread, "chat", prompt("say more"))["messages"]) == 4
    assert last_text(ann("GET", f"/threads/{later}/state")["values"]) == "meanwhile"
    assert ann("GET", "/store/items", namespace="notes", key="this")["value"]


def test_tampering_is_damage(serve, database_url, tmp_path):
    server = serve("encrypted", database=database_url, env=WITH_KEY)
    ann = Tenant(server, "ann")
    threads = sound, flipped, moved, rekeyed, renamed = [ann.thread() for _ in range(5)]
    for each in threads:
        ann.run(each, "chat", prompt(f"remember {each}"))
    server.stop()
    keys, items = tables.thread_keys, tables.store_items
    with connected(database_url) as connection:
        key_of = dict(connection.execute(sa.select(keys.c.thread_id, keys.c.key)).all())

        def change(column, thread_id, value):
            this = sa.update(column.table).filter_by(thread_key=key_of[thread_id])
            connection.execute(this.values({column: value}))

        def first(column, thread_id):
            return connection.scalar(sa.select(column).filter_by(thread_key=key_of[thread_id]))

        data = first(tables.objects.c.data, flipped)
        change(tables.objects.c.data, flipped, data[:-1] + bytes([data[-1] ^ 1]))
        change(tables.checkpoints.c.record, moved, first(tables.checkpoints.c.record, sound))
        change(tables.data_keys.c.wrapped, rekeyed, first(tables.data_keys.c.wrapped, sound))
        stored = first(tables.threads.c.metadata, renamed)
        change(tables.threads.c.metadata, renamed, stored | {"visible": {"owner": "eve"}})
        value = connection.scalar(sa.select(items.c.value).filter_by(key=sound.encode()))
        connection.execute(sa.update(items).filter_by(key=moved.encode()).values(value=value))

    printed = run_command(tmp_path, database_url, "doctor", env=WITH_KEY, status=1)
    assert [f"{each} is damaged" in printed for each in (flipped, moved, rekeyed)] == [True] * 3
    assert "1 rows of df_store_items have been altered" in printed
    server.start()
    assert last_text(ann("GET", f"/threads/{sound}/state")["values"]) == sound
    assert Tenant(server, "eve").status("GET", f"/threads/{renamed}/state") == 404
    assert "altered" in ann.send("GET", "/store/items", namespace="notes", key=moved).text
    assert len(ann("POST", "/threads/search", {})) == 5
    for each in (flipped, moved, rekeyed):
        answer = ann.send("GET", f"/threads/{each}/state")
        assert (answer.status_code, "damaged" in answer.text) == (500, True)
        assert ann.status("DELETE", f"/threads/{each}") == 204


def test_equal_texts_have_nothing_in_common(serve):
    server = serve("encrypted", env=WITH_KEY)
    ann, text = Tenant(server, "ann"), {"note": "the same text " * 50, **prompt("say so")}
    ann.run(original := ann.thread(title="Same"), "chat", text)
    copy = ann("POST", f"/threads/{original}/copy")["thread_id"]
    states = [ann("GET", f"/threads/{each}/state")["values"] for each in (original, copy)]
    assert states[0] == states[1]
    with connected(server.database) as connection:
        digests = connection.scalars(sa.select(tables.objects.c.digest)).all()
    assert len(digests) == len(set(digests)) > 2


def test_the_commands_work_with_a_key(serve, receiver, database_url, tmp_path):
    def command(url, *arguments, env=WITH_KEY):
        return run_command(tmp_path, url, *arguments, env=env)

    server = serve("encrypted", env=WITH_KEY)
    threads, source = plant(server, receiver), server.database
    before = seen_by(ann := Tenant(server, "acme.ann"), threads)
    target = database_url.replace("threads.db", "target.db")
    env = WITH_KEY | {"LANGGRAPH_AES_KEY": OTHER_KEY, "LANGGRAPH_AES_FALLBACK_KEYS": KEY}
    assert "0 failed" in command(target, "import", "--from", source, env=env)
    assert "df_deliveries: 0 rows" in command(target, "import", "--from", source, env=env)
    assert stored_markers(target) == set()

    assert "MARK-reply" in command(source, "threads", "show", threads[0])
    assert "in clear text" in command(source, "export", "--to", "sqlite:///stock.db", threads[0])
    assert b"MARK-reply" in (tmp_path / "stock.db").read_bytes()
    assert "0 failed" in command(source, "convert", "--to", "delta", threads[0])
    assert "1 thread pruned" in command(source, "prune", "--keep-last", 1, threads[0])
    assert "0 errors" in command(source, "doctor")
    assert (
        ann("GET", f"/threads/{threads[0]}/state")["values"]
        == before[threads[0], "/state"]["values"]
    )

    server.stop()
    server.database, server.env = target, {"LANGGRAPH_AES_KEY": OTHER_KEY}
    assert seen_by(Tenant(server.start(), "acme.ann"), threads) == before
