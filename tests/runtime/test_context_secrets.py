"""`server.context_secrets`: who gets a credential, and that nothing else shows or keeps it."""

import json
import signal
import uuid
from contextlib import ExitStack, suppress
from typing import get_args

import httpx
import pytest
import sqlalchemy as sa
from pydantic import ValidationError
from support.command_helpers import connected, message
from support.databases import new_postgres_database
from support.receivers import receiver as receiver
from support.servers import Server, eventually

from deerflow.config.server import ServerConfig
from deerflow.errors import DamagedDataError, InvalidInputError
from deerflow.persistence import tables
from deerflow.persistence.values.compression import decompress
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.options import StreamMode

MASK = "[credential]"
NAMES = "apiKeys, *_token, mcp_config.headers.Authorization, passphrase"
NAMED = {"DEERFLOW_SERVER_CONTEXT_SECRETS": NAMES}


def settings(secret, **more):
    return {
        "apiKeys": {"OPENAI": secret},
        "github_token": secret,
        "mcp_config": {"url": "mcp", "headers": {"authorization": secret}},
        "passphrase": secret,
        "tone": "dry",
    } | more


def marker():
    return f"marker{uuid.uuid4().hex}"


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def server(request, tmp_path_factory):
    with ExitStack() as stack:
        url = stack.enter_context(new_postgres_database()) if request.param == "postgres" else None
        folder = tmp_path_factory.mktemp("server")
        env = NAMED | {"SEEN_IN": str(folder), "DEERFLOW_SERVER_LEASE_SECONDS": "2"}
        yield stack.enter_context(Server("secrets", folder, database=url, env=env))


def seen(server):
    """Return what each part has last got, since the last call."""
    file = server.folder / "seen"
    lines = file.read_text().splitlines() if file.exists() else []
    file.write_text("")
    return dict(map(json.loads, lines))


def tables_with(server, text):
    """Return the tables that have `text`. A compressed value may have another as its base."""
    with connected(server.database) as connection:
        cells = [
            (name, cell)
            for name, table in tables.metadata.tables.items()
            for row in connection.execute(sa.select(table))
            for cell in row
        ]
    magic = b"\x28\xb5\x2f\xfd"
    frames = {(n, c[c.index(magic) :]) for n, c in cells if isinstance(c, bytes) and magic in c}
    bases = [None]
    for base in bases:
        for name, frame in [*frames]:
            with suppress(DamagedDataError):
                bases.append(decompress(frame, base))
                cells.append((name, bases[-1]))
                frames.remove((name, frame))
    assert not frames
    return {name for name, cell in cells if text in repr(cell)}


def answers(server, thread):
    """Return all that the routes say about a thread."""
    found = {"ids": [thread], "select": ["config", "context"], "extract": {"c": "config"}}
    responses = [server.http.post("/threads/search", json=found)]
    responses.append(server.http.get(f"/api/console/threads/{thread}"))
    for root in (f"/threads/{thread}", f"/api/threads/{thread}"):
        responses += [server.http.get(root + path) for path in ("", "/runs", "/state")]
        responses.append(server.http.post(f"{root}/history", json={"limit": 100}))
    return "".join(response.raise_for_status().text for response in responses)


def new_thread(server):
    return server.sdk.threads.create()["thread_id"]


@pytest.mark.parametrize("form", ["context", "configurable"])
def test_a_run_gets_its_secrets_and_nothing_else_has_them(server, receiver, form):
    secret, control, thread = marker(), marker(), new_thread(server)
    given = settings(secret, tone=control)
    body = {"context": given} if form == "context" else {"config": {"configurable": given}}
    body |= {"assistant_id": "agent", "input": message("hi"), "webhook": receiver.url}
    body |= {"stream_mode": get_args(StreamMode), "stream_subgraphs": True}
    body |= {"stream_protocol": True, "stream_resumable": True}
    receiver.statuses.append(500)  # so that the delivery stays in its table
    stream = server.http.post(f"/threads/{thread}/runs/stream", json=body).text
    assert "event: debug" in stream
    assert "event: error" not in stream
    got = seen(server)
    assert [got["node"], got["context"], got["factory"]] == [given] * 3
    assert form != "context" or got["handler"] == given

    hook = receiver.next_payload()
    assert hook["kwargs"]["context"] == settings(MASK, tone=control)
    shown = answers(server, thread)
    assert control in shown
    assert control in server.log
    assert secret not in stream + shown + json.dumps(hook) + server.log
    assert len(tables_with(server, control)) >= 3
    assert not tables_with(server, secret)
    left = {"apiKeys": {}, "mcp_config": {"url": "mcp", "headers": {}}, "tone": control}
    assert seen(server)["read"] == left

    run = server.http.post(f"/api/threads/{thread}/retry").raise_for_status().json()
    server.sdk.runs.join(thread, run["run_id"])
    assert seen(server)["node"] == left


def test_a_cancelled_run_keeps_none_and_a_repeat_may_have_a_new_token(server):
    secret, thread = marker(), new_thread(server)
    server.sdk.runs.wait(thread, "agent", input=message("hi"))

    def create(context):
        body = {"assistant_id": "agent", "context": context, "after_seconds": 600}
        key = {"Idempotency-Key": "one"}
        return server.http.post(f"/threads/{thread}/runs", json=body, headers=key)

    run = create(settings(secret)).json()
    assert run["kwargs"]["context"] == run["kwargs"]["config"]["configurable"] == settings(MASK)
    assert create(settings("renewed")).json()["run_id"] == run["run_id"]
    assert create(settings(secret, tone="warm")).status_code == 422
    assert secret not in answers(server, thread)
    assert tables_with(server, secret) == {"df_runs"}
    server.sdk.runs.cancel(thread, run["run_id"], wait=True)
    assert not tables_with(server, secret)


def test_an_assistant_keeps_its_secrets_through_masks_that_come_back(server):
    sdk, secret, thread = server.sdk, marker(), new_thread(server)
    made = sdk.assistants.create("agent", context=settings(secret))
    name = made["assistant_id"]
    assert made["context"] == made["config"]["configurable"] == settings(MASK)
    sdk.assistants.update(name, config=made["config"], context=made["context"])
    assert seen(server)["handler"] == settings(secret)
    sdk.assistants.update(name, context=settings(MASK, tone="warm", passphrase="new"))
    shown = [sdk.assistants.get(name), sdk.assistants.search(), sdk.assistants.get_versions(name)]
    assert secret not in json.dumps(shown)

    expected = settings(secret, tone="warm", passphrase="new")
    sdk.runs.wait(thread, name, input=message("hi"), config=shown[0]["config"])
    assert seen(server)["node"] == expected
    assert secret not in answers(server, thread)
    assert seen(server)["read"] == expected
    elsewhere = {"url": "other", "headers": {"authorization": MASK}}
    sdk.runs.wait(thread, name, input=message("hi"), context={"mcp_config": elsewhere})
    assert seen(server)["node"] == expected | {"mcp_config": {"url": "other", "headers": {}}}

    copy = server.http.post("/assistants", json={"graph_id": "agent", "context": settings(MASK)})
    patch = server.http.patch(f"/assistants/{name}", json={"context": {"other_token": MASK}})
    assert (copy.status_code, patch.status_code) == (422, 422)
    assert "context.other_token" in patch.text
    sdk.assistants.delete(name)
    assert not tables_with(server, secret)


def test_a_cron_keeps_its_secrets_through_masks_that_come_back(server):
    secret, thread = marker(), new_thread(server)
    body = {"assistant_id": "agent", "input": message("hi"), "schedule": "@yearly"}
    body["context"] = settings(secret)
    cron = server.http.post(f"/threads/{thread}/runs/crons", json=body).json()
    assert cron["payload"]["context"] == settings(MASK)
    path = f"/runs/crons/{cron['cron_id']}"
    patch = {"config": {"configurable": settings(MASK, tone="warm")}, "schedule": "* * * * * *"}
    shown = [server.http.patch(path, json=patch), server.http.get(path)]
    shown.append(server.http.post("/runs/crons/search", json={}))
    assert all(MASK in each.text and secret not in each.text for each in shown)
    eventually(lambda: server.sdk.runs.list(thread, status="success"))
    server.http.delete(path)
    eventually(lambda: server.sdk.threads.get(thread)["status"] == "idle")
    assert seen(server)["node"] == settings(secret, tone="warm")
    assert not tables_with(server, secret)


def test_a_schema_that_requires_a_secret(server):
    secret, thread, options = "hush-hush", new_thread(server), {"input": message("hi")}
    context = {"passphrase": secret}
    refused = server.sdk.runs.wait(thread, "typed", context=context, raise_error=False, **options)
    assert "tone" in refused["__error__"]["message"]
    assert secret not in json.dumps(refused) + server.log
    server.sdk.runs.wait(thread, "typed", context=context | {"tone": "dry"}, **options)
    assert seen(server)["edge"] == {"passphrase": secret, "tone": "dry"}
    server.sdk.threads.update_state(thread, message("more"), as_node="step")
    assert seen(server)["edge"] == {"passphrase": MASK, "tone": "dry"}
    assert not tables_with(server, secret)


def test_a_run_resumes_with_its_secrets_after_a_crash(server):
    secret, thread = marker(), new_thread(server)
    body = {"assistant_id": "agent", "input": message("crash"), "context": settings(secret)}
    with suppress(httpx.TransportError):
        server.http.post(f"/threads/{thread}/runs", json=body | {"durability": "sync"})
    server.process.wait(10)
    seen(server)
    server.restart(signal.SIGKILL)
    eventually(lambda: server.sdk.runs.list(thread, status="success"))
    got = seen(server)
    assert [got["node"], got["context"], got["factory"]] == [settings(secret)] * 3
    assert not tables_with(server, secret)


def test_what_was_stored_before_the_names_is_masked_in_answers(serve, tmp_path):
    server, secret = serve("secrets", env={"SEEN_IN": str(tmp_path)}), marker()
    thread = new_thread(server)
    copied = {"metadata": {"passphrase": secret}}  # as a stock saver's checkpoints have it
    server.sdk.runs.wait(thread, "agent", input=message("hi"), context=settings(secret))
    assert secret in answers(server, thread)
    assert tables_with(server, secret)
    other = new_thread(server)
    server.sdk.runs.wait(other, "agent", input=message("hi"), config=copied)
    server.env |= NAMED
    server.restart()
    assert secret not in answers(server, thread)
    for root in ("/threads", "/api/threads"):
        assert server.http.get(f"{root}/{other}/state").json()["metadata"]["passphrase"] == MASK


@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        (
            "api_key",
            {"a": [{"API-KEY": 1, "apiKey": [1]}]},
            {"a": [{"API-KEY": MASK, "apiKey": MASK}]},
        ),
        ("*_token", {"aToken": "x", "max_tokens": 5}, {"aToken": MASK, "max_tokens": 5}),
        ("a.*.c", {"a": {"b": {"c": 1}, "c": 1}}, {"a": {"b": {"c": MASK}, "c": 1}}),
        ("a.b", {"a.b": 1, "b": 1}, {"a.b": MASK, "b": 1}),
        (
            "configurable.a",
            {"a": {"b": None, "c": "", "d": 0}},
            {"a": {"b": None, "c": "", "d": MASK}},
        ),
    ],
)
def test_which_keys_a_name_matches(name, given, shown):
    assert ContextSecrets([name]).masked(given) == shown


def test_an_item_of_a_list_never_gets_the_secret_of_another():
    def patched(*urls):
        stored = {"servers": [{"url": url, "token": f"of {url}"} for url in "ab"]}
        given = {"servers": [{"url": url, "token": MASK} for url in urls]}
        changes = ContextSecrets(["token"]).patched({"context": given}, stored)
        return [each["token"] for each in changes["context"]["servers"]]

    assert patched("b", "a") == ["of b", "of a"]
    assert patched("b") == ["of b"]
    with pytest.raises(InvalidInputError, match=r"context\.servers\[1\]\.token"):
        patched("a", "c")


@pytest.mark.parametrize("name", ["a..b", "servers[0].token", ""])
def test_a_name_that_could_match_nothing_is_refused(name):
    with pytest.raises(ValidationError, match="expected a key such as"):
        ServerConfig(context_secrets=[name])
