"""Garbage does not pile up, and streams do not wait for collections that would find none."""

import asyncio
import gc
import sys
import weakref

from deerflow_cli.collector import _ByGrowth, _BySize


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_is_collected_once_there_is_much_of_it():
    async def survives(collector, megabytes):
        cycle = weakref.ref(Cycle())
        await asyncio.to_thread(collector.add, megabytes * 2**20)
        return cycle() is not None

    async def play():
        collector = _BySize()
        return [await survives(collector, megabytes) for megabytes in (20, 20, 1)]

    gc.disable()
    try:
        assert asyncio.run(play()) == [True, False, True]
    finally:
        gc.enable()


def test_old_objects_are_collected_only_if_they_make_the_heap_grow():
    def full_collections(make, count):
        before = gc.get_stats()[2]["collections"]
        for _ in range(count // 20_000):
            reply = [make() for _ in range(20_000)]
            reply.clear()
        return gc.get_stats()[2]["collections"] - before

    thresholds = gc.get_threshold()
    gc.collect()
    gc.callbacks.append(collector := _ByGrowth())
    try:
        assert full_collections(list, 2_000_000) == 0
        assert full_collections(Cycle, 1_000_000 + sys.getallocatedblocks()) > 0
    finally:
        gc.callbacks.remove(collector)
        gc.set_threshold(*thresholds)
