"""A live run has its user's key and reserves event numbers. Tasks, keys and usage have tables.

Objects have the kinds 8 to 12 too, and stored ones are read as they are. Runs that are live
already count against no user's limits.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("df_runs", sa.Column("user_key", sa.BigInteger(), nullable=True))
    op.add_column("df_thread_keys", sa.Column("reserved_after", sa.BigInteger(), nullable=True))
    has_user = sa.text("user_key IS NOT NULL")
    op.create_index(
        "df_runs_by_user", "df_runs", ["user_key"], sqlite_where=has_user, postgresql_where=has_user
    )
    op.add_column("df_deliveries", sa.Column("push", sa.Text(), nullable=True))
    op.create_table(
        "df_tasks",
        sa.Column("task_id", NAME, primary_key=True),
        sa.Column("thread_key", sa.BigInteger(), nullable=False),
        sa.Column("assistant_id", NAME, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("run_ids", sa.Text(), nullable=False),
        sa.Column("run_id", NAME, nullable=False),
        sa.Column("push", sa.Text(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("df_tasks_by_thread", "df_tasks", ["thread_key", "state"])
    op.create_index("df_tasks_by_update", "df_tasks", ["assistant_id", "updated_at"])
    op.create_table(
        "df_encryption",
        sa.Column("phase", sa.Text(), primary_key=True),
        sa.Column("done", sa.Text(), nullable=False),
    )
    op.create_table(
        "df_tenant_keys",
        sa.Column("key_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("context", NAME, nullable=False),
        sa.Column("wrapper", sa.Text(), nullable=False),
        sa.Column("wrapped", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
    )
    op.create_index("df_tenant_keys_by_context", "df_tenant_keys", ["context"])
    op.create_table(
        "df_data_keys",
        sa.Column("thread_key", SERIAL, primary_key=True, autoincrement=False),
        sa.Column("wrapped", sa.LargeBinary(), nullable=False),
    )
    _add_usage()


def _add_usage() -> None:
    op.add_column("df_runs", sa.Column("models", sa.Text(), nullable=True))
    op.create_table(
        "df_thread_usage",
        sa.Column("thread_key", SERIAL, primary_key=True, autoincrement=False),
        sa.Column("models", sa.Text(), nullable=False),
    )
    op.create_table(
        "df_usage_calls",
        sa.Column("called_at", sa.BigInteger(), primary_key=True),
        sa.Column("call_id", sa.BigInteger(), primary_key=True),
        *_usage_columns(primary_key=False),
        sa.Column("is_summed", sa.Boolean(), nullable=False),
        sqlite_with_rowid=False,
    )
    is_new = sa.text("NOT is_summed")
    op.create_index(
        "df_usage_calls_new",
        "df_usage_calls",
        ["called_at"],
        sqlite_where=is_new,
        postgresql_where=is_new,
    )
    op.create_table(
        "df_usage_hours",
        sa.Column("hour", sa.BigInteger(), primary_key=True),
        *_usage_columns(primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("df_usage_hours_by_user", "df_usage_hours", ["user_key", "hour"])
    op.create_table(
        "df_usage_users",
        sa.Column("user_key", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("identity", sa.Text(), nullable=False),
    )


def _usage_columns(*, primary_key: bool) -> list[sa.Column[Any]]:
    counts = (
        *("calls", "failed_calls", "unreported_calls", "input_tokens", "cached_tokens"),
        *("cache_write_tokens", "output_tokens", "reasoning_tokens"),
    )
    return [
        sa.Column("user_key", sa.BigInteger(), nullable=False, primary_key=primary_key),
        sa.Column("assistant_id", sa.LargeBinary(), nullable=False, primary_key=primary_key),
        sa.Column("graph_id", NAME, nullable=False, primary_key=primary_key),
        sa.Column("model", NAME, nullable=False, primary_key=primary_key),
        sa.Column("price", NAME, nullable=False, primary_key=primary_key),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in counts),
    ]
