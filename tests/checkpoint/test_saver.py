"""`SqlSaver` as a library, on both databases."""

import asyncio
import operator
import threading
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pytest
import sqlalchemy as sa
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel
from support.savers import THREAD, copies_of, noise, one_node, stored_bytes

from deerflow.checkpoint import SqlSaver
from deerflow.errors import ConfigError, DamagedDataError, UnserializableError
from deerflow.persistence import tables


@pytest.fixture
def saver(database_url):
    with SqlSaver.from_conn_string(database_url) as saver:
        yield saver


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'saver.db'}"


def answer(state):
    return {"messages": [AIMessage(noise(len(state["messages"])))]}


def extend(log, writes):
    return [*log, *(item for write in writes for item in write)]


class DeltaLog(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=1000)]


def test_every_capability_conforms(saver):
    @checkpointer_test(name="SqlSaver")
    async def factory():
        yield saver

    results = asyncio.run(validate(factory)).results
    assert {name: result.passed for name, result in results.items()} == dict.fromkeys(results, True)


def test_a_thread_is_whole_in_a_new_saver(database_url):
    with SqlSaver.from_conn_string(database_url) as saver:
        graph = one_node(MessagesState, answer, saver)
        for turn in range(12):
            graph.invoke({"messages": [HumanMessage(f"a\0b 👋 {noise(-turn, 200)}")]}, THREAD)
        before = list(graph.get_state_history(THREAD))

    async def read_again():
        async with SqlSaver.from_conn_string(database_url) as saver:
            graph = one_node(MessagesState, answer, saver)
            return [state async for state in graph.aget_state_history(THREAD)]

    assert len(before) == 36
    assert asyncio.run(read_again()) == before


def fan_out(state):
    return [Send("node", state)]


@pytest.mark.parametrize("shape", ["flat", "subgraph", "send"])
def test_a_message_is_stored_once_and_size_grows_in_line(sqlite_url, shape):
    with SqlSaver.from_conn_string(sqlite_url) as saver:
        node = one_node(MessagesState, answer) if shape == "subgraph" else answer
        builder = StateGraph(MessagesState).add_node("node", node)
        if shape == "send":
            builder.add_conditional_edges(START, fan_out)
        else:
            builder.add_edge(START, "node")
        graph, sizes = builder.compile(saver), []
        for turn in range(60):
            prompt = {"role": "user", "content": noise(f"prompt {turn}", 200)}
            graph.invoke({"messages": [prompt]}, THREAD)
            sizes.append(stored_bytes(saver))
        assert sizes[-1] < 2.2 * sizes[29]
        assert copies_of(saver, noise("prompt 7", 200)) == copies_of(saver, noise(15)) == 1


def test_a_file_is_stored_against_its_last_version(database_url):
    class Files(TypedDict):
        files: Annotated[dict, operator.or_]

    lines, versions = [noise(line, 80) for line in range(200)], []
    for turn in range(80):  # longer than the longest chain
        lines[turn] = noise(f"edit {turn}", 80)
        versions.append("\n".join(lines))
    for part in (versions[:40], versions[40:]):
        with SqlSaver.from_conn_string(database_url) as saver:
            graph = one_node(Files, lambda _: {}, saver)
            for text in part:
                graph.invoke({"files": {"main.py": text}}, THREAD)
    with SqlSaver.from_conn_string(database_url) as saver:
        graph = one_node(Files, lambda _: {}, saver)
        ends = [s for s in graph.get_state_history(THREAD) if not s.next]
        assert [state.values["files"]["main.py"] for state in ends] == versions[::-1]
        assert stored_bytes(saver) < sum(map(len, versions)) / 10
        saver.prune(["t"])
    with SqlSaver.from_conn_string(database_url) as saver:
        assert saver.get(THREAD)["channel_values"]["files"] == {"main.py": versions[-1]}


class Note(BaseModel):
    tags: list[str]


@dataclass
class Box:
    items: list


class Mixed(TypedDict):
    messages: Annotated[list, add_messages]
    things: Annotated[list, operator.add]


EDITS = {
    "content": lambda s: setattr(s["messages"][3], "content", "changed"),
    "id": lambda s: setattr(s["messages"][3], "id", "changed"),
    "nested": lambda s: s["messages"][0].additional_kwargs.update(flag=[1]),
    "extra field": lambda s: setattr(s["messages"][9], "mood", "odd"),
    "one of equal dicts": lambda s: s["things"][4]["done"].append(1),
    "model": lambda s: s["things"][10].tags.append("x"),
    "dataclass": lambda s: s["things"][11].items.append("x"),
    "message in a dict": lambda s: setattr(s["things"][12]["last"], "id", "changed"),
    "removal": lambda s: s["messages"].pop(0),
    "reordering": lambda s: s["things"].reverse(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_is_kept_as_a_stock_saver_keeps_it(sqlite_url, edit):
    def play(saver):
        def node(state):
            if len(state["messages"]) > 10:
                EDITS[edit](state)
            return {"messages": [AIMessage("ok", id=f"a{len(state['things'])}")], "things": [0]}

        graph = one_node(Mixed, node, saver)
        things = [{"done": []} for _ in range(10)] + [Note(tags=[]), Box([])]
        messages = [HumanMessage(noise(n, 200), id=f"h{n}") for n in range(10)]
        first = {"messages": messages, "things": [*things, {"last": AIMessage("", id="x")}]}
        graph.invoke(first, THREAD, durability="sync")
        graph.invoke({"messages": [], "things": []}, THREAD, durability="sync")
        return [repr(state.values) for state in graph.get_state_history(THREAD)]

    with SqlSaver.from_conn_string(sqlite_url) as saver:
        assert play(saver) == play(InMemorySaver())


def test_what_a_caller_is_given_is_its_own(sqlite_url):
    with SqlSaver.from_conn_string(sqlite_url) as saver:
        graph = one_node(MessagesState, answer, saver)
        graph.invoke({"messages": [HumanMessage(f"m{n}") for n in range(20)]}, THREAD)
        first, second = (graph.get_state(THREAD).values["messages"] for _ in range(2))
        first[0].additional_kwargs["spoiled"] = True
        assert second[0].additional_kwargs == {}
        assert graph.get_state(THREAD).values["messages"] == second


def test_a_late_answer_leaves_the_other_branch_alone(saver):
    graph = one_node(DeltaLog, lambda _: {"log": [interrupt("?")]}, saver)
    graph.invoke({"log": ["in"]}, THREAD)
    paused = graph.get_state(THREAD).config
    graph.invoke({"log": ["never mind"]}, THREAD)
    other = graph.get_state(THREAD).config
    assert graph.invoke(Command(resume="late"), paused) == {"log": ["in", "late"]}
    assert graph.get_state(other).values == {"log": ["in", "never mind"]}


def test_pruning_copying_and_deleting_runs_keep_a_delta_channel_whole(saver):
    graph = one_node(DeltaLog, lambda state: {"log": [len(state["log"])]}, saver)
    for run in "abc":
        graph.invoke({"log": [run]}, {"configurable": {"thread_id": "t", "run_id": run}})
    whole = {"log": ["a", 1, "b", 3, "c", 5]}
    saver.copy_thread("t", "copy")
    saver.delete_for_runs(["a"])
    assert graph.get_state(THREAD).values == whole
    saver.prune(["t"])
    assert [state.values for state in graph.get_state_history(THREAD)] == [whole]
    saver.delete_thread("t")
    assert graph.get_state({"configurable": {"thread_id": "copy"}}).values == whole


def test_deleting_a_run_takes_back_its_answer(saver):
    graph = one_node(DeltaLog, lambda _: {"log": [interrupt(1), interrupt(2)]}, saver)
    graph.invoke({"log": []}, THREAD)
    before = graph.get_state(THREAD)
    graph.invoke(Command(resume="x"), {"configurable": {"thread_id": "t", "run_id": "resume"}})
    assert graph.get_state(THREAD).interrupts[0].value == 2
    saver.delete_for_runs(["resume"])
    assert graph.get_state(THREAD) == before


@pytest.mark.parametrize("removal", ["delete", "keep_latest"])
def test_a_cache_is_not_trusted_after_another_process_has_deleted(database_url, removal):
    class Text(TypedDict):
        text: str

    with (
        SqlSaver.from_conn_string(database_url) as saver,
        SqlSaver.from_conn_string(database_url) as other,
    ):
        graph = one_node(Text, lambda _: {}, saver)
        graph.invoke({"text": noise(1)}, THREAD)
        graph.invoke({"text": "short"}, THREAD)
        other.prune(["t"], strategy=removal)
        assert copies_of(other, noise(1)) == 0
        graph.invoke({"text": noise(1)}, THREAD)
        assert other.get(THREAD)["channel_values"]["text"] == noise(1)


def test_threads_stay_whole_with_a_cache_too_small_for_one(database_url):
    with SqlSaver.from_conn_string(database_url, cache_bytes=20_000) as saver:
        graph = one_node(MessagesState, answer, saver)

        def talk(thread_id):
            for _ in range(8):
                graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": thread_id}})

        talkers = [threading.Thread(target=talk, args=[name]) for name in "abcd"]
        for talker in talkers:
            talker.start()
        for talker in talkers:
            talker.join()
        for name in "abcd":
            messages = graph.get_state({"configurable": {"thread_id": name}}).values["messages"]
            assert [m.content for m in messages[1::2]] == [noise(n) for n in range(1, 16, 2)]
        assert saver.database.spaces.size <= 20_000


def test_a_long_history_comes_in_pages(saver):
    class Count(TypedDict):
        n: int

    builder = StateGraph(Count).add_node("up", lambda s: {"n": s["n"] + 1}).add_edge(START, "up")
    graph = builder.add_conditional_edges("up", lambda s: "up" if s["n"] < 230 else []).compile(
        saver
    )
    graph.invoke({"n": 0}, THREAD | {"recursion_limit": 300})
    assert [row.metadata["step"] for row in saver.list(THREAD)] == list(range(230, -2, -1))
    assert len(list(saver.list(None, limit=150))) == 150
    assert [
        r.metadata["step"] for r in saver.list(THREAD, filter={"source": "input"}, limit=1)
    ] == [-1]


def test_a_value_that_cannot_be_stored_is_named(sqlite_url):
    def node(_):
        return {"messages": [AIMessage("", additional_kwargs={"handle": object()})]}

    with (
        SqlSaver.from_conn_string(sqlite_url) as saver,
        pytest.raises(UnserializableError) as error,
    ):
        one_node(MessagesState, node, saver).invoke({"messages": "hi"}, THREAD)
    assert "additional_kwargs['handle'], of type object" in str(error.value)
    assert "messages[" in str(error.value)


@pytest.mark.parametrize("damage", ["lose", "corrupt"])
def test_damage_is_an_error_and_never_a_shorter_conversation(database_url, damage):
    objects = tables.objects
    with SqlSaver.from_conn_string(database_url) as saver:
        one_node(MessagesState, answer, saver).invoke({"messages": "hi"}, THREAD)
        change = sa.delete(objects) if damage == "lose" else sa.update(objects).values(data=b"junk")
        saver.database.write(
            lambda t: t.execute(change.where(sa.func.length(objects.c.data) > 400))
        )
    with SqlSaver.from_conn_string(database_url) as saver, pytest.raises(DamagedDataError) as error:
        saver.get(THREAD)
    assert "of thread t is damaged" in str(error.value)


@pytest.mark.parametrize("column", ["checkpoint_id", "parent_id"])
@pytest.mark.parametrize("junk", ["ff" * 5, "ff" * 20, "ff" * 16 + "00ff"])
def test_a_damaged_id_is_an_error(saver, column, junk):
    one_node(MessagesState, answer, saver).invoke({"messages": "hi"}, THREAD)
    change = sa.update(tables.checkpoints).filter_by(checkpoint_id=saver.get(THREAD)["id"])
    change = change.values({column: sa.literal(bytes.fromhex(junk))})
    saver.database.write(lambda t: t.execute(change))
    for read in (saver.get, lambda config: [*saver.list(config)]):
        with pytest.raises(DamagedDataError, match="Thread t is damaged"):
            read(THREAD)


def test_what_was_pruned_is_stored_again_though_its_list_remains_as_a_base(database_url):
    messages = [HumanMessage(noise(n), id=str(n)) for n in range(64)]
    with SqlSaver.from_conn_string(database_url) as saver:
        graph = one_node(MessagesState, lambda _: {}, saver)
        graph.invoke({"messages": messages}, THREAD)
        graph.invoke({"messages": [HumanMessage(noise("edited"), id="63")]}, THREAD)
        saver.prune(["t"], strategy="keep_latest")
    with SqlSaver.from_conn_string(database_url) as saver:
        # The whole list as one write, so that the old message is reached through it alone.
        graph = one_node(MessagesState, lambda _: {"messages": messages}, saver)
        graph.invoke({"messages": []}, THREAD)
    with SqlSaver.from_conn_string(database_url) as saver:
        assert saver.get(THREAD)["channel_values"]["messages"] == messages


def test_an_encrypting_serializer_sees_every_value(sqlite_url):
    class Reversing:
        def encrypt(self, plaintext):
            return "reversed", plaintext[::-1]

        def decrypt(self, name, ciphertext):
            return ciphertext[::-1]

    class Secret(TypedDict):
        data: Any

    with SqlSaver.from_conn_string(sqlite_url, serde=EncryptedSerializer(Reversing())) as saver:
        data = {"password": ["hunter2", noise(1)]}
        one_node(Secret, lambda _: {}, saver).invoke({"data": data}, THREAD)
        assert saver.get(THREAD)["channel_values"]["data"] == data
        assert copies_of(saver, "hunter2") == 0 < copies_of(saver, "2retnuh")


def test_a_database_from_a_newer_version_is_refused(database_url):
    with SqlSaver.from_conn_string(database_url) as saver:
        newer = sa.text("UPDATE deerflow_schema SET version_num = '9999'")
        saver.database.write(lambda t: t.execute(newer))
    with pytest.raises(ConfigError, match="schema version 9999"):
        SqlSaver.from_conn_string(database_url)
