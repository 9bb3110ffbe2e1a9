"""The event loops on which graphs run: the server's own, or one for each run."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any, TypeVar, cast

import structlog
from langgraph.store.base import BaseStore, Op, Result

from deerflow.checkpoint import SqlSaver
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.worker.pool import NodePool

logger = structlog.get_logger(__name__)

T = TypeVar("T")


def outlive_exits(run: Callable[[], T], is_ending: Callable[[], bool]) -> T:
    """Call `run`, which runs an event loop, and again whenever `sys.exit()` has broken that off.

    asyncio lets these two exceptions out of the loop, and also hands them to whoever awaits the
    task. So the run that raised one fails with it, as with any other.
    """
    seen = None
    while True:
        try:
            return run()
        except (SystemExit, KeyboardInterrupt) as error:
            if is_ending():
                raise
            if id(error) != seen:  # it comes once for each task that it passes through
                logger.warning("code asked the process to exit, which goes on", cause=error)
            seen = id(error)


class SharedLoop:
    """Graphs run on the server's loop, where a project's clients may be at home."""

    def take(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def give_back(self, loop: asyncio.AbstractEventLoop) -> None:
        """Called, on any thread, once the graph has stopped."""

    def store(self, store: BaseStore) -> BaseStore:
        """Return `store` as a graph on one of these loops can use it."""
        return store

    def saver(self, saver: Saver) -> Saver:
        return saver

    def close(self) -> None:
        """Stop the loops that are not the server's."""


class IsolatedLoops(SharedLoop):
    """Each run has a loop and a thread to itself, so that a node that blocks holds up no other.

    Loops are used again, and never closed, since clients keep connections that belong to them.
    """

    def __init__(self) -> None:
        self._home = asyncio.get_running_loop()
        self._pool = NodePool()
        self._all: list[asyncio.AbstractEventLoop] = []
        self._idle: list[asyncio.AbstractEventLoop] = []

    def take(self) -> asyncio.AbstractEventLoop:
        if self._idle:
            return self._idle.pop()
        loop = type(self._home)()
        loop.set_default_executor(self._pool)
        threading.Thread(target=_serve, args=[loop], name="deerflow-graph", daemon=True).start()
        self._all.append(loop)
        return loop

    def give_back(self, loop: asyncio.AbstractEventLoop) -> None:
        self._idle.append(loop)

    def store(self, store: BaseStore) -> BaseStore:
        return _StoreOnLoop(store, self._home)

    def saver(self, saver: Saver) -> Saver:
        """Ours belongs to no loop. A project's own was opened on the server's."""
        return saver if isinstance(saver, SqlSaver) else cast(Saver, _OnLoop(saver, self._home))

    def close(self) -> None:
        for loop in self._all:
            loop.call_soon_threadsafe(loop.stop)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    outlive_exits(loop.run_forever, is_ending=lambda: False)
    loop.close()


class _OnLoop:
    """An object whose async methods run on `loop`, whichever loop calls them."""

    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._target, self._loop = target, loop

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._target, name)
        if iscoroutinefunction(found):
            return lambda *args, **kwargs: self._there(found(*args, **kwargs))
        return partial(self._items, found) if isasyncgenfunction(found) else found

    def with_allowlist(self, allowlist: Any) -> "_OnLoop":
        return _OnLoop(self._target.with_allowlist(allowlist), self._loop)

    def _there(self, call: Coroutine[Any, Any, T]) -> Awaitable[T]:
        if asyncio.get_running_loop() is self._loop:
            return call
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))

    async def _items(self, method: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async def gather() -> list[Any]:
            return [item async for item in method(*args, **kwargs)]

        for item in await self._there(gather()):
            yield item


class _StoreOnLoop(_OnLoop, BaseStore):
    """Its handlers, its embedding model or the store itself may be bound to the server's loop."""

    def __init__(self, store: BaseStore, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(store, loop)
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return cast(BaseStore, self._target).batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._there(cast(BaseStore, self._target).abatch(ops))


class GraphTask:
    """A coroutine on one of the loops, as the server's loop sees it."""

    def __init__(
        self,
        loops: SharedLoop,
        work: Callable[[], Coroutine[Any, Any, BaseException | None]],
        on_done: Callable[[], None],
    ) -> None:
        self._loops, self._work, self._on_done = loops, work, on_done
        self._home, self._loop = asyncio.get_running_loop(), loops.take()
        self._task: asyncio.Task[BaseException | None] | None = None
        _call_on(self._loop, self._start)

    @property
    def is_done(self) -> bool:
        return self._task is not None and self._task.done()

    def failure(self) -> BaseException | None:
        """Return what it has failed with. One that has not stopped counts as cancelled."""
        if self._task and self._task.done() and not self._task.cancelled():
            return self._task.result()
        return asyncio.CancelledError()

    def cancel(self) -> None:
        _call_on(self._loop, lambda: self._task and self._task.cancel())

    def _start(self) -> None:
        self._task = asyncio.create_task(self._work())
        self._task.add_done_callback(self._done)

    def _done(self, _: object) -> None:
        self._loops.give_back(self._loop)
        _call_on(self._home, self._on_done)


def _call_on(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    if loop is asyncio.get_running_loop():
        call()
    else:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(call)
