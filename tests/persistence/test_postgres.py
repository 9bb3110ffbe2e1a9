"""Transactions on Postgres, whose statements are sent together."""

import asyncio
import os
import threading

import pytest
import sqlalchemy as sa
from langgraph.graph import START, MessagesState, StateGraph
from support.clusters import cut_connections

from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint import rows as checkpoint_rows
from deerflow.checkpoint.records import Place
from deerflow.errors import DatabaseUnavailableError
from deerflow.persistence.database import Database
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import objects
from deerflow.persistence.thread_keys import find_thread, lock_thread

INSERT = Prepared(sa.insert(objects))
ALL = Prepared(sa.select(objects.c.data).order_by(objects.c.thread_key))
ROWS_READ = sa.text(
    "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables "
    "WHERE relname IN ('df_checkpoints', 'df_writes')"
)


def rows(*contents):
    return [{"thread_key": n, "digest": b"", "data": data} for n, data in enumerate(contents)]


@pytest.fixture(params=[True, False], ids=["prepared", "unprepared"])
def database(postgres_url, request):
    with Database(postgres_url, prepared_statements=request.param) as database:
        yield database


def test_a_statement_that_fails_late_takes_its_whole_transaction_with_it(database):
    def work(transaction):
        transaction.on_commit(pytest.fail)
        transaction.run(INSERT, *rows(b"first") * 2)
        transaction.fetch(ALL, {})

    for failing in (work, lambda t: t.run(INSERT, *rows(b"first") * 2)):
        with pytest.raises(sa.exc.IntegrityError):
            database.write(failing)
    assert database.read(lambda t: t.fetch(ALL, {})) == []
    contents = [os.urandom(size) for size in [8 * 2**20, *[10] * 5000]]  # more than sockets hold
    database.write(lambda t: t.run(INSERT, *rows(*contents)))
    assert [data for (data,) in database.read(lambda t: t.fetch(ALL, {}))] == contents


def test_lookups_survive_cancellation_and_closed_connections(database, postgres_url):
    def both(transaction):
        return [find_thread(transaction, name).thread_id for name in "ab"]

    async def play():
        await database.awrite(lambda t: [lock_thread(t, name) for name in "ab"])
        cancelled = asyncio.create_task(database.alookup(lambda t: find_thread(t, "a")))
        await asyncio.sleep(0)
        cancelled.cancel()
        for _ in range(2):
            assert (await database.alookup(lambda t: find_thread(t, "b"))).thread_id == "b"
            assert await database.alookup(both) == ["a", "b"]
            assert cut_connections(postgres_url)

    asyncio.run(play())


def test_a_writer_that_stands_still_loses_its_locks_and_its_writes(postgres_url):
    locked, awake = threading.Event(), threading.Event()

    def frozen(transaction):
        lock_thread(transaction, "t").set_holder(transaction, "frozen")
        locked.set()
        awake.wait(60)

    with Database(postgres_url, stall_seconds=1) as database:
        write = database.submit(frozen)
        locked.wait(60)
        assert database.write(lambda t: lock_thread(t, "t")).holder is None
        awake.set()
        with pytest.raises(DatabaseUnavailableError):
            write.result()
        assert database.read(lambda t: find_thread(t, "t")).holder is None


@pytest.mark.parametrize("analyzed_at", [None, 9, 99])
def test_the_latest_checkpoints_are_found_without_reading_the_others(database, analyzed_at):
    def read_latest(transaction):
        spaces, place = database.spaces, Place("t")
        newest = checkpoint_rows.find(transaction, spaces, place).record.place
        listing = checkpoint_rows.Listing("t", "", None, None, lambda _: True, 3)
        assert listing.next_page(transaction, spaces)[0].record.place == newest
        assert len(checkpoint_rows.outlines_before(transaction, spaces, place, 3)) == 3

    def rows_read(transaction):
        before = transaction.execute(ROWS_READ).scalar()
        read_latest(transaction)
        return transaction.execute(ROWS_READ).scalar() - before

    graph = StateGraph(MessagesState).add_node("node", lambda _: {}).add_edge(START, "node")
    graph = graph.compile(SqlSaver(database))
    for turn in range(100):
        graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "t"}})
        graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": f"other {turn}"}})
        database.read(read_latest)  # Postgres settles on a plan while the tables are small
        if turn == analyzed_at:  # as autovacuum may do once a table has 50 rows
            database.write(lambda transaction: transaction.execute(sa.text("ANALYZE")))
    assert database.read(rows_read) < 40


def test_only_the_hot_statements_are_kept_from_scanning(database):
    setting = sa.select(sa.func.current_setting("enable_seqscan"))
    query = Prepared(setting)

    def hot(transaction):
        return transaction.fetch(query, {})[0][0]

    def other(transaction):
        return transaction.execute(setting).scalar()

    def alternating(transaction):
        return [ask(transaction) for ask in (other, hot) * 2]

    for _ in range(2):
        assert database.read(alternating) == ["on", "off", "on", "off"]
        assert database.write(alternating) == ["on", "off", "on", "off"]
        assert asyncio.run(database.alookup(hot)) == "off"
