"""Inputs as real clients send them: beside a command, and in LangChain's serialized form."""

import asyncio
import operator
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, convert_to_messages
from langgraph.channels import DeltaChannel
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import interrupt
from pydantic import BaseModel
from support.in_process import Gateway, without_logs


def merge_batches(messages, writes):
    """Like a library's own reducer, it counts on LangGraph to give messages their ids."""
    by_id = {message.id: message for message in messages}
    for write in writes:
        by_id |= {message.id: message for message in convert_to_messages(write)}
    return [message for message in by_id.values() if message.type != "remove"]


class State(TypedDict, total=False):
    messages: Annotated[list, DeltaChannel(merge_batches)]
    history: Annotated[list, add_messages]
    log: Annotated[list, operator.add]
    latest: Annotated[list, lambda _, new: new]
    count: Annotated[int, operator.add]
    note: Any
    tab: int


def ask(state):
    answers = [interrupt("sure?") for _ in range(2 if state.get("note") == "twice" else 1)]
    return {"messages": [AIMessage(f"heard {' '.join(answers)}")]}


def echo(state):
    return {"messages": [AIMessage(f"re: {convert_to_messages(state['messages'])[-1].text}")]}


@entrypoint()
def functional(given):
    return {"answer": interrupt("sure?")}


def line(node, state=State):
    return StateGraph(state).add_node("node", node).add_edge(START, "node")


class Model(BaseModel):
    count: int = 0


def payment():
    def propose(_):
        return {"messages": [AIMessage("pay?", id="p")], "note": "pending", "count": 1}

    def pay(_):
        said = [AIMessage("asked", id="p"), AIMessage(f"paid {interrupt('sure?')}")]
        return {"messages": said, "note": "done"}

    return StateGraph(State).add_sequence([propose, pay]).add_edge(START, "propose")


GRAPHS = {
    "payment": payment(),
    "model": line(lambda _: {"count": len(interrupt("sure?"))}, Model),
    "ask": line(ask),
    "echo": line(echo),
    "root": line(lambda _: [AIMessage(interrupt("sure?"))], Annotated[list, add_messages]),
    "functional": functional,
}


@pytest.fixture(params=["full", "delta"])
def within(request, tmp_path):
    def run(scenario):
        async def main():
            async with Gateway(tmp_path / "threads.db", request.param, GRAPHS) as gateway:
                await scenario(gateway)

        with without_logs():
            asyncio.run(main())

    return run


def say(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts]}


def texts(values, key="messages"):
    return [message["content"] for message in values[key]]


async def wait(gateway, thread, graph="ask", prefix="", **body):
    body |= {"assistant_id": graph, "if_not_exists": "create"}
    return await gateway.json(f"{prefix}/threads/{thread}/runs/wait", body)


def serialized(name, **fields):
    path = ["langchain_core", "messages", name]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": fields}


YES = {"resume": "yes"}
FIRST = say("book it") | {"log": [1], "latest": [1], "count": 2, "note": "old"}


def test_a_resume_that_sends_the_state_again_repeats_nothing(within):
    async def scenario(gateway):
        for thread, prefix in [("a", ""), ("b", "/api")]:
            before = await wait(gateway, thread, input=FIRST)
            after = await wait(gateway, thread, prefix=prefix, input=before, command=YES)
            assert texts(after) == ["book it", "heard yes"]
            assert [after[key] for key in ("log", "latest", "count")] == [[1], [1], 2]

        await wait(gateway, "c", input=FIRST)
        body = {"assistant_id": "ask", "thread_id": "c", "input": FIRST, "command": YES}
        (run,) = await gateway.json("/runs/batch", [body | {"after_seconds": 0.01}])
        after = await gateway.json(f"/threads/c/runs/{run['run_id']}/join")
        assert (texts(after), run["kwargs"]["input"]) == (["book it", "heard yes"], FIRST)

    within(scenario)


def test_what_is_new_in_an_input_beside_a_command_is_written(within):
    async def scenario(gateway):
        await wait(gateway, "a", input=FIRST)
        given = say("book it", "for two") | {"log": [1, 2], "latest": [1, 2], "note": "input"}
        command = YES | {"update": {"note": "update", "log": [3], "count": 1}}
        await wait(gateway, "a", input=given | {"count": 5}, command=command)
        await gateway.restart()
        after = (await gateway.json("/threads/a/state"))["values"]
        assert texts(after) == ["book it", "for two", "heard yes"]
        found = [after[key] for key in ("log", "latest", "count", "note")]
        assert found == [[1, 2, 3], [1, 2], 8, "update"]

    within(scenario)


def test_a_resent_message_is_told_from_an_edit_and_from_a_new_one(within):
    reply = {"role": "ai", "content": "hm", "id": "r"}
    first = [*say("hi")["messages"], reply | {"response_metadata": {"model": "m"}}]
    first += say("ok", "go")["messages"]

    async def scenario(gateway):
        for index, (given, expected) in enumerate(
            [
                ([reply], ["hi", "hm", "ok", "go"]),
                ([reply | {"content": "edited"}], ["hi", "edited", "ok", "go"]),
                (say("hi", "ok", "go", "ok")["messages"], ["hi", "hm", "ok", "go", "ok"]),
                (say("go", "now")["messages"], ["hi", "hm", "ok", "go", "now"]),
                (say("ok")["messages"], ["hi", "hm", "ok", "go", "ok"]),
                ([serialized("HumanMessage", content="go")], ["hi", "hm", "ok", "go"]),
            ]
        ):
            await wait(gateway, index, input={"history": first})
            after = await wait(gateway, index, input={"history": given}, command=YES)
            assert texts(after, "history") == expected
            assert bool(after["history"][1]["response_metadata"]) == ("hm" in expected)

    within(scenario)


def test_each_answer_to_one_node_may_carry_the_conversation(within):
    async def scenario(gateway):
        await wait(gateway, "a", input=say("1") | {"note": "twice"})
        await wait(gateway, "a", input=say("1", "2"), command=YES)
        after = await wait(gateway, "a", input=say("1", "2"), command=YES)
        assert texts(after) == ["1", "2", "heard yes yes"]

        await wait(gateway, "b", input=say("1") | {"note": "twice"})
        await wait(gateway, "b", input=say("1", "2") | {"tab": 1}, command=YES)
        after = await wait(gateway, "b", input=say("1", "2", "3") | {"tab": 2}, command=YES)
        # A key without a reducer takes one write in a step, and the resume must still go through.
        assert (texts(after), after["tab"]) == (["1", "2", "3", "heard yes yes"], 1)

    within(scenario)


def test_an_input_beside_a_command_where_nothing_is_interrupted(within):
    async def scenario(gateway):
        paused = await wait(gateway, "a", input=say("1"), command=YES)
        assert (texts(paused), len(paused["__interrupt__"])) == (["1"], 1)
        ended = await wait(gateway, "a", input=say("1", "2"), command={"goto": "__end__"})
        assert (texts(ended), "__interrupt__" in ended) == (["1", "2"], False)

        after = await wait(gateway, "b", "echo", input=say("1"), command={"update": say("2")})
        assert texts(after) == ["1", "2", "re: 2"]
        after = await wait(gateway, "b", "echo", input=say("3"), command={"update": {"note": 1}})
        assert (texts(after)[3:], after["note"]) == (["3", "re: 3"], 1)
        again = await wait(gateway, "b", "echo", input=after, command=YES)
        assert again == after

        given, command = say("1") | {"log": [1]}, {"goto": "node", "update": {"log": [2]}}
        await gateway.json("/api/threads", {"thread_id": "with-an-empty-checkpoint"})
        for thread in ("c", "with-an-empty-checkpoint"):
            after = await wait(gateway, thread, "echo", input=given, command=command)
            assert (texts(after), after["log"]) == (["1", "re: 1"], [1, 2])

        for given, name in [("text", "input"), ({"count": 1}, "count")]:
            failed = await wait(gateway, "d", input=given, command={"update": {"count": 1}})
            assert name in failed["__error__"]["message"]

    within(scenario)


def test_an_answer_that_is_sent_again_with_its_old_state_starts_nothing(within):
    async def scenario(gateway):
        paused = await wait(gateway, "a", "payment", input=say("hi"))
        for _ in range(3):
            after = await wait(gateway, "a", "payment", input=paused, command=YES)
            assert (texts(after), after["note"]) == (["hi", "asked", "paid yes"], "done")
        after = await wait(gateway, "a", "payment", input=say("more"), command=YES)
        assert (texts(after)[-1], after["note"]) == ("more", "pending")

    within(scenario)


def test_a_resume_that_sends_the_first_input_again_undoes_nothing(within):
    async def scenario(gateway):
        await wait(gateway, "a", "payment", input=FIRST | {"tab": 1})
        after = await wait(gateway, "a", "payment", input=FIRST | {"tab": 2}, command=YES)
        assert [after[key] for key in ("count", "log", "tab")] == [3, [1], 2]

    within(scenario)


def test_a_write_that_the_state_refuses_leaves_the_thread_waiting(within):
    refused = [
        ("ask", {"history": [{"role": "reasoning", "content": "x"}]}, "history"),
        ("ask", {"messages": [{"foo": 1}]}, "messages"),
        ("ask", {"log": "x"}, "log"),
        ("model", {"count": "many"}, "count"),
    ]

    async def scenario(gateway):
        for graph, values, key in refused:
            await wait(gateway, key, graph, input=FIRST)
            before = await gateway.json(f"/threads/{key}/state")
            for body in ({"input": values, "command": YES}, {"command": YES | {"update": values}}):
                failed = await wait(gateway, key, graph, **body)
                assert f"The state's {key} refuses this" in failed["__error__"]["message"]
                assert await gateway.json(f"/threads/{key}/state") == before
            after = await wait(gateway, key, graph, command=YES)
            assert after == {"count": 3} or texts(after) == ["book it", "heard yes"]

    within(scenario)


def test_a_second_update_of_a_key_in_one_step_leaves_the_thread_waiting(within):
    async def scenario(gateway):
        await wait(gateway, "a", input=say("1") | {"note": "twice"})
        await wait(gateway, "a", command=YES | {"update": {"tab": 1}})
        failed = await wait(gateway, "a", command=YES | {"update": {"tab": 2}})
        assert "an earlier command has set tab" in failed["__error__"]["message"]
        after = await wait(gateway, "a", command=YES | {"update": {"tab": 1}})
        assert (texts(after), after["tab"]) == (["1", "heard yes yes"], 1)

    within(scenario)


def test_an_input_beside_a_command_for_a_graph_without_state_keys(within):
    async def scenario(gateway):
        await wait(gateway, "a", "root", input=["1"])
        await wait(gateway, "a", "root", input=["1", "2"], command=YES)
        assert texts(await gateway.json("/threads/a/state"), "values") == ["1", "2", "yes"]
        await wait(gateway, "b", "functional", input=say("1"))
        after = await wait(gateway, "b", "functional", input=say("1"), command=YES)
        assert after == {"answer": "yes"}

    within(scenario)


def test_a_cron_keeps_both_through_a_patch_of_one(within):
    async def scenario(gateway):
        body = {"assistant_id": "ask", "schedule": "@yearly", "input": say("1"), "command": YES}
        path = f"/runs/crons/{(await gateway.json('/runs/crons', body))['cron_id']}"
        payload = (await gateway._http.patch(path, json={"input": say("2")})).json()["payload"]
        assert (payload["input"], payload["command"]) == (say("2"), YES)

    within(scenario)


def test_serialized_messages_are_messages_wherever_state_is_written(within):
    def human(text):
        return {"messages": [serialized("HumanMessage", content=text, additional_kwargs={})]}

    call = {"name": "look", "args": {}, "id": "c", "type": "tool_call"}
    seed = [
        serialized("SystemMessage", content="gone", id="s"),
        serialized("AIMessageChunk", content="", tool_calls=[call]),
        serialized("ToolMessage", content="seed", tool_call_id="c", status="error"),
    ]

    async def scenario(gateway):
        steps = [{"updates": [{"values": {"messages": seed}, "as_node": "node"}]}]
        steps += [{"updates": [{"command": {"update": human("step")}, "as_node": "node"}]}]
        thread = {"thread_id": "t", "metadata": {"graph_id": "echo"}, "supersteps": steps}
        await gateway.json("/threads", thread)
        data = {"note": seed, "history": serialized("ChatMessage", content="one", role="user")}
        await wait(gateway, "t", "echo", input=human("input") | data)
        await wait(
            gateway, "t", "echo", command={"update": [*human("pair").items()], "goto": "node"}
        )
        await wait(gateway, "t", "echo", command={"goto": {"node": "node", "args": human("sent")}})
        removal = [serialized("RemoveMessage", id="s"), *human("update")["messages"]]
        await gateway.json("/threads/t/state", {"values": {"messages": removal}})
        values = (await gateway.json("/threads/t/state"))["values"]
        said = ["", "seed", "step", "input", "re: input", "pair", "re: pair", "re: sent", "update"]
        assert (texts(values), texts(values, "history"), values["note"]) == (said, ["one"], seed)
        reply, result = values["messages"][:2]
        assert (reply["tool_calls"], result["status"]) == ([call], "error")
        assert all(message["id"] for message in values["messages"])
        await gateway.restart()
        assert (await gateway.json("/threads/t/state"))["values"] == values
        replaced = await gateway.json("/api/threads/t/state", {"values": human("only")})
        assert texts(replaced["values"]) == ["only"]

    within(scenario)
