"""Reads of one query on Postgres, done on the event loop and sent together."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy as sa

from deerflow.persistence.pipeline import Call
from deerflow.persistence.statements import Prepared
from deerflow.persistence.transaction import Transaction

T = TypeVar("T")
Rows = list[Any]

_CONNECTIONS = 4


class _UnansweredError(Exception):
    def __init__(self, call: Call | None = None) -> None:
        self.call = call


class _OneQuery(Transaction):
    """Shows which query a read makes. Given the answer, it lets that read finish."""

    def __init__(self, dialect: sa.Dialect, answer: Rows | None = None) -> None:
        self._dialect, self._answer = dialect, answer
        self._begin()

    @property
    def connection(self) -> sa.Connection:
        raise _UnansweredError

    def fetch(self, query: Prepared, parameters: Mapping[str, Any]) -> Rows:
        plan = query.plan(self._dialect, parameters)
        answer, self._answer = self._answer, None
        if answer is None:
            raise _UnansweredError((plan.sql, plan.bind(parameters)))
        return plan.convert(answer)


@dataclass(slots=True)
class _OfLoop:
    waiting: list[tuple[Call, "asyncio.Future[Rows | None]"]] = field(default_factory=list)
    senders: set["asyncio.Task[None]"] = field(default_factory=set)


class Lookups:
    """Saves each a thread, BEGIN and COMMIT. Those that are ready together share a round trip."""

    def __init__(
        self, dialect: sa.Dialect, ask: Callable[[list[Call]], Awaitable[list[Rows] | None]]
    ) -> None:
        """`ask` returns the rows of each call, or None if it has no connection or any fails."""
        self._dialect, self._ask = dialect, ask
        # Apart from the connections of threads, which a node that blocks the loop would keep.
        self._room = threading.BoundedSemaphore(_CONNECTIONS)
        self._loops: dict[asyncio.AbstractEventLoop, _OfLoop] = {}

    async def read(self, work: Callable[[Transaction], T]) -> tuple[T] | None:
        """`work` is called twice. Returns None if it has to be done in a transaction after all."""
        try:
            return (work(_OneQuery(self._dialect)),)
        except _UnansweredError as asked:
            call = asked.call
        if call and (answer := await self._answer(call)) is not None:
            with suppress(_UnansweredError):
                result = work(transaction := _OneQuery(self._dialect, answer))
                transaction.committed()
                return (result,)
        return None

    async def _answer(self, call: Call) -> Rows | None:
        loop = asyncio.get_running_loop()
        own = self._loops.get(loop) or _OfLoop()
        if not own.waiting and self._room.acquire(blocking=False):
            self._loops[loop] = own
            own.senders.add(sender := loop.create_task(self._send(own)))
            sender.add_done_callback(self._sent)
        elif not own.senders:
            return None
        answer: asyncio.Future[Rows | None] = loop.create_future()
        own.waiting.append((call, answer))
        return await answer

    async def _send(self, own: _OfLoop) -> None:
        while batch := own.waiting:
            own.waiting, answers = [], None
            try:
                answers = await self._ask([call for call, _ in batch])
            finally:
                for index, (_, answer) in enumerate(batch):
                    if not answer.done():
                        answer.set_result(answers[index] if answers else None)

    def _sent(self, sender: "asyncio.Task[None]") -> None:
        self._room.release()
        own = self._loops[sender.get_loop()]
        own.senders.remove(sender)
        if not own.senders:
            del self._loops[sender.get_loop()]
            for _, answer in own.waiting:
                if not answer.done():
                    answer.set_result(None)
