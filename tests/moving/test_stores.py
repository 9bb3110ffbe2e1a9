"""Moving in the tables of a stock `SqliteStore` or `PostgresStore`."""

import asyncio
from datetime import timedelta

import pytest
import sqlalchemy as sa
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore
from langgraph.store.sqlite.base import VECTOR_MIGRATIONS
from sqlite_vec import serialize_float32
from support.command_helpers import connected, contents
from support.moving import run_import, variant

from deerflow.persistence import tables
from deerflow.persistence.database import Database
from deerflow.persistence.store import SqlStore
from deerflow.persistence.store.vectors import SemanticIndex

EMBED = """
def embed(texts):
    with open("embedded", "a") as log:
        print(*texts, sep="\\n", file=log)
    if "refused" in texts:
        raise ValueError("Too long")
    return [[text.count("a"), text.count("b")] for text in texts]
"""


class Letters:
    def embed_query(self, text):
        return [text.count("a"), text.count("b")]


def stock_store(url, **options):
    if url.startswith("sqlite"):
        return SqliteStore.from_conn_string(url.removeprefix("sqlite:///"), **options)
    return PostgresStore.from_conn_string(url, **options)


@pytest.fixture
def target(tmp_path):
    return f"sqlite:///{tmp_path / 'target.db'}"


def indexed_project(folder):
    (folder / "letters.py").write_text(EMBED)
    index = {"embed": "./letters.py:embed", "dims": 2, "fields": ["text"]}
    return variant(folder, store={"index": index})


def nearest(url, query):
    with Database(url) as database:
        store = SqlStore(database, index=SemanticIndex(Letters(), 2))
        return [(item.key, item.score) for item in store.search(("notes",), query=query)]


def test_items_keep_their_values_times_and_lifetimes(database_url, target, tmp_path):
    with stock_store(database_url) as stock:
        stock.setup()
        for number in range(120):
            stock.put(("many", f"é{number % 2}"), str(number), {"number": [number, "é"]})
        stock.put(("brief",), "living", {}, ttl=60)
        stock.put(("brief",), "gone", {}, ttl=0.0001)
        expected = {item.key: item for item in stock.search(("many",), limit=200)}
    with connected(database_url) as connection:
        connection.execute(
            sa.text("INSERT INTO store (prefix, key, value) VALUES ('a..b', 'k', '{}')")
        )
        connection.execute(sa.text("CREATE TABLE orders (id integer)"))

    report = run_import(tmp_path, database_url, database=target, project=None, status=1)

    assert "121 store items imported" in report and "0 skipped, 1 failed" in report
    assert "failed store item a..b/k: InvalidNamespaceError" in report
    assert "it had expired" in report and "not one that this command reads\n    orders" in report
    with Database(target) as database:
        items = asyncio.run(SqlStore(database).asearch(("many",), limit=200))
    for item in items:
        theirs = expected.pop(item.key)
        assert (item.namespace, item.value) == (theirs.namespace, theirs.value)
        assert item.updated_at == theirs.updated_at.replace(
            tzinfo=theirs.updated_at.tzinfo or item.updated_at.tzinfo
        )
    assert not expected
    with connected(target) as connection:
        row = connection.execute(sa.select(tables.store_items).filter_by(key=b"living")).one()
    assert row.lifetime == 3600 * 10**6
    assert abs(row.expires_at - row.updated_at - timedelta(hours=1)) < timedelta(minutes=1)

    stored = contents(target)
    report = run_import(tmp_path, database_url, database=target, project=None, status=1)
    assert "0 store items imported, 121 unchanged" in report and contents(target) == stored


def test_embeddings_are_copied_and_not_paid_for_again(target, tmp_path):
    source = f"sqlite:///{tmp_path / 'stock.db'}"
    with stock_store(source) as stock:
        stock.setup()
        stock.put(("notes",), "unindexed", {"text": "bbb"})
        # The store's own index needs a Python that can load extensions into SQLite.
        stock.conn.executescript(VECTOR_MIGRATIONS[0])
        for text in ("aaa", "bbb"):
            stock.put(("notes",), text, {"text": text})
            row = "notes", text, "text", serialize_float32(Letters().embed_query(text))
            stock.conn.execute("INSERT INTO store_vectors VALUES (?, ?, ?, ?, 0, 0)", row)

    run_import(tmp_path, source, database=target, project=indexed_project(tmp_path))

    assert nearest(target, "b") == [("bbb", 1), ("aaa", 0), ("unindexed", None)]
    assert not (tmp_path / "embedded").exists()


def test_items_without_embeddings_get_the_projects_once(target, tmp_path):
    source, project = f"sqlite:///{tmp_path / 'stock.db'}", indexed_project(tmp_path)
    with stock_store(source) as stock:
        stock.setup()
        for text in ("aaa", "bbb", "refused"):
            stock.put(("notes",), text, {"text": text})
    run_import(tmp_path, source, "--dry-run", database=target, project=project)
    assert not (tmp_path / "embedded").exists()

    report = run_import(tmp_path, source, database=target, project=project, status=1)
    assert "failed store item notes/refused: The store's embedding model failed" in report
    assert nearest(target, "b") == [("bbb", 1), ("aaa", 0)]
    (tmp_path / "embedded").unlink()
    run_import(tmp_path, source, database=target, project=project, status=1)
    assert (tmp_path / "embedded").read_text() == "refused\n"


def test_options_that_do_not_fit_the_source_are_refused(target, tmp_path):
    source = f"sqlite:///{tmp_path / 'stock.db'}"
    with stock_store(source) as stock:
        stock.setup()
        stock.put(("notes",), "key", {})
    for arguments, cause in [
        (["--owner-key", "owner"], "only Aegra's database keeps owners"),
        (["--header", "a: b"], "the source is a database"),
        (["--without", "store", "thread"], "if you name threads"),
        (["--without", "hidden-subgraphs"], "every checkpoint comes"),
    ]:
        assert cause in run_import(tmp_path, source, *arguments, project=None, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["stock.db"]
    project = variant(tmp_path, store={"path": "./own.py:store"})
    report = run_import(tmp_path, source, database=target, project=project, status=1)
    assert "1 store item: the project has a store of its own" in report
