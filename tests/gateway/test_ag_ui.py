"""AG-UI, through a front end that keeps its page as `@ag-ui/client` does."""

import json
import signal
import uuid
from contextlib import contextmanager

import httpx
import pytest
from ag_ui.core import Event
from langchain_core.messages import AIMessage, ToolMessage
from pydantic import TypeAdapter
from support.fake_model import Say
from support.scratch_projects import write_project
from support.servers import eventually
from support.streams import through
from support.tenants import Tenant

from app.gateway.ag_ui.history import with_results

EVENTS = TypeAdapter(Event)
#: The events that open something, with the one that closes it and the field that names it.
SPANS = {
    "TEXT_MESSAGE_START": ("TEXT_MESSAGE_END", "messageId"),
    "REASONING_START": ("REASONING_END", "messageId"),
    "REASONING_MESSAGE_START": ("REASONING_MESSAGE_END", "messageId"),
    "TOOL_CALL_START": ("TOOL_CALL_END", "toolCallId"),
    "STEP_STARTED": ("STEP_FINISHED", "stepName"),
    "SUBAGENT_STARTED": ("SUBAGENT_FINISHED", "subagentRunId"),
}
PAINT = {"name": "paint", "description": "Paint the page.", "parameters": {"type": "object"}}


def new_id():
    return str(uuid.uuid4())


def user(content):
    return {"id": new_id(), "role": "user", "content": content}


def of(events, kind):
    return [event for event in events if event["type"] == kind]


def answer(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancel(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


def asked(events):
    return events[-1]["outcome"]["interrupts"]


class FrontEnd:
    def __init__(self, server, graph, headers=None):
        self.server, self.path, self.headers = server, f"/ag-ui/{graph}", headers
        self.thread_id, self.messages, self.state = new_id(), [], {}

    @property
    def texts(self):
        return [m.get("content", "") for m in self.messages if "subagentRunId" not in m]

    @property
    def stored(self):
        return self.server.sdk.threads.get_state(self.thread_id)["values"]

    @property
    def runs(self):
        return self.server.sdk.runs.list(self.thread_id)

    def body(self, **more):
        ids = {"threadId": self.thread_id, "runId": new_id()}
        return json.loads(json.dumps(ids | {"messages": self.messages, "state": self.state} | more))

    def post(self, **more):
        return self.server.http.post(self.path, json=self.body(**more), headers=self.headers)

    def say(self, content, **more):
        self.messages.append(user(content))
        return self.run(**more)

    def run(self, **more):
        with self.stream(**more) as events:
            events = list(events)
        assert events[0]["type"] == "RUN_STARTED"
        assert events[-1]["type"] == "RUN_FINISHED" or "broken" in self.path, events[-1]
        return events

    @contextmanager
    def stream(self, **more):
        body = self.body(**more)
        with (
            httpx.Client(base_url=self.server.url, timeout=60, verify=False) as http,
            http.stream("POST", self.path, json=body, headers=self.headers) as response,
        ):
            assert response.status_code == 200, response.read()
            self._open = set()
            lines = (line[5:] for line in response.iter_lines() if line.startswith("data:"))
            yield map(self._apply, lines)

    def _apply(self, line):
        EVENTS.validate_json(line)
        self._verify(json.loads(line))
        event = json.loads(line)
        match event["type"]:
            case "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START":
                self._message(event["messageId"], event["role"], event)
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                self._message(event["messageId"], None, {})["content"] += event["delta"]
            case "TOOL_CALL_START":
                function = {"name": event["toolCallName"], "arguments": ""}
                call = {"id": event["toolCallId"], "type": "function", "function": function}
                parent = self._message(event["parentMessageId"], "assistant", event)
                parent.setdefault("toolCalls", []).append(call)
            case "TOOL_CALL_RESULT":
                fields = {key: event[key] for key in ("toolCallId", "content")}
                self._message(event["messageId"], "tool", event).update(fields)
            case "MESSAGES_SNAPSHOT":
                new = {message["id"]: message for message in event["messages"]}
                kept = [new.pop(m["id"]) for m in self.messages if m["id"] in new]
                self.messages = [*kept, *new.values()]
            case "STATE_SNAPSHOT":
                self.state = event["snapshot"]
            case "STATE_DELTA":
                self.state |= {change["path"][1:]: change["value"] for change in event["delta"]}
        return json.loads(line)

    def _message(self, message_id, role, event):
        if not any(message["id"] == message_id for message in self.messages):
            about = {key: event[key] for key in ("subagentRunId", "metadata") if key in event}
            self.messages.append({"id": message_id, "role": role, "content": ""} | about)
        return next(message for message in self.messages if message["id"] == message_id)

    def _verify(self, event):
        kind = event["type"].replace("SUBAGENT_ERROR", "SUBAGENT_FINISHED")
        for start, (end, name) in SPANS.items():
            span = start, event.get(name), event.get("subagentRunId")
            if kind == start:
                assert span not in self._open
                self._open.add(span)
            elif kind == end:
                self._open.remove(span)
            elif kind in (start.replace("START", "CONTENT"), start.replace("START", "ARGS")):
                assert span in self._open
        assert not (kind == "RUN_FINISHED" and self._open)


@pytest.fixture
def page(shared_server):
    return lambda graph: FrontEnd(shared_server("ag_ui"), graph)


@pytest.fixture(params=[("full", "sqlite"), ("delta", "postgres")], ids="-".join)
def chat(request, shared_server):
    return FrontEnd(shared_server("ag_ui", *request.param), "chat")


def until_text(events, text):
    return through(events, lambda event: event.get("delta") == text)


# History


def test_resent_history_is_neither_doubled_nor_stored_over_the_original(chat):
    events = chat.say("one")
    assert [e["delta"] for e in of(events, "TEXT_MESSAGE_CONTENT")] == ["heard ", "one"]
    assert events[-1]["usage"][0]["totalTokens"] == 7
    chat.say("two")
    assert chat.texts == ["one", "heard one", "two", "heard two"]
    assert chat.stored["messages"][1]["usage_metadata"]["total_tokens"] == 7
    assert [m["content"] for m in chat.runs[0]["kwargs"]["input"]["messages"]] == ["two"]


@pytest.mark.parametrize("turn", [0, 1, 2])
def test_an_edit_or_a_cut_forks_before_its_turn(chat, turn):
    for text in "abc":
        chat.say(text)
    before = chat.texts[: 2 * turn]
    del chat.messages[2 * turn + 1 :]
    chat.run()
    assert chat.texts == [*before, "abc"[turn], f"heard {'abc'[turn]}"]
    chat.messages[2 * turn]["content"] = "edited"
    chat.run()
    assert chat.texts == [*before, "edited", "heard edited"]
    assert [m["content"] for m in chat.stored["messages"]] == chat.texts
    history = chat.server.sdk.threads.get_history(chat.thread_id, limit=100)
    by_id = {state["checkpoint_id"]: state for state in history}
    state = history[0]
    while state := by_id.get(state["parent_checkpoint_id"]):
        assert "abc"[turn] not in [m["content"] for m in state["values"].get("messages", [])]


def test_a_prompt_in_place_of_another_forks(chat):
    chat.say("one"), chat.say("two")
    del chat.messages[2:]
    chat.say("other")
    assert chat.texts == ["one", "heard one", "other", "heard other"]


@pytest.mark.parametrize("graph", ["plain_list", "own_list"])
def test_messages_need_neither_ids_nor_a_reducer(page, graph):
    front = page(graph)
    front.say("yes"), front.say("yes")
    assert front.texts == ["yes", "heard yes"] * 2
    front.messages[2]["content"] = "no"
    front.run()
    assert front.texts == ["yes", "heard yes", "no", "heard no"]
    assert len(front.stored["messages"]) == 4


def test_a_client_may_send_only_what_is_new_or_have_its_own_ids_for_replies(page):
    front = page("chat")
    front.say("one")
    front.messages = []
    front.say("two")
    assert front.texts == ["one", "heard one", "two", "heard two"]
    front.messages[1]["id"] = front.messages[3]["id"] = None
    front.messages = [m | {"id": m["id"] or new_id()} for m in front.messages]
    front.say("three")
    assert front.texts == ["one", "heard one", "two", "heard two", "three", "heard three"]


def test_what_the_graph_has_trimmed_does_not_come_back(page):
    front, whole = page("trimming"), {}
    for text in "abc":
        front.messages = list(whole.values())
        front.say(text)
        whole |= {message["id"]: message for message in front.messages}
    assert front.texts == ["c", "saw 3"]


def test_a_compacted_conversation_stays_whole_and_can_be_edited(agent_server, fake_model):
    front, mark = FrontEnd(agent_server(), "lead_agent"), new_id()
    script = fake_model.script(otherwise=f"noted {mark}", when=mark)
    prompts = [f"{number} {mark} {'word ' * 100}" for number in range(3)]
    front.say(prompts[0]), front.say(prompts[1])
    assert front.server.http.post(f"/api/threads/{front.thread_id}/compact").json()["compacted"]
    front.say(prompts[2])
    assert front.texts[::2] == prompts and prompts[0] not in script.requests[-1].text
    front.messages[2]["content"] = f"edited {mark}"
    front.run()
    assert front.texts[::2] == [prompts[0], f"edited {mark}"]


def test_a_long_conversation_is_sent_once_in_a_run(page):
    front = page("board")
    front.say("long " * 10_000)
    assert json.dumps(front.say("short")).count("long " * 10_000) == 1
    log = front.server.http.get(
        f"/threads/{front.thread_id}/runs/{front.runs[0]['run_id']}/stream",
        headers={"last-event-id": "-1"},
    )
    assert "outline/state" in log.text and "long long" not in log.text


def test_media_reach_the_graph_and_come_back_as_they_were_sent(page):
    front = page("chat")
    parts = [
        {"type": "text", "text": "look"},
        {"type": "image", "source": {"type": "data", "value": "aGk=", "mimeType": "image/png"}},
        {
            "type": "document",
            "source": {"type": "url", "value": "https://example.com/a.pdf"},
            "metadata": {"filename": "a.pdf"},
        },
    ]
    front.say(parts), front.say("more")
    assert front.texts == [parts, "heard look", "more", "heard more"]
    image = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    assert front.stored["messages"][0]["content"][1] == image
    assert len(front.runs[0]["kwargs"]["input"]["messages"]) == 1


# Events


@pytest.mark.parametrize("provider", ["anthropic", "openai", "deepseek"])
def test_reasoning_is_a_message_of_its_own(page, provider):
    front = page("thinker")
    pieces = of(front.say(provider), "REASONING_MESSAGE_CONTENT")
    assert [piece["delta"] for piece in pieces] == ["let me ", "think"]
    assert pieces[0]["messageId"] == front.messages[1]["id"]
    front.say(provider)
    assert front.texts == [provider, "let me think", "done"] * 2
    assert provider != "anthropic" or "signed" in json.dumps(front.stored["messages"][1])


def test_parallel_calls_keep_their_arguments_apart(page):
    front = page("agent")
    events = front.say("go")
    arguments = {event["toolCallId"]: "" for event in of(events, "TOOL_CALL_START")}
    for event in of(events, "TOOL_CALL_ARGS"):
        arguments[event["toolCallId"]] += event["delta"]
    results = {e["toolCallId"]: e["content"] for e in of(events, "TOOL_CALL_RESULT")}
    assert {json.loads(text)["city"]: results[key] for key, text in arguments.items()} == {
        "Oslo": "rain in Oslo",
        "Rome": "rain in Rome",
    }
    assert [e["stepName"] for e in of(events, "STEP_STARTED")] == ["model", "tools", "model"]
    assert front.texts[-1] == "got rain in Oslo and rain in Rome"


def test_parallel_nodes_stream_at_once(page):
    front = page("crowd")
    events = front.say("go")
    assert len(of(events, "TEXT_MESSAGE_START")) == 3 and not of(events, "SUBAGENT_STARTED")
    assert front.texts == ["go", "a", "heard a", "b", "heard b", "c", "heard c"]


def test_subagents_own_their_messages_and_their_interrupts(page):
    front = page("boss")
    events = front.say("go")
    calls = [call["id"] for call in front.messages[1]["toolCalls"]]
    ids = {e["parentToolCallId"]: e["subagentRunId"] for e in of(events, "SUBAGENT_STARTED")}
    ended = {e["subagentRunId"]: e.get("outcome") for e in of(events, "SUBAGENT_FINISHED")}
    (interrupt,) = asked(events)
    assert interrupt["subagentRunId"] == ids[calls[1]]
    suspended = {"type": "suspended", "interruptIds": [interrupt["id"]]}
    assert [ended[ids[call]] for call in calls] == [None, suspended]
    front.run(resume=[answer(interrupt, "approve")])
    assert front.texts[-1] == "got got rain in Oslo and rain in Rome and got rain in Oslo"
    front.say("again")
    said = [m["content"] for m in front.messages if m.get("subagentRunId") == ids[calls[1]]]
    assert said == ["", "rain in Oslo", "got rain in Oslo"]
    assert len(front.stored["messages"]) == 8


def test_a_node_speaks_to_the_page_and_hides_what_it_likes(page):
    front = page("speaker")
    events = front.say("go")
    assert [e["delta"] for e in of(events, "TEXT_MESSAGE_CONTENT")] == ["working", "spoken"]
    assert [e["toolCallName"] for e in of(events, "TOOL_CALL_START")] == ["spin", "weather"]
    assert {"progress": 1} in [e["snapshot"] for e in of(events, "STATE_SNAPSHOT")]
    custom = {event["name"]: event["value"] for event in of(events, "CUSTOM")}
    assert custom["custom"] == {"step": 1} and custom["PredictState"][0]["state_key"] == "city"
    assert front.texts == ["go", "spoken"]


def test_a_failure_takes_its_half_reply_off_the_page_and_can_be_retried(page):
    front = page("broken")
    for events in front.say("go"), front.run():
        assert events[-1] == {
            "type": "RUN_ERROR",
            "code": "ValueError",
            "message": "the oven is cold",
        }
        assert of(events, "TEXT_MESSAGE_CONTENT") and front.texts == ["go"]


@pytest.mark.parametrize("how", [{"then": "cut"}, {"finish_reason": "error"}])
def test_a_reply_that_is_tried_again_leaves_the_page_first(agent_server, fake_model, how):
    front, mark = FrontEnd(agent_server(), "lead_agent"), new_id()
    fake_model.script(Say("half a", **how), "whole", when=mark)
    front.messages = [user(mark)]
    with front.stream() as events:
        until_text(events, "whole")
        assert front.texts == [mark, "whole"]
        assert list(events)[-1]["type"] == "RUN_FINISHED"


# State


def test_resent_state_changes_only_what_the_client_has_changed(page):
    front = page("board")
    events = front.say("one", state={"title": "Plan", "unknown": 1})
    assert [change["path"] for change in of(events, "STATE_DELTA")[-1]["delta"]] == ["/day"]
    front.say("two")
    expected = {
        "log": ["ran"] * 2,
        "total": 2,
        "day": "2020-01-02",
        "title": "Plan",
        "kind": "date",
    }
    assert front.state == expected | {"notes": {}}
    front.say("three", state=expected | {"log": ["ran", "ran", "mine"], "total": 10})
    assert (front.state["log"], front.state["total"]) == (["ran", "ran", "mine", "ran"], 11)
    front.say("four", state=front.state | {"log": ["other"]})
    assert front.state["log"] == ["other", "ran"]
    front.say("five", state={"notes": {"a": 1}}), front.say("six", state={"notes": {"b": 2}})
    assert front.state["notes"] == {"a": 1, "b": 2}


def test_a_fork_takes_the_state_back_too(page):
    front = page("board")
    front.say("one"), front.say("two", state=front.state | {"title": "Plan"}), front.say("three")
    del front.messages[3:]
    front.run()
    assert (front.state["total"], front.state["title"]) == (2, "Plan")


def test_a_graph_without_state_keys_gets_the_state_as_its_input(page):
    front = page("functional")
    front.run(state={"n": 2})
    assert front.state == {"double": 4}


def test_the_front_end_gives_tools_and_context_and_answers_a_call(page):
    front, context = page("front_end"), [{"description": "The page", "value": "Home"}]
    props = {"userName": "Ada", "config": {"configurable": {"tone": "dry"}}}
    front.say("go", tools=[PAINT], context=context, forwardedProps=props)
    copilotkit = {"actions": [PAINT], "context": context}
    assert front.state["seen"] == {
        "tools": [PAINT],
        "ag-ui": {"tools": [PAINT], "context": context},
        "copilotkit": copilotkit,
        "user_name": "Ada",
        "settings": {"copilotkit": copilotkit, "tone": "dry"},
    }
    call_id = front.messages[-1]["toolCalls"][0]["id"]
    front.messages.append({"id": new_id(), "role": "tool", "toolCallId": call_id, "content": "red"})
    front.run()
    assert front.texts == ["go", "", "red", "got red"] and front.state["seen"]["tools"] == []
    front.say("again")
    failed = {"toolCallId": front.messages[-1]["toolCalls"][0]["id"], "content": "", "error": "dry"}
    front.messages.append({"id": new_id(), "role": "tool"} | failed)
    front.run()
    assert front.texts[-1] == "got dry" and front.stored["messages"][-2]["status"] == "error"


def test_a_call_that_the_front_end_leaves_open_gets_a_result(page):
    front = page("front_end")
    front.say("go"), front.say("never mind")
    assert [m["type"] for m in front.stored["messages"]] == ["human", "ai", "tool", "human", "ai"]


def test_a_result_that_comes_after_the_graph_has_gone_on_is_put_behind_its_call(page):
    front = page("chat")
    front.say("go")
    call = {"id": "late", "name": "paint", "args": {}}
    added = [{"role": "ai", "content": "", "tool_calls": [call]}, ("ai", "meanwhile")]
    front.server.sdk.threads.update_state(front.thread_id, {"messages": added})
    front.run()
    result = {"id": new_id(), "role": "tool", "toolCallId": "late", "content": "red"}
    front.messages.insert(3, result)
    front.run()
    assert [m["content"] for m in front.stored["messages"]][2:5] == ["", "red", "meanwhile"]


# Interrupts


def test_a_paused_thread_asks_again_until_it_is_answered_once(page):
    front = page("asker")
    events = front.say("go")
    (interrupt,) = asked(events)
    assert interrupt["message"] == "May I?"
    assert json.loads(of(events, "CUSTOM")[0]["value"]) == {"message": "May I?"}
    assert asked(front.run()) == asked(front.run(messages=[])) == [interrupt]
    assert len(front.runs) == 1
    front.run(resume=[answer(interrupt, False)])
    assert front.texts == ["go", "you said False"]
    assert front.post(resume=[answer(interrupt, True)]).status_code == 409
    assert "outcome" not in front.run(resume=[cancel(interrupt)])[-1] and len(front.runs) == 2


def test_an_older_client_answers_in_its_properties(page):
    front = page("asker")
    front.say("go")
    front.run(forwardedProps={"command": {"resume": '{"ok": true}'}})
    assert front.texts[-1] == "you said {'ok': True}"


def test_interrupts_are_answered_or_cancelled_one_by_one(page):
    front = page("two_askers")
    one, two = asked(front.say("go"))
    assert asked(front.run(resume=[answer(one, "yes")])) == [two]
    front.run(resume=[cancel(two)])
    assert sorted(front.texts) == ["go", "you said 'yes'", "you said None"]


def test_a_cancelled_approval_rejects_and_a_new_prompt_moves_on(page):
    front = page("approving")
    (interrupt,) = asked(front.say("go"))
    assert front.post(resume=[answer(interrupt, "perhaps")]).status_code == 422
    front.run(resume=[cancel(interrupt)])
    (interrupt,) = asked(front.say("again"))
    assert asked(front.say("something else", resume=[cancel(interrupt)])) != [interrupt]
    results = [m for m in front.stored["messages"] if m["type"] == "tool"]
    assert [result["status"] for result in results] == ["error", "error"]


def test_a_paused_subgraph_keeps_its_messages_on_the_page(page):
    nested = page("nested")
    (question,) = asked(nested.say("go"))
    nested.run()
    assert nested.messages[-1]["toolCalls"][0]["function"]["name"] == "weather"
    events = nested.run(resume=[answer(question, "approve")])
    assert [event["content"] for event in of(events, "TOOL_CALL_RESULT")] == ["rain in Oslo"]
    assert nested.texts == ["go", "", "rain in Oslo", "got rain in Oslo"]
    assert [message["content"] for message in nested.stored["messages"]] == nested.texts

    nested.say("again")
    nested.say("never mind")
    assert nested.texts[4:] == ["again", "never mind", ""]
    assert len(nested.stored["messages"]) == 6


def test_a_breakpoint_is_an_interrupt(page):
    front = page("stepwise")
    (interrupt,) = asked(front.say("go"))
    assert "outcome" not in front.run(resume=[cancel(interrupt)])[-1]
    (interrupt,) = asked(front.say("on"))
    front.run(resume=[answer(interrupt, None)])
    assert front.texts == ["go", "on", "heard on"]


# Runs


def test_hanging_up_stops_the_run_and_keeps_what_was_said(page, tmp_path):
    front = page("held")
    front.messages = [user(str(tmp_path / "never"))]
    with front.stream() as events:
        until_text(events, "before ")
        assert front.post().status_code == 409
    front.say(str(tmp_path))
    assert front.texts[1:] == ["begun", "before ", str(tmp_path), "begun", "before after"]
    assert [run["status"] for run in front.runs] == ["success", "interrupted"]


def test_a_run_that_is_cancelled_elsewhere_says_so(page, tmp_path):
    front = page("held")
    front.messages = [user(str(tmp_path / "never"))]
    with front.stream() as events:
        until_text(events, "before ")
        front.server.sdk.runs.cancel(front.thread_id, front.runs[0]["run_id"])
        assert list(events)[-1]["outcome"] == {"type": "cancelled"}
    assert front.texts[1:] == ["begun", "before "]


def test_the_same_request_runs_once_and_a_run_id_may_be_used_again(page):
    front = page("chat")
    front.messages = [user("one")]
    body = front.body()
    first = front.run(**body)
    front.messages = list(body["messages"])
    assert front.run(**body) == first and len(front.runs) == 1
    front.say("two", runId=body["runId"])
    assert front.texts == ["one", "heard one", "two", "heard two"]
    front.server.sdk.threads.delete(front.thread_id)
    assert front.post(**body).status_code == 409


def test_a_run_outlives_its_servers_and_delta_threads_are_gated(serve, postgres_url, tmp_path):
    server = serve("ag_ui", mode="delta", database=postgres_url)
    front, gate = FrontEnd(server, "held"), tmp_path / "gate"
    front.messages = [user(str(gate))]
    body = front.body()
    with front.stream(**body) as events:
        until_text(events, "before ")
        server.process.send_signal(signal.SIGTERM)
        assert list(events)[-1]["code"] == "ServerStopping"
    server.restart()
    with front.stream(runId=body["runId"]) as events:
        until_text(events, "before "), until_text(events, "before ")
        assert front.texts[1:] == ["begun", "before "]
        gate.touch()
        assert list(events)[-1]["type"] == "RUN_FINISHED"
    assert front.texts[1:] == ["begun", "before after"]
    eventually(lambda: [run["status"] for run in front.runs] == ["success"])
    server.restart(mode="full")
    assert front.post().status_code == 409


def test_a_stranger_learns_nothing_of_a_thread(shared_server):
    server = shared_server("tenants")
    alice, bob = Tenant(server), Tenant(server)
    front = FrontEnd(server, "chat", alice.headers)
    front.messages = [user("secret")]
    body = front.body()
    front.run(**body)
    assert alice("GET", f"/threads/{front.thread_id}")["metadata"]["owner"] == alice.name
    front.headers = bob.headers
    resume = [answer({"id": "0" * 32}, "yes")]
    for response in front.post(**body), front.post(messages=[]), front.post(resume=resume):
        assert response.status_code == 404 and "secret" not in response.text
    alice("PATCH", f"/threads/{front.thread_id}", {"metadata": {"readers": [bob.name]}})
    assert front.post(messages=[user("mine")]).status_code == 404
    front.headers = None
    assert front.post().status_code == 401
    assert len(alice("GET", f"/threads/{front.thread_id}/runs")) == 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"threadId": "a/b"}, "threadId"),
        ({"runId": None}, "runId"),
        ({"messages": [{"id": "1", "role": "king", "content": ""}]}, "messages"),
        ({"tools": [{}]}, "tools"),
        ({"state": [1]}, "state"),
        ({"forwardedProps": {"command": 1}}, "forwardedProps.command"),
        ({"state": json.loads("[" * 300 + "]" * 300)}, "max_json_depth"),
    ],
)
def test_a_malformed_request_is_refused_before_it_makes_a_thread(page, change, problem):
    front = page("chat")
    response = front.post(**change)
    assert response.status_code == 422 and problem in response.json()["detail"]
    assert front.server.http.get(f"/threads/{front.thread_id}").status_code == 404


def test_other_refusals(page):
    front = page("chat")
    assert front.post(state={"log": [0] * 3_000_000}).status_code == 413
    assert front.server.http.post(front.path, content=b"{").status_code == 422
    assert front.server.http.post(front.path, json=[]).status_code == 422
    assert page("unknown").post().status_code == 404


def test_it_can_be_turned_off(serve, tmp_path):
    server = serve(write_project(tmp_path / "project", http={"disable_ag_ui": True}))
    assert FrontEnd(server, "agent").post().status_code == 404


def test_any_run_may_stream_its_outline(shared_server):
    given = {"messages": ["go"]}
    runs = shared_server("ag_ui").sdk.runs
    parts = list(runs.stream(None, "speaker", input=given, stream_mode="outline"))
    kinds = {f"outline/{kind}" for kind in ("state", "tasks", "messages", "dispatched")}
    assert {part.event for part in parts} == {"metadata", *kinds}
    assert '"go"' not in json.dumps([part.data for part in parts])


def test_a_late_result_goes_to_the_last_call_with_its_id():
    call = AIMessage("", tool_calls=[{"id": "call_0", "name": "pick", "args": {}}])
    first, late = (ToolMessage(text, tool_call_id="call_0") for text in ("first", "late"))
    assert with_results([call, first, call], [late]) == [call, first, call, late]
