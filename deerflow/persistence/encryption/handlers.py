"""Calling a project's async encryption handlers from transactions, which are plain functions.

They run on an event loop of their own, so that a transaction on any thread can wait for one.
"""

import asyncio
import contextvars
import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import structlog

from deerflow import jsonio
from deerflow.errors import KeyUnavailableError, describe
from deerflow.langgraph_private import encryption_context
from deerflow.persistence.encryption.keys import Context

logger = structlog.get_logger(__name__)

T = TypeVar("T")
Handler = Callable[[Any, Any], Awaitable[Any]]

_TIMEOUT_SECONDS = 10
#: How long a refusal stands before the handler is asked again.
RETRY_SECONDS = 5
#: For so long after a handler has given no answer, nobody waits for it again.
_AWAY_SECONDS = 60
_MAX_REMEMBERED = 10_000
_MAX_STEPS_BACK = 8


class AnswerPendingError(Exception):
    """A transaction that must not wait needs a handler. It is done again after `answer`."""

    def __init__(self, answer: "Future[Answer]") -> None:
        self.answer = answer


@dataclass(slots=True)
class Answer:
    #: From when the handler is asked again, by `time.monotonic`.
    renew_at: float
    #: Until when this stands, if the next answer has yet to come.
    until: float
    value: Any = None
    #: New ciphertext to store, if a decrypt handler has met an old key.
    replacement: Any = None
    refusal: str | None = None


class HandlerCalls:
    """Remembers each answer, so that a transaction that is done again finds it."""

    def __init__(self, cache_seconds: float) -> None:
        self._seconds = cache_seconds
        #: For each call, its latest answer and the one before.
        self._answers: OrderedDict[object, tuple[Future[Answer], Answer | None]] = OrderedDict()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def ask(
        self,
        handler: Handler,
        context: Context,
        what: tuple[str, str],
        given: Any,
        *,
        may_wait: bool,
    ) -> Answer:
        """`what` is the model and the field that the handler is told of."""
        call = (
            handler,
            jsonio.dumps(context),
            given if type(given) is bytes else jsonio.dumps(given),
        )
        with self._lock:
            future, earlier = self._answers.pop(call, (None, None))
            if future and future.done():
                earlier = future.result()
                future = future if earlier.renew_at > time.monotonic() else None
            future = future or self._start(handler, context, what, copy.deepcopy(given))
            self._answers[call] = future, earlier
            if len(self._answers) > _MAX_REMEMBERED:
                self._answers.popitem(last=False)
        if not future.done() and earlier and earlier.until > time.monotonic():
            answer = earlier
        elif future.done() or may_wait:
            answer = future.result()
        else:
            raise AnswerPendingError(future)
        if answer.refusal:
            raise KeyUnavailableError(
                f"The encryption key for {jsonio.dumps(context).decode()} is not available: the "
                f"project's handler {answer.refusal}"
            )
        return answer

    def close(self) -> None:
        if loop := self._loop:
            loop.call_soon_threadsafe(loop.stop)

    def _start(
        self, handler: Handler, context: Context, what: tuple[str, str], given: Any
    ) -> "Future[Answer]":
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(
                target=_serve, args=[self._loop], name="deerflow-keys", daemon=True
            ).start()
        future: Future[Answer] = Future()

        def settle(answer: Answer, cause: object = None) -> None:
            with suppress(InvalidStateError):  # the first to come counts
                future.set_result(answer)
                if cause:
                    logger.warning("encryption handler failed", context=context, cause=cause)

        def give_up() -> None:
            cause = f"has not returned within {_TIMEOUT_SECONDS} seconds"
            settle(self._refusal(cause, _AWAY_SECONDS), cause)
            running.cancel()

        async def call() -> None:
            try:
                told = encryption_context(copy.deepcopy(dict(context)), *what)
                settle(self._answer(given, await handler(told, given)))
            except BaseException as error:  # noqa: BLE001 - whatever it is, there is no key
                is_ours = isinstance(error, _ShapeError)
                cause = str(error) if is_ours else f"raised {type(error).__name__}"
                is_closing = isinstance(error, asyncio.CancelledError)
                settle(self._refusal(cause), None if is_closing else describe(error))
            deadline.cancel()

        # On a thread, since a handler that blocks would keep a timer of its loop from ringing.
        deadline = threading.Timer(_TIMEOUT_SECONDS, give_up)
        deadline.daemon = True
        running = contextvars.Context().run(asyncio.run_coroutine_threadsafe, call(), self._loop)
        deadline.start()
        return future

    def _answer(self, given: Any, result: Any) -> Answer:
        """It is renewed before it runs out, so that a key which is in use keeps nobody waiting."""
        value = getattr(result, "plaintext", result)
        replacement = getattr(result, "replacement", None)
        for each in (value, *([] if replacement is None else [replacement])):
            _check_shape(given, each)
        until = time.monotonic() + self._seconds
        return Answer(until - min(_TIMEOUT_SECONDS, self._seconds / 4), until, value, replacement)

    def _refusal(self, cause: str, longer: float = 0) -> Answer:
        renew_at = time.monotonic() + min(RETRY_SECONDS, self._seconds)
        return Answer(renew_at, renew_at + longer, refusal=cause)


def until_answered(
    begin: Callable[[], "Future[T]"], begin_waiting: Callable[[], "Future[T]"]
) -> "Future[T]":
    """Begin a transaction anew after each answer that it lacks, so that no other waits for a KMS.

    One that needs many answers, as for a page of metadata, is at last begun so that it waits for
    them. Or its first answer might always run out before its last has come.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def attempt(left: int) -> None:
        try:
            (begin if left > 0 else begin_waiting)().add_done_callback(partial(done, left))
        except RuntimeError as error:  # the database has been closed meanwhile
            outcome.set_exception(error)

    def done(left: int, tried: "Future[T]") -> None:
        if isinstance(error := tried.exception(), AnswerPendingError):
            error.answer.add_done_callback(lambda _: attempt(left - 1))
        elif error:
            outcome.set_exception(error)
        else:
            outcome.set_result(tried.result())

    attempt(_MAX_STEPS_BACK)
    return outcome


class _ShapeError(Exception):
    pass


def _check_shape(given: Any, returned: Any) -> None:
    if not isinstance(returned, type(given)):
        raise _ShapeError(f"must return {type(given).__name__}, not {type(returned).__name__}")
    if isinstance(given, dict) and given.keys() != returned.keys():
        raise _ShapeError("must keep the keys that it is given, and change only their values")


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
