"""Assistants as MCP tools, through the official client and over plain HTTP."""

import asyncio
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from pathlib import Path

import httpx
import httpx2
import pytest
from jsonschema import Draft202012Validator
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from support.clusters import sql
from support.databases import new_postgres_database
from support.servers import Server, eventually
from support.tenants import Tenant

pytestmark = pytest.mark.anyio

CURRENT, HANDSHAKE = "2026-07-28", "2025-11-25"
#: The client's names for the two.
both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def server(shared_server):
    return shared_server("mcp")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two processes with users, on one Postgres, in delta mode."""
    env = {"DEERFLOW_SERVER_MAX_OPEN_STREAMS_PER_USER": "1", "DEERFLOW_SERVER_MAX_PAGE_SIZE": "10"}
    with new_postgres_database() as url, ThreadPoolExecutor() as pool:
        folders = [tmp_path_factory.mktemp("process") for _ in range(2)]
        servers = [
            Server("mcp/users.json", f, mode="delta", database=url, env=env) for f in folders
        ]
        try:
            yield [*pool.map(Server.start, servers)]
        finally:
            for each in servers:
                each.stop(signal.SIGKILL)


@asynccontextmanager
async def connect(server, mode="auto", answers=None):
    """An answer is a filled form, or None to decline. `client.asked` has the elicitations."""
    asked = []

    async def answer(_, request):
        asked.append(request)
        form = answers.pop(0)
        return types.ElicitResult(action="decline" if form is None else "accept", content=form)

    async with httpx2.AsyncClient(timeout=60, trust_env=False, verify=False) as http:
        transport = streamable_http_client(f"{server.url}/mcp", http_client=http)
        callback = None if answers is None else answer
        async with Client(transport, mode=mode, elicitation_callback=callback) as client:
            client.asked = asked
            yield client


def text(result):
    if isinstance(result, dict):
        return "".join(block["text"] for block in result["content"])
    return "".join(block.text for block in result.content)


class Wire:
    """A client whose every request may go to another process. The last event's id is `last_id`."""

    def __init__(self, server, version=CURRENT, user=None, *, forms=False):
        self.server, self.version, self.last_id = server, version, None
        self.capabilities = {"elicitation": {}} if forms else {}
        self.headers = {"accept": "application/json, text/event-stream"}
        self.headers |= user.headers if user else {}
        if version != CURRENT:
            about = {"capabilities": self.capabilities, "clientInfo": {"name": "a", "version": "1"}}
            greeting = self.post(
                {"id": 0, "method": "initialize", "params": about | {"protocolVersion": version}}
            )
            self.headers["mcp-session-id"] = greeting.headers["mcp-session-id"]
        self.headers["mcp-protocol-version"] = version

    def post(self, message, at=None):
        body = {"jsonrpc": "2.0"} | message
        return (at or self.server).http.post("/mcp", json=body, headers=self.headers)

    def cancel(self, at=None, of=1):
        sent = self.post({"method": "notifications/cancelled", "params": {"requestId": of}}, at)
        assert sent.status_code == 202

    def reply(self, elicitation, answer, at=None):
        result = {"action": "accept", "content": {"answer": answer}}
        return self.post({"id": elicitation["id"], "result": result}, at).status_code

    @contextmanager
    def open(self, method="POST", at=None, headers=None, **options):
        url, headers = f"{(at or self.server).url}/mcp", self.headers | (headers or {})
        with (
            httpx.Client(timeout=60, trust_env=False, verify=False) as http,
            http.stream(method, url, headers=headers, **options) as response,
        ):
            yield self._messages(response)

    def request(self, method, params, at=None):
        headers = {"mcp-method": method, "mcp-name": params.get("name", "")}
        if self.version == CURRENT:
            meta = {"protocolVersion": CURRENT, "clientCapabilities": self.capabilities}
            params["_meta"] = {f"io.modelcontextprotocol/{key}": meta[key] for key in meta}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.open(at=at, headers=headers, json=body)

    def stream(self, name, arguments, at=None, **more):
        return self.request("tools/call", {"name": name, "arguments": arguments, **more}, at)

    def rejoin(self, at=None):
        return self.open("GET", at, {"last-event-id": self.last_id})

    def call(self, name, arguments, at=None, **more):
        with self.stream(name, arguments, at, **more) as messages:
            return [*messages][-1]["result"]

    def tools(self):
        with self.request("tools/list", {}) as messages:
            return {tool["name"]: tool for tool in next(messages)["result"]["tools"]}

    def _messages(self, response):
        if response.headers["content-type"] == "application/json":
            yield json.loads(response.read())
            return
        for line in response.iter_lines():
            name, _, value = line.partition(": ")
            if name == "id":
                self.last_id = value
            elif name == "data" and value:
                yield json.loads(value)


def filled(asked, answer):
    """Return what a client of the current protocol adds to its call, to answer an elicitation."""
    reply = {"action": "accept", "content": {"answer": answer}}
    replies = dict.fromkeys(asked["inputRequests"], reply)
    return {"requestState": asked["requestState"], "inputResponses": replies}


def waiting_at(folder):
    return {"messages": f"wait {folder}"}


def busy_thread(user, folder):
    """Return the path of the thread whose run stands at the gate in `folder`."""
    eventually((folder / "reached").exists)
    (thread,) = user("POST", "/threads/search", {"status": "busy"})
    return f"/threads/{thread['thread_id']}"


def has_status(user, thread, status):
    return user("GET", f"{thread}/runs")[0]["status"] == status


# Tools


async def test_schemas_are_valid_and_small(server):
    async with connect(server) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert "the key is missing" in tools.pop("unbuildable").description
    for tool in tools.values():
        for schema in (tool.input_schema, tool.output_schema):
            Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object" and len(json.dumps(schema)) < 2500, tool.name
    order = tools["order"].input_schema
    assert order["required"] == ["lines"] and list(order["$defs"]) == ["Line"]
    assert "required" not in tools["untidy"].input_schema
    assert tools["double"].input_schema["properties"]["input"] == {"type": "integer"}
    assert "structured_response" in tools["structured"].output_schema["properties"]


def test_names_are_valid_unique_and_stable(server):
    wire, before = Wire(server), Wire(server).tools()
    names = ["chat", "Twin", "Twin", "助手", "Café au lait", "x" * 500]
    made = [server.sdk.assistants.create("double", name=name)["assistant_id"] for name in names]
    tools = wire.tools()
    added = [name for name in tools if name not in before]
    assert [tools[name]["title"] for name in added] == names
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in tools)
    assert added[4].startswith("Cafe_au_lait_") and tools["chat"] == before["chat"]
    server.sdk.assistants.delete(made[1])
    assert text(wire.call(added[2], {"input": 4})) == "8"
    server.sdk.assistants.update(made[2], graph_id="chat")
    assert wire.tools()[added[2]]["inputSchema"] == tools["chat"]["inputSchema"]
    (renamed,) = (name for name in before if name.startswith("naive_form_"))
    assert "Name?" in text(wire.call(renamed, {}))


def test_a_cursor_holds_on_any_process_while_assistants_come_and_go(pair):
    user = Tenant(pair[0])
    wire, names = Wire(pair[0], user=user), [f"Bot {number}" for number in range(12)]

    def page(at=None, **params):
        with wire.request("tools/list", params, at) as messages:
            answer = next(messages)
        return answer.get("result") or answer["error"]

    def titles(listed):
        return [tool["title"] for tool in listed["tools"]]

    own = titles(page())
    made = [user("POST", "/assistants", {"graph_id": "chat", "name": name}) for name in names]
    first = page()
    assert titles(first) == own + names[:10]
    for gone in made[8:10]:
        user("DELETE", f"/assistants/{gone['assistant_id']}")
    second = page(pair[1], cursor=first["nextCursor"])
    assert titles(second) == names[10:] and "nextCursor" not in second
    assert "nextCursor" not in page()
    for cursor in "?", "é", 7, first["nextCursor"][4:]:
        assert page(cursor=cursor)["code"] == types.INVALID_PARAMS


async def test_graphs_of_every_shape_answer_within_their_schemas(server):
    """The client checks each result against its tool's output schema."""
    before = server.sdk.threads.count()
    async with connect(server) as client:

        async def output(name, **arguments):
            result = await client.call_tool(name, arguments)
            assert not result.is_error, text(result)
            return result.structured_content

        assert (await output("order", lines=[{"item": "tea", "count": 2}]))["total"] == 2
        assert await output("double", input=0) == {"result": 0}
        assert await output("untyped", input="a") == {"result": ["a"]}
        assert await output("poet", summary="rain") == {"reply": "A poem"}
        untidy = await client.call_tool("untidy", {"topic": "a", "count": None, "thread_id": ""})
        assert untidy.structured_content == {"topic": "a", "at": "2020-01-02T00:00:00"}
        assert json.loads(text(untidy))["count"] == "many"
        asked = await output("clash", thread_id=7)
        done = await output("clash", mcp_thread_id=asked["mcp_thread_id"], mcp_resume="long")
        assert done == {"thread_id": 7, "resume": "long"}
        assert server.sdk.threads.count() == before

        assert (await output("summary", messages="hi"))["summary"] == "short"
        structured = await client.call_tool("structured", {"messages": "hi"})
        response = structured.structured_content["structured_response"]
        assert response == json.loads(text(structured)) == {"item": "tea", "count": 1}


@both_protocols
async def test_a_reply_keeps_its_media_and_its_thread(server, mode):
    async with connect(server, mode) as client:
        result = await client.call_tool("chat", {"messages": "draw"})
    kinds = [block.type for block in result.content]
    assert kinds == ["text", "image", "resource_link", "audio", "resource"]
    assert (result.content[1].data, result.content[1].mime_type) == ("AAAA", "image/png")
    (thread,) = server.sdk.threads.search(ids=[result.structured_content["thread_id"]])
    assert thread["values"]["messages"][0]["content"] == "draw"


@pytest.mark.parametrize(
    ("name", "answer"), [("direct", "paid 5"), ("silent", '{"summary":"short"}')]
)
def test_a_chat_without_a_reply_answers_with_its_tool_or_its_output(server, name, answer):
    result = Wire(server).call(name, {"messages": "go"})
    assert text(result) == result["structuredContent"]["reply"] == answer


async def test_a_result_may_be_larger_than_a_client_lets_an_event_be(server):
    async with connect(server) as client:
        assert text(await client.call_tool("chat", {"messages": "ramble"})) == "x" * 2**20


async def test_giving_up_on_a_call_without_progress_cancels_its_run(server, tmp_path):
    user = Tenant(server)
    async with connect(server) as client:
        calling = asyncio.create_task(client.call_tool("chat", waiting_at(tmp_path)))
        thread = await asyncio.to_thread(busy_thread, user, tmp_path)
        calling.cancel()
        await asyncio.to_thread(eventually, lambda: has_status(user, thread, "interrupted"))


async def test_errors_name_their_cause(server):
    thread_id = Wire(server).call("chat", {"messages": "hi"})["structuredContent"]["thread_id"]
    async with connect(server) as client:
        for name, arguments, cause in [
            ("chat", {"messages": "fail"}, "ValueError: the oven is cold"),
            ("chat", {"messages": "scribble"}, "MCP cannot carry its result"),
            ("chat", {}, "messages: is required"),
            ("chat", {"messages": [{"role": "nobody", "content": ""}]}, "nobody"),
            ("chat", {"messages": "hi", "colour": 1}, "'colour' was unexpected"),
            ("chat", {"messages": "hi", "thread_id": "gone"}, "Thread gone not found"),
            ("chat", {"messages": "hi", "thread_id": "\0"}, "thread_id: is not"),
            ("chat", {"thread_id": [1]}, "thread_id: is not"),
            ("chat", {"resume": "yes"}, "needs the thread_id"),
            ("chat", {"thread_id": thread_id, "resume": "yes"}, "No question is waiting"),
            ("chat", {"thread_id": thread_id, "resume": "yes", "messages": "hi"}, "not both"),
            ("form", {"thread_id": thread_id, "resume": "yes"}, "by the graph chat"),
            ("order", {"lines": [{"item": "tea", "count": 0}]}, "count: 0 is less than"),
            ("unbuildable", {}, "the key is missing"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and cause in text(result), (arguments, text(result))
        with pytest.raises(MCPError, match="Unknown tool: nothing"):
            await client.call_tool("nothing", {})


def test_malformed_and_oversized_requests_get_errors_of_json_rpc(server):
    def call(params):
        return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})

    for body, status, cause in [
        ('{"jsonrpc": ', 400, "Invalid JSON"),
        ("[" * 500, 400, "max_json_depth"),
        (call({"name": "chat", "arguments": {"messages": [0] * 500_001}}), 413, "max_json_values"),
        *((body, 400, "") for body in ("", "[]", "7", '{"id": 1}')),
        ('{"jsonrpc": "2.0", "id": "x.y", "result": {}}', 422, "id: is not one"),
        *((call(params), 200, "") for params in ({}, {"name": 1}, {"name": "a", "arguments": 1})),
    ]:
        response = server.http.post("/mcp", content=body)
        assert response.status_code == status, response.text
        assert cause in response.json()["error"]["message"]
    assert server.http.get("/mcp").status_code == server.http.delete("/mcp").status_code == 405
    assert server.http.get("/mcp", headers={"last-event-id": "a.b"}).status_code == 422
    # Past the library's own limit, and from a client that reads only JSON.
    large = call({"name": "chat", "arguments": {"messages": "hi " + "x" * 5 * 2**20}})
    assert text(server.http.post("/mcp", content=large).json()["result"]) == "hi 1"


def test_it_can_be_disabled(serve):
    assert serve("mcp/disabled.json").http.post("/mcp", json={}).status_code == 404


# Interrupts


@both_protocols
async def test_interrupts_are_elicitations(server, mode):
    answers = [{"answer": word} for word in ("Ann", "Oslo", "a", "a", "approve")]
    async with connect(server, mode, [*answers, {"seats": 2}]) as client:
        assert text(await client.call_tool("chat", {"messages": "ask"})) == "Ann and Oslo"
        both = await client.call_tool("both", {})
        assert sorted(both.structured_content["answers"]) == ["Left? a", "Right? a"]
        assert text(await client.call_tool("payer", {"messages": "pay"})) == "paid 5"
        assert (await client.call_tool("booking", {})).structured_content == {"answers": [2]}
    assert [request.message for request in client.asked[:2]] == ["Who?", "Where?"]
    form = client.asked[-1].requested_schema
    assert form["required"] == ["seats"] and form["properties"]["meal"]["enum"] == ["fish", "none"]
    assert form["properties"]["extras"]["items"] == {"type": "string", "enum": ["wine", "cake"]}


@both_protocols
@pytest.mark.parametrize("answer, remark", [(None, "not answered"), ({"answer": "?"}, "not fit")])
async def test_a_question_without_a_good_answer_stays_open(server, mode, answer, remark):
    async with connect(server, mode, [answer, {"answer": "approve"}]) as client:
        asked = await client.call_tool("payer", {"messages": "pay"})
        assert not asked.is_error and remark in text(asked) and "May pay be called" in text(asked)
        again = {"thread_id": asked.structured_content["thread_id"]}
        assert text(await client.call_tool("payer", again)) == "paid 5"


async def test_a_second_call_answers_several_questions_or_passes_a_breakpoint(server):
    async with connect(server) as client:
        asked = (await client.call_tool("both", {})).structured_content
        again = {"thread_id": asked["thread_id"]}
        refused = await client.call_tool("both", again | {"resume": "a"})
        assert refused.is_error and "2 questions are waiting" in text(refused)
        answers = {each["id"]: "a" for each in asked["interrupts"]}
        done = await client.call_tool("both", again | {"resume": answers})
        assert len(done.structured_content["answers"]) == 2

        paused = await client.call_tool("stepwise", {})
        assert "Paused before work" in text(paused)
        again = {"thread_id": paused.structured_content["thread_id"]}
        assert (await client.call_tool("stepwise", again | {"resume": False})).is_error
        done = await client.call_tool("stepwise", again | {"resume": True})
        assert done.structured_content == {"answers": ["done"]}


@pytest.mark.parametrize("word", ["ask", "fail", "scribble"])
def test_the_text_of_a_pause_or_a_failure_is_enough_to_go_on(server, word):
    wire = Wire(server)
    thread_id = re.search(r'thread_id:? "?([\w-]+)', text(wire.call("chat", {"messages": word})))[1]
    assert re.fullmatch(
        r"hi [23]", text(wire.call("chat", {"messages": "hi", "thread_id": thread_id}))
    )


@pytest.mark.parametrize(("name", "word"), [("payer", "pay"), ("chat", "garble")])
def test_a_new_prompt_gives_the_call_that_waits_a_result(server, name, word):
    wire = Wire(server)
    thread_id = wire.call(name, {"messages": word})["structuredContent"]["thread_id"]
    wire.call(name, {"messages": "pay less", "thread_id": thread_id})
    stored = server.sdk.threads.get_state(thread_id)["values"]["messages"]
    assert [message["type"] for message in stored] == ["human", "ai", "tool", "human", "ai"]


@pytest.mark.parametrize("name", ["no_reducer", "remembering"])
def test_a_chat_needs_neither_a_reducer_nor_a_state(server, name):
    first = Wire(server).call(name, {"messages": "one"})
    again = {"messages": "two", "thread_id": first["structuredContent"]["thread_id"]}
    assert (text(first), text(Wire(server).call(name, again))) == ("saw 1", "saw 3")


def test_an_answer_that_is_sent_again_never_answers_the_next_question(server):
    wire, ask = Wire(server, forms=True), {"messages": "ask"}
    first = wire.call("chat", ask)
    second = wire.call("chat", ask, **filled(first, "Ann"))
    assert wire.call("chat", ask, **filled(first, "Ann")) == second
    assert "answered already" in text(wire.call("chat", ask, **filled(first, "Bob")))
    assert text(wire.call("chat", ask, **filled(second, "Oslo"))) == "Ann and Oslo"


def test_a_damaged_request_state_is_an_error_of_json_rpc_and_answers_nothing(server):
    wire, ask = Wire(server, forms=True), {"messages": "ask"}
    first = wire.call("chat", ask)
    for state in "?", "", first["requestState"] + "-more", first["requestState"][:-2]:
        with wire.stream("chat", ask, **filled(first | {"requestState": state}, "Bob")) as messages:
            error = next(messages)["error"]
        assert error["code"] == types.INVALID_PARAMS
        assert "requestState: is not one" in error["message"]
    assert wire.call("chat", ask, requestState=first["requestState"]) == first


def test_a_reply_to_what_was_not_asked_is_ignored(server):
    wire, ask = Wire(server, forms=True), {"messages": "ask"}
    first = wire.call("chat", ask)
    stray = filled(first | {"inputRequests": ["other"]}, "Bob")
    assert wire.call("chat", ask, **stray) == first
    stray["inputResponses"] |= filled(first, "Ann")["inputResponses"]
    second = wire.call("chat", ask, **stray)
    assert text(wire.call("chat", ask, **filled(second, "Oslo"))) == "Ann and Oslo"


def test_the_thread_of_another_graph_lasts_only_while_it_waits(pair):
    user = Tenant(pair[0])
    wire = Wire(pair[0], user=user)
    again = {"thread_id": wire.call("form", {})["structuredContent"]["thread_id"]}

    def time_left():
        query = "SELECT expires_at - updated_at FROM df_threads WHERE thread_id = %s"
        return timedelta(microseconds=sql(pair[0].database, query, again["thread_id"])[0][0])

    assert time_left() == timedelta(days=7) and user("POST", "/threads/search", {}) == []
    done = wire.call("form", again | {"resume": "Ann"}, pair[1])
    assert done["structuredContent"] == {"answers": ["Name? Ann"]}
    assert time_left() == timedelta(minutes=1)
    assert user.status("GET", f"/threads/{again['thread_id']}") == 404
    assert "not found" in text(wire.call("form", again | {"answers": ["more"]}))


# Progress and cancels


@both_protocols
async def test_progress_is_reported_and_a_cancel_cancels_the_run(server, mode, tmp_path):
    reports = asyncio.Queue()

    async def report(progress, _, message):
        reports.put_nowait((progress, message))

    async with connect(server, mode) as client:
        await client.call_tool("order", {"lines": []}, progress_callback=report)
        assert [await reports.get() for _ in range(2)][1] == (2, "Finished work")
        calling = client.call_tool("chat", waiting_at(tmp_path), progress_callback=report)
        call = asyncio.create_task(calling)
        thread_id = (await reports.get())[1].split()[-1]
        assert await reports.get() == (2, "At the gate")
        busy = await client.call_tool("chat", {"messages": "hi", "thread_id": thread_id})
        assert busy.is_error and "is busy" in text(busy)
        call.cancel()
        await asyncio.to_thread(
            eventually, lambda: server.sdk.runs.list(thread_id)[0]["status"] == "interrupted"
        )


def test_a_cancel_reaches_another_process_and_only_from_its_own_client(pair, tmp_path):
    alice, bob = Tenant(pair[0]), Tenant(pair[0])
    wire, intruder = Wire(pair[0], HANDSHAKE, alice), Wire(pair[0], HANDSHAKE, bob)
    intruder.headers["mcp-session-id"] = wire.headers["mcp-session-id"]
    assert text(wire.call("chat", {"messages": "hi"})) == "hi 1"  # with the same request id
    with wire.stream("chat", waiting_at(tmp_path)) as messages:
        thread = busy_thread(alice, tmp_path)
        assert "max_open_streams_per_user" in text(wire.call("chat", {"messages": "hi"}))
        for other in (intruder, Wire(pair[0], HANDSHAKE, alice)):
            other.cancel(pair[1])
        assert alice("GET", f"{thread}/runs")[0]["cancel_reason"] is None
        wire.cancel()  # which the limit of streams does not hinder
        assert "Cancelled by a client" in text(next(messages)["result"])

    (tmp_path / "reached").unlink()
    eventually(lambda: not wire.call("chat", {"messages": "hi"})["isError"])
    with wire.stream("chat", waiting_at(tmp_path)):
        thread = busy_thread(alice, tmp_path)
    wire.cancel(pair[1])
    eventually(lambda: has_status(alice, thread, "interrupted"))
    assert alice("GET", f"{thread}/runs")[0]["cancel_reason"] == "Cancelled by a client"


def test_a_prompt_right_behind_a_cancel_waits_for_the_run_to_stop(server, tmp_path):
    wire = Wire(server, HANDSHAKE)
    thread_id = Wire(server).call("chat", {"messages": "hi"})["structuredContent"]["thread_id"]
    with wire.stream("chat", {"messages": f"linger {tmp_path}", "thread_id": thread_id}):
        eventually((tmp_path / "reached").exists)
        wire.cancel()
        assert text(Wire(server).call("chat", {"messages": "on", "thread_id": thread_id})) == "on 4"


def test_a_cancel_counts_before_the_run_and_during_a_question(server):
    wire = Wire(server, HANDSHAKE, forms=True)
    with wire.stream("form", {}) as messages:
        assert next(messages)["method"] == "elicitation/create"
        wire.cancel()
        assert "cancelled" in text(next(messages)["result"])
    wire = Wire(server, HANDSHAKE)
    wire.cancel()
    assert "cancelled before its run began" in text(wire.call("chat", {"messages": "hi"}))


# Users and processes


def test_one_user_can_neither_see_nor_answer_what_is_anothers(pair):
    alice, bob = Tenant(pair[0]), Tenant(pair[0])
    assert pair[0].http.post("/mcp", json={}).status_code == 401
    alice("POST", "/assistants", {"graph_id": "chat", "name": "Hers"})
    hers, his = (Wire(pair[0], user=user, forms=True) for user in (alice, bob))
    (own,) = hers.tools().keys() - his.tools().keys()
    with his.stream(own, {"messages": "hi"}) as messages:
        assert "Unknown tool" in next(messages)["error"]["message"]
    for name, arguments in [("chat", {"messages": "ask"}), ("form", {})]:
        asked = hers.call(name, arguments)
        assert "not found" in text(his.call(name, arguments, **filled(asked, "Bob")))
        again = {
            "thread_id": Wire(pair[0], user=alice).call(name, arguments)["structuredContent"][
                "thread_id"
            ]
        }
        for more in ({}, {"resume": "Bob"}, arguments):
            assert "not found" in text(his.call(name, again | more))


def test_a_reader_of_a_thread_cannot_cancel_its_run_by_leaving(pair, tmp_path):
    alice, bob = Tenant(pair[0]), Tenant(pair[0])
    again = {"thread_id": alice.thread(readers=[bob.name])}
    with Wire(pair[0], user=alice).stream("chat", again | waiting_at(tmp_path)) as messages:
        busy_thread(alice, tmp_path)
        reader = Wire(pair[0], user=bob)
        with reader.stream("chat", again):
            pass
        eventually(lambda: not reader.call("chat", {"messages": "hi"})["isError"])
        (tmp_path / "open").touch()
        assert text(next(messages)["result"]) == "wait 1"


def test_with_a_handshake_any_process_takes_the_answer_or_the_stream(pair):
    wire = Wire(pair[0], HANDSHAKE, Tenant(pair[0]), forms=True)
    intruder = Wire(pair[0], HANDSHAKE, Tenant(pair[0]))
    with wire.stream("chat", {"messages": "ask"}) as messages:
        first = next(messages)
        assert intruder.reply(first, "Bob") == 404
        assert wire.reply(first, "Ann", pair[1]) == 202
        second = next(messages)
    intruder.last_id = wire.last_id
    with intruder.rejoin() as messages:
        assert "not found" in next(messages)["error"]["message"]
    with wire.rejoin(pair[1]) as messages:
        assert wire.reply(second, "Oslo") == 202
        (response,) = messages
    assert (response["id"], text(response["result"])) == (1, "Ann and Oslo")


def test_browsers_may_send_and_read_the_headers_of_mcp(pair):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "mcp-session-id, mcp-protocol-version, mcp-name"
    assert pair[0].http.options("/mcp", headers=asking).status_code == 200
    user = Tenant(pair[0])
    response = user.send("POST", "/mcp", {}, {"origin": "https://app.example"})
    assert "mcp-session-id" in response.headers["access-control-expose-headers"]
    assert user.send("POST", "/mcp", {}, {"origin": "https://other.example"}).status_code == 403


def test_a_restart_loses_no_call(serve, tmp_path):
    server = serve("mcp", mode="delta")
    current, asker = Wire(server, forms=True), Wire(server, HANDSHAKE, forms=True)
    waiter, asked = Wire(server, HANDSHAKE), current.call("form", {})
    with (
        current.stream("chat", waiting_at(tmp_path)) as told,
        waiter.stream("chat", waiting_at(tmp_path)) as broken_off,
        asker.stream("form", {}) as questions,
    ):
        question = next(questions)
        eventually((tmp_path / "reached").exists)
        server.restart()
        (stopping,) = told
        assert [*broken_off, *questions] == []
    assert "the run goes on" in text(stopping["result"])
    again = {"thread_id": re.search(r'thread_id "(.+)"', text(stopping["result"]))[1]}
    (tmp_path / "open").touch()
    assert text(current.call("chat", again)) == "wait 1"
    with waiter.rejoin() as messages:
        assert text(next(messages)["result"]) == "wait 1"
    assert asker.reply(question, "Bob") == 202

    server.restart(signal.SIGKILL, mode="full")
    with asker.rejoin() as messages:
        assert next(messages)["result"]["structuredContent"] == {"answers": ["Name? Bob"]}
    done = current.call("form", {}, **filled(asked, "Ann"))
    assert done["structuredContent"] == {"answers": ["Name? Ann"]}
    assert "requires delta mode" in text(current.call("chat", again | {"messages": "hi"}))
    assert server.sdk.threads.count() == 2


async def test_it_serves_with_mcp_1(serve, tmp_path):
    if not (folder := os.environ.get("ENVIRONMENTS")):
        pytest.skip("ENVIRONMENTS is not set")
    server = serve("mcp", python=str(Path(folder, "open-swe", "bin", "python")))
    async with connect(server, answers=[{"answer": "Ann"}, {"answer": "Oslo"}]) as client:
        assert client.protocol_version != CURRENT
        assert {"chat", "order"} <= {tool.name for tool in (await client.list_tools()).tools}
        assert text(await client.call_tool("chat", {"messages": "ask"})) == "Ann and Oslo"
        assert len((await client.call_tool("chat", {"messages": "draw"})).content) == 5
        assert (await client.call_tool("order", {})).is_error
    wire = Wire(server, "2025-06-18")
    with wire.stream("chat", waiting_at(tmp_path)) as messages:
        wire.cancel()
        assert "cancelled" in text(next(messages)["result"])
