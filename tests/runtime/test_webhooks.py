"""Webhooks. Every connection goes to a receiver of the test's own on the loopback interface."""

import asyncio
import base64
import hmac
import json
import signal
import socket
from ipaddress import ip_address

import pytest
from langgraph_sdk.errors import UnprocessableEntityError
from support.receivers import receiver as receiver
from support.servers import eventually
from support.variants import rows_in, runtime_on, variant

from deerflow.config.webhooks import UrlPolicy, WebhooksConfig
from deerflow.errors import ConfigError
from deerflow.persistence.database import Database
from deerflow.persistence.deliveries import Delivery, DeliveryStore, add_delivery
from deerflow.runtime.webhooks.sender import Sender
from deerflow.runtime.webhooks.targets import RefusedTargetError, is_allowed, parse_target

LOOPBACK = {"url": {"disable_loopback": False}}


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_payload_is_the_run_with_its_values_and_is_signed(shared_server, receiver, database):
    sdk = shared_server("services", database=database).sdk
    thread = sdk.threads.create()["thread_id"]
    log = ["long " * 1000, "a\0b"]
    run = sdk.runs.create(thread, "echo", input={"log": log}, webhook=f"{receiver.url}?t=1")
    call = receiver.next_call()
    payload, headers = json.loads(call.body), call.headers
    assert payload.items() >= sdk.runs.get(thread, run["run_id"]).items()
    assert (payload["status"], payload["values"]["log"]) == ("success", [*log, "done"])
    assert payload["run_started_at"] < payload["run_ended_at"] < payload["webhook_sent_at"]
    assert (call.path, headers["authorization"]) == ("/hook?t=1", "Bearer sesame")
    signed = f"{run['run_id']}.{headers['webhook-timestamp']}.".encode() + call.body
    digest = hmac.digest(b"a secret for these tests only", signed, "sha256")
    assert headers["webhook-id"] == run["run_id"]
    assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


def test_every_kind_of_ending_is_told(shared_server, receiver):
    sdk, hook = shared_server("services").sdk, {"webhook": receiver.url}
    sdk.runs.create(None, "echo", input={"log": ["fail"]}, **hook)
    failed = receiver.next_payload()
    assert failed["status"] == "error"
    assert failed["error"] == {"error": "ValueError", "message": "boom"}

    thread = sdk.threads.create()["thread_id"]
    for action, delay in [("interrupt", 0), ("rollback", 0), ("interrupt", 600)]:
        run = sdk.runs.create(thread, "echo", input={"log": ["hang"]}, after_seconds=delay, **hook)
        sdk.runs.cancel(thread, run["run_id"], action=action, wait=True)
        told = receiver.next_payload()
        assert (told["run_id"], told["status"]) == (run["run_id"], "interrupted")

    cron = sdk.crons.create("echo", schedule="* * * * * *", input={"log": []}, **hook)
    assert receiver.next_payload()["metadata"]["cron_id"] == cron["cron_id"]
    sdk.crons.delete(cron["cron_id"])


def deliver(database_url, urls, config, *, senders=1):
    """Store a delivery for each URL, and run servers with `config` until none is left."""

    async def main():
        async with runtime_on(database_url, webhooks=config) as runtime:
            with Database(database_url) as other:
                kind, settings = type(runtime.webhooks), runtime.project.webhooks
                rivals = [kind(settings, other, enabled=True) for _ in range(senders)]
                other.write(lambda t: [add_delivery(t, url, url, b'{"a":1}') for url in urls])
                while await DeliveryStore(other).next_due():
                    await asyncio.gather(*(rival.send_due() for rival in rivals))
                    await asyncio.sleep(0.01)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("statuses", "attempts"), [([500, 404], 3), ([500] * 9, 4), ([410], 1), ([307], 2)], ids=str
)
def test_retries_are_bounded_and_follow_no_redirect(database_url, receiver, statuses, attempts):
    receiver.statuses = list(statuses)
    deliver(database_url, [receiver.url], LOOPBACK | {"retry_seconds": [0, 0, 0]})
    calls = list(receiver.calls.queue)
    assert [call.path for call in calls] == ["/hook"] * attempts
    assert len({call.headers["webhook-id"] for call in calls}) == 1


def test_rival_senders_deliver_each_webhook_once(database_url, receiver):
    urls = [f"{receiver.url}/{n}" for n in range(4)]
    deliver(database_url, urls, LOOPBACK, senders=3)
    assert sorted(call.headers["webhook-id"] for call in receiver.calls.queue) == urls


def test_the_address_is_checked_again_at_delivery(database_url, receiver):
    deliver(database_url, [receiver.url], {})
    assert receiver.calls.empty()


def test_the_connection_goes_to_the_address_that_was_checked(receiver):
    lookups = []

    class Loop(asyncio.SelectorEventLoop):
        async def getaddrinfo(self, host, port, **_):
            lookups.append(host)
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port or 0))]

    host = f"localhost:{receiver.server_port}"
    delivery = Delivery(1, 1, "run", f"http://me:pw@{host}/", b'{"a":1}')
    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(Sender(WebhooksConfig(**LOOPBACK)).send(delivery, None)) == 200
    headers = receiver.next_call().headers
    assert (lookups, headers["host"]) == (["localhost"], host)
    assert headers["authorization"] == "Basic bWU6cHc="


def test_a_delivery_that_a_kill_cuts_off_is_repeated(serve, tmp_path, receiver):
    receiver.statuses = [None]
    server = serve(variant(tmp_path, webhooks=LOOPBACK | {"timeout_seconds": 2}))
    thread = server.sdk.threads.create()["thread_id"]
    run = server.sdk.runs.create(thread, "echo", input={"log": []}, webhook=receiver.url)
    receiver.next_call()
    server.sdk.threads.delete(thread)
    server.restart(signal.SIGKILL)
    assert receiver.next_payload()["run_id"] == run["run_id"]
    eventually(lambda: rows_in(tmp_path / "threads.db", "df_deliveries") == 0)


def test_by_default_a_run_may_not_call_this_machine(serve, tmp_path, receiver):
    sdk, port = serve(variant(tmp_path, webhooks={})).sdk, receiver.server_port
    thread = sdk.threads.create()["thread_id"]
    for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"):
        hook = {"webhook": f"http://{host}:{port}/"}
        with pytest.raises(UnprocessableEntityError, match=r"webhook: .* not a public address"):
            sdk.runs.create(thread, "echo", input={"log": []}, **hook)
    with pytest.raises(UnprocessableEntityError, match="not a public address"):
        sdk.crons.create("echo", schedule="@daily", webhook=receiver.url)
    assert (sdk.runs.list(thread), sdk.crons.count(), receiver.calls.qsize()) == ([], 0, 0)


def test_disabled_webhooks_let_the_run_go_ahead(serve, tmp_path, receiver):
    sdk = serve(variant(tmp_path, http={"disable_webhooks": True})).sdk
    assert sdk.runs.wait(None, "echo", input={"log": []}, webhook=receiver.url)["log"] == ["done"]
    assert (rows_in(tmp_path / "threads.db", "df_deliveries"), receiver.calls.qsize()) == (0, 0)


def test_a_path_calls_a_route_of_the_project(serve, tmp_path):
    server = serve(variant(tmp_path, http={"app": "./service_parts.py:app"}))
    run = server.sdk.runs.create(None, "echo", input={"log": []}, webhook="/hook")
    (payload,) = eventually(lambda: server.http.get("/calls").json())
    assert payload["run_id"] == run["run_id"]


@pytest.mark.parametrize(
    "address",
    [
        *["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.0.0.2", "169.254.1.1", "172.16.0.1"],
        *["192.168.0.1", "224.0.0.1", "255.255.255.255", "::", "::1", "fc00::1", "fe80::1"],
        *["fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "2002:a00:1::", "64:ff9b::a00:1"],
    ],
)
def test_an_address_that_is_not_public_is_not_allowed(address):
    assert not is_allowed(ip_address(address), UrlPolicy())


def test_a_policy_opens_only_the_networks_that_it_names():
    policy = UrlPolicy(allowed_networks=["10.1.0.0/16"])
    addresses = ["10.1.2.3", "::ffff:10.1.2.3", "8.8.8.8", "2600::1", "10.2.0.1", "127.0.0.1"]
    assert [a for a in addresses if is_allowed(ip_address(a), policy)] == addresses[:4]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://hooks.example/x", None),
        ("https://A.corp.example.:443/", None),
        ("https://corp.example/", "allowed_domains"),
        ("https://evilcorp.example/", "allowed_domains"),
        ("https://hooks.example@other.example/", "allowed_domains"),
        ("http://hooks.example:443/", "an https URL"),
        ("//hooks.example/", "an https URL"),
        ("https://hooks.example:8443/", "port 8443"),
        ("https://hooks.example/" + "x" * 50, "at most 60"),
        ("https://hooks.example/\r\nX: 1", "not a URL"),
        ("/hook", "disable_loopback"),
    ],
)
def test_the_url_policy(url, cause):
    policy = UrlPolicy(
        require_https=True,
        allowed_domains=["hooks.example", "*.corp.example"],
        allowed_ports=[443],
        max_url_length=60,
    )
    if cause is None:
        assert parse_target(url, policy).is_absolute_url
    else:
        with pytest.raises(RefusedTargetError, match=cause):
            parse_target(url, policy)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"headers": {"X": "${{ env.HOME }}"}}, "must name env.LG_WEBHOOK_"),
        ({"headers": {"X": "${{ env.LG_WEBHOOK_UNSET }}"}}, "LG_WEBHOOK_UNSET is not set"),
        ({"headers": {"X": "a\r\nb"}}, "printable ASCII"),
        ({"headers": {"Host": "a"}}, "headers.Host"),
        ({"signing_secret": "c2hvcnQ="}, "at least 24 bytes"),
    ],
)
def test_a_bad_setting_stops_the_start(config, cause):
    with pytest.raises(ConfigError, match=cause):
        Sender(WebhooksConfig(**config))
