"""`Idempotency-Key` makes the retry of a request that creates runs safe."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import talking
from support.talking import new_thread, texts, transcript, user

server = talking.server_fixture()
latch = talking.latch
HI = {"assistant_id": "chat", "input": user("hi")}


def keyed(key=None):
    return {"Idempotency-Key": key or str(uuid.uuid4())}


def run_of(response):
    return response.raise_for_status().headers["Content-Location"]


@pytest.mark.parametrize("ending", ["", "/wait", "/stream"])
@pytest.mark.parametrize("prefix", ["/threads/{}/runs", "/api/threads/{}/runs", "/runs"])
def test_requests_with_one_key_make_one_run_even_at_the_same_moment(server, prefix, ending):
    thread, headers = new_thread(server.sdk), keyed()
    body = HI | {"multitask_strategy": "reject"}

    def send(_=None):
        return server.http.post(prefix.format(thread) + ending, json=body, headers=headers)

    with ThreadPoolExecutor(6) as pool:
        responses = [*pool.map(send, range(6))]
    (run,) = {run_of(response) for response in responses}
    server.http.get(f"{run}/join").raise_for_status()
    responses.append(send())
    assert run_of(responses[-1]) == run
    if ending:
        assert len({response.text.strip() for response in responses}) == 1
        assert "echo hi" in responses[-1].text
    if "threads" in prefix:
        assert transcript(server.sdk, thread) == ["hi", "echo hi"]


def test_a_key_takes_one_body_in_any_order_and_belongs_to_its_thread(server):
    thread, other, headers = new_thread(server.sdk), new_thread(server.sdk), keyed()

    def send(body, to=thread, headers=headers):
        return server.http.post(f"/threads/{to}/runs/wait", json=body, headers=headers)

    run = run_of(send(HI))
    assert run_of(send(dict(reversed(HI.items())))) == run
    assert run_of(send(HI, headers=keyed(f'"{headers["Idempotency-Key"]}"'))) == run
    refused = send(HI | {"input": user("else")})
    assert refused.status_code == 422
    assert "used with another body" in refused.json()["detail"]
    assert texts(send(HI, other).json()) == ["hi", "echo hi"]
    for bad in ('""', "k" * 256):
        assert send(HI, headers=keyed(bad)).status_code == 422

    server.http.delete(run).raise_for_status()
    assert send(HI).status_code == 409
    assert transcript(server.sdk, thread) == ["hi", "echo hi"]


def test_a_refused_request_leaves_its_key_unused(server, latch):
    thread, headers = new_thread(server.sdk), keyed()
    held, body = latch.hold(server.sdk, thread), HI | {"multitask_strategy": "reject"}
    path = f"/threads/{thread}/runs/wait"
    assert server.http.post(path, json=body, headers=headers).status_code == 409
    latch.open()
    server.sdk.runs.join(thread, held)
    assert texts(server.http.post(path, json=body, headers=headers).json())[-1] == "echo hi"


def test_a_batch_and_a_command_are_repeated_too(server, latch):
    thread, headers = new_thread(server.sdk), keyed()
    held = HI | {"assistant_id": "steps", "context": latch.context, "thread_id": thread}
    batch = [held | {"multitask_strategy": "reject"}, HI]
    answers = [server.http.post("/runs/batch", json=batch, headers=headers) for _ in range(2)]
    first, second = ([run["run_id"] for run in answer.json()] for answer in answers)
    assert first == second
    assert len(set(first)) == 2
    assert server.http.post("/runs/batch", json=[HI], headers=headers).status_code == 422

    command, path = {"id": 1, "method": "run.start", "params": HI}, f"/threads/{thread}/commands"
    answers = [server.http.post(path, json=command, headers=headers) for _ in range(2)]
    assert len({answer.json()["result"]["run_id"] for answer in answers}) == 1
    assert len(server.sdk.runs.list(thread)) == 2


def test_one_tenant_cannot_find_or_spend_the_keys_of_another(shared_server):
    http, key = shared_server("tenants").http, keyed()

    def send(name, body):
        headers = key | {"Authorization": f"Bearer pass-for-{name}"}
        return run_of(http.post("/runs", json=body, headers=headers))

    hers = send("alice", HI)
    assert len({hers, send("bob", HI), send("carol", HI | {"input": user("else")})}) == 3
    assert send("alice", HI) == hers
