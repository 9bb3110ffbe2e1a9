"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "df_assistant_versions",
        sa.Column("assistant_id", NAME, nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("definition", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("assistant_id", "version"),
    )
    op.create_table(
        "df_assistants",
        sa.Column("assistant_id", NAME, nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("assistant_id"),
    )
    op.create_table(
        "df_checkpoints",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("ns", NAME, nullable=False),
        sa.Column("checkpoint_id", sa.LargeBinary(), nullable=False),
        sa.Column("parent_id", sa.LargeBinary(), nullable=True),
        sa.Column("run_id", sa.LargeBinary(), nullable=True),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("thread_key", "ns", "checkpoint_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "df_crons",
        sa.Column("cron_id", NAME, nullable=False),
        sa.Column("assistant_id", NAME, nullable=False),
        sa.Column("thread_id", NAME, nullable=True),
        sa.Column("enabled", sa.Boolean(), nullable=False),
        sa.Column("next_run_date", sa.BigInteger(), nullable=True),
        sa.Column("end_time", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("schedule", sa.Text(), nullable=False),
        sa.Column("timezone", sa.Text(), nullable=True),
        sa.Column("on_run_completed", sa.Text(), nullable=True),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("from_headers", sa.Text(), nullable=False),
        sa.Column("caller", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("cron_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("df_crons_by_thread", "df_crons", ["thread_id"])
    op.create_index("df_crons_by_tick", "df_crons", ["enabled", "next_run_date"])
    op.create_table(
        "df_deliveries",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("due_at", sa.BigInteger(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("df_deliveries_by_time", "df_deliveries", ["due_at"])
    op.create_table(
        "df_events",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=True),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("thread_key", "seq"),
    )
    op.create_index(
        "df_events_by_expiry",
        "df_events",
        ["expires_at"],
        sqlite_where=sa.text("expires_at IS NOT NULL"),
        postgresql_where=sa.text("expires_at IS NOT NULL"),
    )
    op.create_table(
        "df_deletions",
        sa.Column("deleted_at", sa.BigInteger(), nullable=False),
        sa.Column("thread_id", NAME, nullable=False),
        sa.Column("terms", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("deleted_at", "thread_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "df_failures",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("anchor", sa.BigInteger(), nullable=False),
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("thread_key", "anchor", "run_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "df_idempotency_keys",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("request", sa.LargeBinary(), nullable=False),
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "df_mail",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("message_id", NAME, nullable=False),
        sa.Column("request", sa.LargeBinary(), nullable=False),
        sa.Column("route_id", NAME, nullable=False),
        sa.Column("sender_id", NAME, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("reply_to", NAME, nullable=True),
        sa.Column("expects_reply", sa.Boolean(), nullable=False),
        sa.Column("hops", sa.Integer(), nullable=False),
        sa.Column("length", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("run_id", NAME, nullable=True),
        sa.Column("run_hops", sa.Integer(), nullable=True),
        sa.Column("record", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("thread_key", "seq"),
        sqlite_with_rowid=False,
    )
    op.create_index("df_mail_by_id", "df_mail", ["message_id"], unique=True)
    op.create_table(
        "df_mail_capabilities",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("thread_key", "digest"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "df_mail_routes",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("target_id", NAME, nullable=False),
        sa.Column("route_id", NAME, nullable=True),
        sa.Column("label", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("thread_key", "target_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("df_mail_routes_by_id", "df_mail_routes", ["route_id"], unique=True)
    op.create_table(
        "df_objects",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("base", sa.LargeBinary(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("thread_key", "digest"),
    )
    op.create_table(
        "df_runs",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.BigInteger(), nullable=True),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("first_seq", sa.BigInteger(), nullable=True),
        sa.Column("started_at", sa.BigInteger(), nullable=True),
        sa.Column("traceparent", sa.Text(), nullable=True),
        sa.Column("handbacks", sa.Integer(), nullable=True),
        sa.Column("cancel", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("usage", sa.Text(), nullable=True),
        sa.Column("caller", sa.Text(), nullable=True),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("df_runs_by_id", "df_runs", ["run_id"], unique=True)
    op.create_index("df_runs_by_thread", "df_runs", ["thread_key", "id"])
    op.create_index(
        "df_runs_live",
        "df_runs",
        ["thread_key", "due_at"],
        sqlite_where=sa.text("due_at IS NOT NULL"),
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_table(
        "df_store_items",
        sa.Column("namespace", sa.LargeBinary(), nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("lifetime", sa.BigInteger(), nullable=True),
        sa.Column("expires_at", sa.BigInteger(), nullable=True),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.Column("dims", sa.Integer(), nullable=True),
        sa.Column("vectors", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("namespace", "key"),
    )
    op.create_index(
        "df_store_items_by_expiry",
        "df_store_items",
        ["expires_at"],
        sqlite_where=sa.text("expires_at IS NOT NULL"),
        postgresql_where=sa.text("expires_at IS NOT NULL"),
    )
    op.create_table(
        "df_thread_keys",
        sa.Column("key", SERIAL, nullable=False),
        sa.Column("thread_id", NAME, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("last_seq", sa.BigInteger(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=True),
        sa.Column("mail_due_at", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index("df_thread_keys_by_id", "df_thread_keys", ["thread_id"], unique=True)
    op.create_index(
        "df_thread_keys_by_mail",
        "df_thread_keys",
        ["mail_due_at"],
        sqlite_where=sa.text("mail_due_at IS NOT NULL"),
        postgresql_where=sa.text("mail_due_at IS NOT NULL"),
    )
    op.create_table(
        "df_thread_terms",
        sa.Column("term", sa.BigInteger(), nullable=False),
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("term", "thread_key"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "df_threads",
        sa.Column("thread_key", SERIAL, autoincrement=False, nullable=False),
        sa.Column("thread_id", NAME, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("rest_status", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("state_updated_at", sa.BigInteger(), nullable=False),
        sa.Column("metadata", sa.Text(), nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("assistant_id", NAME, nullable=True),
        sa.Column("graph_id", NAME, nullable=True),
        sa.Column("settings", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("summary", sa.LargeBinary(), nullable=True),
        sa.Column("checkpoint_id", sa.LargeBinary(), nullable=True),
        sa.Column("uses_delta", sa.Boolean(), nullable=False),
        sa.Column("ttl", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.BigInteger(), nullable=True),
        sa.Column("listed", sa.Boolean(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("thread_key"),
    )
    op.create_index("df_threads_by_creation", "df_threads", ["created_at"])
    op.create_index(
        "df_threads_by_expiry",
        "df_threads",
        ["expires_at"],
        sqlite_where=sa.text("expires_at IS NOT NULL"),
        postgresql_where=sa.text("expires_at IS NOT NULL"),
    )
    op.create_index("df_threads_by_id", "df_threads", ["thread_id"], unique=True)
    op.create_index("df_threads_by_pin", "df_threads", ["pinned", "updated_at"])
    op.create_index("df_threads_by_status", "df_threads", ["status", "created_at"])
    op.create_index("df_threads_by_update", "df_threads", ["updated_at"])
    op.create_table(
        "df_writes",
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("ns", NAME, nullable=False),
        sa.Column("checkpoint_id", sa.LargeBinary(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.LargeBinary(), nullable=True),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("thread_key", "ns", "checkpoint_id", "position"),
        sqlite_with_rowid=False,
    )
