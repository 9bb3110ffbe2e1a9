"""Scratch databases on a Postgres server. The one that its URL names is only connected to."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from deerflow_testing.process import ServerError


@contextmanager
def scratch_database(server_url: str) -> Iterator[str]:
    """Yield the URL of a new, empty database, and then drop that."""
    __tracebackhide__ = True
    name = f"deerflow_test_{uuid.uuid4().hex}"
    _execute(server_url, f"CREATE DATABASE {name}")
    from deerflow.persistence.urls import parse_url

    parsed = parse_url(server_url).set(drivername="postgresql", database=name)
    url = parsed.render_as_string(hide_password=False)
    try:
        if (reached := _execute(url, "SELECT current_database()")) != name:
            raise ServerError(
                f"postgres: a pooler leads {name} to the database {reached}. Connect directly."
            )
        yield url
    finally:
        drop_database(server_url, url)


def drop_database(server_url: str, url: str) -> None:
    from deerflow.persistence.urls import parse_url

    _execute(server_url, f"DROP DATABASE IF EXISTS {parse_url(url).database} WITH (FORCE)")


def _execute(url: str, statement: str) -> object:
    """No error has a traceback, in which pytest would show the password."""
    __tracebackhide__ = True
    try:
        import deerflow_cli  # noqa: F401 - it exits if `deerflow` is a project's own package
    except SystemExit as error:
        raise ServerError(str(error)) from None
    from deerflow.errors import ConfigError, MissingExtraError
    from deerflow.persistence.urls import parse_url

    try:
        import psycopg

        from deerflow.persistence.connecting import conninfo
    except ImportError as error:
        raise ServerError(str(MissingExtraError("Postgres", "postgres", error))) from None
    try:
        if (parsed := parse_url(url)).get_backend_name() == "sqlite":
            raise ConfigError("expected a URL such as postgresql://user:password@host/postgres")
        with psycopg.connect(conninfo(parsed), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall()[0][0] if cursor.description else None
    except (ConfigError, psycopg.Error) as error:
        raise ServerError(f"postgres: {statement} failed: {error}") from None
