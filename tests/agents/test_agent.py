"""The lead agent: its tools, both protocols, and its settings."""

import subprocess
import sys

import pytest
from support.agent_talk import Chat, error_of, server_fixture, shown
from support.fake_model import API_KEY, Fail, Say
from support.forked import clean_environment
from support.servers import ROOT

from deerflow.config.app_config import load_app_config
from deerflow.errors import ConfigError
from deerflow.turns.text_protocol import format_call

server = server_fixture()

WRITE = ("write_file", {"path": "/etc/größe.txt", "content": "你好 </tool_call>\n🌍"})
READ = ("read_file", {"path": "/etc/größe.txt"})


def calling(server, prose, *calls):
    if server.env["DEERFLOW_MODEL_TOOL_PROTOCOL"] == "native":
        return Say(prose, calls=list(calls))
    return Say("\n".join([prose, *(format_call(*call) for call in calls)]))


def test_the_tools_work_on_the_states_files_and_never_on_the_disk(server, fake_model):
    chat, hosts = Chat(server), ("read_file", {"path": "/etc/hosts"})
    script = fake_model.script(
        calling(server, "Ich schreibe a < b.", WRITE, ("write_file", {"path": "b", "content": ""})),
        calling(server, "", READ, ("list_files", {}), hosts),
        "Fertig, schön.",
    )
    parts = chat.say("Schreib’s auf")
    values = chat.values()
    assert values["files"] == {WRITE[1]["path"]: WRITE[1]["content"], "b": ""}
    first, *_, read, listed, missing, answer = values["messages"][1:]
    assert first["content"] == "Ich schreibe a < b."
    assert (first["tool_calls"][0]["name"], first["tool_calls"][0]["args"]) == WRITE
    assert (read["content"], read["name"]) == (WRITE[1]["content"], "read_file")
    assert listed["content"] == "/etc/größe.txt\nb"
    assert missing["status"] == "error" and "no file /etc/hosts" in missing["content"]
    assert answer["content"] == "Fertig, schön." and answer["usage_metadata"]["input_tokens"]
    assert sorted(shown(parts)) == sorted(chat.texts()[1:])
    assert [request.text.count("你好") for request in script.requests] == [0, 1, 2]


def test_a_bad_call_gets_an_error_and_the_turn_goes_on(server, fake_model):
    chat = Chat(server)
    bad = [("nope", {}), ("read_file", {}), ("write_file", {"path": " ", "content": "x"})]
    fake_model.script(calling(server, "", *bad), "Das ging nicht.")
    assert error_of(chat.say("Los")) is None
    assert [m["status"] for m in chat.values()["messages"] if m["type"] == "tool"] == ["error"] * 3
    assert not chat.values()["files"]


@pytest.mark.parametrize(
    ("arguments", "reason", "problem"),
    [
        ('{"path": "a", "content": "die erste Hälf', "length", "reached its limit"),
        ("path=a, content=ö", None, "no valid JSON"),
        ('{"path": "a", "content": "er sagt "grüß dich" und geht"}', None, "no valid JSON"),
        ("{path: a}", None, "no valid JSON"),
    ],
)
def test_a_malformed_call_does_not_run(server, fake_model, arguments, reason, problem):
    chat, step = Chat(server), Say("Gut.", calls=[("write_file", arguments)], finish_reason=reason)
    if server.env["DEERFLOW_MODEL_TOOL_PROTOCOL"] == "text":
        block = f'<tool_call>\n{{"name": "write_file", "arguments": {arguments}'
        step = Say(f"Gut.\n{block}" + ("" if reason else "}\n</tool_call>"), finish_reason=reason)
    script = fake_model.script(step, "Das ging nicht.", otherwise=step)
    assert error_of(chat.say("Schreib")) is None and chat.texts()[1] == "Gut."
    assert problem in script.requests[1].messages[-1]["content"]
    assert error_of(chat.say("Nochmal"))["error"] == "malformed_tool_call"
    body = {"assistant_id": "lead_agent", "input": {"messages": "Los"}, "stream_protocol": True}
    ended = server.http.post(f"/threads/{chat.id}/runs/wait", json=body).json()
    assert ended["__error__"]["error"] == "malformed_tool_call"
    assert len(script.requests) == 2 + 4 + 4 and not chat.values()["files"]


def test_the_text_protocol_sends_nothing_but_alternating_text(agent_server, fake_model):
    server = agent_server("delta", "text")
    script = fake_model.script(calling(server, "Moment.", WRITE, READ), "Gut.")
    Chat(server).say("Grüße")
    request = script.requests[1]
    assert "tools" not in request.body and request.body["stop"] == ["<tool_response>"]
    assert [m["role"] for m in request.messages] == ["system", "user", "assistant", "user"]
    system, _, calls, results = request.messages
    assert '"name": "list_files"' in system["content"] and "runtime" not in system["content"]
    assert calls.keys() == {"role", "content"}
    assert calls["content"] == f"Moment.\n{format_call(*WRITE)}\n{format_call(*READ)}"
    assert results["content"].count("<tool_response>") == 2


@pytest.mark.parametrize("text", ["a <tool_call> ist ein Tag <tool", "x <", '<tool_call>{"a": ö}'])
def test_text_that_only_looks_like_a_call_stays_prose(agent_server, fake_model, text):
    chat = Chat(agent_server("delta", "text"))
    fake_model.script(text)
    assert shown(chat.say("Erkläre")) == [text] == chat.texts()[1:]


def test_unanswered_calls_are_repaired_in_the_request_alone(agent_server, fake_model):
    def asks(*ids):
        calls = [{"id": id, "name": "list_files", "args": {}} for id in ids]
        return {"type": "ai", "content": "", "tool_calls": calls}

    def result(id, text):
        return {"type": "tool", "tool_call_id": id, "content": text}

    history = [result("0", "verwaist"), ("user", "eins"), asks("1"), ("user", "zwei")]
    history += [asks("1", "2"), ("user", "dazwischen"), result("1", "schön"), ("ai", "")]
    chat, script = Chat(agent_server()), fake_model.script("Gut.")
    assert error_of(chat.say({"messages": [*history, ("user", "drei")]})) is None
    sent = [(m["content"] or m["role"])[:12] for m in script.requests[0].messages[1:]]
    stopped = "The call was"
    assert sent == [
        *("eins", "assistant", stopped, "(No reply ye", "zwei"),
        *("assistant", "schön", stopped, "(No reply ye", "dazwischen\n\n"),
    ]
    assert len(chat.texts()) == len(history) + 2


def test_runs_share_a_connection(server, fake_model):
    script = fake_model.script(otherwise="Ja.")
    for _ in range(3):
        Chat(server).say("Hallo")
    assert len({request.port for request in script.requests}) == 1


def test_the_key_reaches_the_provider_and_nothing_else(serve, fake_model, tmp_path):
    (tmp_path / "config.yaml").write_text(
        f"model:\n  name: mädchen\n  base_url: {fake_model.url}/\n  api_key: $THE_KEY\n"
        "log: {level: debug}\n"
    )
    server = serve("agent", env={"THE_KEY": API_KEY + "\n"})
    chat = Chat(server)
    script = fake_model.script("Hallo.", Fail(401, f"Incorrect API key provided: {API_KEY}"))
    modes = ["debug", "events", "messages", "checkpoints"]
    parts = chat.say("eins", modes) + chat.say("zwei", modes)
    assert script.requests[0].headers["authorization"] == f"Bearer {API_KEY}"
    assert script.requests[0].body["model"] == "mädchen"
    assert "Incorrect API key provided: [api_key]" in error_of(parts)["message"]
    history = server.sdk.threads.get_history(chat.id, limit=100)
    runs = server.sdk.runs.list(chat.id)
    assert API_KEY not in f"{parts} {history} {runs} {chat.events('')} {server.log}"


def test_without_a_model_a_run_is_refused_and_a_thread_is_read(serve):
    server = serve(ROOT / "backend", arguments=["--config", ROOT / "config.yaml"])
    thread = server.sdk.threads.create(graph_id="lead_agent")["thread_id"]
    server.sdk.threads.update_state(thread, {"messages": [("ai", "Grüße")]}, as_node="model")
    refused = server.http.post(f"/threads/{thread}/runs", json={"assistant_id": "lead_agent"})
    assert refused.status_code == 400
    assert "Set model.name and model.base_url in config.yaml" in refused.json()["detail"]
    assert server.sdk.runs.list(thread) == []
    state = server.http.get(f"/threads/{thread}/state")
    assert state.json()["values"]["messages"][0]["content"] == "Grüße"
    assert "x-deerflow-degraded" not in state.headers


_IMPORTS = """
import sys
import app.gateway.application
assert "langchain.agents" not in sys.modules
from deerflow.agents import make_lead_agent
from deerflow.langgraph_private import server_runtime
read = make_lead_agent({}, server_runtime("threads.read", None))
assert "openai" not in sys.modules
agent = make_lead_agent({}, server_runtime("threads.create_run", None))
assert agent is make_lead_agent() and agent.nodes.keys() == read.nodes.keys()
print(agent.invoke({"messages": "Hallo"})["messages"][-1].text)
"""


def test_only_a_run_imports_the_client_and_it_sends_no_key_of_its_own(fake_model):
    script = fake_model.script("Ohne Server.")
    env = clean_environment(fake_model.environment(api_key="") | {"OPENAI_API_KEY": API_KEY})
    done = subprocess.run([sys.executable, "-c", _IMPORTS], env=env, capture_output=True, text=True)
    assert done.stdout == "Ohne Server.\n", done.stderr
    assert API_KEY not in str(script.requests[0].headers)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("base_url: localhost:8080/v1", "model.base_url: expected an address"),
        ("base_url: https://me:geheim@example.com", "a key goes in api_key"),
        ("api_key: geheim schlüssel", "model.api_key: a key is all ASCII"),
        ("api_key: $NO_SUCH_KEY", "the variable NO_SUCH_KEY is not set"),
        ("tool_protocol: xml", "'native' or 'text'"),
        ("retry: {jitter: 20}", "model.retry.jitter"),
    ],
)
def test_a_wrong_setting_is_named_and_a_key_is_not_shown(tmp_path, line, problem):
    (tmp_path / "config.yaml").write_text(f"model:\n  {line}\n")
    with pytest.raises(ConfigError, match=problem) as caught:
        load_app_config(tmp_path / "config.yaml", environment={})
    assert "geheim" not in str(caught.value)
