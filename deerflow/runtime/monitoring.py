"""What operators watch: readiness, open streams, and metrics with a bounded number of labels."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any

from prometheus_client import (
    PROCESS_COLLECTOR,
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from deerflow import __version__
from deerflow.errors import DatabaseUnavailableError, TooManyError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.statistics import Statistics, read_statistics, touch, try_writing
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.usage import ModelCall
from deerflow.runtime.auth.users import current_user, is_in_process
from deerflow.runtime.model import Ending, Run
from deerflow.runtime.runs.store.sql import SqlRunStore

_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONG = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)

_TOKEN_KINDS = ("input", "cached", "cache_write", "output", "reasoning")
#: A graph may let its callers name the model.
_MAX_MODELS = 50

#: How the values of several processes become one. Others keep a label with the process's id.
_SHARED_AS: dict[str, Any] = {
    "deerflow_draining": "livemax",
    "deerflow_open_streams": "livesum",
    "deerflow_cache_bytes": "livesum",
    "deerflow_cache_limit_bytes": "livesum",
    "deerflow_cache_evictions_total": "sum",
}

#: How long a probe or a scrape waits for the database.
PATIENCE_SECONDS = 2


class StreamLimit:
    """One for each stream, wait or WebSocket of this process."""

    def __init__(self, limit: int, per_user: int) -> None:
        self.taken = 0
        self._limit, self._per_user = limit, per_user
        self._by_user: dict[str, int] = {}

    def take(self) -> Callable[[], None]:
        """Count a stream of the current user, and return what must be called when it closes."""
        user = None if is_in_process.get() else current_user.get()
        name = user.identity if user else ""
        if self.taken >= self._limit:
            raise TooManyError(
                f"The server has {self._limit:,} streams open, which is its limit "
                "(server.max_open_streams). Try again soon."
            )
        if user and self._by_user.get(name, 0) >= self._per_user:
            raise TooManyError(
                f"At most {self._per_user:,} streams may be open for one user "
                "(server.max_open_streams_per_user). Close some, or try again soon."
            )
        self.taken += 1
        self._by_user[name] = self._by_user.get(name, 0) + 1
        return partial(self._give_back, name)

    def _give_back(self, name: str) -> None:
        self.taken -= 1
        if left := self._by_user.pop(name) - 1:
            self._by_user[name] = left


class _Probe:
    """Askers share one attempt, so that they do not pile up behind a database that hangs."""

    def __init__(self, attempt: Callable[[], Awaitable[None]]) -> None:
        self._attempt = attempt
        self._task: asyncio.Task[bool] | None = None

    async def __call__(self) -> bool:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._succeeds())
        task = self._task
        await asyncio.wait([task], timeout=PATIENCE_SECONDS)
        return task.done() and task.result()

    async def _succeeds(self) -> bool:
        try:
            await self._attempt()
        except DatabaseUnavailableError:
            return False
        return True


class Health:
    def __init__(self, database: Database) -> None:
        self.draining = False
        #: While it is set, probes write too. A process that gets no requests would never find
        #: out that there is room again.
        self.write_has_failed = False
        self.database_answers = _Probe(lambda: database.alookup(touch))
        self._database_writes = _Probe(lambda: database.awrite(try_writing))

    async def problem(self) -> str | None:
        """Return why the process is not ready. Anybody may ask, so that names no address."""
        if self.draining:
            return "The server is stopping"
        if not await self.database_answers():
            return "The database does not answer"
        if self.write_has_failed:
            if not await self._database_writes():
                return "The database takes no writes"
            self.write_has_failed = False
        return None


class Metrics:
    """Counts what happens in this process, and reads the rest when it is scraped."""

    def __init__(
        self, runs: SqlRunStore, health: Health, streams: StreamLimit, *, is_shared: bool = False
    ) -> None:
        """`is_shared` says that the processes of one command keep their metrics in one folder."""
        self._is_shared = is_shared
        self._shared: dict[str, Gauge] = {}
        self._database, self._health, self._streams = runs.database, health, streams
        self._statistics: Statistics | None = None
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {
            "namespace": "deerflow",
            "registry": None if is_shared else self._registry,
        }
        requests = Counter("http_requests", "Requests.", ["method", "route", "status"], **own)
        request_seconds = Histogram(
            "http_request_seconds",
            "Time until a response begins.",
            ["method", "route"],
            buckets=_SHORT,
            **own,
        )
        self._requests = cache(requests.labels)
        self._request_seconds = cache(request_seconds.labels)
        ended = Counter("runs", "Runs that have ended.", ["graph", "outcome"], **own)
        run_seconds = Histogram(
            "run_seconds", "Time of a run's last attempt.", ["graph"], buckets=_LONG, **own
        )
        self._runs, self._run_seconds = cache(ended.labels), cache(run_seconds.labels)
        self._wait_seconds = Histogram(
            "run_wait_seconds", "Time from a run being due to its start.", buckets=_LONG, **own
        )
        self._restarts = Counter("run_restarts", "Attempts after a run's first.", **own)
        self._tokens = cache(
            Counter(
                "model_tokens", "Tokens of model calls.", ["graph", "model", "kind"], **own
            ).labels
        )
        self._unreported = Counter(
            "model_unreported_calls", "Model calls whose tokens are not known.", ["graph"], **own
        )
        self._models: set[str] = set()
        self._write_seconds = Histogram(
            "database_write_seconds", "Time until a write is on disk.", buckets=_SHORT, **own
        )
        self._failed_writes = Counter(
            "database_failed_writes", "Writes for which the database was unavailable.", **own
        )
        self.count_block = Counter(
            "event_loop_blocks", "Times that the event loop stood still for a second.", **own
        ).inc
        self._registry.register(self)
        if is_shared:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        runs.on_end.append(self._on_end)
        self._database.on_write = self._on_write

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests(method, route, status).inc()
        self._request_seconds(method, route).observe(seconds)

    def count_tokens(self, call: ModelCall) -> None:
        counts, graph = call.counts, call.spender.graph_id
        if counts.unreported_calls > 0:
            self._unreported.labels(graph).inc()
        if not counts.total_tokens:  # so a name that no provider knows takes up no label
            return
        if len(self._models) < _MAX_MODELS:
            self._models.add(call.model)
        model = call.model if call.model in self._models else "other"
        for kind in _TOKEN_KINDS:
            self._tokens(graph, model, kind).inc(getattr(counts, f"{kind}_tokens"))

    async def render(self) -> bytes:
        """Return ours, and the default registry: the process's and those of a project's code."""
        statistics = None
        if await self._health.database_answers():
            with suppress(DatabaseUnavailableError, TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    statistics = await self._database.aread(read_statistics)
        self._statistics = statistics
        if self._is_shared:  # the folder has the metrics of a project's code too
            await self.share()
            return await asyncio.to_thread(generate_latest, self._registry)
        return generate_latest(self._registry) + generate_latest(REGISTRY)

    async def share(self) -> None:
        """Put what is only read at a scrape where the other processes can read it."""
        for metric in [*self._of_process(), *PROCESS_COLLECTOR.collect()]:
            for sample in metric.samples:
                if sample.name not in self._shared:
                    mode = _SHARED_AS.get(sample.name, "liveall")
                    self._shared[sample.name] = Gauge(
                        sample.name, metric.documentation, registry=None, multiprocess_mode=mode
                    )
                self._shared[sample.name].set(sample.value)

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("deerflow_info", "The server's version.", labels=["version"])
        info.add_metric([__version__], 1)
        yield info
        if not self._is_shared:
            yield from self._of_process()
        found = self._statistics
        yield _gauge("database_up", "Whether the database answers.", found is not None)
        if found:
            waited = (now() - found.queued_since).total_seconds() if found.queued_since else 0
            yield _gauge("database_bytes", "The size of the database.", found.size_bytes)
            yield _gauge("runs_running", "Runs that execute, in any process.", found.running)
            yield _gauge("runs_queued", "Runs that are due and wait.", found.queued)
            yield _gauge("runs_scheduled", "Runs that are not due yet.", found.scheduled)
            yield _gauge("queue_age_seconds", "How long the oldest queued run is due.", waited)
            yield _gauge("webhooks_pending", "Webhooks yet to be delivered.", found.deliveries)

    def _of_process(self) -> Iterator[Metric]:
        spaces = self._database.spaces
        yield _gauge("draining", "Whether the process is stopping.", self._health.draining)
        yield _gauge("open_streams", "Streams, waits and WebSockets.", self._streams.taken)
        cached = spaces.size + (spaces.oversized.size if spaces.oversized else 0)
        yield _gauge("cache_bytes", "Estimated memory of the cached threads.", cached)
        yield _gauge("cache_limit_bytes", "The most that the cache holds.", spaces.max_bytes)
        yield CounterMetricFamily(
            "deerflow_cache_evictions", "Threads pushed out of the cache.", spaces.evictions
        )

    def _on_end(self, transaction: Transaction, _: ThreadKey, run: Run, ending: Ending) -> None:
        transaction.on_commit(lambda: self._count_run(run, ending))

    def _count_run(self, run: Run, ending: Ending) -> None:
        self._runs(run.graph_id, ending.outcome).inc()
        if (start := ending.started_at) is None:
            return
        self._run_seconds(run.graph_id).observe((run.updated_at - start).total_seconds())
        if run.attempt == 1:
            waited = (start - run.created_at).total_seconds() - run.options.after_seconds
            self._wait_seconds.observe(max(waited, 0))
        else:
            self._restarts.inc(run.attempt - 1)

    def _on_write(self, write: "Future[Any]") -> None:
        start = time.perf_counter()

        def done(ended: "Future[Any]") -> None:
            self._write_seconds.observe(time.perf_counter() - start)
            if isinstance(ended.exception(), DatabaseUnavailableError):
                self._failed_writes.inc()
                self._health.write_has_failed = True

        write.add_done_callback(done)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"deerflow_{name}", meaning, value)
