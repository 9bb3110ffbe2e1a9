"""A live run has its user's key and reserves event numbers. Objects have the kinds 8 to 12 too.

Stored objects are read as they are. Runs that are live already count against no user's limits.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("df_runs", sa.Column("user_key", sa.BigInteger(), nullable=True))
    op.add_column("df_thread_keys", sa.Column("reserved_after", sa.BigInteger(), nullable=True))
    has_user = sa.text("user_key IS NOT NULL")
    op.create_index(
        "df_runs_by_user", "df_runs", ["user_key"], sqlite_where=has_user, postgresql_where=has_user
    )
