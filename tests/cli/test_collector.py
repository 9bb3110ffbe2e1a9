"""Large values that a finished run still refers to do not pile up."""

import asyncio
import gc
import weakref

from deerflow_cli.collector import _BySize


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
