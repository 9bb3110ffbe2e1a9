"""Any value comes back from its nodes as LangGraph's serializer would give it back."""

import hashlib
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Overwrite, Send

from deerflow import jsonio
from deerflow.langgraph_private import message_fields
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import lock_thread
from deerflow.persistence.values import compression, objects
from deerflow.persistence.values.decoding import build, decode
from deerflow.persistence.values.encoding import Encoder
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
    assert digest == "46172bdee3ff6c1757a5b465da9100739813977331062bfe735b456af91ff4d1"
