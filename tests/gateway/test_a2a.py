"""Assistants as A2A agents: cards, messages, tasks and streams."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest
from support.a2a_calls import AT_ONCE, Agent, message, reply, said, state, text
from support.receivers import receiver as receiver
from support.servers import eventually
from support.tenants import Tenant

NOT_FOUND, NOT_CANCELABLE, UNSUPPORTED, CONTENT_TYPE = -32001, -32002, -32004, -32005
INVALID_PARAMS = -32602


@pytest.fixture(params=[("full", "sqlite"), ("delta", "postgres")], ids="-".join)
def server(request, shared_server):
    return shared_server("a2a", *request.param)


@pytest.fixture
def plain(shared_server):
    return shared_server("a2a")


def test_the_official_client_finds_an_agent_by_its_card_and_streams(plain):
    async def talk():
        async with httpx.AsyncClient(headers=Tenant(plain).headers, trust_env=False) as http:
            client = await create_client(f"{plain.url}/a2a/chat", ClientConfig(httpx_client=http))
            hello = Message(role=Role.ROLE_USER, message_id="1", parts=[Part(text="a b")])
            return [event async for event in client.send_message(SendMessageRequest(message=hello))]

    chunks = [e.artifact_update for e in asyncio.run(talk()) if e.HasField("artifact_update")]
    assert "".join(p.text for chunk in chunks for p in chunk.artifact.parts) == "turn 1 heard a b"
    assert [chunk.append for chunk in chunks] == [False] + [True] * (len(chunks) - 1)
    assert [chunk.last_chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_a_card_has_the_url_that_its_caller_used_and_the_auth_scheme(plain):
    user, path = Tenant(plain), "/a2a/chat/.well-known/agent-card.json"
    card = user("GET", path)
    assert card == user("GET", "/.well-known/agent-card.json", assistant_id="chat")
    assert (card["description"], card["url"]) == (
        "Says what it has heard.",
        f"{plain.url}/a2a/chat",
    )
    assert card["securitySchemes"]["Bearer"]["httpAuthSecurityScheme"] == {"scheme": "bearer"}
    assert (card["securitySchemes"]["Bearer"]["type"], card["security"]) == (
        "http",
        [{"Bearer": []}],
    )
    proxy = {"x-forwarded-host": "agents.test", "x-forwarded-prefix": "/team"}
    for scheme, more in [("http", {}), ("https", {"x-forwarded-proto": "https"})]:
        faces = user("GET", path, headers=proxy | more)["supportedInterfaces"]
        assert {face["url"] for face in faces} == {f"{scheme}://agents.test/team/a2a/chat"}
    assert "several graphs" in user.send("GET", "/.well-known/agent-card.json").text
    assert '"times"' in user("GET", path.replace("chat", "repeater"))["skills"][0]["description"]


def test_a_graph_that_cannot_be_imported_has_a_card_and_names_its_fault(plain):
    agent = Agent(plain, "missing")
    assert agent.user("GET", f"{agent.path}/.well-known/agent-card.json")["name"] == "missing"
    response = agent.post("SendMessage", message=message("hi"))
    assert response.status_code == 503 and "missing" in response.json()["error"]["message"]


def test_a_later_message_replaces_an_earlier_one_in_the_stream(server):
    with Agent(server, "nested").stream("SendStreamingMessage", message=message("hi")) as events:
        first, *updates, last = events
    shown = ""
    for chunk in (each["artifactUpdate"] for each in updates if "artifactUpdate" in each):
        shown = (shown if chunk.get("append") else "") + text(chunk["artifact"]["parts"])
    assert (state(first["task"]), state(last["statusUpdate"])) == ("working", "completed")
    assert shown == "turn 1 heard hi"


@pytest.mark.parametrize(("tone", "ending"), [("ask", "input_required"), ("fail", "failed")])
def test_a_stream_takes_back_what_has_not_become_an_answer(plain, tmp_path, tone, ending):
    prompt = message(str(tmp_path), {"data": {"tone": tone}})
    with Agent(plain, "drafter").stream("SendStreamingMessage", message=prompt) as events:
        draft = next(each["artifactUpdate"] for each in events if "artifactUpdate" in each)
        (tmp_path / "open").touch()
        *_, chunk, last = events
    assert text(draft["artifact"]["parts"]).startswith("let")
    assert state(last["statusUpdate"]) == ending
    update = chunk["artifactUpdate"]
    assert update["artifact"] == draft["artifact"] | {"parts": [{"text": ""}]}
    assert update["lastChunk"] and not update.get("append")


def test_results_of_tools_that_end_a_turn_follow_its_reply(plain):
    (artifact,) = Agent(plain, "looker").send("weather")["artifacts"]
    picture = {"raw": "aGk=", "mediaType": "image/png"}
    assert artifact["parts"] == [{"text": "Let me look\n\nrain"}, picture]


def test_files_and_data_reach_the_graph_and_stay_in_the_history(server):
    encoded = base64.b64encode("\ufeffa,é".encode()).decode()
    parts = [
        {"text": "look\0"},
        {"raw": "aGk=", "mediaType": "image/png"},
        {"url": "https://files.test/a.pdf", "filename": "a.pdf"},
        {"raw": encoded, "filename": "a.csv"},
        {"raw": "aGk=", "mediaType": "Application/JSON; charset=utf-8"},
        {"raw": "aGk=", "mediaType": "application/octet-stream", "filename": "a.txt"},
        {"url": "https://files.test/a.png?signed=a.b"},
        {"data": {"rows": 2}},
        {"data": {"tone": "dry"}},
    ]
    agent = Agent(server, "mirror")
    task = agent.get(agent.send(*parts, metadata={"ticket": 5}))
    pdf = {"type": "file", "mime_type": "application/pdf", "url": "https://files.test/a.pdf"}
    assert json.loads(reply(task)) == {
        "tone": "dry",
        "content": [
            {"type": "text", "text": "look\0"},
            {"type": "image", "mime_type": "image/png", "base64": "aGk="},
            pdf | {"extras": {"filename": "a.pdf"}},
            {"type": "text", "text": "a.csv:\na,é"},
            {"type": "text", "text": "hi"},
            {"type": "text", "text": "a.txt:\nhi"},
            {"type": "image", "mime_type": "image/png", "url": parts[6]["url"]},
            {"type": "text", "text": '{"rows":2}'},
        ],
    }
    assert task["artifacts"][0]["parts"][1] == {"raw": "aGk=", "mediaType": "image/png"}
    assert [each["parts"] for each in task["history"]] == [parts]
    assert "history" not in agent.get(task, historyLength=0)
    run = agent.user("GET", f"/threads/{task['contextId']}/runs/{task['id']}")
    assert run["metadata"]["ticket"] == 5


def test_a_graph_without_messages_takes_and_gives_data(plain):
    agent, given = Agent(plain, "repeater"), {"text": "ab", "times": 2}
    for part in ({"data": given}, json.dumps(given)):
        assert agent.send(part)["artifacts"][0]["parts"][0]["data"] == {"text": "abab", "times": 2}
    as_text = agent.send({"data": given}, configuration={"acceptedOutputModes": ["text/plain"]})
    assert json.loads(reply(agent.get(as_text)))["text"] == "abab"
    assert "KeyError: 'times'" in said(agent.send({"data": {"text": "a"}}))
    assert agent.error("SendMessage", message=message({"raw": "aGk="}))[0] == CONTENT_TYPE
    assert Agent(plain, "shouter").send("hi")["artifacts"][0]["parts"][0]["data"] == {"text": "HI"}


def test_one_task_asks_twice_and_an_answer_that_is_sent_again_counts_once(server):
    agent = Agent(server, "asker")
    task = agent.send("go")
    assert (state(task), said(task)) == ("input_required", "Name?")
    name = message("Ada", taskId=task["id"])
    with ThreadPoolExecutor(4) as pool:
        answers = [*pool.map(lambda _: agent("SendMessage", message=name)["task"], range(4))]
    assert {(each["id"], said(each)) for each in answers} == {(task["id"], "City?")}
    done = agent.send({"data": {"resume": "Oslo"}}, taskId=task["id"])
    assert (state(done), reply(done), len(done["history"])) == ("completed", "Ada from Oslo", 3)
    assert state(agent("SendMessage", message=name)["task"]) == "completed"
    assert agent.error("SendMessage", message=message("x", taskId=task["id"]))[0] == UNSUPPORTED
    other = agent.error("SendMessage", message=name | {"parts": [{"text": "Bo"}]})
    assert other[0] == INVALID_PARAMS and "messageId" in other[1]


def test_a_first_message_is_repeated_only_if_it_says_the_same(plain, receiver):
    agent, first = Agent(plain, "chat"), message("one")
    task = agent("SendMessage", message=first)["task"]
    settings = {"taskPushNotificationConfig": {"url": receiver.url}}
    assert agent("SendMessage", message=first, configuration=settings)["task"] == task
    assert receiver.next_payload()["task"]["id"] == task["id"]
    assert reply(agent.send("two", messageId=first["messageId"])) == "turn 1 heard two"


def test_questions_in_parallel_are_answered_by_their_ids(plain):
    agent = Agent(plain, "pair")
    task = agent.send("go")
    ids = {i["value"]: i["id"] for i in task["status"]["message"]["parts"][1]["data"]["interrupts"]}
    assert ids["Left?"] in agent.error("SendMessage", message=message("a", taskId=task["id"]))[1]
    assert said(agent.send({"data": {ids["Left?"]: "a"}}, taskId=task["id"])) == "Right?"
    assert state(agent.send("b", taskId=task["id"])) == "completed"


@pytest.mark.parametrize("word, result", [("Approve.", "success"), ("no: too late", "error")])
def test_an_approval_takes_a_word(plain, word, result):
    agent = Agent(plain, "mailer")
    task = agent.send("mail")
    assert 'send_mail be called with {"to":"Ada"}' in said(task)
    code, cause = agent.error("SendMessage", message=message("perhaps", taskId=task["id"]))
    assert code == INVALID_PARAMS and "approve" in cause
    assert reply(agent.send(word, taskId=task["id"])) == result


def test_a_new_task_ends_the_one_that_waits_and_closes_its_tool_call(server):
    agent = Agent(server, "mailer")
    waiting = agent.send("mail")
    assert reply(agent.send("never mind", contextId=waiting["contextId"])) == "error"
    assert state(agent.get(waiting)) == "canceled"


def test_any_message_goes_on_from_a_breakpoint(plain):
    agent = Agent(plain, "careful")
    task = agent.send("hi")
    assert "before n0" in said(task)
    assert reply(agent.send("ok", taskId=task["id"])) == "turn 1 heard hi"


def test_an_answer_through_the_sdk_goes_on_with_the_task_for_its_subscriber(server):
    agent = Agent(server, "mailer")
    task = agent.send("mail")
    with agent.stream("SubscribeToTask", id=task["id"]) as events:
        assert state(next(events)["task"]) == "input_required"
        approval = {"resume": {"decisions": [{"type": "approve"}]}}
        agent.user.run(task["contextId"], "mailer", None, command=approval)
        *_, artifact, last = events
    assert text(artifact["artifactUpdate"]["artifact"]["parts"]) == "success"
    assert state(last["statusUpdate"]) == state(agent.get(task)) == "completed"
    assert agent.error("SubscribeToTask", id=task["id"])[0] == UNSUPPORTED


def test_tasks_are_cancelled_whether_they_run_or_wait(server, tmp_path):
    agent = Agent(server, "gated")
    running = agent.send(str(tmp_path), configuration=AT_ONCE)
    queued = agent.send(str(tmp_path), configuration=AT_ONCE, contextId=running["contextId"])
    assert (state(running), state(queued)) == ("working", "submitted")
    assert agent.error("SendMessage", message=message("x", taskId=running["id"]))[0] == UNSUPPORTED
    for task in (queued, running):
        assert state(agent("CancelTask", id=task["id"])) == "canceled"
    assert agent.error("CancelTask", id=running["id"])[0] == NOT_CANCELABLE
    asker = Agent(server, "asker")
    task = asker.send("go")
    assert state(asker("CancelTask", id=task["id"])) == "canceled"
    assert asker.error("SendMessage", message=message("x", taskId=task["id"]))[0] == UNSUPPORTED


def test_tasks_are_listed_by_page_state_context_and_time(server):
    agent = Agent(server, "asker")
    tasks = [agent.send("go") for _ in range(3)]
    cancelled = agent("CancelTask", id=tasks[0]["id"])
    ids = [tasks[index]["id"] for index in (0, 2, 1)]

    def listed(**query):
        return [task["id"] for task in agent("ListTasks", **query)["tasks"]]

    first = agent("ListTasks", pageSize=2)
    assert ([task["id"] for task in first["tasks"]], first["totalSize"]) == (ids[:2], 3)
    assert listed(pageSize=2, pageToken=first["nextPageToken"]) == ids[2:]
    assert listed(status="TASK_STATE_INPUT_REQUIRED") == ids[1:]
    assert listed(contextId=tasks[1]["contextId"]) == ids[2:]
    assert listed(statusTimestampAfter=cancelled["status"]["timestamp"]) == ids[:1]
    agent.user("DELETE", f"/threads/{tasks[1]['contextId']}")
    assert listed() == ids[:2]


def test_a_pruned_answer_is_not_taken_from_another_turn(plain):
    agent = Agent(plain, "chat")
    first = agent.send("one")
    second = agent.send("two", contextId=first["contextId"])
    prune = {"thread_ids": [first["contextId"]], "strategy": "keep_latest"}
    agent.user("POST", "/threads/prune", prune)
    assert (reply(agent.get(first)), reply(agent.get(second))) == ("", "turn 2 heard two")
    assert "pruned" in said(agent.get(first))


def test_a_user_finds_nothing_of_anothers(server, receiver):
    alice, bob = Agent(server, "asker"), Agent(server, "asker")
    hers = message("secret")
    task = alice("SendMessage", message=hers)["task"]
    absent = (NOT_FOUND, f"Task {task['id']} not found")
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        assert bob.error(method, id=task["id"]) == absent
    assert bob.error("SendMessage", message=message("x", taskId=task["id"])) == absent
    assert bob.error("ListTaskPushNotificationConfigs", taskId=task["id"]) == absent
    push = {"taskId": task["id"], "url": receiver.url}
    assert bob.error("CreateTaskPushNotificationConfig", **push) == absent
    intrusion = bob.error("SendMessage", message=message("x", contextId=task["contextId"]))
    assert intrusion == (INVALID_PARAMS, f"Thread {task['contextId']} not found")
    assert bob("ListTasks", contextId=task["contextId"])["totalSize"] == 0
    assert bob("SendMessage", message=hers)["task"]["id"] != task["id"]
    assert bob("ListTasks")["totalSize"] == 1
    assert Agent(server, "chat", alice.user.name).error("GetTask", id=task["id"]) == absent
    assert state(alice.get(task)) == "input_required"

    alice.user("PATCH", f"/threads/{task['contextId']}", {"metadata": {"readers": [bob.user.name]}})
    assert (state(bob.get(task)), bob("ListTasks")["totalSize"]) == ("input_required", 2)
    for method, params in [("CancelTask", {"id": task["id"]}), ("SendMessage", {})]:
        assert (
            "not found" in bob.error(method, message=message("x", taskId=task["id"]), **params)[1]
        )
    assert state(alice.get(task)) == "input_required"


def test_a_push_notification_tells_of_a_pause_and_of_the_end(server, receiver):
    agent, receiver.statuses = Agent(server, "mailer"), [500]
    bearer = {"scheme": "Bearer", "credentials": "key"}
    config = {"url": receiver.url, "token": "t", "authentication": bearer}
    task = agent.send("mail", configuration=AT_ONCE | {"taskPushNotificationConfig": config})
    failed, call = receiver.next_call(), receiver.next_call()
    assert failed.headers["webhook-id"] == call.headers["webhook-id"]
    assert call.headers["x-a2a-notification-token"] == "t"
    assert call.headers["authorization"] == "Bearer key"
    assert state(json.loads(call.body)["task"]) == "input_required"
    shown = agent("GetTaskPushNotificationConfig", taskId=task["id"], id=task["id"])
    assert (shown["url"], shown["authentication"]) == (receiver.url, {"scheme": "Bearer"})
    agent.send("approve", taskId=task["id"])
    assert reply(receiver.next_payload()["task"]) == "success"

    late = {"taskId": task["id"], "pushNotificationConfig": {"id": "old", "url": receiver.url}}
    agent("tasks/pushNotificationConfig/set", **late)
    assert receiver.next_payload()["status"]["state"] == "completed"
    agent("DeleteTaskPushNotificationConfig", taskId=task["id"], id=task["id"])
    left = agent("ListTaskPushNotificationConfigs", taskId=task["id"])["configs"]
    assert [each["id"] for each in left] == ["old"]


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"url": "ftp://127.0.0.1/hook"}, "http or https"),
        ({"url": "http://127.0.0.1:1/", "token": "a\r\nb: c"}, "ASCII"),
        ({"url": "http://127.0.0.1:1/", "authentication": {"scheme": "Bearer"}}, "credentials"),
    ],
)
def test_a_push_config_that_cannot_be_used_starts_nothing(plain, config, cause):
    agent, settings = Agent(plain, "chat"), {"taskPushNotificationConfig": config}
    code, problem = agent.error("SendMessage", message=message("hi"), configuration=settings)
    assert code == INVALID_PARAMS and cause in problem
    assert agent.user("POST", "/threads/count", {}) == 0


def test_a_stream_of_0_3_marks_its_last_event(plain):
    hello = {"role": "user", "messageId": "1", "parts": [{"kind": "text", "text": "go"}]}
    agent = Agent(plain, "asker")
    with agent.stream("message/stream", message=hello) as events:
        first, *_, last = events
    assert (first["kind"], last["status"]["state"], last["final"]) == (
        "task",
        "input-required",
        True,
    )
    with agent.stream("tasks/resubscribe", id="none") as events:
        assert [event["error"]["code"] for event in events] == [NOT_FOUND]


@pytest.mark.parametrize(
    "method, params, code",
    [
        ("Explode", {}, -32601),
        ("SendMessage", {}, INVALID_PARAMS),
        ("SendMessage", {"message": "hi"}, INVALID_PARAMS),
        ("SendMessage", {"message": message()}, INVALID_PARAMS),
        ("SendMessage", {"message": message({"filename": "a"})}, INVALID_PARAMS),
        ("SendMessage", {"message": message("a", role="nobody")}, INVALID_PARAMS),
        ("SendMessage", {"message": message("a", contextId="a/b")}, INVALID_PARAMS),
        ("SendMessage", {"message": message("a"), "tenant": "t"}, INVALID_PARAMS),
        ("SendStreamingMessage", {"message": message("a", messageId="")}, INVALID_PARAMS),
        ("message/send", {"message": {"parts": 1}}, INVALID_PARAMS),
        ("GetTask", {"id": "a\0"}, NOT_FOUND),
        ("GetTask", {"id": "a", "historyLength": -1}, INVALID_PARAMS),
        ("ListTasks", {"pageSize": 101}, INVALID_PARAMS),
        ("ListTasks", {"pageToken": "é"}, INVALID_PARAMS),
        ("ListTasks", {"contextId": "\0"}, INVALID_PARAMS),
    ],
)
def test_a_malformed_request_gets_its_error_and_stores_nothing(plain, method, params, code):
    agent, tracebacks = Agent(plain, "chat"), plain.log.count("Traceback")
    assert agent.error(method, **params)[0] == code
    assert agent.user("POST", "/threads/count", {}) == 0
    assert plain.log.count("Traceback") == tracebacks


def test_a_body_that_is_no_request_or_too_large_is_refused(plain):
    headers = Tenant(plain).headers
    for body, status, code in [
        (b"{", 200, -32700),
        (b"[]", 200, -32600),
        (b"[" * 5000, 200, -32700),
        (b"[%b]" % (b"0," * 3_000_000), 413, -32600),
    ]:
        response = plain.http.post("/a2a/chat", content=body, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    form = plain.http.post("/a2a/chat", data={"a": "b"}, headers=headers)
    assert form.json()["error"]["code"] == CONTENT_TYPE
    call = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}
    newer = plain.http.post("/a2a/chat", json=call, headers=headers | {"a2a-version": "9.0"})
    assert newer.json()["error"]["code"] == -32009
    assert plain.http.post("/a2a/nobody", json=call, headers=headers).status_code == 404


def test_a_client_that_leaves_does_not_take_its_task_with_it(plain, tmp_path):
    agent = Agent(plain, "gated")
    with agent.stream("SendStreamingMessage", message=message(str(tmp_path))) as events:
        task = next(events)["task"]
    eventually((tmp_path / "reached").exists)
    (tmp_path / "open").touch()
    assert eventually(lambda: reply(agent.get(task))) == "it is open"
