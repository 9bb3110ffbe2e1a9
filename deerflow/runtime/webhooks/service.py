"""Webhooks: stored by the write that ends their run, and delivered at least once."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any

import structlog

from deerflow import jsonio
from deerflow.config.project import Project
from deerflow.config.webhooks import WebhooksConfig
from deerflow.errors import ConfigError, NotFoundError, UnavailableError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.deliveries import Delivery, DeliveryStore, Push, add_delivery
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.templates import render
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.model import Ending, Run, run_payload
from deerflow.runtime.periodic import repeating
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.usage.pricing import NO_PRICES, Prices
from deerflow.runtime.webhooks.sender import Sender
from deerflow.runtime.webhooks.targets import RefusedTargetError, parse_target, resolve

logger = structlog.get_logger(__name__)

_AT_ONCE = 32
_LOOKUP_SECONDS = 2
#: How long after an attempt's timeout its sender is taken for dead.
_MARGIN_SECONDS = 2
_GONE = 410


class Webhooks:
    def __init__(
        self,
        config: WebhooksConfig,
        database: Database,
        *,
        enabled: bool,
        secrets: ContextSecrets | None = None,
        prices: Prices = NO_PRICES,
    ) -> None:
        #: The ASGI application that a webhook with a relative URL calls.
        self.own_app: Any = None
        #: Makes the body of a push notification, which tells how its task is at that time.
        self.render_push: Callable[[Push], Awaitable[bytes]] | None = None
        self.changed = asyncio.Event()
        self._config = config
        self._secrets = secrets or ContextSecrets()
        self._prices = prices
        self._enabled = enabled
        self._database = database
        self._store = DeliveryStore(database)
        self._sender = Sender(config)
        self._loop = asyncio.get_running_loop()
        self._sending: set[asyncio.Task[None]] = set()

    async def check(self, webhook: str | None) -> None:
        """Refuse a URL that may not be called. A name that does not resolve yet is let through."""
        if webhook and self._enabled:
            url = parse_target(webhook, self._config.url)
            if url.is_absolute_url:
                with suppress(OSError):
                    await asyncio.wait_for(resolve(url, self._config.url), _LOOKUP_SECONDS)

    def on_end(self, transaction: Transaction, thread: ThreadKey, run: Run, ending: Ending) -> None:
        if run.options.webhook:
            payload = self._payload(run, ending)
            add_delivery(transaction, run.run_id, run.options.webhook, payload, thread)
            transaction.on_commit(self.wake)

    def wake(self) -> None:
        """Have the deliveries looked at. It may be called on any thread."""
        self._loop.call_soon_threadsafe(self.changed.set)

    def sending(self, poll_seconds: float) -> AbstractAsyncContextManager[None]:
        if not self._enabled:
            return nullcontext()
        return repeating(self.send_due, poll_seconds, self.changed)

    async def send_due(self) -> datetime | None:
        """Begin the deliveries that are due, and return when the next one is."""
        room = _AT_ONCE - len(self._sending)
        due = await self._store.next_due() if room else None
        if due and due <= now():
            lease = self._config.timeout_seconds + _MARGIN_SECONDS
            for delivery in await self._store.claim(room, lease):
                task = asyncio.create_task(self._deliver(delivery))
                self._sending.add(task)
                task.add_done_callback(self._sent)
        return due

    async def close(self) -> None:
        """Give the attempts under way a moment. What is cut off is repeated after the restart."""
        if self._sending:
            _, unfinished = await asyncio.wait(self._sending, timeout=1)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)

    def _sent(self, task: asyncio.Task[None]) -> None:
        self._sending.discard(task)
        self.changed.set()

    async def _deliver(self, delivery: Delivery) -> None:
        pauses = self._config.retry_seconds[delivery.attempts - 1 :]
        problem, may_retry = await self._attempt(delivery)
        retry_in = pauses[0] if may_retry and pauses else None
        if problem:  # the URL stays out of the log, since it often holds a token
            event = "webhook is given up" if retry_in is None else "webhook will be tried again"
            logger.warning(event, run_id=delivery.run_id, attempt=delivery.attempts, cause=problem)
        with suppress(UnavailableError):  # its claim runs out, and it is sent again
            await self._store.settle(delivery, retry_in=retry_in)

    async def _attempt(self, delivery: Delivery) -> tuple[Exception | str | None, bool]:
        """Return what went wrong, if anything, and whether another attempt could help."""
        try:
            if delivery.problem:
                raise delivery.problem
            if delivery.push:
                if self.render_push is None:
                    raise ConnectionError("the server's routes are not ready")
                delivery.payload = await self.render_push(delivery.push)
            status = await self._sender.send(delivery, self.own_app)
        except (RefusedTargetError, NotFoundError) as error:
            return error, False
        except Exception as error:  # noqa: BLE001 - a route of the project's may raise anything
            return error, True
        if 200 <= status < 300:
            return None, False
        return f"the answer was {status}", status != _GONE

    def _payload(self, run: Run, ending: Ending) -> bytes:
        values: Any = None
        if ending.summary and ending.summary.values is not None:
            values = {
                key: jsonio.Rendered(render(template, self._database.serde))
                for key, template in ending.summary.values.items()
            }
            values = values.get(ROOT_KEY, values)
        times = {"run_started_at": ending.started_at, "run_ended_at": run.updated_at}
        error = {"error": ending.error} if ending.error else {}
        payload = run_payload(run, self._secrets, self._prices)
        return jsonio.dumps(payload | times | {"values": values} | error)


@asynccontextmanager
async def open_webhooks(
    project: Project, runs: SqlRunStore, secrets: ContextSecrets, prices: Prices
) -> AsyncIterator[Webhooks]:
    enabled = not project.http.disable_webhooks
    try:
        webhooks = Webhooks(
            project.webhooks, runs.database, enabled=enabled, secrets=secrets, prices=prices
        )
    except ConfigError as error:
        raise ConfigError(f"{project.file}: {error}") from None
    if enabled:
        runs.on_end.append(webhooks.on_end)
    try:
        yield webhooks
    finally:
        await webhooks.close()
