"""Objects come back as what they were, or the log says that they will not."""

import dataclasses
import sys
import uuid
from collections import Counter, deque
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import numpy as np
import pydantic
import pytest
import structlog
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, Field, model_validator
from support.savers import THREAD, one_node
from support.untidy_state import Counted, Note, Row

from deerflow.checkpoint import SqlSaver
from deerflow.errors import UnserializableError
from deerflow.persistence.values import classes, tracking
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.space import SpaceCache
from deerflow.persistence.values.templates import make_template
from deerflow.persistence.values.workspace import Workspace

T = TypeVar("T")


class Box(TypedDict, total=False):
    item: Any


class Page(BaseModel, Generic[T]):
    items: list[T]


def page_of(number):
    """Pydantic puts `Page[int]` in the module only if it is named at the top level."""
    return Page[int](items=[number])


@dataclasses.dataclass
class Totalled:
    prices: list
    total: int = dataclasses.field(init=False, default=0)


class Score(NamedTuple):
    value: Any


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(classes, "_checked", set())
    monkeypatch.setattr(classes, "_warned_of", set())
    with structlog.testing.capture_logs() as logs:
        yield logs


def reloaded(tmp_path, item):
    url = f"sqlite:///{tmp_path / 'saver.db'}"
    with SqlSaver.from_conn_string(url) as saver:
        one_node(Box, lambda _: {"item": item}, saver).invoke({}, THREAD)
    with SqlSaver.from_conn_string(url) as saver:
        return saver.get(THREAD)["channel_values"]["item"]


@pytest.mark.parametrize("text", ["short", "word " * 40, "word " * 8000])
def test_a_message_subclass_is_validated_with_its_text(tmp_path, text):
    for content in text, [{"type": "text", "text": text}]:
        message = reloaded(tmp_path, [Counted(content)])[0]
        assert (type(message), message.content, message.characters) == (Counted, content, len(text))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: [x] * 12,
        lambda x: {x: {"value": x}},
        lambda x: Row("text", x),
        lambda x: Note(text=[x], extra=x),
        lambda x: Score(deque([x])),
        lambda x: {x},
        lambda x: AIMessage("text " * 40, id="1", response_metadata={"score": x}),
    ],
)
def test_a_numpy_scalar_is_stored_as_its_number(tmp_path, wrap):
    for scalar, number in (np.float64(1.5), 1.5), (np.int8(2), 2), (np.True_, True):
        assert repr(reloaded(tmp_path, wrap(scalar))) == repr(wrap(number))


@pytest.mark.parametrize(
    ("item", "name", "path"),
    [
        ({"votes": Counter("ab")}, "Counter", "item['votes']"),
        ([page_of(1)] * 12, "Page[int]", "item[0]"),
        (Row("text", Totalled([1])), "Totalled", "item.price"),
        (
            ToolMessage("", tool_call_id="1", artifact=[Document("a")]),
            "Document",
            "item.artifact[0]",
        ),
    ],
)
def test_a_class_that_comes_back_as_a_dict_is_named_once(tmp_path, warnings, item, name, path):
    for _ in range(2):
        reloaded(tmp_path, item)
    assert [(w["type"].rpartition(".")[2], w["channel"], w["path"]) for w in warnings] == [
        (name, "item", path)
    ]


def test_classes_that_come_back_are_not_named(tmp_path, warnings):
    reloaded(tmp_path, [Row("a", (1, 2)), Note(text={1}), Score(1), Counted("a"), Document("a")])
    assert warnings == []


def test_a_class_is_named_when_it_is_stored_and_not_when_it_is_streamed(warnings):
    encoder = Encoder(Workspace(SpaceCache(2**30)["t"], JsonPlusSerializer()))
    votes = [Counter("ab") for _ in range(12)]
    make_template(encoder, {"votes": votes})
    assert warnings == []
    encoder.encode(votes, "votes")
    assert [warning["path"] for warning in warnings] == ["votes[0]"]


def test_a_numpy_that_is_being_imported_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", ModuleType("numpy"))
    assert not classes.is_numpy_number(AIMessage("hi"))


@dataclasses.dataclass
class Job:
    steps: int

    def __post_init__(self):
        self.queue = list(range(self.steps))


def test_an_attribute_that_is_no_field_is_watched_too():
    job = Job(3)
    watch = tracking.watch(job)
    assert watch.holds()
    job.queue.pop()
    assert not watch.holds()


class Plan(BaseModel):
    steps: list[dict]
    current: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def point(self):
        self.current = self.steps[0]
        return self


def test_validators_run_at_each_load():
    with SqlSaver.from_conn_string("sqlite://") as saver:
        one_node(Box, lambda _: {}, saver).invoke({"item": Plan(steps=[{"a": 1}])}, THREAD)
        for _ in range(3):
            plan = saver.get(THREAD)["channel_values"]["item"]
            assert plan.current is plan.steps[0]


class Ticket(BaseModel):
    title: str


def test_a_field_that_a_class_has_gained_is_stored_at_the_next_write(tmp_path, monkeypatch):
    reloaded(tmp_path, [Ticket(title="a " * 40)] * 12)
    fields = {"title": (str, ...), "id": (uuid.UUID, Field(default_factory=uuid.uuid4))}
    newer = pydantic.create_model("Ticket", __module__=__name__, **fields)
    monkeypatch.setitem(globals(), "Ticket", newer)
    seen = []
    for _ in range(2):
        with SqlSaver.from_conn_string(f"sqlite:///{tmp_path / 'saver.db'}") as saver:
            seen.append(one_node(Box, lambda state: state, saver).invoke({}, THREAD))
    assert seen[0] == seen[1]


def test_nesting_that_the_serializer_would_refuse_is_refused(tmp_path):
    nested = []
    for _ in range(257):
        nested = [nested]
    with pytest.raises(UnserializableError, match="Recursion limit"):
        reloaded(tmp_path, nested)
