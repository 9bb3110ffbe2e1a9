"""Every model call is counted once: on its run, on its thread, for its user and in the metrics."""

import os
import threading
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.databases import new_postgres_database
from support.fake_model import Fail, Say, Stream
from support.servers import Server, eventually
from support.spending import REPLY, Spender, brief, environment
from support.tenants import Tenant

ONE, TWO, NONE = (1, 0, 0, 100, 2), (2, 0, 0, 200, 4), (0, 0, 0, 0, 0)
BROKEN = (1, 1, 1, 0, 0)


def reporting(*counts, then=()):
    """A stream with these tokens in and out on its chunks."""
    choices = [{"index": 0, "delta": {"role": "assistant", "content": "word "}}]
    usages = [
        {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        for given, made in counts
    ]
    return Stream([*({"choices": choices, "usage": usage} for usage in usages), *then])


@pytest.fixture(scope="module")
def servers(tmp_path_factory, fake_model):
    """The second is on Postgres if there is one, and has isolated loops."""
    text = environment(fake_model, DEERFLOW_MODEL_TOOL_PROTOCOL="text")
    isolated = environment(fake_model, DEERFLOW_SERVER_ISOLATED_LOOPS="true")
    with ExitStack() as stack:
        url = os.environ.get("POSTGRES_URL") and stack.enter_context(new_postgres_database())
        folder = tmp_path_factory.mktemp
        first = Server("usage", folder("usage"), env=text)
        second = Server("usage", folder("usage"), database=url, env=isolated)
        yield stack.enter_context(first), stack.enter_context(second)


@pytest.fixture
def spender(servers, fake_model):
    return lambda *steps, **options: Spender(servers[0], fake_model, *steps, **options)


@pytest.fixture(params=[0, 1], ids=["sqlite", "isolated"])
def anywhere(servers, fake_model, request):
    return lambda *steps: Spender(servers[request.param], fake_model, *steps)


def tokens(server):
    text = Tenant(server).send("GET", "/metrics").text
    return {
        tuple(sample.labels[name] for name in ("graph", "model", "kind")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == "deerflow_model_tokens_total"
    }


@pytest.mark.parametrize(
    ("way", "steps", "expected"),
    [
        *((way, [], ONE) for way in ("plain", "subgraph", "tool", "thread", "astream")),
        *((way, [], ONE) for way in ("nostream", "callbacks", "cached", "wrapped")),
        ("batch", [], TWO),
        ("structured", [Say('{"word": "yes"}', prompt_tokens=100)], ONE),
        ("structured", [REPLY], (1, 1, 1, 0, 0)),
        ("structured", [Say('{"wo', prompt_tokens=100, finish_reason="length")], (1, 1, 0, 100, 1)),
        ("retried", [Fail(500), REPLY], (2, 1, 0, 100, 2)),
        ("twice", [REPLY, Fail(400)], (2, 1, 0, 100, 2)),
        ("astream", [Say("half a", then="cut")], BROKEN),
        ("silent", [], (1, 0, 1, 0, 0)),
    ],
)
def test_a_call_counts_wherever_it_is_made(anywhere, way, steps, expected):
    ann = anywhere(*steps)
    usage = ann.spend(way)
    assert brief(usage) == expected
    assert len(ann.script.requests) == usage["calls"]
    assert ann.on_thread() == ann.total() == usage


@pytest.mark.parametrize(
    ("way", "stream", "expected"),
    [
        *(
            (way, reporting((100, 0), (100, 1), (100, 2), (0, 0)), ONE)
            for way in ("plain", "sync", "astream", "wrapped")
        ),
        ("plain", reporting((90, 1), (90, 1), (100, 2)), ONE),
        ("plain", reporting((100, 1), (100, 2), then=[{"error": {"a": 1}}]), (1, 1, 0, 100, 2)),
        ("plain", reporting((100, 0), (0, 1), (0, 1)), ONE),
        ("plain", reporting((40, 1), (60, 1)), ONE),
    ],
    ids=["plain", "sync", "astream", "wrapped", "revised", "broken", "increments", "searched"],
)
def test_running_totals_count_once_and_increments_add_up(spender, way, stream, expected):
    ann = spender(stream)
    assert brief(ann.spend(way, stream_mode=["messages-tuple"])) == expected


def test_counting_makes_no_model_stream(spender):
    ann = spender()
    ann.spend()
    assert brief(ann.spend(stream_mode=["messages", "events"])) == ONE
    assert [bool(request.body.get("stream")) for request in ann.script.requests] == [False, True]


def test_a_run_that_a_node_starts_has_its_own_calls(spender):
    ann = spender()
    assert brief(ann.spend("child")) == NONE
    assert brief(ann.total()) == ONE


def test_the_kinds_of_tokens_and_their_money(spender):
    details = {
        "prompt_tokens_details": {"cached_tokens": 70},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    ann = spender(Say("a b c", prompt_tokens=100, usage=details, model="scripted-2030-01-31"))
    before = tokens(ann.server)
    run = ann.finish(ann.start())
    counts = {
        "calls": 1,
        "failed_calls": 0,
        "unreported_calls": 0,
        "total_tokens": 103,
        "input_tokens": 100,
        "cached_tokens": 70,
        "cache_write_tokens": 0,
        "output_tokens": 3,
        "reasoning_tokens": 1,
        "cost": "0.0000043",
    }
    money = {"priced_cost": "0.0000043", "currency": "USD", "unpriced_models": []}
    assert run["usage"] == counts | money | {"models": {"scripted": counts}}
    gained = {key: value - before.get(key, 0) for key, value in tokens(ann.server).items()}
    kinds = {"input": 100, "cached": 70, "output": 3, "reasoning": 1}
    assert {k: v for k, v in gained.items() if v} == {
        ("caller", "scripted", kind): count for kind, count in kinds.items()
    }
    (old,) = ann("GET", f"/api{ann.path}/runs")
    assert [old[key] for key in ("total_tokens", "llm_call_count")] == [103, 1]
    assert ann("GET", f"{ann.path}/runs", select="usage") == [{"usage": run["usage"]}]
    found = ann("POST", "/threads/search", {"ids": [ann.thread_id], "select": ["usage"]})
    assert found == [{"usage": run["usage"]}]


def test_a_model_without_a_price_is_not_free(spender):
    ann = spender(REPLY, Say("a", model="free-1"), Say("a", model="dear"))
    usage = ann.spend("named", "scripted free-1 auto")
    costs = {name: each["cost"] for name, each in usage["models"].items()}
    assert costs == {"scripted": "0.0000104", "free-1": "0", "dear": None}
    assert (usage["cost"], usage["priced_cost"]) == (None, "0.0000104")
    assert usage["unpriced_models"] == ["dear"]


def test_the_metrics_have_a_bounded_number_of_models(servers, fake_model):
    names = [f"model-{number}" for number in range(52)]
    ann = Spender(servers[1], fake_model, *(Say("a", model=name) for name in names))
    assert sorted(ann.spend("named", " ".join(names))["models"]) == sorted(names)
    labels = {model for _, model, _ in tokens(ann.server)}
    assert len(labels) == 51 and "other" in labels


@pytest.mark.parametrize("action", ["interrupt", "rollback"])
def test_a_stopped_run_has_spent_too(anywhere, action):
    ann = anywhere(REPLY, Fail(then="stall"))
    run = ann.start("twice")
    eventually(lambda: len(ann.script.requests) == 2 and ann("GET", run)["usage"]["calls"] == 1)
    ann("POST", f"{run}/cancel", action=action, wait="true")
    assert brief(ann.on_thread()) == brief(ann.total()) == (2, 1, 1, 100, 2)


def test_a_call_that_outlasts_its_run_is_corrected(anywhere):
    gate = threading.Event()
    ann = anywhere(Say("two words", prompt_tokens=100, gate=gate))
    run = ann.start("sync")
    eventually(lambda: ann.script.requests)
    ann("POST", f"{run}/cancel", wait="true")
    assert brief(ann("GET", run)["usage"]) == BROKEN
    gate.set()
    eventually(lambda: brief(ann("GET", run)["usage"]) == brief(ann.total()) == ONE)


def test_the_lead_agent_and_the_servers_own_calls(anywhere):
    """With the text protocol its model wraps another, and with isolated loops it serves several."""
    ann = anywhere(Fail(503))
    assert brief(ann.spend(graph="lead_agent")) == (2, 1, 0, 100, 2)
    assert [*ann.spend(graph="lead_agent")["models"]] == ["scripted"]
    assert ann("POST", f"/api{ann.path}/compact", {})["compacted"]
    assert brief(ann.on_thread()) == brief(ann.total(graph_id="lead_agent")) == (4, 1, 0, 300, 6)
    assert len(ann.script.requests) == 4


def test_an_edge_that_asks_a_model_in_a_state_update(spender):
    ann = spender()
    ann.spend(graph="routed")
    ann("POST", f"{ann.path}/state", {"values": ann.body()["input"], "as_node": "node"})
    assert brief(ann.on_thread()) == brief(ann.total(assistant_id="routed")) == TWO


def test_every_way_to_start_a_run_counts_for_its_user(spender):
    ann, rpc = spender(), {"jsonrpc": "2.0", "id": 1}
    text, message = ann.prompt(), {"id": "m", "role": "user", "content": ann.prompt()}
    a2a = {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}}
    mcp = {"name": "caller", "arguments": {"messages": [message]}}
    ag_ui = {"threadId": str(uuid.uuid4()), "runId": "run", "messages": [message]}
    requests = {
        "/runs/wait": ann.body(),
        f"/api{ann.path}/runs/wait": ann.body(),
        "/mcp": rpc | {"method": "tools/call", "params": mcp},
        "/a2a/caller": rpc | {"method": "SendMessage", "params": a2a},
        "/ag-ui/caller": ag_ui,
    }
    for count, (path, body) in enumerate(requests.items(), 1):
        answer = ann.send("POST", path, body, {"A2A-Version": "1.0"})
        assert ann.total()["calls"] == count, answer.text
    cron = ann("POST", "/runs/crons", ann.body(schedule="* * * * * *"))
    eventually(lambda: ann.total()["calls"] > len(requests))
    ann("DELETE", f"/runs/crons/{cron['cron_id']}")


def test_a_run_that_mail_wakes_counts_for_the_threads_owner(spender):
    ann = spender()
    ann.spend()
    sender = ann.thread()
    routes = ann("POST", "/api/mailbox/pairs", {"thread_ids": [sender, ann.thread_id]})["routes"]
    token = ann("POST", f"/api/threads/{sender}/mailbox/capability")["token"]
    route = routes[0]
    path, headers = (
        f"/api/mailbox/routes/{route['route_id']}/messages",
        {"X-Mailbox-Capability": token},
    )
    ann("POST", path, {"body": ann.prompt(), "idempotency_key": "first"}, headers)
    eventually(lambda: brief(ann.total()) == TWO)


def test_a_copy_has_spent_nothing_and_deleting_erases_nothing(anywhere):
    ann = anywhere()
    run = ann.finish(ann.start())
    copy = ann("POST", f"{ann.path}/copy")["thread_id"]
    assert brief(ann("GET", f"/threads/{copy}", include="ttl,usage")["usage"]) == NONE
    ann("DELETE", f"{ann.path}/runs/{run['run_id']}")
    assert ann.on_thread() == run["usage"]
    ann("DELETE", ann.path)
    ann("POST", "/threads", {"thread_id": ann.thread_id})
    assert (brief(ann.on_thread()), ann.total()) == (NONE, run["usage"])


def test_a_user_sees_what_the_handler_allows(spender):
    ann, bob = spender(), spender()
    boss = spender(name=f"{ann.name}-boss")
    for user, way in [(ann, "twice"), (bob, "plain"), (boss, "plain")]:
        user.spend(way)

    def seen_by(user, **query):
        groups = user("GET", "/api/usage", group_by="user", **query)["groups"]
        return [(group["user"], group["calls"]) for group in groups]

    assert seen_by(bob) == [(bob.name, 1)]
    assert seen_by(boss) == [(ann.name, 2), (boss.name, 1)]
    assert seen_by(boss, limit=1, offset=1) == [(boss.name, 1)]
    assert {(ann.name, 2), (bob.name, 1)} <= {*seen_by(Tenant(ann.server, "root"))}
    assert brief(bob.total(user=ann.name)) == NONE
    assert Tenant(ann.server, "guest").status("GET", "/api/usage") == 403
    assert "no valid filter" in Tenant(ann.server, "muddled").send("GET", "/api/usage").text


def test_a_span_may_be_in_any_time_zone(spender):
    ann = spender()
    ann.spend()
    soon = datetime.now(UTC).replace(tzinfo=None) + timedelta(minutes=10)
    for query, calls in [
        ({"until": soon.isoformat()}, 1),
        ({"until": soon.isoformat(), "timezone": "Asia/Kolkata"}, 0),
        ({"until": f"{soon.isoformat()}Z", "timezone": "Asia/Kolkata"}, 1),
        ({"since": f"{soon.isoformat()} 05:30"}, 1),
        ({"since": "0001-01-01T00:00+14:00", "until": "9999-12-31T23:59-12:00"}, 1),
        ({"since": "9999-01-01"}, 0),
    ]:
        assert ann.total(**query)["calls"] == calls, query
    for query, cause in [
        ({"since": "yesterday"}, "since: expected a date"),
        ({"since": "2030-02-01", "until": "2030-02-01"}, "until: must be after"),
        ({"timezone": "../Mars"}, "timezone: expected"),
        ({"group_by": "model,colour"}, "group_by: must be among"),
    ]:
        refused = ann.send("GET", "/api/usage", **query)
        assert refused.status_code == 422 and cause in refused.text
