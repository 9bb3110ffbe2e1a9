"""Crons: their schedules, their routes, and that a tick fires once."""

import asyncio
import signal
import uuid
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from support.servers import eventually
from support.variants import runtime_on

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence import tables
from deerflow.persistence.crons import Cron
from deerflow.persistence.database import Database
from deerflow.persistence.thread_meta.base import ThreadQuery
from deerflow.runtime.crons import CronService, next_tick
from deerflow.runtime.runs.launcher import RunLauncher
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.runs.store.sql import SqlRunStore

YEARLY, EACH_SECOND = "0 0 1 1 *", "* * * * * *"
INPUT = {"log": ["tick"]}
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("schedule", "zone", "after", "expected"),
    [
        ("1 2 3 4 * 5", None, "2030-01-01T00:00", "2030-04-03T02:01:05"),
        ("@daily", "Asia/Tokyo", "2030-01-01T00:00", "2030-01-01T15:00"),
        ("@weekly", None, "2030-01-01T00:00", "2030-01-06T00:00"),
        ("@hourly", None, "2030-01-01T05:00", "2030-01-01T06:00"),
        # 01:30 comes twice on 3 November, at 05:30 and 06:30 UTC. 02:30 never does on 10 March.
        ("30 1 * * *", "America/New_York", "2030-11-03T05:00", "2030-11-03T05:30"),
        ("30 1 * * *", "America/New_York", "2030-11-03T05:30", "2030-11-04T06:30"),
        ("30 1 * * *", "America/New_York", "2030-11-03T06:10", "2030-11-04T06:30"),
        ("30 2 * * *", "America/New_York", "2030-03-10T05:00", "2030-03-10T07:00"),
        ("*/20 * * * *", "America/New_York", "2030-11-03T05:50", "2030-11-03T06:00"),
        # What croniter would read otherwise, and stored crons count on.
        ("0 0 */2 * MON", None, "2030-01-01T00:00", "2030-01-07T00:00"),
        ("0 5-5 * * *", None, "2030-01-01T00:00", "2030-01-01T05:00"),
        ("0 0 * * 1/2", None, "2030-01-04T00:00", "2030-01-06T00:00"),
        ("0 0 LW * *", None, "2030-03-01T00:00", "2030-03-29T00:00"),
        ("0 0 * * 5L", None, "2030-01-01T00:00", "2030-01-25T00:00"),
        # The rest of the Agent Server's dialect. 1 January is a Tuesday.
        ("0 9 * * SAT-SUN", None, "2030-01-05T09:00", "2030-01-06T09:00"),
        ("0 9 * * fri-mon", None, "2030-01-07T09:00", "2030-01-11T09:00"),
        ("0 22-2 * * *", None, "2030-01-01T23:00", "2030-01-02T00:00"),
        ("0 22-2 * * *", "Asia/Tokyo", "2030-01-01T17:00", "2030-01-02T13:00"),
        ("0 0 1 NOV-FEB *", None, "2030-02-01T00:00", "2030-11-01T00:00"),
        ("0 0 ? * MON", None, "2030-01-01T00:00", "2030-01-07T00:00"),
        ("0 0 * * L5", None, "2030-01-01T00:00", "2030-01-25T00:00"),
        ("0 0 ? * TUE#2", None, "2030-01-01T00:00", "2030-01-08T00:00"),
        ("0 0 20-L * *", None, "2030-01-31T00:00", "2030-02-20T00:00"),
        ("* * * * * 58-2", None, "2030-01-01T00:00:02", "2030-01-01T00:00:58"),
        ("0 0 1 1 * 30 2035", None, "2030-01-01T00:00", "2035-01-01T00:00:30"),
        ("30 1 * * SAT-SUN", "America/New_York", "2030-11-03T05:30", "2030-11-09T06:30"),
        ("30 2 * * SAT-SUN", "America/New_York", "2030-03-10T05:00", "2030-03-10T07:00"),
        ("*/20 * * * SAT-SUN", "America/New_York", "2030-11-03T05:50", "2030-11-03T06:00"),
    ],
)
def test_the_next_tick(schedule, zone, after, expected):
    after, expected = (datetime.fromisoformat(f"{moment}Z") for moment in (after, expected))
    assert next_tick(schedule, zone, after) == expected


def test_a_random_field_is_drawn_once_for_each_cron():
    firsts = {seed: next_tick("R R * * *", None, LONG_AGO, seed) for seed in "abcdef"}
    assert len(set(firsts.values())) > 1
    for seed, first in firsts.items():
        assert next_tick("R R * * *", None, first, seed) == first + timedelta(days=1)


def test_a_schedule_with_a_year_fires_its_last_tick(tmp_path):
    async def scenario():
        async with runtime_on(f"sqlite:///{tmp_path / 'threads.db'}") as runtime:
            await overdue(runtime)
            ended = sa.update(tables.crons).values(schedule="0 0 1 1 * 0 2020")
            await runtime.database.awrite(lambda transaction: transaction.execute(ended))
            scheduler = scheduler_on(runtime.database, runtime)
            (cron,) = await scheduler.store.due(1)
            assert await scheduler.fire_due() is None
            assert len((await runtime.thread_store.search(ThreadQuery())).threads) == 1
            assert not (await scheduler.update(cron.cron_id, {"enabled": False}, {})).enabled

    asyncio.run(scenario())


def scheduler_on(database, runtime):
    """A scheduler as another process would have it. The runs that it makes stay pending."""
    manager = RunManager(SqlRunStore(database))
    launcher = RunLauncher(
        manager,
        runtime.assistants,
        runtime.thread_store,
        runtime.graphs,
        runtime.checkpointer,
        "full",
    )
    return CronService(database, launcher)


async def overdue(runtime, count=1, **fields):
    """Make crons that have missed every tick since `LONG_AGO`."""
    for _ in range(count):
        cron = Cron(str(uuid.uuid4()), "echo", None, YEARLY, {"input": INPUT}, **fields)
        cron.on_run_completed = "keep"
        await scheduler_on(runtime.database, runtime).create(cron)
    await asyncio.sleep(0.1)  # lets the runtime's own scheduler go to sleep
    rewind = sa.update(tables.crons).values(next_run_date=LONG_AGO)
    await runtime.database.awrite(lambda transaction: transaction.execute(rewind))
    return cron


async def fired(runtime):
    """Return the id of the cron of each run."""
    threads = (await runtime.thread_store.search(ThreadQuery(limit=1000))).threads
    pages = [await runtime.runs.store.page(t["thread_id"], limit=None) for t in threads]
    return [run.options.metadata["cron_id"] for page in pages for run in page]


def test_rival_schedulers_make_one_run_for_all_the_ticks_that_a_cron_missed(database_url):
    async def main():
        async with runtime_on(database_url) as runtime:
            await overdue(runtime, 12)
            with Database(database_url) as one, Database(database_url) as other:
                rivals = [scheduler_on(one, runtime), scheduler_on(other, runtime)]
                await asyncio.gather(*(rival.fire_due() for rival in rivals * 2))
                following = await rivals[0].fire_due()
            crons = await fired(runtime)
            assert len(crons) == len(set(crons)) == 12
            assert following == datetime(datetime.now(UTC).year + 1, 1, 1, tzinfo=UTC)

    asyncio.run(main())


def test_a_tick_whose_run_was_not_stored_is_still_due(database_url):
    def fail(connection, cursor, statement, *_):
        if statement.startswith("UPDATE df_crons"):  # the tick is claimed, and the run is not made
            raise OSError("the disk is gone")

    async def main():
        async with runtime_on(database_url) as runtime:
            cron = await overdue(runtime)
            with Database(database_url) as failing:
                sa.event.listen(failing.engine, "after_cursor_execute", fail)
                with pytest.raises(DatabaseUnavailableError):
                    await scheduler_on(failing, runtime).fire_due()
            await scheduler_on(runtime.database, runtime).fire_due()
            assert await fired(runtime) == [cron.cron_id]

    asyncio.run(main())


@pytest.mark.parametrize("fields", [{"enabled": False}, {"end_time": LONG_AGO + timedelta(1)}])
def test_a_disabled_or_ended_cron_does_not_fire(database_url, fields):
    async def main():
        async with runtime_on(database_url) as runtime:
            await overdue(runtime, **fields)
            assert await scheduler_on(runtime.database, runtime).fire_due() is None
            assert await fired(runtime) == []

    asyncio.run(main())


@pytest.fixture(params=["sqlite", "postgres"])
def sdk(request, shared_server):
    return shared_server("services", database=request.param).sdk


@pytest.fixture
def assistant(sdk):
    assistant_id = sdk.assistants.create("echo")["assistant_id"]
    yield assistant_id
    sdk.assistants.delete(assistant_id)


def test_a_run_has_its_crons_settings_and_a_thread_only_if_that_is_kept(sdk, assistant):
    def threads():
        return sdk.threads.search(metadata={"assistant_id": assistant}, status="idle", limit=100)

    sdk.crons.create(assistant, schedule=EACH_SECOND, input={"log": ["deleted"]})
    cron = sdk.crons.create(
        assistant,
        schedule=EACH_SECOND,
        input=INPUT,
        context={"tone": "dry"},
        metadata={"a\0": 1},
        on_run_completed="keep",
    )
    eventually(lambda: len(threads()) >= 2)
    for thread in threads():
        seen = {"cron_id": cron["cron_id"], "tone": "dry"}
        assert thread["values"] == {"log": ["tick", "done"], "seen": seen}
        (run,) = sdk.runs.list(thread["thread_id"])
        assert run["metadata"].items() >= {"a\0": 1, "cron_id": cron["cron_id"]}.items()


def test_reject_skips_the_ticks_of_a_busy_thread(sdk, assistant):
    thread = sdk.threads.create()["thread_id"]
    run = sdk.runs.create(thread, "echo", input={"log": ["hang"]})
    cron = sdk.crons.create_for_thread(
        thread, assistant, schedule=EACH_SECOND, input=INPUT, multitask_strategy="reject"
    )
    eventually(lambda: sdk.crons.search(thread_id=thread)[0] != cron)
    assert len(sdk.runs.list(thread)) == 1
    sdk.runs.cancel(thread, run["run_id"])
    eventually(lambda: sdk.runs.list(thread, status="success"))


def test_an_update_changes_only_what_it_names(sdk, assistant):
    end = datetime(2200, 1, 1, tzinfo=UTC)
    cron_id = sdk.crons.create(
        assistant,
        schedule="0 12 1 6 *",
        input=INPUT,
        end_time=end,
        metadata={"a": 1},
        config={"configurable": {"tone": "dry"}, "tags": ["t"]},
    )["cron_id"]
    cron = sdk.crons.update(cron_id, timezone="Asia/Tokyo", metadata={"b": 2}, context={"x": 1})
    assert cron["next_run_date"].endswith("06-01T03:00:00+00:00")
    assert (cron["end_time"], cron["metadata"]) == (end.isoformat(), {"a": 1, "b": 2})
    assert cron["payload"].items() >= {"input": INPUT, "config": {"tags": ["t"]}}.items()
    assert sdk.crons.update(cron_id, end_time=LONG_AGO)["next_run_date"] is None
    reopened = sdk.crons.update(cron_id, end_time=None)
    assert (reopened["end_time"], reopened["next_run_date"]) == (None, cron["next_run_date"])
    assert sdk.http.get(f"/runs/crons/{cron_id}") == reopened


def test_search_sorts_pages_and_selects(sdk, assistant):
    for year, tag in [(2202, "x"), (2201, "x"), (None, "y")]:
        end = year and datetime(year, 1, 1, tzinfo=UTC)
        sdk.crons.create(assistant, schedule=YEARLY, end_time=end, metadata={"tag": tag})

    def ends(**query):
        found = sdk.crons.search(assistant_id=assistant, sort_by="end_time", **query)
        return [cron["end_time"] and cron["end_time"][:4] for cron in found]

    assert ends(sort_order="asc") == ["2201", "2202", None]
    assert ends(offset=1, limit=1) == ends(metadata={"tag": "x"}, offset=1) == ["2201"]
    assert sdk.crons.count(assistant_id=assistant, metadata={"tag": "x"}) == 2
    assert set(sdk.crons.search(select=["cron_id", "now"])[0]) == {"cron_id", "now"}


def test_crons_go_with_their_thread_or_assistant(sdk):
    thread = sdk.threads.create()["thread_id"]
    assistant = sdk.assistants.create("echo")["assistant_id"]
    sdk.crons.create_for_thread(thread, "echo", schedule=YEARLY)
    sdk.crons.create(assistant, schedule=YEARLY)
    assert sdk.crons.count(assistant_id="echo", thread_id=thread) == 1
    sdk.threads.delete(thread)
    assert (sdk.crons.count(thread_id=thread), sdk.crons.count(assistant_id=assistant)) == (0, 1)
    sdk.assistants.delete(assistant)
    assert sdk.crons.count(assistant_id=assistant) == 0


@pytest.mark.parametrize(
    "bad",
    [
        {"schedule": "61 * * * *"},
        {"schedule": "0 0 31 2 *"},
        {"schedule": "*/0 * * * *"},
        {"schedule": "@reboot"},
        {"schedule": "0 0 1 1 * 0 2020"},
        {"schedule": "? 22-2 * * *"},
        {"schedule": ""},
        {"timezone": "Mars/Olympus"},
        {"timezone": "Europe"},
        {"timezone": "../UTC"},
        {"end_time": "soon"},
        {"end_time": "9999-12-31T23:59:59-05:00"},
        {"multitask_strategy": "panic"},
        {"webhook": "ftp://localhost/"},
    ],
    ids=str,
)
def test_a_bad_field_is_refused_and_changes_nothing(shared_server, bad):
    http = shared_server("services").http
    good = {"assistant_id": "typed", "schedule": YEARLY}
    cron = http.post("/runs/crons", json=good).json()
    path = f"/runs/crons/{cron['cron_id']}"
    for response in (http.post("/runs/crons", json=good | bad), http.patch(path, json=bad)):
        assert response.status_code == 422
        assert response.json()["detail"].startswith(f"{next(iter(bad))}: ")
    assert http.post("/runs/crons/search", json={"assistant_id": "typed"}).json() == [cron]
    http.delete(path)


def test_a_cron_needs_its_thread(shared_server):
    http, path = shared_server("services").http, f"/threads/{uuid.uuid4()}"
    body = {"assistant_id": "echo", "schedule": YEARLY}
    assert http.post(f"{path}/runs/crons", json=body).status_code == 404
    assert http.post(f"{path}/runs/crons", json=body | {"if_not_exists": "create"}).is_success
    assert http.delete(path).status_code == 204


def test_a_cron_goes_on_after_a_kill(serve):
    server = serve("services")
    assert server.http.get("/info").json()["flags"]["crons"] is True
    thread = server.sdk.threads.create()["thread_id"]
    server.sdk.crons.create_for_thread(thread, "echo", schedule=EACH_SECOND, input=INPUT)
    eventually(lambda: server.sdk.runs.list(thread))
    server.restart(signal.SIGKILL)
    before = len(server.sdk.runs.list(thread, limit=1000))
    eventually(lambda: len(server.sdk.runs.list(thread, limit=1000, status="success")) > before)
