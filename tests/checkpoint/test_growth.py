"""What is stored, and what stays in memory, follows the new text for every shape of state."""

import base64
import dataclasses
import operator
import random
import weakref
from itertools import pairwise
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import MessagesState, add_messages
from pydantic import BaseModel
from support.savers import THREAD, copies_of, noise, one_node, stored_bytes

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver
from deerflow.errors import UnserializableError
from deerflow.persistence.values import reader, space
from deerflow.persistence.values.decoding import build, decode
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.nodes import items_of
from deerflow.persistence.values.templates import make_template, render
from deerflow.persistence.values.workspace import Workspace


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'saver.db'}"


class Box(TypedDict, total=False):
    item: Any


class Draft(TypedDict):
    body: Annotated[str, operator.add]


class ModelChat(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages] = []


@dataclasses.dataclass
class DataclassChat:
    messages: Annotated[list[AnyMessage], add_messages]


def reply(state):
    return {"messages": [AIMessage(noise(len(state.messages)))]}


def holding(wrap, unwrap):
    def node(state):
        texts = unwrap(state["item"]) if "item" in state else []
        return {"item": wrap([*texts, noise(len(texts))])}

    return Box, node


GROWING = {
    "string": (Draft, lambda state: {"body": noise(len(state["body"]))}),
    "model with a subgraph": (ModelChat, one_node(ModelChat, reply)),
    "dataclass with a subgraph": (DataclassChat, one_node(DataclassChat, reply)),
    "model of messages": holding(
        lambda texts: ModelChat(messages=[HumanMessage(text, id=text[:8]) for text in texts]),
        lambda chat: [message.content for message in chat.messages],
    ),
    "tuple": holding(tuple, list),
    "dict with number keys": holding(lambda texts: dict(enumerate(texts)), dict.values),
    "bytes": holding(lambda texts: " ".join(texts).encode(), lambda data: data.decode().split()),
    "newest first": holding(lambda texts: texts[::-1], lambda texts: texts[::-1]),
}


@pytest.mark.parametrize("shape", GROWING)
def test_size_grows_in_line_with_the_text(url, shape):
    schema, node = GROWING[shape]
    given, sizes = {"messages": []} if issubclass(schema, BaseModel | DataclassChat) else {}, [0]
    for _ in range(3):
        with SqlSaver.from_conn_string(url) as saver:
            graph = one_node(schema, node, saver)
            for _ in range(50):
                graph.invoke(given, THREAD, durability="sync")
            sizes.append(stored_bytes(saver))
    early, _, late = (after - before for before, after in pairwise(sizes))
    assert late < min(1.5 * early, 4 * 50 * 1000)


def test_a_message_in_a_model_is_stored_once(url):
    with SqlSaver.from_conn_string(url) as saver:
        graph = one_node(ModelChat, one_node(ModelChat, reply), saver)
        for turn in range(12):
            graph.invoke({"messages": [HumanMessage(noise(f"said {turn}", 100))]}, THREAD)
        assert copies_of(saver, noise("said 2", 100)) == copies_of(saver, noise(5)) == 1


def rows(count, width):
    return "".join(f"{number:06} {'the same words ' * width}\n" for number in range(count))


#: A file's text, and how it is kept.
FILES = {
    "random": (noise("file", 3_000_000), str, str),
    "rows of one length": (rows(6000, 12), str, str),
    "not ASCII": (
        "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9FFF), k=200_000))),
        str,
        str,
    ),
    "few distinct rows": (
        "".join(random.Random(0).choices(rows(20, 2).splitlines(True), k=30_000)),
        str,
        str,
    ),
    "begins like a URL": ("data: " + noise("file", 500_000), str, str),
    "bytes": (noise("file", 500_000), str.encode, bytes.decode),
    "lines": (rows(20_000, 2), str.splitlines, lambda lines: "\n".join(lines) + "\n"),
    "in a message": (noise("file", 500_000), AIMessage, lambda message: message.content),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_small_edit_of_one_of_two_files_costs_little(url, kind):
    class Desk(TypedDict):
        turn: int
        files: Annotated[dict, operator.or_]

    first, wrap, unwrap = FILES[kind]
    texts, costs = {"a": first, "b": first[::-1] + "\n"}, []

    def edit(state):
        path, rng = "ab"[state["turn"] % 2], random.Random(state["turn"])
        text = unwrap(state["files"][path]["content"])
        assert text.split() == texts[path].split()
        at = text.find("\n", at := rng.randrange(len(text))) + 1 or at
        texts[path] = text[:at] + rows(1, 12) + text[at:]
        return {"files": {path: {"content": wrap(texts[path])}}}

    files = {path: {"content": wrap(text)} for path, text in texts.items()}
    with SqlSaver.from_conn_string(url) as saver:
        one_node(Desk, lambda _: {}, saver).invoke({"files": files}, THREAD)
    for start in (0, 4):
        with SqlSaver.from_conn_string(url) as saver:
            for turn in range(start, start + 4):
                before = stored_bytes(saver)
                one_node(Desk, edit, saver).invoke({"turn": turn}, THREAD)
                costs.append(stored_bytes(saver) - before)
    assert max(costs) < 16_000


def test_one_entry_of_a_huge_dict_costs_little(url):
    entries = {f"src/file_{number}.py": noise(number, 40) for number in range(5000)}
    with SqlSaver.from_conn_string(url) as saver:
        graph, costs = one_node(Box, lambda _: {}, saver), []
        for turn in range(40):
            entries = entries | {f"src/file_{turn * 100}.py": "edited"}
            del entries[f"src/file_{turn * 100 + 1}.py"]
            before = stored_bytes(saver)
            assert graph.invoke({"item": entries}, THREAD) == {"item": entries}
            costs.append(stored_bytes(saver) - before)
    assert max(costs[1:]) < 16_000


def table(count):
    return [{"id": number, "name": noise(number, 8)} for number in range(count)]


@pytest.mark.parametrize("shape", [list, lambda rows: {str(n): row for n, row in enumerate(rows)}])
def test_many_rows_take_few_nodes_and_keep_their_edits(shape):
    """A node for each row would keep the event loop from every other stream."""
    workspace = Workspace(space.SpaceCache(2**30)["t"], JsonPlusSerializer())
    given = shape([*table(5000), (1, 2), {3: b"4"}, AIMessage("last", id="a")])
    ref = Encoder(workspace).encode(given, "rows")
    assert workspace.space.made < 2**20
    edited, other = (decode(workspace, ref, ("", "rows")) for _ in range(2))
    edited[2500 if shape is list else "2500"]["id"] = "edited"
    assert other == workspace.serde.loads_typed(workspace.serde.dumps_typed(given))
    assert Encoder(workspace).encode(other, "rows") is ref
    template = make_template(Encoder(workspace), {"rows": edited})
    assert render(template, workspace.serde) == jsonio.dumps({"rows": edited})
    with pytest.raises(UnserializableError, match=r"rows\['?5000'?\]"):
        Encoder(workspace).encode(shape([*table(5000), 2**64]), "rows")


@pytest.mark.parametrize(
    "items",
    [[{"role": "user", "content": "hi"}] * 5000, [0] * 4000 + ["long " * 1000] * 1000],
    ids=["a conversation in dicts", "large after small"],
)
def test_other_long_lists_keep_a_node_for_each_item(items):
    workspace = Workspace(space.SpaceCache(2**30)["t"], JsonPlusSerializer())
    last = items_of(Encoder(workspace).encode(items, "messages"))[-1]
    assert build(last, workspace.serde) == items[-1]


@pytest.mark.parametrize(
    ("first", "grow"),
    [
        (random.Random(0).choices(range(10), k=60_000), lambda old: [7, *old]),
        ({(n, n): noise(n, 200) for n in range(2000)}, lambda old: old | {(len(old), 0): "new"}),
        (table(20_000), lambda old: [*old, {"id": -1}]),
        (table(20_000), lambda old: [*old[:9000], {"id": -1}, *old[9000:]]),
    ],
    ids=["before small numbers", "to a dict with tuple keys", "after rows", "among rows"],
)
def test_an_addition_costs_little(url, first, grow):
    with SqlSaver.from_conn_string(url) as saver:
        graph = one_node(Box, lambda _: {}, saver)
        graph.invoke({"item": first}, THREAD)
        before = stored_bytes(saver)
        graph.invoke({"item": grow(first)}, THREAD)
        assert stored_bytes(saver) - before < 16_000
    with SqlSaver.from_conn_string(url) as saver:
        assert saver.get(THREAD)["channel_values"]["item"] == grow(first)


@pytest.mark.parametrize(
    "value",
    [
        ModelChat(messages=[HumanMessage(noise(n), id=str(n)) for n in range(20)]),
        {f"fact {n}": noise(n, 500) for n in range(20)},
        [{"body": noise(0, 20_000)}],
        tuple(map(noise, range(20))),
        table(5000),
        [7] * 5000,
    ],
    ids=["model", "dict", "short list", "tuple", "rows", "small numbers"],
)
def test_an_event_refers_to_the_state_that_it_shows(value):
    workspace = Workspace(space.SpaceCache(2**30)["t"], JsonPlusSerializer())
    template = make_template(Encoder(workspace), {"item": value})
    assert render(template, workspace.serde) == jsonio.dumps({"item": value})
    assert len(space.Record(template).body) < 100


def test_two_large_threads_in_turn_do_not_evict_each_other(url):
    with SqlSaver.from_conn_string(url, cache_bytes=1_500_000) as saver:
        graph = one_node(MessagesState, lambda _: {}, saver)
        for seed in range(10):
            graph.invoke({"messages": [image(seed)]}, {"configurable": {"thread_id": seed % 2}})
        assert saver.database.spaces.evictions == 0


def test_pruning_removes_text_that_its_successor_was_compressed_against(database_url):
    text = noise("before") + "{}" + noise("after")
    with SqlSaver.from_conn_string(database_url) as saver:
        graph = one_node(Box, lambda _: {}, saver)
        for middle in ("the password", "[removed]"):
            graph.invoke({"item": text.format(middle)}, THREAD)
        assert (copies_of(saver, "the password"), copies_of(saver, "[removed]")) == (1, 0)
        saver.prune(["t"])
        assert (copies_of(saver, "the password"), copies_of(saver, "[removed]")) == (0, 1)
    with SqlSaver.from_conn_string(database_url) as saver:
        assert saver.get(THREAD)["channel_values"]["item"] == text.format("[removed]")


def image(seed, prefix="data:image/png;base64,"):
    data = base64.b64encode(random.Random(seed).randbytes(150_000)).decode()
    return HumanMessage([{"type": "image_url", "image_url": {"url": prefix + data}}])


@pytest.mark.parametrize("prefix", ["data:image/png;base64,", ""])
def test_a_thread_larger_than_the_cache_is_not_read_again(url, prefix, monkeypatch):
    with SqlSaver.from_conn_string(url, cache_bytes=500_000) as saver:
        graph, cache = one_node(MessagesState, lambda _: {}, saver), saver.database.spaces
        for seed in range(20):
            graph.invoke({"messages": [image(seed, prefix)]}, THREAD)
        graph.invoke({"messages": "hi"}, THREAD)
        with monkeypatch.context() as patch:
            patch.delattr(reader.ObjectReader, "read")
            for turn in range(5):
                graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": str(turn)}})
                assert len(graph.invoke({"messages": "hi"}, THREAD)["messages"]) == 22 + turn
        assert cache.size <= 500_000 < cache.oversized.size

        kept = weakref.ref(cache.oversized)
        cache.expire()
        assert cache.oversized is kept()
        monkeypatch.setattr(space, "_OVERSIZED_SECONDS", -1)
        graph.get_state(THREAD)
        cache.expire()
        assert cache.oversized is None


def test_the_past_of_a_thread_does_not_stay_in_memory(url):
    with SqlSaver.from_conn_string(url, cache_bytes=2_000_000) as saver:
        graph, cache = one_node(Box, lambda _: {}, saver), saver.database.spaces
        for turn in range(60):
            graph.invoke({"item": noise(turn, 100_000)}, THREAD)
            assert cache.size <= 2_000_000
        assert (cache.oversized, cache.evictions) == (None, 0)
        items = [state.values.get("item") for state in graph.get_state_history(THREAD)]
        assert items[::3] == [noise(turn, 100_000) for turn in reversed(range(60))]


def test_a_long_list_of_large_objects_is_read_back_whole(url):
    texts = [noise(number // 2, 90_000) + str(number) for number in range(300)]
    texts += [image(seed).content for seed in range(10)]
    with SqlSaver.from_conn_string(url) as saver:
        one_node(Box, lambda _: {}, saver).invoke({"item": texts}, THREAD)
    with SqlSaver.from_conn_string(url, cache_bytes=0) as saver:
        assert saver.get(THREAD)["channel_values"]["item"] == texts
