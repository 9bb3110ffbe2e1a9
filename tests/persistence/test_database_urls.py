"""Database URLs as people paste them. None leads anywhere but to this machine."""

import socket

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict
from structlog.testing import capture_logs
from support.command_helpers import PROJECT, command
from support.forked import Forked

from deerflow.errors import ConfigError, DatabaseUnavailableError
from deerflow.persistence.connecting import conninfo
from deerflow.persistence.database import Database, display_url, parse_url
from deerflow.persistence.urls import split_search_path

URL = "postgresql://me:pw@127.0.0.1:5433/db"
PLAIN = {"user": "me", "password": "pw", "host": "127.0.0.1", "port": "5433", "dbname": "db"}
TWO = {"host": "127.0.0.1,localhost", "port": "5433,5434", "target_session_attrs": "read-write"}


def for_libpq(url):
    defaults = conninfo_to_dict(conninfo(parse_url("postgresql://")))
    return dict(conninfo_to_dict(conninfo(parse_url(url))).items() - defaults.items())


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.mark.parametrize(
    ("url", "differences"),
    [
        ("postgres://me:pw@127.0.0.1:5433/db", {}),
        ("postgresql+asyncpg://me:pw@127.0.0.1:5433/db?ssl=require", {"sslmode": "require"}),
        (f' "{URL}"\n', {}),
        (f"psql '{URL}?channel_binding=require'", {"channel_binding": "require"}),
        (f"{URL}?options=endpoint%3Dep-1", {"options": "endpoint=ep-1"}),
        (f"{URL}?sslmode=require&supa=base-pooler.x&pgbouncer=true", {"sslmode": "require"}),
        (f"{URL}?ssl=true", {"sslmode": "require"}),
        (f"{URL}?ssl=false", {"sslmode": "disable"}),
        (f"{URL}?sslmode=verify-ca&ssl=true", {"sslmode": "verify-ca"}),
        (f"{URL}?sslmode=no-verify", {"sslmode": "require"}),
        ("jdbc:postgresql://127.0.0.1:5433/db?user=me&password=pw", {}),
        (f"jdbc:{URL}?ssl=true", {"sslmode": "verify-full"}),
        (f"jdbc:{URL}?ssl&ApplicationName=a", {"sslmode": "verify-full", "application_name": "a"}),
        ("host=127.0.0.1 port = 5433 user=me dbname='db' password=pw", {}),
        (r"host=127.0.0.1 port=5433 user=me dbname=db password='a \'b'", {"password": "a 'b"}),
        ("postgresql://me:pw@127.0.0.1:5433,localhost:5434/db", TWO),
        ("postgresql://me:pw@/db?host=127.0.0.1,localhost&port=5433,5434", TWO),
        ("postgresql://me:pw@/db?host=127.0.0.1:5433&host=localhost:5434", TWO),
        ("postgresql://me:pw@/db?host=127.0.0.1:5433", {}),
        ("postgresql://me:pw@[::1]:5433/db", {"host": "::1"}),
        (
            "postgresql://me:pw@[::1],localhost:5434/db",
            TWO | {"host": "::1,localhost", "port": ",5434"},
        ),
        ("postgresql://me:pw@%2Frun%2Fpg:5433/db", {"host": "/run/pg"}),
        ("postgresql://me:pw@/db?host=/sql/a:b:c&port=5433", {"host": "/sql/a:b:c"}),
        ("postgresql://me@corp:pw@127.0.0.1:5433/db", {"user": "me@corp"}),
        (
            "postgresql://127.0.0.1:5433/db?user=me@corp&password=p@w",
            {"user": "me@corp", "password": "p@w"},
        ),
    ],
)
def test_a_pasted_url_means_what_it_meant_where_it_came_from(url, differences):
    assert for_libpq(url) == PLAIN | differences
    assert for_libpq(display_url(url)) | {"password": ""} == PLAIN | differences | {"password": ""}


@pytest.mark.parametrize(
    "password",
    [
        "a@b",
        "@a@b@",
        "a#b",
        "a/b",
        "12/b",
        "a@b/c",
        "a?b=c",
        "a:b",
        "100%",
        "a%ffb",
        "a%00",
        "[a] b",
    ],
)
def test_a_password_need_not_be_escaped(password):
    url = f"postgresql://me:{password}@127.0.0.1:5433/db"
    assert for_libpq(url) == PLAIN | {"password": password}
    assert display_url(url) == "postgresql://me:***@127.0.0.1:5433/db"


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([*"@#/%?&=:,;[]' \\", "ZZ", "ZZ", "7777"]), min_size=1).map("".join),
    st.sampled_from(
        [
            "postgresql://me:{}@127.0.0.1:5433/db",
            "postgresql://me:{}@127.0.0.1",
            "postgresql://me:{}@127.0.0.1/db?sslmode=require",
            "postgresql://127.0.0.1:5433/db?user=me&password={}",
            "postgresql://me@127.0.0.1/db?password={}&sslmode=require",
            "postgresql://me:pw@127.0.0.1/db?sslpassword={}",
            "postgresql://me:pw@127.0.0.1/db?pasword={}",
            "postgresql://127.0.0.1:5433/db?user=me;password={}",
            "postgresql://127.0.0.1:5433/db&password={}",
            "postgresql:/me:{}@127.0.0.1/db",
            "mysql://me:{}@127.0.0.1/db",
            "host=127.0.0.1 password={} user=me",
            "host=127.0.0.1;password={}",
            "Host=127.0.0.1;Username=me;Password={}",
            "DATABASE_URL=postgresql://me:{}@127.0.0.1/db",
            "dbname=postgresql://me:{}@127.0.0.1/db",
        ]
    ),
)
def test_no_part_of_a_password_is_shown_or_taken_for_something_else(password, form):
    try:
        shown = display_url(form.format(password))
    except ConfigError as error:
        shown = str(error)
    assert "ZZ" not in shown and "7777" not in shown and "\n" not in shown


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (
            f"{URL}?pgbouncer=true&connection_limit=1&pool_timeout=0",
            "connection_limit .* pool_timeout",
        ),
        (f"{URL}?sslaccept=strict", "write sslmode=verify-full"),
        (f"{URL}?ssl_mode=require", "does not know: ssl_mode"),
        (f"{URL}?port=many", "not a number"),
        (f"{URL}@other", "write @ as %40"),
        ("postgresql://127.0.0.1:5433/db&password=a@b", "separator"),
        (f"{URL}?connect_timeout=5s", "not a number of seconds"),
        ("postgresql://me:pw@127..1/db", "not a valid name"),
        ("postgresql://me:pw", "must look like"),
        ("prisma+postgres://localhost/?api_key=pw", "not prisma"),
        ("sqlite://threads.db", "three slashes"),
        ("", "must look like"),
    ],
)
def test_a_url_that_cannot_work_is_refused_with_the_cause(url, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_url(url)


@pytest.mark.parametrize(
    ("query", "path", "options"),
    [
        ("schema=My%20Own", '"My Own"', None),
        ("currentSchema=a,b", "a,b", None),
        ("options=-c%20search_path%3Da,%5C%20b%20-c%20jit%3Doff", "a, b", "-c jit=off"),
        ("options=-cjit=off+--search-path=a&schema=b", '"b"', "-cjit=off"),
    ],
)
def test_each_way_to_give_a_search_path(query, path, options):
    rest, found = split_search_path(parse_url(f"{URL}?{query}"))
    assert (found, rest.query.get("options")) == (path, options)


@pytest.mark.parametrize(
    "query", ["mode=ro", "cache=shared&mode=memory", "uri=True", "immutable=1"]
)
def test_a_sqlite_url_that_asks_for_other_storage_makes_no_file(tmp_path, query):
    with pytest.raises(ConfigError, match=r"Remove (mode|uri|immutable)\.$"):
        Database(f"sqlite:///{tmp_path}/a.db?{query}")
    assert not [*tmp_path.iterdir()]


def test_other_parameters_of_a_sqlite_url_are_named_in_a_warning(tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/a.db?timeout=5&check_same_thread=false"
    with capture_logs() as logs, Database(url) as database:
        assert database.path == tmp_path / "a.db"
    assert [log["names"] for log in logs if "names" in log] == [["timeout", "check_same_thread"]]


def test_the_host_that_answers_is_used_with_the_other_parameters(postgres_url, closed_port):
    url = sa.make_url(postgres_url)
    hosts = f"127.0.0.1:{closed_port},{url.host}:{url.port or 5432}"
    pasted = f"postgres://{url.username}:{url.password or 'a@b'}@{hosts}/{url.database}"
    state = sa.text("SELECT current_schema(), count(*) FROM pg_prepared_statements")
    with Database(f"{pasted}?schema=Own&pgbouncer=true&ssl=prefer") as database:
        assert database.read(lambda t: t.execute(state).one()) == ("Own", 0)
    with pytest.raises(DatabaseUnavailableError, match='invalid sslmode value: "maybe"'):
        Database(f"{postgres_url}?ssl=maybe")


def test_no_command_prints_a_password(tmp_path, closed_port):
    url = f"postgresql://me:ZZ@ZZ/ZZ#ZZ@127.0.0.1:{closed_port}/db?sslpassword=ZZ"
    local = f"sqlite:///{tmp_path / 'threads.db'}"
    Database(local).close()
    for database, *arguments in [
        (url, "doctor"),
        (url, "backup", "copy.db"),
        (local, "import", "--from", url),
        (local, "export", "--to", url),
    ]:
        printed = command(tmp_path, database, *arguments, project=None, fails=True)
        assert f"postgresql://me:***@127.0.0.1:{closed_port}/db" in printed
        assert "ZZ" not in printed and "Traceback" not in printed


def test_a_url_without_its_option_is_not_echoed(tmp_path):
    printed = command(
        tmp_path, "sqlite://", "doctor", "postgresql://me:ZZ@127.0.0.1/db", fails=True
    )
    assert "goes after --database" in printed and "ZZ" not in printed


def test_a_bad_listen_url_is_named_without_its_password(tmp_path, postgres_url):
    (tmp_path / "config.yaml").write_text("database:\n  listen_url: postgresql://me:ZZ@ZZ:ZZ\n")
    arguments = ["--port", 0, "--project", PROJECT, "--database", postgres_url]
    with Forked("serve", *arguments, cwd=tmp_path) as server:
        assert server.wait() != 0
        assert "database.listen_url: The database URL must look like" in server.output
        assert "ZZ" not in server.output and "Traceback" not in server.output
