"""The schema. Every table that grows with a conversation is keyed by its thread first.

Names carry a prefix, so that the database can be shared with an application or a stock saver.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, Table, Text

from deerflow.persistence.columns import Document, Instant, Name, PackedName, Serial

metadata = sa.MetaData()


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _content(name: str, kind: Any, *, required: bool = False, **info: str) -> Column[Any]:
    """A column that is encrypted, in a database that is.

    `metadata` is the key under which its document has metadata, or empty if it is metadata.
    """
    return Column(name, kind, nullable=not required, info={"is_content": True, **info})


def _at(*place: str) -> dict[str, Any]:
    """Name the columns that tell a row from the others of its thread. Encryption binds them."""
    return {"place": place}


def _thread_key(*, primary_key: bool = False) -> Column[int]:
    return Column("thread_key", BigInteger, nullable=False, primary_key=primary_key)


def _by_expiry(table: str) -> Index:
    expires = sa.text("expires_at IS NOT NULL")
    return Index(f"{table}_by_expiry", "expires_at", sqlite_where=expires, postgresql_where=expires)


#: One row for each thread that has any data. Every write to a thread locks this row first.
thread_keys = Table(
    "df_thread_keys",
    metadata,
    Column("key", Serial, primary_key=True),
    _required("thread_id", Name),
    # Drawn anew whenever objects are deleted, which tells every process to distrust its cache.
    _required("epoch", BigInteger),
    # The number of the thread's newest stored event.
    _required("last_seq", BigInteger),
    # The thread's one writer: an attempt of a run, or an edit.
    Column("holder", Text),
    # When next to try to wake the thread. Null unless mail waits for it.
    Column("mail_due_at", Instant),
    # The number before those that are reserved for the holder, while another writer has stored
    # events beyond them. Streams stop there. Otherwise it is null, and they follow `last_seq`.
    Column("reserved_after", BigInteger),
    Index("df_thread_keys_by_id", "thread_id", unique=True),
    Index(
        "df_thread_keys_by_mail",
        "mail_due_at",
        sqlite_where=sa.text("mail_due_at IS NOT NULL"),
        postgresql_where=sa.text("mail_due_at IS NOT NULL"),
    ),
)

#: The parts of values, each stored once for a thread under the hash of its content.
objects = Table(
    "df_objects",
    metadata,
    _thread_key(primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
    # The object that `data` was compressed against, if any.
    Column("base", LargeBinary),
    _content("data", LargeBinary, required=True),
    info=_at("digest"),
)

checkpoints = Table(
    "df_checkpoints",
    metadata,
    _thread_key(primary_key=True),
    Column("ns", Name, primary_key=True),
    Column("checkpoint_id", PackedName, primary_key=True),
    Column("parent_id", PackedName),
    Column("run_id", PackedName),
    _content("record", LargeBinary, required=True),
    sqlite_with_rowid=False,
    info=_at("ns", "checkpoint_id"),
)

#: One row for each call of `put_writes`. Rows are never changed, so a run's can be taken back.
writes = Table(
    "df_writes",
    metadata,
    _thread_key(primary_key=True),
    Column("ns", Name, primary_key=True),
    Column("checkpoint_id", PackedName, primary_key=True),
    # The order of the calls on this checkpoint.
    Column("position", Integer, primary_key=True),
    Column("run_id", PackedName),
    _content("record", LargeBinary, required=True),
    sqlite_with_rowid=False,
    info=_at("ns", "checkpoint_id"),
)

#: A thread's log. A row holds a batch of events, and `seq` is that of its last one.
events = Table(
    "df_events",
    metadata,
    _thread_key(primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("expires_at", Instant),
    _content("record", LargeBinary, required=True),
    _by_expiry("df_events"),
    info=_at("seq"),
)

threads = Table(
    "df_threads",
    metadata,
    # The key of the thread's row in `thread_keys`.
    Column("thread_key", Serial, primary_key=True, autoincrement=False),
    _required("thread_id", Name),
    _required("status", Text),
    # The status to go back to once no run is pending or running.
    _required("rest_status", Text),
    _required("created_at", Instant),
    _required("updated_at", Instant),
    _required("state_updated_at", Instant),
    _content("metadata", Document, required=True, metadata=""),
    _required("pinned", Boolean),
    Column("assistant_id", Name),
    Column("graph_id", Name),
    # The config and context of the last run, with which a factory builds the graph for reads.
    _content("settings", Document),
    # Why the last run failed, for as long as `rest_status` is `error`.
    _content("error", Document),
    # The latest values and interrupts, by reference, for search. Null for a thread without any.
    _content("summary", LargeBinary),
    # The checkpoint that the summary describes, by which the loss of the latest one is noticed.
    Column("checkpoint_id", PackedName),
    _required("uses_delta", Boolean),
    Column("ttl", Document),
    Column("expires_at", Instant),
    # False for the thread of a stateless run, which no search finds.
    _required("listed", Boolean),
    # The identity, name and permissions of the user who made it.
    _content("owner", Document),
    Index("df_threads_by_id", "thread_id", unique=True),
    Index("df_threads_by_creation", "created_at"),
    Index("df_threads_by_update", "updated_at"),
    Index("df_threads_by_pin", "pinned", "updated_at"),
    Index("df_threads_by_status", "status", "created_at"),
    _by_expiry("df_threads"),
    info=_at(),
)

#: The index of thread metadata: a hash of each path and the scalar at its end.
thread_terms = Table(
    "df_thread_terms",
    metadata,
    Column("term", BigInteger, primary_key=True),
    _thread_key(primary_key=True),
    sqlite_with_rowid=False,
)

runs = Table(
    "df_runs",
    metadata,
    Column("id", Serial, primary_key=True),
    _thread_key(),
    _required("run_id", Name),
    _required("status", Text),
    _required("created_at", Instant),
    _required("updated_at", Instant),
    # When the run may start. Null once it has ended, so that the index holds live runs only.
    Column("due_at", Instant),
    _required("attempt", Integer),
    # The number of the run's first event.
    Column("first_seq", BigInteger),
    # When the first attempt began, and the span that made the run. Null once it has ended.
    Column("started_at", Instant),
    Column("traceparent", Text),
    # How many attempts a stopping process has handed back. Null once it has ended.
    Column("handbacks", Integer),
    # How and why the run was asked to stop.
    Column("cancel", Document),
    _content("error", Document),
    # The messages that it added and their tokens, if it was asked to count them.
    Column("usage", Document),
    # Its user and secret headers, which no client sees. Null once it has ended.
    _content("caller", Document),
    # What the run was asked to do. Its input is stored by reference.
    _content("record", LargeBinary, required=True),
    # A hash of the user whose limits it counts against. Null once it has ended.
    Column("user_key", BigInteger),
    # The counts of its model calls, by model. Null for a run of format 0001 or of another server.
    Column("models", Document),
    Index(
        "df_runs_by_user",
        "user_key",
        sqlite_where=sa.text("user_key IS NOT NULL"),
        postgresql_where=sa.text("user_key IS NOT NULL"),
    ),
    Index("df_runs_by_id", "run_id", unique=True),
    Index("df_runs_by_thread", "thread_key", "id"),
    Index(
        "df_runs_live",
        "thread_key",
        "due_at",
        sqlite_where=sa.text("due_at IS NOT NULL"),
        postgresql_where=sa.text("due_at IS NOT NULL"),
    ),
    info=_at("run_id"),
)

#: The failed turns that a transcript shows.
failures = Table(
    "df_failures",
    metadata,
    _thread_key(primary_key=True),
    # A hash of the id of the message that it follows.
    Column("anchor", BigInteger, primary_key=True),
    Column("run_id", Name, primary_key=True),
    _required("created_at", Instant),
    _content("error", Document, required=True),
    sqlite_with_rowid=False,
    info=_at("run_id"),
)

#: The threads that were deleted in the last minutes.
deletions = Table(
    "df_deletions",
    metadata,
    Column("deleted_at", Instant, primary_key=True),
    Column("thread_id", Name, primary_key=True),
    # The terms of its metadata, which tell whose it was and hold none of its text.
    _required("terms", Document),
    sqlite_with_rowid=False,
)

assistants = Table(
    "df_assistants",
    metadata,
    Column("assistant_id", Name, primary_key=True),
    _required("version", Integer),
    _required("created_at", Instant),
    _required("updated_at", Instant),
)

assistant_versions = Table(
    "df_assistant_versions",
    metadata,
    Column("assistant_id", Name, primary_key=True),
    Column("version", Integer, primary_key=True),
    _required("created_at", Instant),
    # The graph id, name, description, config, context and metadata.
    _content("definition", Document, required=True, metadata="metadata"),
    info=_at("assistant_id", "version"),
)

#: The long-term store. Names are bytes, which sort alike everywhere and may hold NUL.
store_items = Table(
    "df_store_items",
    metadata,
    # Each label with a NUL after it, so that the items under a prefix are one range.
    Column("namespace", LargeBinary, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    _required("created_at", Instant),
    _required("updated_at", Instant),
    # The time to live, in microseconds.
    Column("lifetime", BigInteger),
    Column("expires_at", Instant),
    _content("value", LargeBinary, required=True),
    # An embedding of `dims` 32-bit floats and of length 1 for each indexed text, end to end. They
    # come last, since SQLite reads through every column before the one that it wants.
    Column("dims", Integer),
    _content("vectors", LargeBinary),
    _by_expiry("df_store_items"),
    info=_at("namespace", "key"),
)

crons = Table(
    "df_crons",
    metadata,
    Column("cron_id", Name, primary_key=True),
    _required("assistant_id", Name),
    Column("thread_id", Name),
    _required("enabled", Boolean),
    # The next tick. Null once none is left.
    Column("next_run_date", Instant),
    Column("end_time", Instant),
    _required("created_at", Instant),
    _required("updated_at", Instant),
    _required("schedule", Text),
    Column("timezone", Text),
    Column("on_run_completed", Text),
    _content("options", Document, required=True, metadata="metadata"),
    _content("from_headers", Document, required=True),
    # The user and secret headers of its runs, which no client sees.
    _content("caller", Document),
    Index("df_crons_by_tick", "enabled", "next_run_date"),
    Index("df_crons_by_thread", "thread_id"),
    sqlite_with_rowid=False,
    info=_at("cron_id"),
)

#: Webhooks that have yet to be delivered. They outlive their thread, as a stateless run's must.
deliveries = Table(
    "df_deliveries",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("due_at", Instant),
    _required("attempts", Integer),
    _required("run_id", Name),
    _content("url", Document, required=True),
    _content("payload", LargeBinary, required=True),
    # For a push notification of A2A, its task and its target. Its payload is made as it is sent.
    _content("push", Document),
    Index("df_deliveries_by_time", "due_at"),
    info=_at("run_id"),
)

#: The tasks of A2A. Each has the id of its first run.
tasks = Table(
    "df_tasks",
    metadata,
    Column("task_id", Name, primary_key=True),
    _thread_key(),
    _required("assistant_id", Name),
    _required("state", Text),
    _required("updated_at", Instant),
    # Its runs, and the last of them.
    _required("run_ids", Document),
    _required("run_id", Name),
    # Where to send push notifications, with their credentials.
    _content("push", Document, required=True),
    Index("df_tasks_by_thread", "thread_key", "state"),
    Index("df_tasks_by_update", "assistant_id", "updated_at"),
    sqlite_with_rowid=False,
    info=_at("task_id"),
)

#: The run that each `Idempotency-Key` has made. Both the key and the request are hashed.
idempotency_keys = Table(
    "df_idempotency_keys",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    _content("request", LargeBinary, required=True),
    _required("run_id", Name),
    _required("expires_at", Instant),
    sqlite_with_rowid=False,
    info=_at("digest"),
)

#: A thread's half of a pair. It counts only while the other thread has its half too.
mail_routes = Table(
    "df_mail_routes",
    metadata,
    _thread_key(primary_key=True),
    Column("target_id", Name, primary_key=True),
    # Null once this direction is revoked.
    Column("route_id", Name),
    # What this thread calls the target.
    _content("label", Text),
    Index("df_mail_routes_by_id", "route_id", unique=True),
    sqlite_with_rowid=False,
    info=_at("target_id"),
)

mail_capabilities = Table(
    "df_mail_capabilities",
    metadata,
    _thread_key(primary_key=True),
    # The SHA-256 of the token.
    Column("digest", LargeBinary, primary_key=True),
    _required("expires_at", Instant),
    sqlite_with_rowid=False,
)

#: A message belongs to its recipient, and `seq` is that of its `mailbox.received` event.
mail = Table(
    "df_mail",
    metadata,
    _thread_key(primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    # Made from the sender and its idempotency key, so that a key has one message.
    _required("message_id", Name),
    # A hash of all that the sender asked for.
    _content("request", LargeBinary, required=True),
    _required("route_id", Name),
    _required("sender_id", Name),
    _required("state", Text),
    _required("created_at", Instant),
    Column("reply_to", Name),
    _required("expects_reply", Boolean),
    _required("hops", Integer),
    # The length of the body, in characters.
    _required("length", Integer),
    # How often waking the thread for it has failed.
    _required("failures", Integer),
    # The run that it was delivered to, and the most hops of any message that went with it.
    Column("run_id", Name),
    Column("run_hops", Integer),
    # Its text as the recipient's state will have it, by reference. Null once it is cancelled.
    _content("record", LargeBinary),
    Index("df_mail_by_id", "message_id", unique=True),
    sqlite_with_rowid=False,
    info=_at("seq"),
)

#: The counts of a thread's model calls, by model. They stay when its runs are deleted.
thread_usage = Table(
    "df_thread_usage",
    metadata,
    Column("thread_key", Serial, primary_key=True, autoincrement=False),
    _required("models", Document),
)


def _usage_columns(*, primary_key: bool) -> list[Column[Any]]:
    dimensions: dict[str, Any] = {
        "user_key": BigInteger(),
        "assistant_id": PackedName(),
        "graph_id": Name,
        "model": Name,
        # As it was at the time of the call, or empty.
        "price": Name,
    }
    calls = ("calls", "failed_calls", "unreported_calls")
    tokens = ("input", "cached", "cache_write", "output", "reasoning")
    return [
        *(
            Column(k, kind, nullable=False, primary_key=primary_key)
            for k, kind in dimensions.items()
        ),
        *(_required(name, BigInteger) for name in calls),
        *(_required(f"{name}_tokens", BigInteger) for name in tokens),
    ]


#: Every model call. It names no thread or run, and outlives them.
usage_calls = Table(
    "df_usage_calls",
    metadata,
    Column("called_at", Instant, primary_key=True),
    Column("call_id", BigInteger, primary_key=True),
    *_usage_columns(primary_key=False),
    # Whether it is a part of its hour's row yet.
    _required("is_summed", Boolean),
    Index(
        "df_usage_calls_new",
        "called_at",
        sqlite_where=sa.text("NOT is_summed"),
        postgresql_where=sa.text("NOT is_summed"),
    ),
    sqlite_with_rowid=False,
)

usage_hours = Table(
    "df_usage_hours",
    metadata,
    Column("hour", Instant, primary_key=True),
    *_usage_columns(primary_key=True),
    Index("df_usage_hours_by_user", "user_key", "hour"),
    sqlite_with_rowid=False,
)

#: Whom each `user_key` of those two tables stands for. It is a hash of the identity.
usage_users = Table(
    "df_usage_users",
    metadata,
    Column("user_key", BigInteger, primary_key=True, autoincrement=False),
    _content("identity", Document, required=True),
    info=_at("user_key"),
)

#: One row, in a database that is encrypted or on its way there or back.
encryption = Table(
    "df_encryption",
    metadata,
    Column("phase", Text, primary_key=True),
    # On the way: those of the tables without threads that are encrypted.
    _required("done", Document),
)

#: The keys that a master key or a project's handlers have wrapped. Without handlers all share one.
tenant_keys = Table(
    "df_tenant_keys",
    metadata,
    Column("key_id", BigInteger, primary_key=True, autoincrement=False),
    # The JSON that says whose it is.
    _required("context", Name),
    # The name of the master key, or `handler`.
    _required("wrapper", Text),
    _required("wrapped", LargeBinary),
    _required("created_at", Instant),
    Index("df_tenant_keys_by_context", "context"),
)

#: Each thread's key, wrapped by its tenant's and bound to the thread's id.
data_keys = Table(
    "df_data_keys",
    metadata,
    Column("thread_key", Serial, primary_key=True, autoincrement=False),
    _required("wrapped", LargeBinary),
)

for _table in metadata.tables.values():
    _table.info["content"] = [column for column in _table.c if "is_content" in column.info]
    for _column in _table.c:
        _column.info["label"] = f"{_table.name}.{_column.name}"

#: The columns whose records refer to objects. An object that none of them reaches is garbage.
RECORD_COLUMNS = (
    checkpoints.c.record,
    writes.c.record,
    events.c.record,
    runs.c.record,
    threads.c.summary,
    mail.c.record,
)
