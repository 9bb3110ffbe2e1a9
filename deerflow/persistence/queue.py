"""procrastinate's queue and its register of processes, used within our own transactions.

A job says only that a thread may have a run to start. It is added by the transaction that leaves
the run waiting, and removed by the one that starts it, so no job is ever lost or left half done.
"""

import hashlib
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, LiteralString, TypeVar

import procrastinate
import sqlalchemy as sa
from procrastinate.connector import BaseAsyncConnector
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, get_channel_for_queues
from procrastinate.schema import SchemaManager
from psycopg.errors import ForeignKeyViolation

from deerflow.errors import UnavailableError
from deerflow.persistence.migrate import take_turns
from deerflow.persistence.statements import Prepared
from deerflow.persistence.transaction import Transaction

__all__ = ["Job", "Jobs", "Queue"]

T = TypeVar("T")

_PATH = sa.bindparam("path", type_=sa.Text)
_USE_PATH = Prepared(sa.select(sa.func.set_config("search_path", _PATH, True)))
_NEXT_DUE = """
    SELECT extract(epoch FROM min(scheduled_at) - now()) AS seconds
    FROM procrastinate_jobs WHERE status = 'todo' AND scheduled_at > now()
"""
_ANY_DUE = """
    SELECT 1 FROM procrastinate_jobs
    WHERE status = 'todo' AND (scheduled_at IS NULL OR scheduled_at <= now()) LIMIT 1
"""
_SILENCES = """
    SELECT id, extract(epoch FROM now() - last_heartbeat) AS seconds FROM procrastinate_workers
"""


class Queue:
    """It has a schema of its own, apart from any procrastinate that an application uses."""

    def __init__(self, schema: str, usual_path: str) -> None:
        self.schema = schema
        self._usual_path = usual_path
        #: Where Postgres announces each new job.
        (self.channel,) = get_channel_for_queues([schema])

    @classmethod
    def install(cls, transaction: Transaction) -> "Queue":
        """Return the queue that goes with our tables, which is made if it is missing."""
        take_turns(transaction)
        where = sa.select(sa.func.current_schema(), sa.func.current_setting("search_path"))
        home, path = transaction.execute(where).one()
        suffix = "" if home == "public" else f"_{hashlib.sha256(home.encode()).hexdigest()[:8]}"
        queue = cls(f"deerflow_queue{suffix}", path)
        inspector = sa.inspect(transaction.connection)
        if not inspector.has_table("procrastinate_jobs", queue.schema):
            if not inspector.has_schema(queue.schema):
                transaction.execute(sa.schema.CreateSchema(queue.schema))
            with queue.entered(transaction) as driver:
                driver.execute(SchemaManager.get_schema())
        return queue

    def within(self, transaction: Transaction) -> "Jobs":
        return Jobs(self.schema, _Connector(self, transaction))

    @contextmanager
    def entered(self, transaction: Transaction) -> Iterator[Any]:
        """Yield psycopg's connection. procrastinate names no schema, so it may see only this."""
        transaction.run(_USE_PATH, {"path": self.schema})
        yield transaction.connection.connection.driver_connection
        transaction.run(_USE_PATH, {"path": self._usual_path})


class Jobs:
    """The queue, as one transaction sees it."""

    def __init__(self, name: str, connector: "_Connector") -> None:
        self._name = name
        self._rows = connector.rows
        self._manager = JobManager(connector)

    def add(self, thread_id: str, due: datetime | None = None) -> None:
        job = Job(
            queue=self._name,
            task_name="start_next_run",
            task_kwargs={"thread_id": thread_id},
            scheduled_at=due,
            lock=None,  # the thread's hold keeps its runs in order
            queueing_lock=None,
        )
        _at_once(self._manager.defer_job_async(job))

    def take(self, process: int) -> Job | None:
        """Remove and return the oldest job that is due."""
        try:
            job = _at_once(self._manager.fetch_job([self._name], process))
        except ForeignKeyViolation:
            raise UnavailableError("This process has lost its lease, and has no new one") from None
        if job:
            self.remove(job)
        return job

    def remove(self, job: Job) -> None:
        _at_once(self._manager.finish_job(job, Status.SUCCEEDED, delete_job=True))

    def has_due_job(self) -> bool:
        return bool(self._rows(_ANY_DUE))

    def seconds_to_next_job(self) -> float | None:
        seconds = self._rows(_NEXT_DUE)[0]["seconds"]
        return None if seconds is None else float(seconds)

    def join(self) -> int:
        """Register a process, under a number that no other has had."""
        return _at_once(self._manager.register_worker())

    def renew(self, process: int) -> None:
        _at_once(self._manager.update_heartbeat(process))

    def leave(self, process: int) -> None:
        _at_once(self._manager.unregister_worker(process))

    def silences(self) -> dict[int, float]:
        """Return the seconds since each process's last heartbeat, by the database's clock."""
        return {row["id"]: float(row["seconds"]) for row in self._rows(_SILENCES)}

    def expel_silent(self, seconds: float) -> list[int]:
        return _at_once(self._manager.prune_stalled_workers(seconds))


class _Connector(BaseAsyncConnector):
    """Most of procrastinate's calls are only async. With this connector they never suspend."""

    _sync = procrastinate.SyncPsycopgConnector()

    def __init__(self, queue: Queue, transaction: Transaction) -> None:
        self._queue = queue
        self._transaction = transaction

    def rows(self, query: LiteralString, **arguments: Any) -> list[dict[str, Any]]:
        try:
            with self._queue.entered(self._transaction) as driver:
                return self._sync.execute_query_all_with_connection(driver, query, **arguments)
        except ConnectorException as error:
            raise error.__cause__ or error from None

    async def execute_query_async(self, query: LiteralString, **arguments: Any) -> None:
        self.rows(query, **arguments)

    async def execute_query_one_async(
        self, query: LiteralString, **arguments: Any
    ) -> dict[str, Any]:
        return self.rows(query, **arguments)[0]

    async def execute_query_all_async(
        self, query: LiteralString, **arguments: Any
    ) -> list[dict[str, Any]]:
        return self.rows(query, **arguments)


def _at_once(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("procrastinate waited for something other than its connector")
