"""procrastinate's queue and its register of processes, used within our own transactions.

A job says only that a thread may have a run to start. It is added by the transaction that leaves
the run waiting, and removed by the one that starts it, so no job is ever lost or left half done.
"""

import secrets
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import version
from typing import Any, LiteralString, TypeVar

import sqlalchemy as sa
from procrastinate.connector import BaseAsyncConnector
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, get_channel_for_queues
from procrastinate.schema import SchemaManager
from psycopg.errors import (
    ForeignKeyViolation,
    UndefinedColumn,
    UndefinedFunction,
    UndefinedObject,
    UndefinedTable,
)
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from deerflow.errors import ConfigError, UnavailableError
from deerflow.persistence.schemas import (
    QUEUE_TABLE,
    ensure_schema,
    home_schema,
    queue_schema,
    take_turns,
)
from deerflow.persistence.statements import Prepared
from deerflow.persistence.transaction import Transaction

__all__ = ["Job", "Jobs", "Queue"]

T = TypeVar("T")

_YEAR_SECONDS = 365 * 86400
_SECRET_TABLE: LiteralString = "deerflow_secret"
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
        #: Known only to those who may read the queue's tables.
        self.secret = ""

    @classmethod
    def install(cls, transaction: Transaction) -> "Queue":
        """Return the queue that goes with our tables, which is made if it is missing."""
        connection = transaction.connection
        home = home_schema(connection)
        take_turns(connection, home)
        path = connection.execute(sa.select(sa.func.current_setting("search_path"))).scalar_one()
        queue = cls(queue_schema(home), path)
        if not sa.inspect(connection).has_table(QUEUE_TABLE, queue.schema):
            ensure_schema(connection, queue.schema)
            with queue.entered(transaction) as driver:
                driver.execute(SchemaManager.get_schema())
                driver.execute(f"COMMENT ON TABLE {QUEUE_TABLE} IS 'The queue of deerflow-threads'")
        if not sa.inspect(connection).has_table(_SECRET_TABLE, queue.schema):
            with queue.entered(transaction) as driver:
                driver.execute(f"CREATE TABLE {_SECRET_TABLE} (secret text NOT NULL)")
                driver.execute(f"INSERT INTO {_SECRET_TABLE} VALUES (%s)", [secrets.token_hex(16)])
        with queue.entered(transaction) as driver:
            (queue.secret,) = driver.execute(f"SELECT secret FROM {_SECRET_TABLE}").fetchone()
        queue._check(transaction)
        return queue

    def _check(self, transaction: Transaction) -> None:
        """Try each call, since another version of procrastinate may have made the tables."""
        transaction.execute(sa.text("SAVEPOINT trial"))
        jobs = Jobs("trial", _Connector(self, transaction))
        try:
            process = jobs.join()
            jobs.renew(process)
            jobs.add("")
            jobs.take(process)
            jobs.expel_silent(_YEAR_SECONDS)
            jobs.leave(process)
        except (UndefinedColumn, UndefinedFunction, UndefinedObject, UndefinedTable) as error:
            raise ConfigError(
                f"The queue in the database does not fit procrastinate {version('procrastinate')} "
                f"({error.diag.message_primary}). Stop every process, run `DROP SCHEMA "
                f"{self.schema} CASCADE`, and start again. No run is lost by that."
            ) from None
        transaction.execute(sa.text("ROLLBACK TO trial"))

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

    def __init__(self, queue: Queue, transaction: Transaction) -> None:
        self._queue = queue
        self._transaction = transaction

    def rows(self, query: LiteralString, **arguments: Any) -> list[dict[str, Any]]:
        with (
            self._queue.entered(self._transaction) as driver,
            driver.cursor(row_factory=dict_row) as cursor,
        ):
            cursor.execute(query, {name: _adapted(value) for name, value in arguments.items()})
            rows: list[dict[str, Any]] = cursor.fetchall()
            return rows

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


def _adapted(value: Any) -> Any:
    """procrastinate leaves it to its connector to send each dict as JSON."""
    if isinstance(value, list):
        return [*map(_adapted, value)]
    if isinstance(value, tuple):
        return tuple(map(_adapted, value))
    return Jsonb(value) if isinstance(value, dict) else value


def _at_once(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("procrastinate waited for something other than its connector")
