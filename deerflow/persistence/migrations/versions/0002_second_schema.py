"""A live run has its user's key and reserves event numbers. A2A's tasks and keys have tables.

Objects have the kinds 8 to 12 too, and stored ones are read as they are. Runs that are live
already count against no user's limits.
"""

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
