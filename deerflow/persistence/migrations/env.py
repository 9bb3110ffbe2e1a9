"""Alembic's entry point. `migrate` hands it a connection that is in a transaction already."""

from alembic import context

from deerflow.persistence.migrate import VERSION_TABLE
from deerflow.persistence.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    render_as_batch=True,
)
context.run_migrations()
