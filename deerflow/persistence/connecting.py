"""Opening a connection to Postgres, or to a pooler in front of it.

A pooler refuses or drops a search path that is sent on connecting, and passes the session on to
other clients. So a connection is opened without the URL's path, and each transaction sets it.
"""

import threading
from typing import Any

import psycopg
import sqlalchemy as sa
import structlog
from psycopg.conninfo import make_conninfo

from deerflow.errors import ConfigError
from deerflow.persistence.urls import split_search_path

logger = structlog.get_logger(__name__)

#: A host that has vanished is given up on within half a minute. The URL may say otherwise.
_DEFAULTS = {
    "application_name": "deerflow",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
_FIRST_ANSWER_SECONDS = 2


def conninfo(url: sa.URL, *, writes: bool = True) -> str:
    """Return `url` as libpq takes it. Of several hosts, one who `writes` gets the primary."""
    url, _ = split_search_path(url)
    given: dict[str, Any] = url.translate_connect_args(username="user", database="dbname")
    given |= url.query
    if writes and "," in given.get("host", given.get("hostaddr", "")):
        given.setdefault("target_session_attrs", "read-write")
    try:
        return make_conninfo(**_DEFAULTS | given | {"client_encoding": "utf8"})
    except psycopg.ProgrammingError as error:  # it names a parameter, and no value
        cause = str(error).strip()
        raise ConfigError(f"The database URL needs a newer psycopg or libpq: {cause}") from None


def create_engine(url: sa.URL, *, writes: bool = True, **options: Any) -> sa.Engine:
    """Return an engine whose connections leave nothing behind in their sessions."""
    target = conninfo(url, writes=writes)
    return sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: _connect(target),
        use_native_hstore=False,
        hide_parameters=True,
        **options,
    )


def _connect(target: str) -> psycopg.Connection[Any]:
    connection = psycopg.connect(target, autocommit=True, prepare_threshold=None)
    # A pooler with no session to spare lets a client in, and then keeps it waiting for minutes.
    timer = threading.Timer(_FIRST_ANSWER_SECONDS, _warn_of_full_pool)
    timer.start()
    try:
        connection.execute("SELECT 1")
    except BaseException:
        connection.close()
        raise
    finally:
        timer.cancel()
    connection.autocommit = False
    return connection


def _warn_of_full_pool() -> None:
    logger.warning(
        "a new connection gets no answer. If a pooler has no session to spare, raise its "
        "default_pool_size to 19 for each process, or set its pool_mode to transaction."
    )
