"""Tokens go to their readers before they are stored, and each still comes once and in order."""

import signal
import sqlite3
import uuid
from contextlib import ExitStack, closing, contextmanager
from itertools import islice

import psycopg
import pytest
from support import clusters
from support.clusters import cut_connections, frozen, sql, together
from support.databases import new_postgres_database
from support.servers import Server, eventually
from support.streams import Thread, sse, through
from support.talking import user

gate = clusters.gate


class Counting:
    """A run of the graph `counting`, which says as many numbers as the test allows."""

    def __init__(self, server, gate, padding=0):
        self.gate, self.thread = gate, Thread(server)
        server.sdk.threads.create(thread_id=self.thread.id)
        earlier = checkpoints(server.database)
        self.run = server.sdk.runs.create(
            self.thread.id,
            "counting",
            input=user("hi"),
            context=gate.context | {"padding": padding},
            stream_mode=["custom", "updates"],
        )["run_id"]
        gate.reached()
        eventually(lambda: checkpoints(server.database) >= earlier + 2)  # so only tokens are left

    def allow(self, count):
        (self.gate.folder / f"count.{count}").touch()

    @contextmanager
    def stream(self, server, after="-1", *, of_thread=False):
        path = self.thread.path + ("/stream" if of_thread else f"/runs/{self.run}/stream")
        with sse(server, "GET", path, headers={"Last-Event-ID": after}) as frames:
            yield (frame for frame in frames if frame.event != ":")


def checkpoints(url):
    query = "SELECT count(*) FROM df_checkpoints"
    if url.startswith("postgresql"):
        return sql(url, query)[0][0]
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        return connection.execute(query).fetchone()[0]


@contextmanager
def storing_nothing(url):
    """Have every write of events wait."""
    if url.startswith("postgresql"):
        with psycopg.connect(url) as connection:
            connection.execute("LOCK TABLE df_events IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


def numbers(frames):
    return [frame.data[1] for frame in frames if frame.event == "custom"]


def up_to(frames, number):
    return through(frames, lambda frame: frame.event == "custom" and frame.data[1] == number)


def assert_ascending(frames):
    ids = [int(frame.id) for frame in frames]
    assert ids == sorted({*ids})


def test_a_kill_between_sending_and_storing_never_gives_an_id_twice(serve, database_url, gate):
    server = serve("cluster", database=database_url, env={"DEERFLOW_SERVER_LEASE_SECONDS": "2"})
    counting = Counting(server, gate)
    with storing_nothing(database_url):
        with counting.stream(server) as frames:
            counting.allow(50)
            before = up_to(frames, 49)
        server.stop(signal.SIGKILL)
    server.start()
    with counting.stream(server, before[-1].id) as frames:
        after = up_to(frames, 49)
        gate.open()
        after += frames
    assert (after[0].event, after[0].data["attempt"]) == ("metadata", 2)
    assert numbers(before) == numbers(after) == [*range(50)]
    assert_ascending(before + after)
    with counting.stream(server) as frames:
        assert [*frames] == before[:1] + after  # the first 50 were never stored


def test_a_reader_rejoins_among_tokens_that_are_not_stored(serve, database_url, gate):
    server = serve("cluster", database=database_url)
    counting = Counting(server, gate)
    with storing_nothing(database_url):
        counting.allow(20)
        with counting.stream(server) as frames:
            first = up_to(frames, 19)
        with counting.stream(server, first[5].id) as frames:
            assert up_to(frames, 19) == first[6:]
        with counting.stream(server, str(int(first[-1].id) + 1)) as frames:
            assert next(frames).data == {"reason": "unknown_id"}
    gate.open()
    server.sdk.runs.join(counting.thread.id, counting.run)
    with counting.stream(server) as frames:
        whole = [*frames]
    assert whole[:21] == first
    assert [int(frame.id) for frame in whole] == [*range(1, 24)]


def test_the_end_of_a_run_waits_for_its_commit(serve, database_url, gate):
    env = {"DEERFLOW_SERVER_HEARTBEAT_SECONDS": "0.2"}
    server = serve("cluster", database=database_url, env=env)
    counting = Counting(server, gate)
    with sse(server, "GET", f"{counting.thread.path}/runs/{counting.run}/stream") as frames:
        with storing_nothing(database_url):
            gate.open()
            assert [frame.event for frame in islice(frames, 3)] == [":"] * 3
        assert [frame.event for frame in frames if frame.event != ":"] == ["updates"] * 2


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Nothing is polled, so only notifications can pass."""
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": "3600", "DEERFLOW_SERVER_SWEEP_SECONDS": "3600"}
    with (
        new_postgres_database() as url,
        together(tmp_path_factory, url, env, (Server, "--no-worker"), (Server,)) as started,
    ):
        yield started


@pytest.fixture
def api(pair):
    return pair[0]


@pytest.fixture
def holder(pair):
    return pair[1]


def test_a_reader_elsewhere_gets_tokens_that_are_not_stored(api, holder, gate):
    counting = Counting(holder, gate, padding=20_000)
    with counting.stream(api) as frames, ExitStack() as stack:
        counting.allow(1)
        seen = up_to(frames, 0)  # so the holder knows of the reader
        with storing_nothing(api.database):
            counting.allow(30)
            seen += up_to(frames, 29)
            # This process has seen neither the table nor the holder reach that id.
            again = stack.enter_context(counting.stream(api, seen[-3].id))
        gate.open()
        seen += frames
        assert [*again] == seen[-4:]
    assert numbers(seen) == [*range(30)]
    assert_ascending(seen)


def test_events_too_large_to_relay_come_through_the_table(api, holder, gate):
    counting = Counting(holder, gate, padding=200_000)
    with counting.stream(api) as frames:
        counting.allow(20)
        assert numbers(up_to(frames, 19)) == [*range(20)]


def test_an_id_that_the_holder_never_gave_ends_in_a_gap(api, holder, gate):
    counting = Counting(holder, gate)
    with counting.stream(api, "1000") as frames:
        gate.open()
        assert [frame.event for frame in frames] == ["gap"]


def test_a_late_subscription_of_a_socket_gets_what_was_relayed(api, holder, gate):
    counting = Counting(holder, gate)
    counting.thread.server = api
    with counting.thread.socket() as socket:
        socket.command("subscription.subscribe", channels=["custom"])
        for count in (1, 10):
            counting.allow(count)
            through(socket, lambda event, last=count - 1: event["params"]["data"][1] == last)
        socket.command("subscription.subscribe", channels=["custom"])
        assert [event["params"]["data"][1] for event in islice(socket, 10)] == [*range(10)]


@pytest.mark.parametrize("writer", ["api", "holder"])
def test_another_writers_events_take_their_place_among_the_tokens(
    request, api, holder, gate, writer
):
    counting, sdk = Counting(holder, gate), request.getfixturevalue(writer).sdk
    thread, seen = counting.thread.id, {api: [], holder: []}
    with (
        counting.stream(api, of_thread=True) as there,
        counting.stream(holder, of_thread=True) as here,
    ):
        streams = {api: there, holder: here}
        for count in (2000, 4000):
            counting.allow(count)
            waiting = sdk.runs.create(thread, "work", input=user("never"))["run_id"]
            sdk.runs.cancel(thread, waiting)
            for server, frames in streams.items():
                seen[server] += through(frames, lambda frame: frame.event == "metadata")
                while seen[server][-1].data.get("run_id") != waiting:
                    seen[server] += through(frames, lambda frame: frame.event == "metadata")
        counting.allow(4001)
        for server, frames in streams.items():
            seen[server] += up_to(frames, 4000)
    assert seen[api] == seen[holder]
    assert numbers(seen[api]) == [*range(4001)]
    assert_ascending(seen[api])
    with counting.stream(api, of_thread=True) as frames:
        assert up_to(frames, 4000) == seen[api]


def test_a_socket_with_an_id_that_was_never_given_still_gets_the_end(api, holder, gate):
    counting = Counting(holder, gate)
    counting.thread.server = api
    with counting.thread.socket() as socket:
        socket.command("subscription.subscribe", channels=["lifecycle"], since=1000)
        gate.open()
        assert next(socket)["params"]["data"]["event"] == "completed"


def test_a_reader_asks_for_tokens_that_the_relay_has_lost(api, holder, gate):
    counting = Counting(holder, gate)
    with counting.stream(api) as frames:
        counting.allow(1)
        seen = up_to(frames, 0)
        with frozen(api):
            assert cut_connections(api.database)
            with counting.stream(holder) as own:
                counting.allow(5)
                up_to(own, 4)
        counting.allow(10)
        assert numbers(seen + up_to(frames, 9)) == [*range(10)]


def test_a_blocked_holder_holds_up_no_other_writers_events(tmp_path_factory, postgres_url, gate):
    env, kinds = {"DEERFLOW_SERVER_LEASE_SECONDS": "3"}, [(Server, "--no-worker"), (Server,)]
    with together(tmp_path_factory, postgres_url, env, *kinds) as (api, _):
        thread, _ = gate.hold(api, blocks=True)
        eventually(lambda: api.sdk.threads.get_state(thread)["next"] == ["pause"])
        waiting = api.sdk.runs.create(thread, "work", input=user("never"))["run_id"]
        with sse(api, "GET", f"/threads/{thread}/runs/{waiting}/stream") as frames:
            api.sdk.runs.cancel(thread, waiting)
            assert [frame for frame in islice(frames, 4) if frame.event != ":"] == []
            assert next(frames, None) is None


def test_a_process_that_has_lost_its_lease_sends_no_more(tmp_path_factory, postgres_url, gate):
    env = {"DEERFLOW_SERVER_LEASE_SECONDS": "1"}
    with together(tmp_path_factory, postgres_url, env, (Server,), (Server,)) as (first, _):
        counting = Counting(first, gate)
        with counting.stream(first) as frames:
            counting.allow(5)
            seen = up_to(frames, 4)
            with frozen(first):
                gate.reached(2)
                counting.allow(10)
            seen += through(frames, lambda frame: frame.event == "metadata")
            seen += up_to(frames, 9)
    said = [frame.data[:2] for frame in seen if frame.event == "custom"]
    lost, heir = gate.visitors[:2]
    assert said == [[lost, n] for n in range(5)] + [[heir, n] for n in range(10)]
    assert_ascending(seen)


@pytest.mark.parametrize("mode", ["checkpoints", "updates"])
def test_a_checkpoint_and_an_interrupt_are_stored_when_they_arrive(serve, database_url, mode):
    server, thread = serve("cluster", database=database_url), str(uuid.uuid4())
    options = {"stream_mode": mode, "interrupt_before": ["after"], "if_not_exists": "create"}
    checked = 0
    for _ in range(10):
        for part in server.sdk.runs.stream(thread, "work", input=user("hi"), **options):
            if part.event == "checkpoints":
                assert server.sdk.threads.get_state(thread, part.data["checkpoint"])["values"]
                checked += 1
            elif "__interrupt__" in part.data:
                assert server.sdk.threads.get_state(thread)["next"] == ["after"]
                checked += 1
    assert checked == (40 if mode == "checkpoints" else 10)
