"""The threads of sync nodes, shared so that no run can take them all."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar

from deerflow.runtime.worker.context import current_attempt

P = ParamSpec("P")
T = TypeVar("T")

#: A run always gets this many threads at once, whatever the others do.
_OWN_THREADS = 32
#: It gets more while fewer than this many are at work in all.
_SHARED_THREADS = 256
#: Never reached, so that no call waits in the pool's own queue, behind those of other runs.
_ALL_THREADS = 2**20

_Call = tuple[Future[Any], Callable[[], Any]]


@dataclass(slots=True)
class _Share:
    working: int = 0
    waiting: deque[_Call] = field(default_factory=deque)


class NodePool(ThreadPoolExecutor):
    """An event loop's default executor. Calls from outside any run share what one run gets."""

    def __init__(self) -> None:
        super().__init__(_ALL_THREADS, "deerflow-node")
        self._shares: dict[str | None, _Share] = {}
        self._working = 0
        self._shares_lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        attempt = current_attempt.get()
        owner = attempt.run.holder if attempt else None
        future: Future[T] = Future()
        with self._shares_lock:
            share = self._shares.setdefault(owner, _Share())
            share.waiting.append((future, partial(fn, *args, **kwargs)))
            if share.working >= _OWN_THREADS and self._working >= _SHARED_THREADS:
                return future
            share.working += 1
            self._working += 1
        try:
            super().submit(self._work, owner, share)
        except RuntimeError:  # the system has no more threads, or the process is ending
            future.cancel()
            raise
        return future

    def _work(self, owner: str | None, share: _Share) -> None:
        while call := self._next(owner, share):
            _settle(*call)

    def _next(self, owner: str | None, share: _Share) -> _Call | None:
        with self._shares_lock:
            if share.waiting:
                return share.waiting.popleft()
            share.working -= 1
            self._working -= 1
            if not share.working:
                del self._shares[owner]
            return None


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001 - it is the caller's, as in any executor
            future.set_exception(error)
