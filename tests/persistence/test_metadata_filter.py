"""A handler's filter means the same in Python and in a query, and pages stay right."""

import asyncio
import random

import pytest

from deerflow.persistence.assistants import AssistantStore, Definition
from deerflow.persistence.database import Database
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.thread_meta import search
from deerflow.persistence.thread_meta.base import NewThread, ThreadQuery
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore

ODD = '100% "é\\_/\0'
VALUES = [
    ODD,
    "ada",
    "bob",
    "",
    1,
    True,
    None,
    [],
    ["ada"],
    ["ada", "bob"],
    [["ada"]],
    {},
    {"a": "ada"},
]


@pytest.mark.parametrize(
    ("wanted", "admitted"),
    [
        ("ada", ["ada"]),
        ({"$eq": 1}, [1]),
        (None, [None]),
        (["ada"], [["ada"]]),
        ({}, [{}]),
        ({"$contains": "ada"}, [["ada"], ["ada", "bob"]]),
        ({"$contains": ["bob", "ada"]}, [["ada", "bob"]]),
    ],
)
def test_what_a_condition_admits(wanted, admitted):
    scope = MetadataFilter.parse({"key": wanted})
    assert repr([value for value in VALUES if scope.admits({"key": value})]) == repr(admitted)
    assert not scope.admits({})


def test_or_and_and_nest():
    either = {"$or": [{"owner": "ada"}, {"$and": [{"team": "a"}, {"open": True}]}]}
    scope = MetadataFilter.parse({"org": "acme", **either})
    assert scope.admits({"org": "acme", "owner": "ada"})
    assert scope.admits({"org": "acme", "team": "a", "open": True})
    assert not scope.admits({"org": "acme", "team": "a"})
    assert not scope.admits({"owner": "ada"})
    assert not MetadataFilter.parse({"$or": []}).admits({})


@pytest.mark.parametrize(
    "given",
    [{"$not": {}}, {"a": {"$in": [1]}}, {"$or": {}}, {"$and": [{"$or": [{}, {}]}] * 9}],
)
def test_a_filter_that_is_not_understood_is_refused(given):
    with pytest.raises(ValueError, match=r"neither|list|at most"):
        MetadataFilter.parse(given)


def some_filter(dice, depth=0):
    if depth < 2 and dice.random() < 0.5:
        parts = [some_filter(dice, depth + 1) for _ in range(dice.randrange(4))]
        return {dice.choice(["$or", "$or", "$and"]): parts}
    return {dice.choice("xy"): {dice.choice(["$eq", "$contains"]): dice.choice(VALUES)}}


def test_a_search_finds_what_the_filter_admits(database_url, monkeypatch):
    monkeypatch.setattr(search, "_FEW", 8)  # so that both ways to use the index are taken
    dice = random.Random(6)
    threads = {f"{n:02}": {key: dice.choice(VALUES) for key in "xy"} for n in range(60)}
    for metadata in threads.values():
        metadata["side"] = dice.randrange(2)

    async def check(store, assistants):
        for name, metadata in threads.items():
            await assistants.create(name, Definition("graph", metadata=metadata))
        await asyncio.gather(*(store.create(NewThread(*each)) for each in threads.items()))
        for _ in range(120):
            scope = MetadataFilter.parse(given := some_filter(dice))
            own = dice.choice([{}, {"side": 1}])
            ids = [i for i, held in threads.items() if scope.admits(held) and held | own == held]
            query = ThreadQuery(own, sort_by="thread_id", descending=False, scope=scope)
            query.limit, query.offset = 3, dice.randrange(3)
            page = await store.search(query)
            assert [each["thread_id"] for each in page.threads] == ids[query.offset :][:3], given
            assert page.has_more == (len(ids) > query.offset + 3), given
            assert await store.count(query) == len(ids), given
            found = {each.assistant_id for each in await assistants.all(scope)}
            assert found == {i for i, held in threads.items() if scope.admits(held)}, given

    with Database(database_url) as database:
        asyncio.run(check(SqlThreadMetaStore(database), AssistantStore(database)))
