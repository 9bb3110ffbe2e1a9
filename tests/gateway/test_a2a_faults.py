"""A2A's tasks through restarts, across processes, and at the limits."""

import signal

from support.a2a_calls import AT_ONCE, Agent, message, reply, said, state
from support.receivers import receiver as receiver
from support.servers import Server, eventually


def test_tasks_outlive_a_kill_and_full_mode_refuses_their_delta_threads(serve, receiver, tmp_path):
    server = serve("a2a", mode="delta", env={"DEERFLOW_SERVER_MAX_OPEN_STREAMS_PER_USER": "1"})
    gated, asker = Agent(server, "gated"), Agent(server, "asker")
    prompt = message(str(tmp_path))
    settings = AT_ONCE | {"taskPushNotificationConfig": {"url": receiver.url}}
    running = gated("SendMessage", message=prompt, configuration=settings)["task"]
    waiting = asker.send("go")
    eventually((tmp_path / "reached").exists)
    server.restart(signal.SIGKILL)

    assert (
        gated("SendMessage", message=prompt, configuration=AT_ONCE)["task"]["id"] == running["id"]
    )
    with gated.stream("SubscribeToTask", id=running["id"]) as events:
        assert state(next(events)["task"]) == "working"
        assert gated.post("SendMessage", message=message("more")).status_code == 429
        assert state(gated.get(running)) == "working"
        (tmp_path / "open").touch()
        assert state([*events][-1]["statusUpdate"]) == "completed"
    assert reply(receiver.next_payload()["task"]) == "it is open"
    assert said(asker.send("Ada", taskId=waiting["id"])) == "City?"

    server.restart(mode="full")
    for method, params in [
        ("GetTask", {"id": waiting["id"]}),
        ("SendMessage", {"message": message("Oslo", taskId=waiting["id"])}),
        ("SendStreamingMessage", {"message": message("go", contextId=waiting["contextId"])}),
    ]:
        response = asker.post(method, **params)
        assert response.status_code == 409
        assert "requires delta mode" in response.json()["error"]["message"]
    assert "requires delta mode" in said(asker("ListTasks")["tasks"][0])


def test_a_task_goes_on_in_another_process_when_its_own_stops(serve, postgres_url, tmp_path):
    first = serve("a2a", database=postgres_url)
    (tmp_path / "second").mkdir()
    with Server("a2a", tmp_path / "second", database=postgres_url) as second:
        here = Agent(first, "gated")
        there = Agent(second, "gated", here.user.name)
        with here.stream("SendStreamingMessage", message=message(str(tmp_path))) as events:
            task = next(events)["task"]
            eventually((tmp_path / "reached").exists)
            first.process.send_signal(signal.SIGTERM)
            assert "subscribe again" in [*events][-1]["error"]["message"]
        with there.stream("SubscribeToTask", id=task["id"]) as events:
            assert state(next(events)["task"]) == "working"
            (tmp_path / "open").touch()
            assert state([*events][-1]["statusUpdate"]) == "completed"
        assert reply(there.get(task)) == "it is open"
