"""The thread protocol: commands, and channels over SSE and WebSocket."""

import asyncio
import signal

import pytest
from langgraph_sdk import get_client
from support.streams import ALL_CHANNELS, Thread, data_of, is_ending, through
from support.talking import user
from websockets.exceptions import ConnectionClosed

from app.gateway.protocol.channels import REPLAYED_RUNS


@pytest.fixture
def thread(shared_server):
    return Thread(shared_server("streams"))


def kinds(events, method):
    return [data["event"] for data in data_of(events, method)]


def is_token(event):
    return event["method"] == "messages" and "delta" in event["params"]["data"]


def questions(events):
    return {data["payload"]: data["interrupt_id"] for data in data_of(events, "input.requested")}


def lifecycles(events):
    return [
        (len(event["params"]["namespace"]), data["graph_name"], data["event"])
        for event in events
        if event["method"] == "lifecycle" and (data := event["params"]["data"])
    ]


@pytest.mark.parametrize(("mode", "database"), [("full", "sqlite"), ("delta", "postgres")])
def test_a_turn_feeds_every_channel(shared_server, mode, database):
    thread = Thread(shared_server("streams", mode, database))
    with thread.events() as stream:  # before the thread exists
        thread.start("chat", "one two")
        events = through(stream, is_ending)
    assert lifecycles(events) == [(0, "chat", "running"), (0, "chat", "completed")]
    assert kinds(events, "messages") == [
        *("message-start", "content-block-start", "content-block-delta", "content-block-delta"),
        *("content-block-finish", "message-finish"),
    ]
    start, *_, block, _ = data_of(events, "messages")
    reply = data_of(events, "values")[-1]["messages"][-1]
    assert (start["id"], block["content"]) == (reply["id"], {"type": "text", "text": "one two "})
    assert data_of(events, "updates") == [{"reply": {"messages": [reply]}}]
    assert data_of(events, "custom") == [{"name": "progress", "payload": "thinking"}, "unnamed"]
    assert [task["name"] for task in data_of(events, "tasks")] == ["reply", "reply"]
    assert [event["seq"] for event in events] == sorted({event["seq"] for event in events})


def test_values_follow_the_checkpoint_that_holds_them(thread):
    thread.turn("chat", "one")
    events = [e for e in thread.turn("chat", "two") if e["method"] in ("checkpoints", "values")]
    closing = events.pop()
    assert closing["params"]["data"] == events[-1]["params"]["data"]
    assert [e["method"] for e in events] == ["checkpoints", *["checkpoints", "values"] * 2]
    for checkpoint, values in zip(
        *(data_of(events[1:], m) for m in ("checkpoints", "values")), strict=True
    ):
        state = thread.server.sdk.threads.get_state(thread.id, checkpoint_id=checkpoint["id"])
        assert state["values"] == values
        assert state["parent_checkpoint"]["checkpoint_id"] == checkpoint["parent_id"]
        assert state["metadata"]["step"] == checkpoint["step"]


def test_a_fork_starts_from_a_streamed_checkpoint(thread):
    after_first = data_of(thread.turn("chat", "one"), "checkpoints")[-1]["id"]
    thread.turn("chat", "cats")
    events = thread.turn("chat", "dogs", config={"configurable": {"checkpoint_id": after_first}})
    shown = [message["content"] for message in data_of(events, "values")[-1]["messages"]]
    assert shown == thread.texts() == ["one", "one ", "dogs", "dogs "]


def test_reasoning_and_tool_calls_are_blocks(thread):
    events = thread.turn("agent", "shout hi")
    first = through(data_of(events, "messages"), lambda data: data["event"] == "message-finish")
    assert [data["delta"] for data in first if "delta" in data] == [
        {"type": "reasoning-delta", "reasoning": "Let me "},
        {"type": "reasoning-delta", "reasoning": "think"},
        {"type": "tool-call-delta", "args": '{"tex'},
        {"type": "tool-call-delta", "args": 't": "hi"}'},
    ]
    assert [data["content"] for data in first if data["event"] == "content-block-finish"] == [
        {"type": "reasoning", "reasoning": "Let me think"},
        {"type": "tool_call", "id": "call_1", "name": "shout", "args": {"text": "hi"}},
    ]
    assert first[-1]["usage"]["total_tokens"] == 3
    assert kinds(events, "tools") == ["tool-started", "tool-output-delta", "tool-finished"]
    assert data_of(events, "tools")[-1]["output"]["content"] == "HI"


@pytest.mark.parametrize("transport", ["sse", "websocket"])
@pytest.mark.filterwarnings("ignore:.*threads.stream")
def test_the_sdk_tells_simultaneous_replies_apart(thread, transport):
    async def converse():
        async with (
            get_client(url=thread.server.url, api_key=None) as client,
            client.threads.stream(assistant_id="pair", transport=transport) as session,
        ):
            await session.run.start(input=user("go"))
            replies = [reply async for reply in session.messages]
            return [await reply.text for reply in replies], await session.output

    texts, output = asyncio.run(converse())
    assert sorted(texts) == ["a b c ", "x y z "]
    assert len(output["messages"]) == 3


@pytest.mark.parametrize(("text", "ending"), [("hi", "completed"), ("hi boom", "failed")])
def test_subgraphs_start_and_end_inside_their_parents(thread, text, ending):
    events = thread.turn("nested", text)
    assert lifecycles(events) == [
        *((0, "nested", "running"), (1, "outer", "started"), (2, "inner", "started")),
        *((2, "inner", ending), (1, "outer", ending), (0, "nested", ending)),
    ]
    node, path = thread.command("agent.getTree")["result"]["tree"], []
    while node:
        path.append((node["graph_name"], node["status"]))
        node = node["children"] and node["children"][0]
    assert path == [("nested", ending), ("outer", ending), ("inner", ending)]


def test_a_subagent_names_the_call_that_started_it(thread):
    started = data_of(thread.turn("agent", "delegate hi"), "lifecycle")[1]
    assert started["cause"] == {"type": "toolCall", "tool_call_id": "call_1"}


def test_a_subagent_has_its_own_name_from_its_first_event_on(thread):
    events = thread.turn("agent", "consult hi")
    assert lifecycles(events)[1:-1] == [(1, "helper", "started"), (1, "helper", "completed")]
    inside = [event["method"] for event in events if event["params"]["namespace"]]
    assert (inside[0], inside.count("values")) == ("lifecycle", 2)
    tree = thread.command("agent.getTree")["result"]["tree"]
    assert [child["graph_name"] for child in tree["children"]] == ["helper"]


@pytest.mark.parametrize("place", ["configurable", "context"])
def test_the_agent_servers_marker_makes_a_run_feed_every_channel(thread, place):
    marker = {"__event_streaming_v2": True}
    options = {"context": marker} if place == "context" else {"config": {place: marker}}
    given = {"messages": "consult hi"}
    thread.server.sdk.runs.create(
        thread.id, "agent", input=given, if_not_exists="create", **options
    )
    with thread.events() as stream:
        methods = {event["method"] for event in through(stream, is_ending)}
    assert methods == {
        "lifecycle",
        "messages",
        "tools",
        "values",
        "updates",
        "checkpoints",
        "tasks",
    }


def test_the_tokens_of_a_remote_graph_are_passed_on(thread):
    events = thread.turn("remote", "far away", context={"url": thread.server.url})
    assert kinds(events, "lifecycle")[-1] == "completed"
    texts = [event["params"]["data"]["delta"]["text"] for event in events if is_token(event)]
    assert texts == ["far ", "away "]


def test_filters(thread):
    everything = thread.turn("nested", "hi")

    def selected(channels, **selection):
        roots = selection.pop("namespaces", [[]])
        with thread.socket() as socket:
            socket.command(
                "subscription.subscribe", channels=channels, namespaces=roots, **selection
            )
            socket.connection.send("{}")  # its refusal marks the end of the replay
            return through(socket, lambda message: message["type"] == "error")[:-1]

    def depths(events):
        return {len(event["params"]["namespace"]) for event in events}

    assert selected(ALL_CHANNELS) == everything
    assert depths(selected(["values"], depth=1)) == {0, 1}
    assert depths(selected(["values"], namespaces=[["outer"]])) == {1, 2}
    assert depths(selected(["values"], namespaces=[["outer", "inner"]], depth=0)) == {2}
    assert selected(["values"], namespaces=[["outer:another-task"]]) == []
    assert [data["payload"] for data in data_of(selected(["custom:progress"]), "custom")] == [
        "thinking"
    ]
    assert selected(ALL_CHANNELS, since=everything[-3]["seq"]) == everything[-2:]


def test_interrupts_are_answered_once_by_id(thread):
    asked = thread.turn("approvals", "go")
    ids = questions(asked)
    assert (set(ids), kinds(asked, "lifecycle")[-1]) == ({"Left?", "Right?"}, "interrupted")
    assert not any("__interrupt__" in values for values in data_of(asked, "values"))

    answer = thread.command("input.respond", interrupt_id=ids["Left?"], response=False)
    assert answer["meta"]["applied_through_seq"] == asked[-1]["seq"]
    again = thread.command("input.respond", interrupt_id=ids["Left?"], response=True)
    assert (again["type"], again["error"]) == ("error", "no_such_interrupt")
    events = thread.outcome(answer)
    assert data_of(events, "input.answered") == [{"interrupt_ids": [ids["Left?"]]}]
    assert questions(events) == {"Right?": ids["Right?"]}

    responses = [{"interrupt_id": ids["Right?"], "response": "yes"}]
    events = thread.outcome(thread.command("input.respond", responses=responses))
    assert kinds(events, "lifecycle")[-1] == "completed"
    assert thread.texts() == ["go", "Left? False", "Right? yes"]
    assert thread.command("input.respond", responses=responses)["error"] == "no_such_interrupt"
    assert len(thread.server.sdk.runs.list(thread.id)) == 3


def test_a_message_to_an_interrupted_thread_is_no_answer(thread):
    before = questions(thread.turn("approvals", "go"))
    after = questions(thread.turn("approvals", "never mind"))
    assert thread.texts() == ["go", "never mind"]
    assert after.keys() == before.keys()
    stale = thread.command("input.respond", interrupt_id=before["Left?"], response="yes")
    assert stale["error"] == "no_such_interrupt"


def test_a_stop_closes_the_reply(thread, tmp_path):
    run_id = thread.start("gated", f"so far {tmp_path / 'never'}")["result"]["run_id"]
    with thread.events() as stream:
        through(stream, lambda e: is_token(e) and e["params"]["data"]["delta"]["text"] == "far ")
        thread.server.sdk.runs.cancel(thread.id, run_id)
        events = through(stream, is_ending)
    block, finish = data_of(events, "messages")
    assert (block["content"]["text"], finish["finish_reason"]) == ("so far ", "cancelled")
    shown, saved = ([m["id"] for m in values["messages"]] for values in data_of(events, "values"))
    assert (shown, len(saved)) == ([*saved, finish["id"]], 1)
    assert kinds(events, "lifecycle") == ["interrupted"]
    assert events[-1]["event_id"].split(":")[:2] == ["synth", run_id]
    assert thread.server.sdk.threads.get(thread.id)["status"] == "interrupted"


def test_a_rollback_ends_with_the_values_from_before(thread, tmp_path):
    before = data_of(thread.turn("gated", "kept"), "values")[-1]
    answer = thread.start("gated", f"undone {tmp_path / 'never'}")
    with thread.events(since=answer["meta"]["applied_through_seq"]) as stream:
        through(stream, is_token)
        thread.server.sdk.runs.cancel(thread.id, answer["result"]["run_id"], action="rollback")
        assert data_of(through(stream, is_ending), "values")[-1] == before


def test_a_stop_closes_a_running_tool(thread, tmp_path):
    thread.start("agent", f"shout {tmp_path / 'never'}")
    with thread.events() as stream:
        through(stream, lambda event: event["method"] == "tools")
        thread.start("gated", "next", multitaskStrategy="interrupt")
        assert kinds(through(stream, is_ending), "tools").count("tool-error") == 1


def test_a_failure_closes_the_reply(thread):
    events = thread.turn("gated", "so far boom")
    last = data_of(events, "messages")[-1]
    assert (last["event"], last["message"]) == ("error", "the model broke")
    assert events[-1]["params"]["data"]["error"] == "the model broke"


def test_a_replay_has_the_input_before_the_first_token(thread, tmp_path):
    thread.turn("gated", "first")
    answer = thread.start("gated", text := f"second {tmp_path / 'go'}")
    for _ in ("live", "after a reload"):
        with thread.events(since=answer["meta"]["applied_through_seq"]) as stream:
            values = data_of(through(stream, is_token), "values")
        assert values[-1]["messages"][-1]["content"] == text == thread.texts()[-1]
    (tmp_path / "go").touch()


def test_runs_of_the_other_routes_show_up(thread):
    sdk = thread.server.sdk
    sdk.threads.create(thread_id=thread.id)
    sdk.runs.create(thread.id, "approvals", input=user("go"), stream_resumable=True)
    with thread.events() as stream:
        events = through(stream, is_ending)
    assert kinds(events, "lifecycle") == ["running", "interrupted"]
    assert list(data_of(events, "values")[-1]) == ["messages"]
    assert questions(events).keys() == {"Left?", "Right?"}


def test_a_run_of_the_protocol_can_be_joined(thread):
    run_id = thread.start("nested", "hi")["result"]["run_id"]
    parts = thread.server.sdk.runs.join_stream(thread.id, run_id, last_event_id="-1")
    assert [part.event for part in parts] == ["metadata", "values", "values"]


def test_a_stream_without_a_cursor_replays_only_recent_runs(thread):
    turns = [thread.turn("typed", "hi") for _ in range(REPLAYED_RUNS + 2)]
    with thread.events() as stream:
        assert next(stream) == turns[2][0]
    with thread.events(since=0) as stream:
        assert next(stream) == turns[0][0]
    with thread.events(since=10**9) as stream:  # from a thread that had this id before
        assert next(stream) == turns[2][0]
    with thread.events(headers={"Last-Event-ID": str(turns[5][0]["seq"])}) as stream:
        assert next(stream) == turns[5][1]


def test_a_stream_outlives_its_thread(thread):
    before = thread.turn("gated", "old")
    with thread.events(since=before[-1]["seq"]) as stream:
        thread.server.sdk.threads.delete(thread.id)
        after = thread.turn("gated", "new")
        assert through(stream, is_ending) == after
    assert not {event["event_id"] for event in before} & {event["event_id"] for event in after}


def test_a_socket_carries_commands_and_subscriptions(thread):
    with thread.socket() as socket:
        first = socket.command("subscription.subscribe", channels=["lifecycle", "values"])
        socket.command("subscription.subscribe", channels=["lifecycle"])

        def turn():
            head = socket.command("run.start", assistant_id="gated", input=user("hi"))
            messages = [head, *through(socket, lambda m: m["type"] == "event" and is_ending(m))]
            return [message["method"] for message in messages if message["type"] == "event"]

        assert turn() == ["lifecycle", *["values"] * 3, "lifecycle"]
        assert socket.command("subscription.unsubscribe", **first["result"])["type"] == "success"
        assert turn() == ["lifecycle", "lifecycle"]
        gone = socket.command("subscription.unsubscribe", **first["result"])
        assert gone["error"] == "no_such_subscription"
        socket.connection.send("not JSON")
        assert next(socket)["error"] == "invalid_argument"
        assert socket.command("agent.getTree")["result"]["tree"]["status"] == "completed"


def test_events_and_subscriptions_outlive_a_restart_and_the_gate_holds(serve):
    server = serve("streams", mode="delta")
    plain, delta = Thread(server), Thread(server)
    delta.turn("chat", "hi")
    started = plain.start("gated", "one two")
    events = plain.outcome(started)
    with plain.socket() as socket:
        answer = socket.command("subscription.subscribe", channels=ALL_CHANNELS)
        through(socket, is_ending)
        server.stop()
        with pytest.raises(ConnectionClosed, match="1012"):
            next(socket)
    assert "Traceback" not in server.log

    server.restart(signal.SIGKILL, mode="full")
    assert plain.outcome(started) == events
    with plain.socket() as socket:
        restored = socket.command(
            "subscription.reconnect",
            **started["result"],
            last_event_id=events[3]["event_id"],
            subscriptions=[answer["result"]["subscription_id"]],
        )
        assert restored["result"]["restored"]
        assert through(socket, is_ending) == events[4:]

    commands = {
        "run.start": {"assistant_id": "chat", "input": user("again")},
        "input.respond": {"interrupt_id": "0" * 32, "response": "yes"},
        "agent.getTree": {},
    }
    responses = [
        server.http.get(f"{delta.path}/stream"),
        server.http.post(f"{delta.path}/stream/events", json={"channels": ["values"]}),
        *(
            server.http.post(f"{delta.path}/commands", json={"id": 1, "method": m, "params": p})
            for m, p in commands.items()
        ),
    ]
    for response in responses:
        assert (response.status_code, "requires delta mode" in response.text) == (409, True)
    with delta.socket() as socket:
        refused = socket.command("subscription.subscribe", channels=["values"])
        assert "requires delta mode" in refused["message"]


@pytest.mark.parametrize(
    ("method", "params", "code", "cause"),
    [
        ("state.get", {}, "unknown_command", "method: must be one of run.start"),
        ("run.start", {}, "invalid_argument", "assistant_id"),
        ("run.start", {"assistant_id": "nobody"}, "invalid_argument", "nobody"),
        ("run.start", {"assistant_id": "chat", "config": 1}, "invalid_argument", "config"),
        ("input.respond", {"response": 1}, "invalid_argument", "interrupt_id"),
        ("input.respond", {"responses": []}, "invalid_argument", "responses"),
        ("input.respond", {"interrupt_id": "a\0"}, "no_such_interrupt", "is unknown"),
        ("agent.getTree", {}, "no_such_run", "not found"),
    ],
)
def test_a_bad_command_is_refused_and_stores_nothing(thread, method, params, code, cause):
    answer = thread.command(method, **params)
    assert (answer["type"], answer["id"], answer["error"]) == ("error", 1, code)
    assert cause in answer["message"]
    assert thread.server.http.get(thread.path).status_code == 404


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "channels"),
        ({"channels": ["debug"]}, "channels"),
        ({"channels": ["values"], "depth": -1}, "depth"),
        ({"channels": ["values"], "namespaces": ["a"]}, "namespaces"),
    ],
)
def test_a_bad_selection_is_refused(thread, body, field):
    response = thread.server.http.post(f"{thread.path}/stream/events", json=body)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(field)
