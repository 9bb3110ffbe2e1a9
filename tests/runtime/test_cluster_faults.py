"""Processes that block, freeze, stop and die, and a Postgres that goes away."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from support import clusters
from support.clusters import TURN, cut_connections, frozen, sql, together
from support.databases import new_postgres_database
from support.servers import Server, eventually
from support.talking import new_thread, refusal, texts, transcript, user

gate = clusters.gate
LEASE = 2


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": str(LEASE)}
    env["DEERFLOW_DATABASE_PREPARED_STATEMENTS"] = "false"
    with (
        new_postgres_database() as url,
        together(tmp_path_factory, url, env, (Server,), (Server,)) as started,
    ):
        yield started


@pytest.fixture
def one(processes):
    return processes[0] if processes[0].process else processes[0].start()


@pytest.fixture
def other(processes):
    return processes[1]


def stalled_update(pool, server, gate, thread):
    values = {"messages": [*user("stalled")["messages"], {"gate": str(gate.folder)}]}
    path, times = f"/threads/{thread}/state", len(gate.visitors) + 1
    answer = pool.submit(server.http.post, path, json={"values": values, "as_node": "after"})
    gate.reached(times)
    return answer


def test_a_node_that_blocks_the_event_loop_keeps_its_lease(one, other, gate):
    with ThreadPoolExecutor(1) as pool:  # the answer may not get out before the loop stands still
        holding = pool.submit(gate.hold, one, blocks=True)
        gate.reached()
        time.sleep(2.5 * LEASE)
        gate.open()
    assert texts(other.sdk.runs.join(*holding.result())) == TURN
    assert gate.visitors == [one.process.pid]


def test_a_frozen_process_loses_its_holds_and_cannot_write_when_it_wakes(one, other, gate):
    edited = new_thread(one.sdk, "hi", graph="work")
    thread, run = gate.hold(one, durability="sync")
    with ThreadPoolExecutor(1) as pool:
        answer = stalled_update(pool, one, gate, edited)
        with frozen(one):
            other.sdk.threads.update_state(edited, user("edit"), as_node="after")
            gate.reached(3)
            gate.open()
            assert texts(other.sdk.runs.join(thread, run)) == TURN
            history = other.sdk.threads.get_history(thread, limit=100)
        assert answer.result().status_code == 409
    eventually(lambda: "has lost its thread" in one.log and "lease had run out" in one.log)
    assert one.sdk.threads.get_history(thread, limit=100) == history
    assert transcript(one.sdk, edited) == [*TURN, "edit"]
    assert texts(one.sdk.runs.wait(thread, "work", input=user("hi"))) == TURN * 2


def test_runs_wait_out_an_outage_longer_than_the_lease(one, other, gate):
    held = [gate.hold(server, stream_mode=["custom", "values"]) for server in (one, other)]
    parts = other.sdk.runs.join_stream(*held[0])
    next(parts)
    admin, name = os.environ["POSTGRES_URL"], sa.make_url(one.database).database
    sql(admin, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    try:
        sql(
            admin, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", name
        )
        eventually(lambda: one.http.post("/threads", json={}).status_code == 503)
        status, detail = refusal(one.sdk.runs.create, None, "work", input=user("hi"))
        assert (status, "is unavailable" in detail) == (503, True)
        gate.open()
        time.sleep(1.5 * LEASE)
    finally:
        sql(admin, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert texts([*parts][-1].data) == TURN
    assert [texts(one.sdk.runs.join(*run)) for run in held] == [TURN] * 2
    assert len(gate.visitors) == 2


def test_a_request_after_an_idle_spell_gets_a_new_connection(one):
    thread = new_thread(one.sdk, "hi", graph="work")
    assert cut_connections(one.database)
    assert texts(one.sdk.runs.wait(thread, "work", input=user("hi"))) == TURN * 2


def test_a_run_whose_job_is_lost_still_runs(one):
    thread = new_thread(one.sdk)
    run = one.sdk.runs.create(thread, "work", input=user("hi"), after_seconds=1)
    sql(one.database, "SET search_path = deerflow_queue; DELETE FROM procrastinate_jobs")
    assert texts(one.sdk.runs.join(thread, run["run_id"])) == TURN


def test_a_run_that_was_started_by_an_unanswered_commit_is_executed(one):
    thread = new_thread(one.sdk)
    run = one.sdk.runs.create(thread, "work", input=user("hi"), after_seconds=3600)["run_id"]
    sql(  # what such a commit leaves: a run in the name of a live process that knows nothing of it
        one.database,
        "WITH run AS (UPDATE df_runs SET status = 'running', attempt = 1, due_at = 0 "
        "WHERE run_id = %s RETURNING *) UPDATE df_thread_keys SET holder = concat((SELECT max(id) "
        "FROM deerflow_queue.procrastinate_workers), '/', run_id, ':1') FROM run "
        "WHERE key = thread_key",
        run,
    )
    assert texts(one.sdk.runs.join(thread, run)) == TURN


def test_a_stopping_process_hands_its_runs_to_another(one, other, gate):
    thread, run = gate.hold(one)
    one.stop()
    gate.reached(2)
    gate.open()
    assert texts(other.sdk.runs.join(thread, run)) == TURN
    assert gate.visitors[-1] == other.process.pid


def test_the_runs_and_edits_of_a_dead_process_are_taken_over(one, other, gate):
    edited = new_thread(one.sdk, "hi", graph="work")
    thread, _ = gate.hold(one)
    with ThreadPoolExecutor(1) as pool:
        stalled_update(pool, one, gate, edited)
        one.stop(signal.SIGKILL)
    gate.open()
    assert texts(other.sdk.runs.wait(thread, "work", input=user("hi"))) == TURN * 2
    eventually(lambda: not sql(other.database, "SELECT 1 FROM df_thread_keys WHERE holder > ''"))
    assert transcript(other.sdk, edited) == TURN
