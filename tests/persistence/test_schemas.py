"""Deployments in different schemas of one Postgres database."""

import os
import secrets
from contextlib import closing

import pytest
import sqlalchemy as sa
from procrastinate.schema import SchemaManager
from structlog.testing import capture_logs
from support.clusters import TURN, sql
from support.command_helpers import command
from support.servers import Server
from support.talking import new_thread, transcript

from deerflow.errors import ConfigError
from deerflow.maintenance.changes import thread_ids
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.persistence.database import Database
from deerflow.persistence.queue import Queue
from deerflow.persistence.schemas import queue_schema, take_turns
from deerflow.persistence.thread_keys import lock_thread

TENANT = "?options=-csearch_path%3Dtenant,public"


def opened(url, *new_threads):
    """Return the threads and the queue that a server finds, and what it warns of."""
    with capture_logs() as logs, Database(url) as database:
        queue = database.write(Queue.install)
        database.write(lambda t: [lock_thread(t, thread) for thread in new_threads])
        threads = database.read(thread_ids)
    with closing(ReadOnlyDatabase(url)) as database, database.snapshot() as transaction:
        assert database.revision() and thread_ids(transaction) == threads
    return threads, queue.schema, " ".join(line["event"] for line in logs)


@pytest.fixture
def public(postgres_url):
    assert opened(postgres_url, "old") == (["old"], "deerflow_queue", "")
    return postgres_url


@pytest.fixture
def role(postgres_url):
    """The name of a new role, and its URL."""
    name, url = f"test_{secrets.token_hex(8)}", sa.make_url(postgres_url)
    sql(postgres_url, f"CREATE ROLE {name} LOGIN PASSWORD 'x'")
    yield name, url.set(username=name, password="x").render_as_string(hide_password=False)
    sql(postgres_url, f"DROP OWNED BY {name} CASCADE")
    sql(os.environ["POSTGRES_URL"], f"DROP ROLE {name}")


def test_a_second_server_has_its_own_threads_queue_and_commands(public, tmp_path):
    sql(public, "CREATE SCHEMA tenant")
    tenant, copy, stock = public + TENANT, f"{public}?schema=A%20%25copy", f"{public}?schema=stock"
    printed = command(tmp_path, tenant, "doctor", project=None, fails=True)
    assert "has no tables of deerflow-threads" in printed
    with Server("cluster", tmp_path, database=tenant) as server:
        thread = new_thread(server.sdk, "hi", graph="work")
        assert transcript(server.sdk, thread) == TURN
        workers = "SELECT count(*) FROM {}.procrastinate_workers".format
        assert sql(public, workers(queue_schema("tenant"))) == [(1,)]
        assert sql(public, workers("deerflow_queue")) == [(0,)]
        assert "?schema=public" in server.log
    command(tmp_path, tenant, "export", "--to", stock, project=server.project)
    command(tmp_path, copy, "import", "--from", stock, "--graph", "work", project=server.project)
    command(tmp_path, copy, "prune", "--keep-last", 1, "--compact", project=None)
    assert sql(public, "SELECT DISTINCT thread_id FROM stock.checkpoints") == [(thread,)]
    assert [opened(url)[0] for url in (public, tenant, copy)] == [["old"], [thread], [thread]]


def test_the_path_of_a_role_counts_like_that_of_a_url(public, role):
    name, url = role
    sql(public, f"GRANT CREATE ON DATABASE {sa.make_url(url).database} TO {name}")
    sql(public, f"CREATE SCHEMA {name} AUTHORIZATION {name}")
    sql(public, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}")
    sql(public, f"ALTER ROLE {name} SET search_path = {name}, public")
    assert opened(url, "new")[:2] == (["new"], queue_schema(name))
    sql(public, f"DROP SCHEMA {name} CASCADE; CREATE SCHEMA {name} AUTHORIZATION {name}")
    assert opened(url)[0] == []  # its queue is still there, and must not lead to `public`


def test_a_later_schema_named_as_the_role_hides_no_data(public):
    sql(public, "CREATE SCHEMA AUTHORIZATION CURRENT_USER")
    assert opened(public) == (["old"], "deerflow_queue", "")


def test_a_role_that_may_not_read_the_tables_in_sight_gets_its_own(public, role):
    name, url = role
    sql(public, f"CREATE SCHEMA AUTHORIZATION {name}")
    with Database(url) as database:
        assert database.read(thread_ids) == []
        with pytest.raises(ConfigError, match=f"{queue_schema(name)} is missing.*lacks CREATE"):
            database.write(Queue.install)
        sql(public, f"CREATE SCHEMA {queue_schema(name)} AUTHORIZATION {name}")
        database.write(Queue.install)


def test_a_first_schema_that_is_missing_is_passed_over_with_a_warning(public):
    threads, queue, warnings = opened(public + TENANT)
    assert (threads, queue) == (["old"], "deerflow_queue")
    assert "tenant is missing" in warnings


def test_a_server_that_has_been_using_the_tables_further_on_keeps_them(public):
    second = queue_schema("tenant")  # as an earlier version left it
    sql(public, f"CREATE SCHEMA tenant; CREATE SCHEMA {second}")
    sql(public, f"SET search_path = {second}; {SchemaManager.get_schema()}")
    threads, queue, warnings = opened(public + TENANT)
    assert (threads, queue) == (["old"], "deerflow_queue")
    assert "?schema=tenant" in warnings
    assert opened(f"{public}?schema=tenant") == ([], second, "")


def test_a_migration_does_not_wait_for_that_of_another_schema(public):
    def migrating(transaction):
        take_turns(transaction.connection, "public")
        return opened(f"{public}?schema=tenant&options=-clock_timeout%3D5s")

    with Database(public) as database:
        assert database.write(migrating)[0] == []


def test_a_queue_that_procrastinate_cannot_use_is_refused_with_the_remedy(public):
    sql(public, "DROP FUNCTION deerflow_queue.procrastinate_update_heartbeat_v1")
    with pytest.raises(ConfigError, match="DROP SCHEMA deerflow_queue CASCADE"):
        opened(public)
    sql(public, "DROP SCHEMA deerflow_queue CASCADE")
    assert opened(public)[0] == ["old"]
    for table in ("jobs", "workers"):
        assert sql(public, f"SELECT id FROM deerflow_queue.procrastinate_{table}") == []


def test_a_reserved_name_is_refused(public):
    with pytest.raises(ConfigError, match="Cannot create the schema pg_x"):
        opened(f"{public}?schema=pg_x")
