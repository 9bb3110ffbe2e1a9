"""Postgres behind PgBouncer, with no setting of ours."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
import sqlalchemy as sa
from structlog.testing import capture_logs
from support.clusters import TURN, sql, together
from support.command_helpers import command
from support.poolers import pgbouncer, tracks_prepared_statements
from support.servers import Server
from support.talking import new_thread, texts, transcript, user

from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.database import Database
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import objects
from deerflow.persistence.thread_keys import find_thread, lock_thread

NUMBERS = [Prepared(sa.select(sa.literal_column(str(n), sa.Integer))) for n in range(8)]
INSERT = Prepared(sa.insert(objects))
STATEMENTS = sa.text("SELECT statement, name FROM pg_prepared_statements")
NO_POLL = {"DEERFLOW_SERVER_LEASE_SECONDS": "3600", "DEERFLOW_SERVER_SWEEP_SECONDS": "3600"}


def number(n):
    return lambda transaction: transaction.fetch(NUMBERS[n], {})[0][0]


def prepared(database):
    return dict(database.read(lambda transaction: transaction.execute(STATEMENTS).all()))


def test_a_statement_is_named_by_its_sql(postgres_url):
    def names(order):
        with Database(postgres_url) as database:
            assert [database.read(number(n)) for n in order] == order
            return [prepared(database)[f"SELECT {n}"] for n in sorted(order)]

    assert names([0, 1]) == names([1, 0])


@pytest.mark.parametrize(
    ("settings", "stays_prepared"),
    [
        ({}, True),
        ({"pool_mode": "transaction", "default_pool_size": 1}, False),
        ({"pool_mode": "transaction", "default_pool_size": 3, "server_round_robin": 1}, False),
        ({"pool_mode": "transaction", "server_reset_query_always": 1}, False),
        ({"pool_mode": "transaction", "default_pool_size": 3, "max_prepared_statements": 5}, True),
    ],
    ids=["session", "one shared session", "changing sessions", "reset sessions", "tracked"],
)
def test_statements_are_prepared_only_while_that_is_safe(postgres_url, settings, stays_prepared):
    if "max_prepared_statements" in settings and not tracks_prepared_statements():
        pytest.skip("PgBouncer is older than 1.21")

    async def turn(database, n):
        await database.awrite(lambda t: lock_thread(t, str(n)))
        assert (await database.alookup(lambda t: find_thread(t, str(n)))).thread_id == str(n)
        for run in (database.aread, database.awrite, database.alookup):
            assert await run(number(n % 8)) == n % 8

    async def play(database):
        await asyncio.gather(*(turn(database, n) for n in range(64)))

    with pgbouncer(postgres_url, **settings) as url, capture_logs() as logs:
        with Database(f"{url}?schema=tenant") as database:
            asyncio.run(play(database))
        assert sql(url, "SHOW search_path") == sql(postgres_url, "SHOW search_path")
    assert any("no longer prepared" in line["event"] for line in logs) != stays_prepared
    assert sql(postgres_url, "SELECT count(*) FROM tenant.df_thread_keys") == [(64,)]


def test_a_statement_behind_one_that_failed_is_prepared_later(postgres_url):
    if not tracks_prepared_statements():
        pytest.skip("PgBouncer is older than 1.21")

    def work(transaction, twice):
        transaction.fetch(NUMBERS[0], {})
        transaction.run(INSERT, *[{"thread_key": 1, "digest": b"", "data": b""}] * (1 + twice))
        return number(1)(transaction)

    settings = {"pool_mode": "transaction", "max_prepared_statements": 200}
    with pgbouncer(postgres_url, **settings) as url, Database(url) as database:
        with pytest.raises(sa.exc.IntegrityError):
            database.write(lambda t: work(t, twice=True))
        assert database.write(lambda t: work(t, twice=False)) == 1


def test_a_write_that_meets_another_session_is_done_once(postgres_url):
    calls = []
    with pgbouncer(postgres_url, pool_mode="transaction") as url, Database(url) as database:
        assert database.write(number(1)) == 1
        with psycopg.connect(url) as other:
            assert other.execute(str(STATEMENTS)).fetchall()  # it has our session now
            assert database.write(lambda t: calls.append(1) or number(1)(t)) == 1
    assert calls == [1]


def test_a_server_and_its_commands_work_with_transaction_pooling(postgres_url, tmp_path):
    with pgbouncer(postgres_url, pool_mode="transaction", default_pool_size=4) as url:
        with Server("cluster", tmp_path, database=url, env=NO_POLL) as server:
            sdk = server.sdk
            with ThreadPoolExecutor(24) as pool:
                threads = [*pool.map(lambda _: new_thread(sdk, "hi", graph="work"), range(24))]
            assert [transcript(sdk, thread) for thread in threads] == [TURN] * 24
            sdk.runs.create(threads[0], "work", input=user("hi"), after_seconds=1)
            assert texts(sdk.runs.wait(threads[0], "work", input=user("hi")))[-3:] == TURN
            assert server.log.count("database.listen_url") == 1
        with ExitStack() as stack:
            for session in [stack.enter_context(psycopg.connect(url)) for _ in range(4)]:
                channels = session.execute("SELECT pg_listening_channels()").fetchall()
                assert "queue" not in str(channels)
        for arguments in (["doctor"], ["prune", "--keep-last", 1], ["export", "--to", url]):
            command(tmp_path, url, *arguments, project=server.project)


def test_with_listen_url_processes_hear_each_other(postgres_url, tmp_path_factory):
    env = NO_POLL | {"DEERFLOW_DATABASE_LISTEN_URL": postgres_url}
    with (
        pgbouncer(postgres_url, pool_mode="transaction", default_pool_size=4) as url,
        together(tmp_path_factory, url, env, (Server, "--no-worker"), (Server,)) as (api, _),
    ):
        assert transcript(api.sdk, new_thread(api.sdk, "hi", graph="work")) == TURN


@pytest.mark.parametrize(
    ("settings", "query", "remedy"),
    [
        ({"pool_mode": "statement"}, "", "pool_mode to transaction"),
        ({}, "?options=-cjit%3Doff", "Remove `options`"),
    ],
)
def test_what_a_pooler_refuses_is_named(postgres_url, settings, query, remedy):
    with (
        pgbouncer(postgres_url, **settings) as url,
        pytest.raises(DatabaseUnavailableError, match=remedy),
    ):
        Database(url + query)


def test_a_pooler_with_no_session_to_spare_is_named(postgres_url):
    with (
        pgbouncer(postgres_url, default_pool_size=1, query_wait_timeout=3) as url,
        Database(url),
        capture_logs() as logs,
        pytest.raises(DatabaseUnavailableError, match="default_pool_size"),
    ):
        Database(url)
    assert "default_pool_size" in logs[0]["event"]
