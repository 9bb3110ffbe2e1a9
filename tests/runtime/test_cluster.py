"""Processes that share a Postgres. Nothing here is polled, so only notifications can pass."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from procrastinate.schema import SchemaManager
from support import clusters
from support.clusters import TURN, cut_connections, sql, together
from support.databases import new_postgres_database
from support.servers import Server, Worker, deerflow, eventually
from support.talking import new_thread, refusal, texts, transcript, user

gate = clusters.gate


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": "3600", "DEERFLOW_SERVER_SWEEP_SECONDS": "3600"}
    env["DEERFLOW_SERVER_MAX_CONCURRENT_RUNS"] = "2"
    with new_postgres_database() as url:
        sql(url, SchemaManager.get_schema())  # an application's own queue
        kinds = (Server, "--no-worker"), (Server,), (Worker,)
        with together(tmp_path_factory, url, env, *kinds) as started:
            yield started


@pytest.fixture
def api(processes):
    return processes[0]


@pytest.fixture
def server(processes):
    return processes[1]


@pytest.fixture
def worker(processes):
    return processes[2]


def test_workers_share_the_runs_and_keep_to_their_limits(api, server, worker, gate):
    runs = [gate.hold(api) for _ in range(4)]
    assert sorted(gate.visitors) == sorted([server.process.pid, worker.process.pid] * 2)
    thread = new_thread(api.sdk)
    runs.append((thread, server.sdk.runs.create(thread, "work", input=user("hi"))["run_id"]))
    assert api.sdk.runs.get(*runs[-1])["status"] == "pending"
    gate.open()
    assert [texts(api.sdk.runs.join(*run)) for run in runs] == [TURN] * 5
    eventually(lambda: not sql(api.database, "SELECT id FROM deerflow_queue.procrastinate_jobs"))
    for table in ("jobs", "workers"):
        assert sql(api.database, f"SELECT id FROM public.procrastinate_{table}") == []


def test_a_run_is_streamed_and_cancelled_on_another_process(api, server, gate):
    thread, run = gate.hold(server, stream_mode=["custom"])
    assert gate.visitors == [server.process.pid]
    parts = api.sdk.runs.join_stream(thread, run)
    assert next(parts).data == "tick"
    api.sdk.runs.cancel(thread, run, wait=True)
    assert {part.data for part in parts} <= {"tick"}
    assert server.sdk.runs.get(thread, run)["status"] == "interrupted"


def test_a_reader_elsewhere_gets_the_stream_of_a_run_that_is_only_awaited(api, server, gate):
    thread = new_thread(api.sdk)
    options = {"input": user("hi"), "context": gate.context}
    body = options | {"assistant_id": "work", "stream_mode": ["custom"]}
    with server.http.stream("POST", f"/threads/{thread}/runs/wait", json=body):
        gate.reached()
        (run,) = api.sdk.runs.list(thread)
        assert next(api.sdk.runs.join_stream(thread, run["run_id"])).data == "tick"


@pytest.mark.parametrize(("strategy", "kept"), [("interrupt", TURN[:2]), ("rollback", [])])
def test_a_run_supersedes_one_on_another_process(api, server, gate, strategy, kept):
    thread, _ = gate.hold(server)
    assert refusal(api.sdk.runs.create, thread, "work", multitask_strategy="reject")[0] == 409
    result = api.sdk.runs.wait(thread, "work", input=user("hi"), multitask_strategy=strategy)
    assert texts(result) == kept + TURN


def test_runs_and_updates_from_two_processes_take_turns(api, server):
    thread = new_thread(api.sdk, "hi", graph="work")

    def run(number):
        (api, server)[number % 2].sdk.runs.wait(thread, "work", input=user("hi"))

    def update(number):
        (api, server)[number % 2].sdk.threads.update_state(thread, user("edit"), as_node="after")

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(run, range(8))]
        [*pool.map(update, range(8))]
    assert transcript(api.sdk, thread) == transcript(server.sdk, thread) == TURN * 9 + ["edit"] * 8


def test_a_deletion_ends_the_run_and_the_streams_elsewhere(api, server, gate):
    thread, _ = gate.hold(server)
    with server.http.stream("GET", f"/threads/{thread}/stream") as response:
        api.sdk.threads.delete(thread)
        response.read()
    api.sdk.threads.create(thread_id=thread)
    assert texts(server.sdk.runs.wait(thread, "work", input=user("hi"))) == TURN


def test_no_process_keeps_an_old_assistant(api, server):
    assistant = api.sdk.assistants.create("work", context={"n": 1})["assistant_id"]
    for number in (1, 2):
        api.sdk.assistants.update(assistant, context={"n": number})
        run = server.sdk.runs.create(None, assistant, input=user("hi"))
        assert run["kwargs"]["context"] == {"n": number}
    api.sdk.assistants.delete(assistant)
    assert refusal(server.sdk.runs.create, None, assistant)[0] == 404


def test_a_delayed_run_starts_when_due_and_holds_up_no_other(api):
    thread, start = new_thread(api.sdk), time.monotonic()
    distant = api.sdk.runs.create(thread, "work", input=user("never"), after_seconds=3600)
    soon = api.sdk.runs.create(thread, "work", input=user("hi"), after_seconds=0.5)
    assert texts(api.sdk.runs.join(thread, soon["run_id"])) == TURN
    assert time.monotonic() - start >= 0.5
    assert texts(api.sdk.runs.wait(thread, "work", input=user("hi"))) == TURN * 2
    api.sdk.runs.cancel(thread, distant["run_id"], wait=True)


def test_a_cron_made_on_a_process_that_only_answers_fires_once_a_tick(api):
    thread = new_thread(api.sdk)
    cron = api.sdk.crons.create_for_thread(thread, "work", schedule="* * * * * *", input=user("hi"))
    eventually(lambda: len(api.sdk.runs.list(thread)) >= 2)
    api.sdk.crons.delete(cron["cron_id"])
    seconds = [run["created_at"][:19] for run in api.sdk.runs.list(thread)]
    assert len(seconds) == len(set(seconds))


def test_one_key_makes_one_run_on_two_processes(api, server):
    thread, body = new_thread(api.sdk), {"assistant_id": "work", "input": user("hi")}

    def send(to):
        path = f"/threads/{thread}/runs/wait"
        return texts(to.http.post(path, json=body, headers={"Idempotency-Key": "k"}).json())

    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(send, [api, server] * 3)] == [TURN] * 6


def test_a_stream_misses_nothing_when_every_connection_is_cut(api, server, gate):
    thread, run = gate.hold(server, stream_mode=["updates"])
    parts = api.sdk.runs.join_stream(thread, run, last_event_id="-1")
    assert next(parts).event == "metadata"
    assert cut_connections(api.database)
    gate.open()
    assert [next(iter(part.data)) for part in parts] == ["before", "pause", "after"]
    assert len(gate.visitors) == 1
    assert texts(api.sdk.runs.wait(thread, "work", input=user("hi"))) == TURN * 2


def test_a_worker_answers_only_probes(worker):
    assert [worker.http.get(p).status_code for p in ("/ok", "/ready", "/metrics")] == [200] * 3
    assert worker.http.post("/threads", json={}).status_code == 404


@pytest.mark.parametrize("command", [["worker"], ["serve", "--no-worker"]])
def test_sharing_a_sqlite_file_is_refused(tmp_path, command):
    (tmp_path / "langgraph.json").write_text('{"graphs": {"g": "./g.py:g"}}')
    result = deerflow(*command, cwd=tmp_path)
    assert result.returncode == 1
    assert "--database postgresql://" in result.stderr
