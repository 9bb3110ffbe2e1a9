"""Objects may be of the kinds PACKED, DUMPS, LONG_TEXT, ROPE and CHUNK.

No table changes, and stored objects are read as they are. The new version only keeps a release
that does not know those kinds from opening the database.
"""

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Alembic records the version."""
