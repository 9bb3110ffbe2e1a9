"""The migrations and the declared tables describe one schema."""

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from deerflow.persistence import tables
from deerflow.persistence.database import Database
from deerflow.persistence.migrate import VERSION_TABLE


def test_the_migrations_make_the_declared_tables(database_url):
    def differences(transaction):
        options = {"version_table": VERSION_TABLE, "compare_type": True}
        context = MigrationContext.configure(transaction.connection, opts=options)
        return compare_metadata(context, tables.metadata)

    with Database(database_url) as database:
        assert database.read(differences) == []
