"""Sending a failed request to a model again, a bounded number of times."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from deerflow.agents.failures import Failure, GivenUpError, classify
from deerflow.config.model import RetryConfig
from deerflow.errors import ConfigError
from deerflow.langgraph_private import ContextOverflowError
from deerflow.turns import emit

T = TypeVar("T")

#: A provider that asks for a longer wait fails the turn at once, and so frees the thread.
_MAX_RETRY_AFTER_SECONDS = 300
_MAX_CAUSE_LENGTH = 1000


def own_retries(model: object) -> int:
    return getattr(getattr(model, "root_client", model), "max_retries", None) or 0


def require_no_own_retries(model: object) -> None:
    """Retries inside a client would multiply ours, and nobody would hear of them."""
    if own_retries(model):
        raise ConfigError("The model retries by itself. Build it with max_retries=0.")


@dataclass(frozen=True, slots=True)
class Retrier:
    """Raises `ContextOverflowError`, or `GivenUpError`, if it gives up.

    `retract` is called after each failure, and returns the ids of the replies that it withdrew.
    """

    policy: RetryConfig
    provider: str
    announce: Callable[[str, dict[str, Any]], None] = emit

    def call(self, send: Callable[[], T], retract: Callable[[], list[str]] = list) -> T:
        retry = 0
        while True:
            retry += 1
            try:
                return send()
            except Exception as error:  # noqa: BLE001 - `_plan` raises what it cannot mend
                seconds = self._plan(retry, error, retract())
            time.sleep(seconds)
            self._announce_start(retry)

    async def acall(
        self, send: Callable[[], Awaitable[T]], retract: Callable[[], list[str]] = list
    ) -> T:
        retry = 0
        while True:
            retry += 1
            try:
                return await send()
            except Exception as error:  # noqa: BLE001 - `_plan` raises what it cannot mend
                seconds = self._plan(retry, error, retract())
            await asyncio.sleep(seconds)
            self._announce_start(retry)

    @contextmanager
    def outlasting(self, failure: Failure) -> Iterator[float]:
        """Give the seconds to wait until a limit for the minute cannot be why a request fails."""
        delay_ms = round(2 * self.policy.max_delay_ms) if failure.code == "RATE_LIMIT" else 0
        about = self._about(1) | {"max_retries": 1}
        self.announce("model.retry", about | {"delay_ms": delay_ms, "failure": failure.public()})
        yield delay_ms / 1000
        self.announce("model.retry_started", about)

    def _plan(self, retry: int, error: Exception, discard: list[str]) -> float:
        """Announce the retry and return the seconds to wait for it, or raise."""
        failure = None if isinstance(error, GivenUpError) else classify(error)
        if failure is None or not self._is_worth(retry, failure):
            if discard:
                self.announce("model.discard", {"discard": discard})
            if failure is None:
                raise error
            raise self._final_error(retry, failure, error) from None
        delay_ms = round(max(self._backoff_ms(retry), failure.retry_after * 1000))
        notice = self._about(retry) | {"delay_ms": delay_ms, "failure": failure.public()}
        self.announce("model.retry", notice | ({"discard": discard} if discard else {}))
        return delay_ms / 1000

    def _announce_start(self, retry: int) -> None:
        self.announce("model.retry_started", self._about(retry))

    def _about(self, retry: int) -> dict[str, Any]:
        return {"retry": retry, "max_retries": self.policy.max_retries, "provider": self.provider}

    def _is_worth(self, retry: int, failure: Failure) -> bool:
        is_soon = failure.retry_after <= _MAX_RETRY_AFTER_SECONDS
        return failure.is_transient and is_soon and retry <= self.policy.max_retries

    def _backoff_ms(self, retry: int) -> float:
        policy = self.policy
        plain = min(policy.initial_delay_ms * 2.0 ** (retry - 1), policy.max_delay_ms)
        return min(plain * (1 + random.uniform(-policy.jitter, policy.jitter)), policy.max_delay_ms)

    def _final_error(self, requests: int, failure: Failure, error: Exception) -> Exception:
        cause = failure.words[:_MAX_CAUSE_LENGTH]
        if seconds := getattr(error, "timeout_s", None):  # its own words are advice on LangChain
            cause = f"It sent no token for {seconds:g} s."
        if failure.code == "OVERFLOW":
            return ContextOverflowError(cause)
        facts = [failure.code, "1 request" if requests == 1 else f"{requests} requests"]
        if failure.status:
            facts.insert(1, f"status {failure.status}")
        if failure.retry_after:
            facts.append(f"asked to wait {failure.retry_after:.0f} s")
        message = f"The model at {self.provider} failed ({', '.join(facts)}): {cause}"
        return GivenUpError(message, failure)
