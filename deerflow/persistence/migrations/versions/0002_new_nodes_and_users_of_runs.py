"""A live run has the key of its user, and objects may be of the kinds 8 to 12.

Stored objects are read as they are. Runs that are live already count against no user's limits.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("df_runs", sa.Column("user_key", sa.BigInteger(), nullable=True))
    has_user = sa.text("user_key IS NOT NULL")
    op.create_index(
        "df_runs_by_user", "df_runs", ["user_key"], sqlite_where=has_user, postgresql_where=has_user
    )
