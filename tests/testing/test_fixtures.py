"""The fixtures, on a project whose every setting leads to a real database."""

import asyncio
import uuid
from pathlib import Path

import httpx
import pytest
from support.servers import eventually

from deerflow.persistence import tables
from deerflow_testing import ServerError, assert_same_threads, thread_differences
from deerflow_testing.serving.resetting import SHARED_TABLES

pytestmark = pytest.mark.deerflow(
    folder="tests/projects/tested",
    graphs=["agent"],
    setup="fakes.py:fake_model",
    env={"MODEL": "fake", "API_KEY": None},
)


@pytest.fixture
def alice(deerflow_server):
    return deerflow_server.as_user("alice", team="Grün")


def talk(user, *answers, **given):
    thread_id = user.client.threads.create()["thread_id"]
    user.client.runs.wait(thread_id, "agent", input={"messages": "hi"} | given)
    for answer in answers:
        user.client.runs.wait(thread_id, "agent", command={"resume": answer})
    return thread_id


def test_the_graph_gets_the_fake_model_the_variables_and_the_user(deerflow_server, alice):
    values = alice.client.threads.get(talk(alice))["values"]
    assert values["messages"][1]["content"] == "faked"
    variables = {"MODEL": "fake", "API_KEY": None, "COLOR": "blue"}
    assert values["seen"] == variables | {"team": "Grün", "headers": []}
    assert "thinking about hi" in deerflow_server.log
    assert Path(deerflow_server.database_url.removeprefix("sqlite:///")).is_file()


def test_the_projects_handlers_judge_each_user(deerflow_server, alice):
    path = f"/threads/{talk(alice)}"
    assert deerflow_server.as_user("bob").http.get(path).status_code == 404
    assert alice.http.delete(path).status_code == 403
    admin = deerflow_server.as_user("alice", permissions=["admin"])
    assert admin.http.delete(path).status_code == 204


def test_other_requests_go_to_the_real_authenticate(deerflow_server, alice):
    wrong = {name: "0" + value for name, value in alice.headers.items()}
    for http in (deerflow_server.http, deerflow_server.with_headers(wrong).http):
        refusal = http.post("/threads", json={})
        assert (refusal.status_code, "provider" in refusal.text) == (401, True)
    carol = deerflow_server.with_headers({"authorization": "Bearer from-the-provider"})
    assert carol.client.threads.create()["metadata"]["owner"] == "carol"


def test_deerflow_serve_has_no_such_way_in(alice, shared_server):
    url = shared_server("tenants").url
    answer = httpx.post(f"{url}/threads", json={}, headers=alice.headers, trust_env=False)
    assert answer.status_code == 401


def test_streams_are_live_on_one_loop_after_another(alice, tmp_path):
    async def stream(gate):
        """The run ends only after its first event has been read."""
        given = {"messages": "hi", "gate": str(gate)}
        events = []
        async for part in alice.async_client.runs.stream(
            None, "agent", input=given, stream_mode=["custom", "updates"]
        ):
            events.append(part.event)
            if part.event == "custom":
                gate.touch()
        return events

    for name in ("first", "second"):
        assert asyncio.run(stream(tmp_path / name))[:3] == ["metadata", "custom", "updates"]


@pytest.fixture(scope="module")
def urls():
    return set()


@pytest.mark.parametrize("turn", range(2))
def test_a_shared_server_has_nothing_of_other_tests(deerflow_server, alice, urls, turn):
    client, thread_id = alice.client, str(uuid.UUID(int=1))
    urls.add(deerflow_server.url)
    assert len(urls) == 1
    assert "thinking" not in deerflow_server.log
    assert (client.threads.search(), client.crons.search()) == ([], [])
    assert [(each["name"], each["version"]) for each in client.assistants.search()] == [
        ("agent", 1)
    ]
    assert [item["value"] for item in client.store.search_items([])["items"]] == [{"n": 1}]

    client.threads.create(thread_id=thread_id)
    assert client.threads.get_history(thread_id) == []
    for on in (thread_id, thread_id, None):
        given = {"messages": "hi", "gate": "/nowhere"}
        client.runs.create(on, "agent", input=given, multitask_strategy="enqueue")
    client.crons.create("agent", schedule="0 0 1 1 *", input={"messages": "hi"})
    client.assistants.create("agent")
    client.assistants.update("agent", name="renamed")
    client.store.put_item(["seeded"], "at-start", {"n": 2})
    client.store.put_item(["mine"], "key", {"n": 3})
    eventually(lambda: "thinking" in deerflow_server.log)


def test_a_reset_knows_every_table():
    threadless = {table for table in tables.metadata.sorted_tables if "thread_key" not in table.c}
    kept = {tables.thread_keys, tables.encryption, tables.tenant_keys, tables.data_keys}
    assert threadless - kept == set(SHARED_TABLES)


def test_two_threads_differ_only_where_their_talk_does(alice):
    assert_same_threads(alice.snapshot(talk(alice)), alice.snapshot(talk(alice)))
    yes, again, no = (alice.snapshot(talk(alice, answer)) for answer in ("yes", "yes", "no"))
    assert yes != again
    assert_same_threads(yes, again)
    found = thread_differences(yes, no)
    assert found[0] == 'state.values.messages[3].content: "yes" != "no"'
    assert 'history[1].tasks[0].history[0].values.messages[3].content: "yes" != "no"' in found
    assert all(line.endswith('.content: "yes" != "no"') for line in found)


def test_a_snapshot_has_every_page_of_the_history(alice, monkeypatch):
    thread_id = talk(alice, "yes")
    whole = alice.snapshot(thread_id)
    monkeypatch.setattr("deerflow_testing.clients._PAGE", 2)
    assert alice.snapshot(thread_id) == whole
    assert len(whole["history"]) == len(whole["history"][1]["tasks"][0]["history"]) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"graphs": ["agnet"]}, r"expected some of \['agent', 'broken'\]"),
        ({"postgres": "sqlite:///real.db"}, "expected a URL such as postgresql"),
        ({"timeout": 0.01}, "has not answered within 0.01 s"),
        ({"mode": "both"}, "use the marker"),
        ({"setup": lambda: None}, "top level of a module"),
        ({"enf": {}}, "no option enf"),
    ],
)
def test_wrong_options_are_refused(deerflow_serve, options, cause):
    with pytest.raises((ServerError, ValueError, TypeError), match=cause):
        deerflow_serve(**options)


def test_clients_outlast_a_restart_into_the_other_mode(deerflow_server, alice):
    thread_id = talk(alice)
    before = alice.snapshot(thread_id)
    deerflow_server.restart(mode="delta", env={"COLOR": "red"})
    assert "the lifespan has ended" in deerflow_server.log
    assert deerflow_server.mode == "delta"
    assert alice.snapshot(thread_id) == before
    done = asyncio.run(alice.async_client.runs.wait(thread_id, "agent", command={"resume": "yes"}))
    assert done["messages"][-1]["content"] == "yes"
    assert alice.client.threads.get(talk(alice))["values"]["seen"]["COLOR"] == "red"
