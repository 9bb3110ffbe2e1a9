"""Any value comes back from its nodes as LangGraph's serializer would give it back."""

import hashlib
import random
from datetime import UTC, datetime
from uuid import UUID

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Overwrite, Send

from deerflow import jsonio
from deerflow.errors import DamagedDataError
from deerflow.langgraph_private import message_fields
from deerflow.persistence import tables
from deerflow.persistence.columns import PackedName
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import lock_thread
from deerflow.persistence.values import compression, ids, objects
from deerflow.persistence.values.decoding import build, decode
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.nodes import items_of
from deerflow.persistence.values.space import Record, SpaceCache
from deerflow.persistence.values.templates import make_template, render
from deerflow.persistence.values.workspace import Workspace

SERDE = JsonPlusSerializer()
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)

texts = st.text(max_size=5) | st.text(min_size=1, max_size=3).map(lambda text: text * 400)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False)
messages = st.builds(HumanMessage, texts, id=st.just("h")) | st.builds(
    AIMessage, st.lists(st.fixed_dictionaries({"text": texts}), max_size=2), id=st.just("a")
)
others = st.sampled_from([b"\0", (1, 2), {1: 2}, {3}, datetime(2020, 1, 1, tzinfo=UTC)])
values = st.recursive(
    scalars | texts | messages | others,
    lambda inner: (
        st.lists(inner, max_size=20)
        | st.dictionaries(st.text(max_size=3), inner, max_size=12)
        | st.builds(Overwrite, inner)
        | st.builds(Send, st.just("node"), inner)
    ),
    max_leaves=30,
)


def stock(value):
    return SERDE.loads_typed(SERDE.dumps_typed(value))


def test_a_value_survives_the_database():
    with Database("sqlite://") as database:

        @SEEDED
        @given(values)
        def check(value):
            space = database.spaces["t"]
            record = Record([Encoder(Workspace(space, SERDE)).encode(value, "channel")])

            def store_and_load(transaction):
                thread = lock_thread(transaction, "t")
                objects.store(transaction, thread, space, record.nodes)
                cold = SpaceCache(2**30)["t"]
                return objects.open_record(transaction, thread, cold, record.data())[0]

            assert repr(build(database.write(store_and_load), SERDE)) == repr(stock(value))

        check()


edits = st.lists(st.tuples(st.sampled_from("+-=!>"), st.integers(0, 99)), max_size=40)


@SEEDED
@given(edits)
def test_a_list_is_followed_through_any_edits(edits):
    """`>` ends a run, and the next one is lent its objects."""
    space = SpaceCache(2**30)["t"]
    workspace = Workspace(space, SERDE)
    items = [AIMessage(str(n), id=str(n)) for n in range(12)]
    ref, stored = Encoder(workspace).encode(items, "c"), stock(items)
    for edit, number in edits:
        at = number % len(items)
        if edit == "+":
            items += [AIMessage("new", id=f"n{n}") for n in range(number % 11)]
        elif edit == "-" and len(items) > 1:
            del items[at]
        elif edit == "=":
            items[at] = AIMessage("other", id=str(number))
        elif edit == "!":
            items[at].response_metadata.setdefault("seen", []).append(number)
        elif edit == ">":
            items[at].content = "an edit that is never stored"
            workspace = Workspace(space, SERDE, workspace.mirrors)
            items = decode(workspace, ref, ("", "c"))
            assert items == stored
            assert len(set(map(id, items))) == len(items)
        ref, stored = Encoder(workspace).encode(items, "c"), stock(items)
        assert build(ref, SERDE) == stored
        assert ref is Encoder(Workspace(space, SERDE)).encode(stored, "c")


@SEEDED
@given(values)
def test_a_template_renders_the_json_of_its_value(value):
    encoder = Encoder(Workspace(SpaceCache(2**30)["t"], SERDE))
    state = {"key": value}
    assert render(make_template(encoder, state), SERDE) == jsonio.dumps(state)


class Cited(AIMessage):
    sources: list[str] = []


def edited(message, **fields):
    message.__dict__.update(fields)
    return message


RAW_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize("text", ["short", "é" * 200, [{"type": "text", "text": "é" * 200}]])
@pytest.mark.parametrize(
    "make",
    [
        lambda text: HumanMessage(text, name="ann", custom={1: b"\0"}),
        lambda text: AIMessage(text, tool_calls=[{"name": "f", "args": {"x": 1.5}, "id": "1"}]),
        lambda text: AIMessage(text, response_metadata={"at": datetime(2020, 1, 1), "ids": {3}}),
        lambda text: ToolMessage(text, tool_call_id="1", artifact=HumanMessage("inner")),
        lambda text: Cited(text, sources=["a"]),
        lambda text: edited(AIMessage(text), tool_calls=[{"name": "f", "args": {}, "id": "1"}]),
        lambda text: edited(AIMessage(text), additional_kwargs={"tool_calls": [RAW_CALL]}),
    ],
)
def test_a_stored_message_renders_as_the_message_that_it_loads_as(make, text):
    encoder = Encoder(Workspace(SpaceCache(2**30)["t"], SERDE))
    state = {"messages": [make(text)]}
    assert render(make_template(encoder, state), SERDE) == jsonio.dumps(stock(state))


def test_a_plain_message_is_rendered_without_being_built():
    message = AIMessage("hi")
    assert message_fields(*SERDE.dumps_typed(message)) == message.model_dump()
    assert message_fields(*SERDE.dumps_typed([message])) is None


def test_numpy_values_are_rendered():
    value = {"vector": np.array([[1, 2]]), "score": np.float64(0.5), "ok": np.True_}
    assert jsonio.dumps(value) == b'{"vector":[[1,2]],"score":0.5,"ok":true}'


def test_the_compression_dictionary_is_that_of_the_format():
    digest = hashlib.sha256(compression._COMMON.as_bytes()).hexdigest()
    assert digest == "e969d905974efa7fb60ef4166e9215a009705cca430ce1e0ea53b30676345b7d"


uuids = st.uuids().map(str) | st.just(str(UUID(int=0)))
names = (
    uuids
    | st.text("0af-Gé", max_size=9)
    | st.builds(lambda u, n, t: u[:n] + t, uuids, st.integers(0, 36), st.text("0f-g", max_size=2))
)


@SEEDED
@given(st.lists(names, max_size=8))
def test_packed_names_come_back_and_sort_as_their_text(names):
    pack, unpack = PackedName().bind_processor(None), PackedName().result_processor(None, None)
    assert [unpack(packed) for packed in sorted(map(pack, names))] == sorted(names)


@SEEDED
@given(names | st.from_regex(r"0{22}[0-9]{10}\.[0-9a-fA]{8}\n?", fullmatch=True) | scalars)
def test_a_shortened_id_is_read_as_it_was(value):
    data = Record([ids.short(value)]).data()
    assert SpaceCache(2**30)["t"].open(data) == ([value], [])


def stored_texts(database, texts):
    record = Record([Encoder(Workspace(database.spaces["t"], SERDE)).encode(texts, "c")])
    database.write(
        lambda t: objects.store(t, lock_thread(t, "t"), database.spaces["t"], record.nodes)
    )
    return record


@pytest.mark.parametrize("others", [0, 1500], ids=["scanned", "looked up"])
def test_a_long_list_is_read_whole_or_not_at_all(database_url, others):
    texts = [f"{n} " * (50 if n % 100 else 5000) for n in range(300)]
    texts[7] = random.Random(0).randbytes(9000).hex()
    with Database(database_url) as database:
        record = stored_texts(database, texts)
        stored_texts(database, [f"other {n} " * 20 for n in range(others)])

        def read(transaction):
            thread, cold = lock_thread(transaction, "t"), SpaceCache(2**30)["t"]
            return build(objects.open_record(transaction, thread, cold, record.data())[0], SERDE)

        assert database.write(read) == texts
        lost = items_of(record.nodes[0])[150].address
        database.write(lambda t: t.execute(tables.objects.delete().filter_by(digest=lost)))
        with pytest.raises(DamagedDataError, match=f"{lost.hex()} is missing"):
            database.write(read)
