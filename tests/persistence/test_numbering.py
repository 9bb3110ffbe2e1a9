"""Whatever writers, stores and crashes come between, a number names one event for every reader."""

import asyncio
import itertools
import random

import pytest

from deerflow.errors import HoldLostError
from deerflow.persistence.database import Database
from deerflow.persistence.events import Event
from deerflow.persistence.journal import Journal
from deerflow.persistence.numbering import RESERVED, UNUSED, Reservation
from deerflow.persistence.thread_keys import lock_thread
from deerflow.persistence.write_behind import WriteBehind
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.runs.store.sql import SqlRunStore


class Play:
    """One thread, with attempts that come and go."""

    def __init__(self, store, thread_id):
        self.store, self.events, self.thread_id = store, store.events, thread_id
        self.names = (f"event{n}" for n in itertools.count())
        #: The events that no crash may take.
        self.kept, self.pending = [], []

    def event(self, **options):
        return Event(next(self.names), [b"1"], **options)

    async def start(self):
        holder, event = f"0/{next(self.names)}:1", self.event()

        def work(transaction):
            thread = lock_thread(transaction, self.thread_id)
            self.events.append(transaction, thread, [event])
            thread.set_holder(transaction, holder)

        await self.store.database.awrite(work)
        numbers = Reservation(event.thread_key, holder, event.seq, lambda: True)
        journal = self.journal = Journal(self.events, self.thread_id, holder, numbers=numbers)
        numbers.on_demand = lambda: (journal.demand(), journal.flush())
        self.events.reservations[self.thread_id] = numbers

    async def send(self, is_loose=True):
        self.pending.append(event := self.event(is_loose=is_loose))
        self.journal.send_event(event)

    async def queue(self):
        await self.send(is_loose=False)

    async def flush(self):
        self.journal.flush()

    async def write_behind(self):
        WriteBehind(self.events).store_if_due()

    async def other_writer(self):
        self.kept.append(event := self.event())
        await self.store.database.awrite(
            lambda t: self.events.append(t, lock_thread(t, self.thread_id), [event])
        )

    async def pause(self):
        await asyncio.sleep(0.002)

    async def end(self):
        self.journal.numbers.on_demand = lambda: None
        await self.journal.close(lambda *_: None)
        self.kept, self.pending = self.kept + self.pending, []

    async def next_run(self):
        await self.end()
        await self.start()

    async def crash(self):
        await self.store.holds.take_all()
        with pytest.raises(HoldLostError):
            await self.journal.apply(lambda *_: None)
        self.pending = []
        await self.start()


async def read_all(subscription, into, lag):
    async for events in subscription.batches():
        into += [(event.seq, event.name) for event in events if event.name != UNUSED]
        if into and into[-1][1] == "last":
            return
        await asyncio.sleep(lag)


async def play_one(store, log, seed):
    chance, play = random.Random(seed), Play(store, f"t{seed}")
    steps = [play.send] * 8 + [play.queue, play.flush, play.flush, play.write_behind, play.pause]
    steps += [play.other_writer, play.other_writer, play.next_run] + [play.crash] * (seed % 2)
    readers = []

    async def join():
        subscription, seen = log.subscribe(play.thread_id), []
        subscription.seek(0, await play.events.last_seq(play.thread_id))
        task = asyncio.create_task(read_all(subscription, seen, chance.choice([0, 0.003])))
        readers.append((task, seen))

    await join()
    await play.start()
    for _ in range(60):
        await chance.choice([*steps, join])()
    play.journal.add_event(Event("last", [b"1"]))
    await play.end()
    await join()
    await asyncio.gather(*(task for task, _ in readers))
    stored, names = readers[-1][1], {}
    assert {event.name for event in play.kept} <= {name for _, name in stored}
    for _, seen in readers:
        assert [seq for seq, _ in seen] == sorted({seq for seq, _ in seen})
        assert all(names.setdefault(seq, name) == name != "log.gap" for seq, name in seen)
        assert {*stored} <= {*seen}
        assert seed % 2 or seen == stored
    assert len({*names.values()}) == len(names)


def test_every_reader_sees_one_order(database_url):
    async def play():
        with Database(database_url) as database:
            store = SqlRunStore(database)
            log = EventLog(store.events)
            for seed in range(20):
                await play_one(store, log, seed)

    asyncio.run(play())


def test_a_holder_sends_nothing_beyond_its_numbers(database_url):
    async def play():
        with Database(database_url) as database:
            play = Play(SqlRunStore(database), "t")
            await play.start()
            sent = [play.journal.send_event(play.event(is_loose=True)) for _ in range(RESERVED + 5)]
            assert sent == [True] * (RESERVED - 1) + [False] * 6
            await play.end()
            assert await play.events.last_seq("t") == 1 + RESERVED + 5

    asyncio.run(play())


def test_a_reader_takes_no_event_of_another_thread_with_its_id(database_url):
    async def play():
        with Database(database_url) as database:
            play = Play(SqlRunStore(database), "t")
            subscription = EventLog(play.events).subscribe("t")
            await play.start()
            assert [event.seq for event in await subscription.read()] == [1]
            key = subscription.thread_key
            subscription.offer([Event("late", [b"1"], seq=2, thread_key=key - 1)])
            subscription.receive([Event("early", [b"1"], seq=2, thread_key=key + 1)])
            await play.send()
            assert await subscription.read() == play.pending
            assert await play.events.read("t", 0, key + 1) == ([], 0)

    asyncio.run(play())
