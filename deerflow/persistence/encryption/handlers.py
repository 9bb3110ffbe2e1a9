"""Calling a project's async encryption handlers from transactions, which are plain functions.

They run on an event loop of their own. So a transaction on any thread can wait for one, and one
that blocks, as most clients of a KMS do, holds up no request.
"""

import asyncio
import contextvars
import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import structlog

from deerflow import jsonio
from deerflow.errors import KeyUnavailableError, describe
from deerflow.langgraph_private import encryption_context
from deerflow.persistence.encryption.keys import Context

logger = structlog.get_logger(__name__)

Handler = Callable[[Any, Any], Awaitable[Any]]

_TIMEOUT_SECONDS = 10
#: How long a refusal stands before the handler is asked again.
RETRY_SECONDS = 5
_MAX_REMEMBERED = 10_000


class AnswerPendingError(Exception):
    """A transaction that must not wait needs a handler. It is done again after `answer`."""

    def __init__(self, answer: "Future[Answer]") -> None:
        self.answer = answer


@dataclass(slots=True)
class Answer:
    #: Until when it may be used, by `time.monotonic`.
    until: float
    value: Any = None
    #: New ciphertext to store, if a decrypt handler has met an old key.
    replacement: Any = None
    refusal: str | None = None


class HandlerCalls:
    """Remembers each answer, so that a transaction that is done again finds it."""

    def __init__(self, cache_seconds: float) -> None:
        self._seconds = cache_seconds
        self._answers: OrderedDict[object, Future[Answer]] = OrderedDict()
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
            future = self._answers.pop(call, None)
            if future is None or (future.done() and future.result().until < time.monotonic()):
                future = self._start(self._call(handler, context, what, copy.deepcopy(given)))
            self._answers[call] = future
            if len(self._answers) > _MAX_REMEMBERED:
                self._answers.popitem(last=False)
        if not (future.done() or may_wait):
            raise AnswerPendingError(future)
        if not wait([future], _TIMEOUT_SECONDS + 1).done:
            raise _unavailable(context, f"has not returned within {_TIMEOUT_SECONDS} seconds")
        if (answer := future.result()).refusal:
            raise _unavailable(context, answer.refusal)
        return answer

    def close(self) -> None:
        if loop := self._loop:
            loop.call_soon_threadsafe(loop.stop)

    def _start(self, call: Any) -> "Future[Answer]":
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(
                target=_serve, args=[self._loop], name="deerflow-keys", daemon=True
            ).start()
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, call, self._loop)

    async def _call(
        self, handler: Handler, context: Context, what: tuple[str, str], given: Any
    ) -> Answer:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                result = await handler(
                    encryption_context(copy.deepcopy(dict(context)), *what), given
                )
            value = getattr(result, "plaintext", result)
            replacement = getattr(result, "replacement", None)
            for each in (value, *([] if replacement is None else [replacement])):
                _check_shape(given, each)
        except BaseException as error:  # noqa: BLE001 - whatever it is, there is no key
            logger.warning("encryption handler failed", context=context, cause=describe(error))
            until = time.monotonic() + min(RETRY_SECONDS, self._seconds)
            cause = (
                str(error) if isinstance(error, _ShapeError) else f"raised {type(error).__name__}"
            )
            return Answer(until, refusal=cause)
        return Answer(time.monotonic() + self._seconds, value, replacement)


class _ShapeError(Exception):
    pass


def _check_shape(given: Any, returned: Any) -> None:
    if not isinstance(returned, type(given)):
        raise _ShapeError(f"must return {type(given).__name__}, not {type(returned).__name__}")
    if isinstance(given, dict) and given.keys() != returned.keys():
        raise _ShapeError("must keep the keys that it is given, and change only their values")


def _unavailable(context: Context, cause: str) -> KeyUnavailableError:
    return KeyUnavailableError(
        f"The encryption key for {jsonio.dumps(context).decode()} is not available: the project's "
        f"handler {cause}"
    )


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
