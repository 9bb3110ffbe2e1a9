"""The long-term store, as a library and through a server."""

import asyncio
import random
import signal
import string
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from langgraph.store.base import GetOp, PutOp, ensure_embeddings
from langgraph.store.memory import InMemoryStore
from support.servers import eventually
from support.variants import rows_in, runtime_on, variant

from deerflow.errors import ConfigError, InvalidInputError, UnavailableError, UnserializableError
from deerflow.persistence.database import Database
from deerflow.persistence.store import SqlStore
from deerflow.persistence.store.vectors import SemanticIndex
from deerflow.persistence.tables import store_items

N = ("n",)


def letters(texts):
    return [[text.count(letter) for letter in string.ascii_lowercase] for text in texts]


@pytest.fixture
def database(database_url):
    with Database(database_url) as database:
        yield database


def indexed(database, embed=letters, dims=26):
    return SqlStore(database, index=SemanticIndex(ensure_embeddings(embed), dims, ["text"]))


def keys(items):
    return [item.key for item in items]


def pass_minutes(database, minutes):
    earlier = store_items.c.expires_at.op("-")(sa.literal(minutes * 60_000_000, sa.BigInteger))
    database.write(lambda t: t.execute(sa.update(store_items).values(expires_at=earlier)))


def test_a_filter_has_operators_in_a_list_and_fields_with_a_dollar(database):
    store = SqlStore(database)
    store.put(N, "a", {"$schema": "note", "sizes": [1, 2], "links": [{"$ref": "b"}]})
    for wanted in [{"sizes": [{"$gt": 0}, 2]}, {"$schema": "note"}, {"links": [{"$ref": "b"}]}]:
        assert keys(store.search(N, filter=wanted)) == ["a"]
    for sizes in [[{"$gt": 1}, 2], [{"$gt": 0}]]:
        assert store.search(N, filter={"sizes": sizes}) == []


def test_it_answers_as_langgraphs_own_store_does(database):
    ours, theirs, draw = SqlStore(database), InMemoryStore(), random.Random(1)

    def path(labels, least):
        return tuple(draw.choices(labels, k=draw.randint(least, 3)))

    labels = ["a", "ab", "a b", "%", "é"]
    filters = [None, {"n": 2}, {"n": {"$gte": 1, "$lt": 3}}, {"n": {"$ne": 0}}, {"gone": None}]
    filters += [{"in": {"tags": ["x"]}}, {"in": {"tags": ["x"]}, "n": {"$lte": "2"}}]
    for _ in range(80):
        value = {"n": draw.randrange(4), "in": {"tags": draw.choice([["x"], ["x", "y"]])}}
        op = PutOp(path(labels, 1), draw.choice("kl"), value)
        ours.batch([op]), theirs.batch([op])
    for _ in range(60):
        prefix, wanted = path(labels, 0)[:2], draw.choice(filters)
        found = [
            {(i.namespace, i.key): i.value for i in s.search(prefix, filter=wanted, limit=999)}
            for s in (ours, theirs)
        ]
        assert found[0] == found[1]
        listing = {
            "prefix": path([*labels, "*"], 0)[:2],
            "suffix": path([*labels, "*"], 0)[:1],
            "max_depth": draw.choice([None, 1, 2]),
            "limit": draw.choice([2, 100]),
            "offset": draw.randrange(2),
        }
        assert ours.list_namespaces(**listing) == theirs.list_namespaces(**listing)


def test_an_overwrite_keeps_the_creation_time_and_comes_first(database):
    store = SqlStore(database)
    for key in "abc":
        store.put(N, key, {"v": 1})
    before = store.get(N, "a")
    store.put(N, "a", {"v": 1, "w": 2})
    after = store.get(N, "a")
    assert after.created_at == before.created_at < after.updated_at
    assert keys(store.search(N)) == ["a", "c", "b"]
    for wanted in (None, {"v": 1}):
        assert keys(store.search(N, filter=wanted, limit=1, offset=1)) == ["c"]
    for key in "abc":
        store.delete(N, key)
    assert (store.get(N, "a"), store.list_namespaces()) == (None, [])


def test_comparisons_skip_values_of_another_kind(database):
    store = SqlStore(database)
    values = {"nine": 9, "ten": 10, "date": "2030-01-02", "true": True, "one": 1, "list": [11]}
    store.batch([PutOp(N, key, {"v": v}) for key, v in values.items()] + [PutOp(N, "none", {})])
    assert keys(store.search(N, filter={"v": {"$gt": 9}})) == ["ten"]
    assert keys(store.search(N, filter={"v": {"$gt": "2030-01-01"}})) == ["date"]
    assert keys(store.search(N, filter={"v": True})) == ["true"]


def test_odd_text_and_numbers_round_trip(database):
    store, value = SqlStore(database), {"a\0b": "c\0d", "big": 2**70, "": "😀"}
    store.put(("ü/%_",), "k\0", value | {"at": datetime(2030, 1, 1, tzinfo=UTC)})
    assert store.get(("ü/%_",), "k\0").value == value | {"at": "2030-01-01T00:00:00Z"}
    assert keys(store.search((), filter={"a\0b": "c\0d"})) == ["k\0"]
    longest = random.Random(1).randbytes(999).hex()
    store.put(N, longest, {})
    assert store.get(N, longest).value == {}


def test_a_batch_with_a_bad_item_stores_nothing(database):
    store = SqlStore(database)
    for bad, error in [
        (PutOp(N, "b", {"v": object()}), UnserializableError),
        (PutOp(N, "b" * 2000, {}), InvalidInputError),
        (PutOp(N, "b", {}, ttl=-1), InvalidInputError),
    ]:
        with pytest.raises(error):
            store.batch([PutOp(N, "a", {}), bad])
    assert store.search(()) == []


def test_batches_that_cross_do_not_deadlock(database):
    store = SqlStore(database)

    def write(seed):
        order = random.Random(seed).sample(range(8), 8)
        ops = [GetOp(N, str(key)) for key in order]
        store.batch(ops + [PutOp(N, str(key), {"by": seed}, ttl=5) for key in order[:6]])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(24)))
    assert len(store.search(N)) == 8


def test_an_item_expires_unless_it_is_read(database):
    store = SqlStore(database, ttl={"default_ttl": 60})
    for key in ("got", "found", "peeked", "forgotten"):
        store.put((key,), "k", {})
    store.put(("kept",), "k", {}, ttl=None)
    pass_minutes(database, 40)
    assert store.get(("got",), "k") and store.search(("found",))
    assert store.get(("peeked",), "k", refresh_ttl=False)
    pass_minutes(database, 40)
    assert store.list_namespaces() == [("found",), ("got",), ("kept",)]
    assert (store.get(("peeked",), "k"), store.search(("peeked",))) == (None, [])

    store.put(("peeked",), "k", {})
    again = store.get(("peeked",), "k")
    assert again.updated_at - again.created_at == timedelta(0)
    asyncio.run(store.sweep_ttl())
    assert len(database.read(lambda t: t.execute(sa.select(store_items)).all())) == 4


def test_a_query_ranks_items_by_their_nearest_text(database):
    store = indexed(database)
    store.put(N, "near", {"text": "aab", "kind": 1})
    store.put(N, "far", {"text": "zzz", "other": "aaa", "kind": 2})
    store.put(N, "fields", {"parts": ["zz", "a"], "kind": 1}, index=["parts[*]"])
    store.put(N, "unindexed", {"text": "a", "kind": 2}, index=False)
    store.put(("elsewhere",), "k", {"text": "a"})
    found = store.search(N, query="a")
    assert keys(found) == ["fields", "near", "far", "unindexed"]
    assert [item.score for item in found] == [1, pytest.approx(2 / 5**0.5), 0, None]
    assert keys(store.search(N, query="a", filter={"kind": 2})) == ["far", "unindexed"]
    assert keys(asyncio.run(store.asearch(N, query="a", offset=1, limit=2))) == ["near", "far"]

    store.put(N, "fields", {"parts": ["a"]}, index=False)
    assert keys(store.search(N, query="a", limit=1)) == ["near"]


def test_a_query_sees_every_item_of_a_large_namespace(database):
    store = indexed(database)
    texts = {f"{n:04}": "a" if n in (3, 1100) else "ab" for n in range(1200)}
    store.batch([PutOp(N, key, {"text": text}) for key, text in texts.items()])
    assert keys(store.search(N, query="a", limit=4)) == ["0003", "1100", "0000", "0001"]


def test_vectors_of_another_size_are_refused_or_left_unscored(database):
    with pytest.raises(UnavailableError, match=r"1 x 3 numbers .* got 1 x 26"):
        indexed(database, dims=3).put(N, "bad", {"text": "a"})
    indexed(database).put(N, "old", {"text": "a"})
    smaller = indexed(database, lambda texts: [[1, 0] for _ in texts], dims=2)
    smaller.put(N, "new", {"text": "a"})
    assert [(i.key, i.score) for i in smaller.search(N, query="a")] == [("new", 1), ("old", None)]


def first_match(tmp_path, embed):
    async def main():
        index = {"embed": embed, "dims": 26, "fields": ["text"]}
        async with runtime_on(f"sqlite:///{tmp_path}/t.db", store={"index": index}) as runtime:
            for text in ("abc", "xyz"):
                await runtime.store.aput(N, text, {"text": text})
            return (await runtime.store.asearch(N, query="xyz"))[0].key

    return asyncio.run(main())


@pytest.mark.parametrize("embed", ["./service_parts.py:letters", "service_parts:model"])
def test_embed_names_a_function_or_a_model(tmp_path, embed):
    assert first_match(tmp_path, embed) == "xyz"


@pytest.mark.parametrize(
    ("embed", "cause"),
    [
        ("nobody:model-1.5", "openai"),
        ("./missing.py:embed", "does not exist"),
        ("./service_parts.py:number", "neither a function"),
    ],
)
def test_an_embedding_model_that_cannot_be_loaded_stops_the_start(tmp_path, embed, cause):
    with pytest.raises(ConfigError, match=rf"(?s)store\.index\.embed.*{cause}"):
        first_match(tmp_path, embed)


def test_sync_nodes_async_nodes_and_clients_share_one_index(shared_server):
    sdk, user = shared_server("services").sdk, uuid.uuid4().hex
    sdk.store.put_item(["graph", user], "client", {"note": "ab"}, index=["note"])
    result = sdk.runs.wait(None, "remember", input={"log": [user]})
    assert result == {"log": [user, "sync", "client"], "seen": ["sync", "client", "async"]}
    (best,) = sdk.store.search_items(["graph", user], query="b", limit=1)["items"]
    assert (best["key"], best["score"], best["value"]) == ("async", 1, {"text": "bbb"})


ITEM = {"namespace": ["refused"], "key": "k", "value": {}}


@pytest.mark.parametrize(
    ("method", "path", "body", "detail"),
    [
        ("PUT", "items", ITEM | {"namespace": []}, "namespace"),
        ("PUT", "items", ITEM | {"namespace": ["refused", "a.b"]}, "namespace.1: a label"),
        ("PUT", "items", ITEM | {"namespace": ["refused", "a\0"]}, "namespace.1: a label"),
        ("PUT", "items", ITEM | {"namespace": ["langgraph"]}, "namespace: the first"),
        ("PUT", "items", ITEM | {"value": [1]}, "value"),
        ("PUT", "items", ITEM | {"ttl": 1e300}, "ttl"),
        ("PUT", "items", ITEM | {"key": "k" * 3000}, "namespace and key"),
        ("GET", "items?namespace=a..b&key=k", None, "namespace: a label"),
        ("DELETE", "items", {"namespace": ["a"]}, "key"),
        ("POST", "items/search", {"filter": {"a": {"$near": 1}}}, "filter: '$near'"),
        ("POST", "items/search", {"filter": {"$or": [{"a": 1}]}}, "filter: '$or'"),
        ("POST", "items/search", {"filter": {"a": {"b": {"$not": 1}}}}, "filter: '$not'"),
        ("POST", "items/search", {"filter": {"a": [{"b": {"$in": [1]}}]}}, "filter: '$in'"),
        ("POST", "items/search", {"filter": {"a": {"$gt": [1]}}}, "filter: $gt"),
        ("POST", "items/search", {"limit": -1}, "limit"),
        ("POST", "namespaces", {"max_depth": 0}, "max_depth"),
    ],
)
def test_bad_input_is_refused_with_its_field(shared_server, method, path, body, detail):
    server = shared_server("services")
    response = server.http.request(method, f"/store/{path}", json=body)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(detail)
    assert server.sdk.store.search_items(["refused"])["items"] == []


def test_items_outlive_a_kill_and_expired_ones_are_swept(serve, tmp_path):
    ttl = {"default_ttl": 0.002, "sweep_interval_minutes": 0.001, "refresh_on_read": False}
    server = serve(variant(tmp_path, store={"ttl": ttl}))
    server.sdk.store.put_item(["n"], "lasting", {"v": 1}, ttl=60)
    server.restart(signal.SIGKILL)
    server.sdk.store.put_item(["n"], "brief", {"v": 2})
    eventually(lambda: rows_in(tmp_path / "threads.db", "df_store_items") == 1)
    (item,) = server.sdk.store.search_items(["n"], query="there is no index")["items"]
    assert (item["key"], item["value"], item["score"]) == ("lasting", {"v": 1}, None)
    assert "`store.index` is not set" in server.log
