"""The database of a stock `SqliteSaver` or `PostgresSaver`, read and written by that saver."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast

import sqlalchemy as sa
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.sqlite import SqliteSaver

from deerflow.checkpoint.records import CheckpointRecord, Place, Saved, damaged
from deerflow.errors import ConfigError, MissingExtraError, describe
from deerflow.langgraph_private import PLACEHOLDER_STEP, stock_saver_sorts_writes, writes_sort_key
from deerflow.maintenance.databases import disk_bytes, postgres_engine
from deerflow.maintenance.decrypting import Decrypting
from deerflow.maintenance.history import Inventory, answers, holds_answers
from deerflow.maintenance.renaming import Renaming
from deerflow.maintenance.verbatim import Verbatim
from deerflow.persistence import sqlite
from deerflow.persistence.schemas import creation_schema, ensure_schema
from deerflow.persistence.transaction import Transaction, driver_errors
from deerflow.persistence.urls import display_url, parse_url, split_search_path
from deerflow.runtime.checkpoint_state.gate import Saver

#: For each kind of database, the tables and what takes up their space.
TABLES = {
    "sqlite": {"checkpoints": "length(checkpoint) + length(metadata)", "writes": "length(value)"},
    "postgresql": {
        "checkpoints": "octet_length(checkpoint::text) + octet_length(metadata::text)",
        "checkpoint_blobs": "length(blob)",
        "checkpoint_writes": "length(blob)",
    },
}
_BUSY_SECONDS = 30


class WriteRow(NamedTuple):
    """A write without its value. The saver's own methods do not tell the task's path."""

    task_path: str
    task_id: str
    idx: int
    channel: str


class _SqliteSaver(SqliteSaver):
    """Leaves the schema, the journal mode and the transaction to its caller."""

    def setup(self) -> None:
        pass

    def cursor(self, transaction: bool = True) -> AbstractContextManager[sqlite3.Cursor]:  # type: ignore[override]
        return super().cursor(transaction=False)


class StockThread:
    """One thread of a stock database, within one transaction."""

    def __init__(
        self,
        transaction: Transaction,
        thread_id: str,
        serde: SerializerProtocol,
        keys: Sequence[bytes] = (),
        modules: Mapping[str, str] | None = None,
    ) -> None:
        """`keys` are tried on each value that the saver has encrypted.

        `modules` has today's name for each module that had another when its objects were stored.
        """
        self._transaction = transaction
        self._dialect = transaction.connection.dialect.name
        self.is_sqlite = self._dialect == "sqlite"
        self.thread_id = thread_id
        self.serde = Verbatim(serde)
        #: Whether the saver gives a step's writes in the order in which LangGraph applied them.
        self.keeps_order = stock_saver_sorts_writes(self._dialect)
        self._has_paths = not self.is_sqlite or _has_task_paths(transaction)
        self.saver: Saver
        decrypting = Decrypting(Renaming(self.serde, modules or {}), keys)
        driver: Any = transaction.connection.connection.driver_connection
        if self.is_sqlite:
            if self.keeps_order and not self._has_paths:  # an older file than the saver
                driver.execute("CREATE TEMP VIEW writes AS SELECT *, '' task_path FROM main.writes")
            self.saver = _SqliteSaver(driver, serde=decrypting)
        else:
            self.saver = _postgres_saver()(driver, serde=decrypting)

    def outline(self) -> dict[Place, list[WriteRow]]:
        """Return the checkpoints, oldest first, each with its writes in the saver's order."""
        at = "checkpoint_ns, checkpoint_id"
        ids = sorted(self._select(at, "checkpoints"), key=lambda row: (row[1], row[0]))
        found: dict[Place, list[WriteRow]] = {Place(self.thread_id, *row): [] for row in ids}
        writes = "writes" if self.is_sqlite else "checkpoint_writes"
        path = "task_path" if self._has_paths else "''"
        for ns, checkpoint_id, *row in self._select(f"{at}, {path}, task_id, idx, channel", writes):
            found.get(Place(self.thread_id, ns, checkpoint_id), []).append(WriteRow(*row))
        for rows in found.values():
            rows.sort(key=lambda row: writes_sort_key(row.task_path, row.task_id, row.idx))
            if not self.keeps_order:
                rows.sort(key=lambda row: row.task_id)
        return found

    def inventory(self) -> Inventory:
        found: Inventory = set()
        parents = self._select("checkpoint_ns, checkpoint_id, parent_checkpoint_id", "checkpoints")
        first = {(ns, checkpoint_id) for ns, checkpoint_id, parent_id in parents if not parent_id}
        for place, rows in self.outline().items():
            if place[1:] in first and self.read(place).metadata.get("step") == PLACEHOLDER_STEP:
                continue
            found |= {place[1:], *((*place[1:], row.task_id, row.channel) for row in rows)}
            if any(holds_answers(row.task_id, row.channel) for row in rows):
                for task_id, channel, value in self.read(place).pending_writes or ():
                    if holds_answers(task_id, channel):
                        found |= answers(place, task_id, value)
        return found

    def read(self, place: Place) -> CheckpointTuple:
        try:
            saved = self.saver.get_tuple(place.config())
        except (ValueError, TypeError, KeyError, NotImplementedError) as error:
            raise damaged(place, f"the stock saver cannot read it ({describe(error)})") from error
        if saved is None:
            raise damaged(place, "it is missing")
        return saved

    def size(self) -> int:
        return sum(
            self._select(f"sum({measure})", table)[0][0] or 0
            for table, measure in TABLES[self._dialect].items()
        )

    def _select(self, columns: str, table: str) -> list[Any]:
        query = sa.text(f"SELECT {columns} FROM {table} WHERE thread_id = :thread_id")
        return list(self._transaction.execute(query, {"thread_id": self.thread_id}))


def has_stock_tables(transaction: Transaction, schema: str | None = None) -> bool:
    inspector, names = (
        sa.inspect(transaction.connection),
        TABLES[transaction.connection.dialect.name],
    )
    return all(inspector.has_table(name, schema) for name in names) and (
        _columns(transaction, "checkpoints") >= {"checkpoint_ns", "checkpoint_id"}
    )


def stock_disk_bytes(transaction: Transaction) -> int:
    return disk_bytes(transaction, TABLES[transaction.connection.dialect.name])


def stock_thread_ids(transaction: Transaction) -> list[str] | None:
    """Return None for a database that no stock saver has used."""
    if not has_stock_tables(transaction):
        return None
    if transaction.connection.dialect.name == "postgresql":
        _postgres_saver()
        if not _has_task_paths(transaction):
            raise ConfigError("The source's tables are too old. Run `PostgresSaver.setup()` on it.")
    query = sa.text("SELECT DISTINCT thread_id FROM checkpoints ORDER BY thread_id")
    return list(transaction.execute(query).scalars())


class StockTarget:
    """A stock database to write to. In a dry run it is not created, and nothing is committed."""

    def __init__(self, url: str, *, dry_run: bool) -> None:
        self.name = display_url(url)
        self._dry_run = dry_run
        parsed = parse_url(url)
        with driver_errors(self.name):
            if parsed.get_backend_name() == "postgresql":
                _postgres_saver()
                self._engine = postgres_engine(parsed, writes=True)
            elif path := sqlite.file_of(parsed):
                self._engine = _sqlite_engine("" if dry_run and not path.exists() else str(path))
            else:
                raise ConfigError(f"{self.name} names no file")
            self._set_up(has_path=split_search_path(parsed)[1] is not None)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with driver_errors(self.name), self._engine.connect() as connection:
            is_sqlite = connection.dialect.name == "sqlite"
            connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else "SELECT 1")
            yield Transaction(connection)
            if not self._dry_run:
                connection.commit()

    def _set_up(self, *, has_path: bool) -> None:
        if self._dry_run:
            with self.transaction() as transaction:
                is_postgres = transaction.connection.dialect.name == "postgresql"
                schema = creation_schema(transaction.connection) if is_postgres else None
                if has_stock_tables(transaction, schema) and _has_task_paths(transaction):
                    return
            self._engine.dispose()
            self._engine = _sqlite_engine("")  # a scratch file, which SQLite deletes
        with self._engine.connect() as connection:
            driver: Any = connection.connection.driver_connection
            if connection.dialect.name == "sqlite":
                SqliteSaver(driver).setup()
            elif has_path:  # which lasts for one transaction, where no index is made concurrently
                ensure_schema(connection, creation_schema(connection))
                saver = _postgres_saver()(driver)
                saver.MIGRATIONS = [sql.replace(" CONCURRENTLY", "") for sql in saver.MIGRATIONS]
                saver.setup()
                connection.commit()
            else:
                connection.execution_options(isolation_level="AUTOCOMMIT")
                _postgres_saver()(driver).setup()


def _sqlite_engine(file: str) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        made = sqlite3.connect(file, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        sqlite.sync_fully(made)
        return made

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, pool_size=1)


def _postgres_saver() -> Any:
    try:
        from langgraph.checkpoint.postgres import PostgresSaver
    except ImportError as error:
        raise MissingExtraError("A stock Postgres database", "postgres", error) from None
    return PostgresSaver


def _has_task_paths(transaction: Transaction) -> bool:
    *_, writes = TABLES[transaction.connection.dialect.name]
    return "task_path" in _columns(transaction, writes)


def _columns(transaction: Transaction, table: str) -> set[str]:
    return set(transaction.execute(sa.text(f"SELECT * FROM {table} LIMIT 0")).keys())


def checkpoint_of(serde: Verbatim, record: CheckpointRecord) -> Checkpoint:
    values = {name: serde.packed(ref) for name, ref in record.values.items()}
    fields = record.fields | (serde.packed(record.other_fields) or {})
    return cast(Checkpoint, fields | {"id": record.place.checkpoint_id, "channel_values": values})


def same_contents(serde: Verbatim, ours: Saved, theirs: CheckpointTuple) -> bool:
    """Whether two checkpoints have the same parent, fields, values and writes, to the byte."""
    mine, other = dict(checkpoint_of(serde, ours.record)), dict(theirs.checkpoint)
    for fields in (mine, other):
        values = cast(dict[str, Any], fields["channel_values"])
        fields["channel_values"] = {name: serde.dumps_typed(v) for name, v in values.items()}
        if "pending_sends" in fields:
            fields["pending_sends"] = serde.dumps_typed(fields["pending_sends"])
    writes = [(task_id, channel, serde.packed(ref)) for task_id, channel, ref in ours.writes()]
    parent_id = Place.of(theirs.parent_config).checkpoint_id if theirs.parent_config else None
    return (
        mine == other
        and ours.record.parent_id == parent_id
        and serde.same(_by_task(writes), _by_task(theirs.pending_writes or []))
    )


def _by_task(writes: list[tuple[str, str, Any]]) -> list[tuple[str, str, Any]]:
    """The order among tasks depends on the saver's version, and on whether it keeps paths."""
    return sorted(writes, key=lambda write: write[0])
