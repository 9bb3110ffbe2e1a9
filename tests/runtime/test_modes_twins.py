"""Where LangGraph's `DeltaChannel` differs from a plain channel, the server's does not."""

import asyncio
import dataclasses
import itertools
import json
import operator
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import BaseModel
from support.in_process import Aliases, Gateway
from support.twin_graphs import chain, delta, plain, state_of, transcript_channel

from deerflow.agents.thread_state import get_thread_state_schema
from deerflow.langgraph_private import messages_delta_reducer

STREAMS = ["values", "updates", "messages-tuple", "tasks", "checkpoints", "debug"]
TIMES = {"created_at", "updated_at", "state_updated_at", "timestamp"}


def timeless(value):
    if isinstance(value, dict):
        return {key: timeless(item) for key, item in value.items() if key not in TIMES}
    return [timeless(item) for item in value] if isinstance(value, list) else value


class Client:
    """Works on one thread, and keeps every answer."""

    def __init__(self, gateway, thread_id, durability):
        self.gateway, self.thread_id, self.durability = gateway, thread_id, durability
        self.seen = []

    async def call(self, path, body=None):
        answer = await self.gateway.json(f"/threads/{self.thread_id}{path}", body)
        self.seen.append(timeless(answer))
        return answer

    async def run(self, input=None, **options):
        options |= {"stream_mode": STREAMS, "stream_subgraphs": True, "input": input}
        options |= {"assistant_id": "graph", "durability": self.durability}
        response = await self.gateway.send(f"/threads/{self.thread_id}/runs/stream", options)
        assert response.is_success, response.text
        for line in response.text.splitlines():
            field, _, text = line.partition(": ")
            assert text != "error", response.text
            if field in ("event", "data"):
                self.seen.append(timeless(json.loads(text)) if field == "data" else text)
        return await self.call("/state?subgraphs=true")

    async def look(self):
        await self.call("")
        await self.call("/history", {"limit": 100})
        await self.call("/state")
        found = await self.gateway.json("/threads/search", {"ids": [self.thread_id]})
        self.seen.append(timeless(found))


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    """Return all that a client sees as `play` drives `builder` in `mode`."""
    current = {}
    graphs = {"graph": lambda config: current[config["configurable"]["thread_id"]]}
    folder = tmp_path_factory.mktemp("twins")
    gateways = {mode: Gateway(folder / mode, mode, graphs) for mode in ("full", "delta")}

    async def observe(builder, mode, play, durability):
        thread_id = await gateways[mode].new_thread("graph")
        current[thread_id] = builder.compile()
        client = Client(gateways[mode], thread_id, durability)
        await play(client)
        await client.look()
        await client.look()
        return Aliases()(client.seen)

    with asyncio.Runner() as runner:
        for gateway in gateways.values():
            runner.run(gateway.__aenter__())
        yield lambda builder, mode, play, durability="sync": runner.run(
            observe(builder, mode, play, durability)
        )
        for gateway in gateways.values():
            runner.run(gateway.__aexit__())


def emit(**update):
    async def node(_):
        return update

    return node


def calling(function):
    async def node(state):
        return function(state)

    return node


def count():
    calls = itertools.count()
    return calling(lambda _: {"log": [next(calls)]})


ask = calling(lambda _: {"log": [interrupt("sure?")]})


def turns(*inputs):
    async def play(client):
        for given in inputs if len(inputs) > 1 else inputs * 2:
            await client.run(given)

    return play


def one_key(annotation):
    return TypedDict("State", {"x": annotation}, total=False)


def keep_pairs(left, right):
    return left | (dict([right]) if isinstance(right, tuple) else right)


def pydantic_graph(field):
    class State(BaseModel):
        log: field(list, operator.add) = ["default"]
        total: field(int, operator.add) = 5

    return chain(State, calling(lambda state: {"log": [state.total], "total": 1}), emit(total=1))


def dataclass_graph(field):
    @dataclasses.dataclass
    class State:
        files: field(dict, operator.or_) = dataclasses.field(default_factory=dict)

    return chain(State, calling(lambda state: {"files": {str(len(state.files)): 1}}), emit())


def sends(field):
    builder = StateGraph(state_of(field)).add_node("worker", calling(lambda n: {"log": [n]}))
    return builder.add_conditional_edges(START, lambda _: [Send("worker", n) for n in range(12)])


def jump_to_parent(field):
    state = state_of(field)
    jump = calling(lambda _: Command(graph=Command.PARENT, update={"log": ["up"]}, goto="z"))
    return chain(state, chain(state, jump).compile()).add_node("z", emit(log=["z"]))


async def remove_first_message(client):
    state = await client.run({"messages": [["user", "one"], "two"]})
    removal = {"type": "remove", "content": "", "id": state["values"]["messages"][0]["id"]}
    await client.call("/state", {"values": {"messages": [removal]}})


async def answer_again(client):
    paused = (await client.run({"log": ["in"]}))["checkpoint_id"]
    await client.run(command={"resume": "yes"})
    await client.run(command={"resume": "no", "update": {"log": ["edit"]}}, checkpoint_id=paused)


async def answer_late_and_copy(client):
    paused = (await client.run({"log": ["in"]}))["checkpoint_id"]
    await client.run({"log": ["never mind"]})
    await client.run(command={"resume": "late"}, checkpoint_id=paused)
    for state in await client.call("/history", {"limit": 100}):
        await client.call("/state", {"as_node": "__copy__", "checkpoint": state["checkpoint"]})


async def jump_on_empty_thread(client):
    await client.run(command={"update": {"log": ["edit"]}, "goto": "b"})


async def edit_inside_subgraph(client):
    inside = (await client.run({"log": ["in"]}))["tasks"][0]["state"]["checkpoint"]
    await client.call("/state", {"values": {"log": ["edit"]}, "checkpoint": inside})
    await client.run(command={"resume": "yes"})
    await client.call("/history", {"checkpoint": inside | {"checkpoint_id": None}, "limit": 100})


async def replace_values(client):
    await client.run({"messages": ["one"], "log": ["in"]})
    values = {"messages": [{"role": "user", "content": "only"}], "log": ["only"]}
    await client.gateway.json(f"/api/threads/{client.thread_id}/state", {"values": values})
    assert len((await client.call("/state"))["values"]["messages"]) == 1


def steps(*nodes):
    return lambda field: chain(state_of(field), *nodes, emit())


def on_x(typ, reducer, *nodes):
    return lambda field: chain(one_key(field(typ, reducer)), *nodes, emit())


RECORD = {"role": "user", "content": "hi"}
LOG = {"log": ["in"]}
CASES = {
    "message dicts": (steps(emit(messages=[RECORD])), turns({"messages": [RECORD]})),
    "message tuples": (steps(emit(messages=("ai", "yo"))), turns({"messages": [["user", "hi"]]})),
    "message strings": (steps(emit(messages="yo")), turns({"messages": "hi"})),
    "message chunk": (steps(calling(lambda _: {"messages": AIMessageChunk("yo")})), turns(LOG)),
    "removal by an id that was read": (steps(emit()), remove_first_message),
    "records in a list": (steps(emit(log=[RECORD])), turns({"log": [RECORD]})),
    "record as a dict": (steps(emit(files=RECORD)), turns({"files": RECORD})),
    "messages in a list": (steps(calling(lambda _: {"log": [AIMessage("yo")]})), turns(LOG)),
    "overwrite with raw messages": (
        steps(emit(messages=Overwrite([("ai", "yo"), RECORD]))),
        turns({"messages": "hi"}),
    ),
    "overwrite with None": (steps(emit(log=Overwrite(None))), turns({"files": {"a": 1}})),
    "optional type": (
        on_x(list | None, lambda left, right: (left or []) + right, emit(x=["a"])),
        turns({"x": ["in"]}),
    ),
    "reducer returns None": (
        on_x(list, lambda _, right: right, emit()),
        turns({"x": ["in"]}, {"x": None}),
    ),
    "reducer tests for a tuple": (on_x(dict, keep_pairs, emit(x=("k", 1))), turns({"x": {"a": 1}})),
    "pydantic state": (pydantic_graph, turns(LOG)),
    "dataclass state": (dataclass_graph, turns({"files": {"in": 0}})),
    "command to the parent": (jump_to_parent, turns(LOG)),
    "replaced values": (steps(emit(messages="yo")), replace_values),
}
#: These depend on when LangGraph saves.
TIMING_CASES = {
    "second answer": (lambda field: chain(state_of(field), count(), ask, count()), answer_again),
    "late answer": (steps(emit(log=["a"]), ask), answer_late_and_copy),
    "jump on an empty thread": (
        lambda field: chain(state_of(field), count(), count()),
        jump_on_empty_thread,
    ),
    "edit in a subgraph": (
        lambda field: chain(state_of(field), chain(state_of(field), count(), ask).compile()),
        edit_inside_subgraph,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_delta_channel_looks_plain_in_both_modes(observe, case):
    build, play = CASES[case]
    expected = observe(build(plain), "full", play)
    assert observe(build(delta), "full", play) == expected
    assert observe(build(delta), "delta", play) == expected


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("case", TIMING_CASES)
def test_a_delta_channel_looks_plain_in_every_durability(observe, case, durability):
    build, play = TIMING_CASES[case]
    expected = observe(build(plain), "full", play, durability)
    assert observe(build(delta), "full", play, durability) == expected
    assert observe(build(delta), "delta", play, durability) == expected


def test_sends_are_replayed_in_their_order(observe):
    async def play(client):
        await client.run(LOG)
        client.seen.clear()  # parallel tasks stream in any order
        await client.call("/state", {"values": LOG, "as_node": "worker"})
        assert (await client.call("/history", {"limit": 2}))[1]["values"]["log"][1:] == [*range(12)]

    assert observe(sends(delta), "delta", play) == observe(sends(plain), "full", play)


def redact(state):
    state["messages"][0].content = "redacted"
    return {"messages": "yo"}


def append_in_place(state):
    state["log"].append("sneaked")
    return {"log": ["a"]}


IMPURE_CASES = {
    "reducer mints ids": (
        on_x(list, lambda left, right: [*left, [right, str(uuid.uuid4())]], emit(x="a")),
        turns({"x": "in"}),
    ),
    "node edits a message": (steps(calling(redact)), turns({"messages": "secret"})),
    "node appends in place": (steps(calling(append_in_place)), turns(LOG)),
}


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("case", ["node edits a message", "node appends in place"])
def test_delta_mode_keeps_an_edit_in_place(observe, case, durability):
    build, play = IMPURE_CASES[case]
    expected = observe(build(plain), "full", play, durability)
    assert observe(build(delta), "delta", play, durability) == expected


@pytest.mark.parametrize("case", IMPURE_CASES)
def test_full_mode_keeps_what_no_write_records(observe, case):
    build, play = IMPURE_CASES[case]
    assert observe(build(delta), "full", play) == observe(build(plain), "full", play)


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_reducer_that_edits_its_left_side_applies_each_write_once(observe, mode):
    async def play(client):
        await turns({"x": ["in"]})(client)
        for _ in range(2):
            history = await client.call("/history", {"limit": 3})
            assert [len(state["values"]["x"]) for state in history] == [4, 3, 2]

    builder = chain(one_key(delta(list, operator.iadd)), emit(x=["a"]))
    observe(builder.add_conditional_edges("a", lambda _: END), mode, play, "async")


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_reducer_that_wraps_add_messages_gives_lasting_ids(observe, mode):
    async def play(client):
        await turns({"x": "hi"})(client)
        history = await client.call("/history", {"limit": 100})
        assert len({message["id"] for state in history for message in state["values"]["x"]}) == 4

    build = on_x(list, lambda left, right: add_messages(left, right)[-9:], emit(x=("ai", "yo")))
    observe(build(delta), mode, play)


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_graph_may_count_on_langgraph_to_make_its_messages(observe, mode):
    async def play(client):
        state = await client.run({"messages": [RECORD]})
        assert [message["content"] for message in state["values"]["messages"]] == ["hi", "HI"]

    class State(TypedDict):
        messages: delta(list, operator.add)

    shout = calling(lambda state: {"messages": [AIMessage(state["messages"][0].content.upper())]})
    observe(chain(State, shout), mode, play)


def conversation(state, overwriting=RECORD):
    def edit(values):
        first, second = values["messages"][:2]
        return {"messages": [RemoveMessage(first.id), HumanMessage("edited", id=second.id)]}

    def start_over(values):
        is_long = len(values["messages"]) > 4
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), "anew"] if is_long else []}

    raw = calling(lambda values: {"messages": Overwrite([*values["messages"], overwriting])})
    nodes = emit(messages=[RECORD, "text"]), calling(edit), raw, emit(messages=("ai", "yo"))
    return chain(state, *nodes, calling(start_over))


async def converse(client):
    await turns({"messages": [RECORD]}, {"messages": "hi"})(client)
    old = (await client.call("/history", {"limit": 100}))[-1]
    await client.run({"messages": [["user", "fork"]]}, checkpoint_id=old["checkpoint_id"])
    await replace_values(client)


@pytest.mark.parametrize("mode", ["full", "delta"])
@pytest.mark.parametrize("kind", ["delta", "transcript"])
def test_langgraphs_message_channels_look_like_add_messages(observe, kind, mode):
    channel = DeltaChannel(messages_delta_reducer) if kind == "delta" else transcript_channel()

    def build(merging):
        class State(TypedDict):
            messages: Annotated[list, merging]
            log: list

        return conversation(State, "text" if kind == "transcript" else RECORD)

    assert observe(build(channel), mode, converse) == observe(build(add_messages), mode, converse)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_the_thread_state_schema_is_the_same_in_both_modes(observe, durability):
    async def play(client):
        await client.run({"messages": [RECORD], "files": {"a": "1", "b": "2"}})
        await client.run({"messages": "hi", "files": {"a": None, "role": "user", "content": "x"}})
        await remove_first_message(client)

    full, replayed = (
        observe(conversation(get_thread_state_schema(mode, 3)), mode, play, durability)
        for mode in ("full", "delta")
    )
    assert replayed == full
