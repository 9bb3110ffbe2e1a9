"""A holder's writes: in order, all or nothing, and only while it holds the thread."""

import asyncio

import pytest
import sqlalchemy as sa

from deerflow.errors import DatabaseUnavailableError, HoldLostError
from deerflow.persistence.database import Database
from deerflow.persistence.events import Event
from deerflow.runtime.runs.manager import RunManager
from deerflow.runtime.runs.store.sql import SqlRunStore


@pytest.fixture
def store(database_url):
    with Database(database_url) as database:
        yield SqlRunStore(database)


async def held(store):
    journal = store.new_edit("t")
    assert await store.acquire(journal)
    return journal


async def names(store):
    return [(event.seq, event.name) for event in (await store.events.read("t", 0))[0]]


def test_a_thread_has_one_holder_and_a_lost_hold_cannot_write(store):
    async def play():
        journal = await held(store)
        assert not await store.acquire(store.new_edit("t"))
        await store.holds.take_all()
        journal.add_event(Event("late", [b"1"]))
        with pytest.raises(HoldLostError):
            await journal.aflush()
        assert await names(store) == []

    asyncio.run(play())


def test_events_of_a_batch_whose_commit_went_unanswered_are_stored_once(store):
    async def play():
        journal, first = await held(store), Event("first", [b"1"])
        journal.add_event(first)
        await journal.aflush()
        journal.add_event(first)  # as a batch that seems to have failed is queued again
        journal.add_event(Event("second", [b"2"]))
        await journal.aflush()
        assert await names(store) == [(1, "first"), (2, "second")]

    asyncio.run(play())


def test_a_batch_that_fails_is_stored_before_any_later_one(store):
    def rename(old, new):
        store.database.write(lambda t: t.execute(sa.text(f"ALTER TABLE {old} RENAME TO {new}")))

    async def play():
        journal = await held(store)
        rename("df_events", "away")
        journal.add_event(Event("first", [b"1"]))
        with pytest.raises((DatabaseUnavailableError, sa.exc.ProgrammingError)):
            await journal.aflush()
        rename("away", "df_events")
        journal.add_event(Event("second", [b"2"]))
        await store.release(journal)
        assert await names(store) == [(1, "first"), (2, "second")]

    asyncio.run(play())


def test_an_edit_that_fails_stores_nothing_and_frees_the_thread(store):
    async def play():
        manager = RunManager(store)
        with pytest.raises(ZeroDivisionError):
            async with manager.hold("t") as journal:
                journal.add_event(Event("dropped", [b"1"]))
                raise ZeroDivisionError
        async with manager.hold("t") as journal:
            journal.add_event(Event("kept", [b"1"]))
        assert await names(store) == [(1, "kept")]

    asyncio.run(play())


def test_a_write_that_fails_takes_no_other_with_it(store):
    database = store.database
    database.write(lambda t: t.execute(sa.text("CREATE TABLE numbers (n INTEGER)")))

    def insert(number):
        def work(transaction):
            transaction.execute(sa.text("INSERT INTO numbers VALUES (:n)"), {"n": number})
            return 1 / (number % 3)

        return database.submit(work)

    failures = [write.exception() is not None for write in [insert(n) for n in range(9)]]
    assert failures == [True, False, False] * 3
    stored = database.read(lambda t: t.execute(sa.text("SELECT n FROM numbers")).scalars().all())
    assert sorted(stored) == [1, 2, 4, 5, 7, 8]
