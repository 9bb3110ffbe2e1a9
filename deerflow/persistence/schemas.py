"""Which schema of a Postgres database has a server's tables. Each one is a deployment apart."""

import hashlib
import re

import sqlalchemy as sa
import structlog

from deerflow.errors import ConfigError

logger = structlog.get_logger(__name__)

VERSION_TABLE = "deerflow_schema"
QUEUE_TABLE = "procrastinate_jobs"
_LOCK_OF_PUBLIC = 0x6465657266_01
_USER = "$user"

_PATH = sa.text("SELECT current_setting('search_path'), current_schemas(false)::text[]")
#: The first schema on the path that has our tables, and whether the role may read them.
_VISIBLE = sa.text(
    "SELECT nspname, has_table_privilege(c.oid, 'SELECT') FROM pg_class c "
    "JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass(:table)"
)
_MAY_CREATE = sa.text("SELECT has_database_privilege(current_database(), 'CREATE')")
_IS_UNMARKED = sa.text(
    "SELECT obj_description(c.oid, 'pg_class') IS NULL FROM pg_class c "
    "JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = :schema AND relname = :table"
)


def creation_schema(connection: sa.Connection) -> str:
    """Return the first schema on the search path that exists, or else the first that it names."""
    named, existing = _search_path(connection)
    if schemas := existing or [name for name in named if name != _USER]:
        return schemas[0]
    raise ConfigError("The search_path names no schema. Add ?schema=NAME to the database URL.")


def home_schema(connection: sa.Connection) -> str:
    """Return the schema that has our tables, or is to get them.

    Tables further along the search path are another server's, with two exceptions.
    """
    first = creation_schema(connection)
    found = connection.execute(_VISIBLE, {"table": VERSION_TABLE}).first()
    if found is None or found[0] == first or not found[1]:
        return first
    # Nobody has chosen "$user". Such a schema may be made at any time, for any purpose.
    named, existing = _search_path(connection)
    is_unchosen = first not in named and existing[1:2] == [found[0]]
    # A queue with no comment is from a version that took any tables in sight, and so used these.
    queue = {"schema": queue_schema(first), "table": QUEUE_TABLE}
    return str(found[0]) if is_unchosen or connection.scalar(_IS_UNMARKED, queue) else first


def enter_home(connection: sa.Connection) -> str:
    """Make the home schema if it is missing, and leave the transaction alone with it."""
    home = home_schema(connection)
    take_turns(connection, home)
    ensure_schema(connection, home)
    _warn_of_other_schemas(connection, home)
    use_search_path(connection, quoted(home))
    return home


def take_turns(connection: sa.Connection, home: str) -> None:
    """Wait for any other process that is changing the tables of `home`, or their queue."""
    key = _LOCK_OF_PUBLIC if home == "public" else int.from_bytes(_digest(home)[:8], signed=True)
    # Importing alembic on a busy machine must not be taken for a frozen process.
    connection.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = '60s'"))
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(key, sa.BigInteger))))


def ensure_schema(connection: sa.Connection, name: str) -> None:
    if sa.inspect(connection).has_schema(name):  # IF NOT EXISTS takes the right to create
        return
    if name.startswith("pg_"):
        raise ConfigError(f"Cannot create the schema {name}: Postgres keeps pg_ for its own")
    if not connection.scalar(_MAY_CREATE):
        raise ConfigError(
            f"The schema {name} is missing, and the role lacks CREATE on the database. Grant that, "
            "or create the schema with the role as its owner."
        )
    connection.execute(sa.schema.CreateSchema(name))


def queue_schema(home: str) -> str:
    return "deerflow_queue" if home == "public" else f"deerflow_queue_{_digest(home).hex()[:8]}"


def use_search_path(connection: sa.Connection, path: str) -> None:
    """It lasts until the transaction ends."""
    connection.execute(sa.select(sa.func.set_config("search_path", path, True)))


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _warn_of_other_schemas(connection: sa.Connection, home: str) -> None:
    (wanted, *_), existing = _search_path(connection)
    if not existing:
        raise ConfigError(f"The role has no USAGE on the schema {home}")
    visible = connection.scalar(_VISIBLE, {"table": VERSION_TABLE})
    if visible not in (None, home):
        logger.warning(
            f"schema {home} gets tables of its own. To use those in {visible} instead, add "
            f"?schema={visible} to the database URL."
        )
    elif wanted not in (_USER, home):
        cause = "has no tables" if wanted in existing else "is missing, or closed to this role"
        logger.warning(
            f"the tables are in schema {home}, since {wanted} {cause}. For tables of its own, "
            f"add ?schema={wanted} to the database URL."
        )


def _search_path(connection: sa.Connection) -> tuple[list[str], list[str]]:
    """Return the names on the path, and those of its schemas that exist for this role."""
    path, existing = connection.execute(_PATH).one()
    parts = re.findall(r'"((?:[^"]|"")+)"|([^\s,"]+)', path)
    return [exact.replace('""', '"') or plain.lower() for exact, plain in parts], existing


def _digest(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
