"""Threads with a mailbox, on a server of the project `mailbox`."""

import uuid
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from support.servers import Server, eventually


def mail_server(folder, env=None, kind=Server, project="mailbox", **options):
    """It does not sweep within a test's time, so a wake that comes was called for."""
    env = {"SWITCHES": str(folder), "DEERFLOW_SERVER_SWEEP_SECONDS": "600"} | (env or {})
    return kind(project, folder, env=env, **options)


def ok(response):
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.json() if response.content else None


def refusal(response):
    return response.status_code, response.json()["detail"]


class Box:
    """A thread. `route` leads to the thread that it was last paired with."""

    def __init__(self, server, graph="clerk", thread_id=None, headers=None):
        self.server, self.graph, self.headers = server, graph, headers or {}
        made = {"thread_id": thread_id, "metadata": {"graph_id": graph} if graph else {}}
        self.id = ok(self.as_user("POST", "/threads", made))["thread_id"]

    def as_user(self, method, path, body=None, **query):
        return self.server.http.request(method, path, json=body, params=query, headers=self.headers)

    @cached_property
    def token(self):
        return ok(self.as_user("POST", f"/api/threads/{self.id}/mailbox/capability"))["token"]

    def call(self, method, path, body=None, *, via=None, **query):
        return (via or self.server).http.request(
            method,
            f"/api/mailbox{path}",
            json=body,
            params=query,
            headers={"X-Mailbox-Capability": self.token},
        )

    def pair(self, other, **more):
        body = {"thread_ids": [self.id, other.id], **more}
        routes = ok(self.as_user("POST", "/api/mailbox/pairs", body))["routes"]
        self.route, other.route = (route["route_id"] for route in routes)
        return routes

    def post(self, body, key=None, *, route=None, via=None, **more):
        fields = {"body": body, "idempotency_key": key or str(uuid.uuid4()), **more}
        return self.call("POST", f"/routes/{route or self.route}/messages", fields, via=via)

    def send(self, body, key=None, **more):
        return ok(self.post(body, key, **more))

    def cancel(self, receipt):
        return self.call("POST", f"/messages/{receipt['message_id']}/cancel")

    def inbox(self, **query):
        return ok(self.call("GET", "/inbox", **query))["messages"]

    def states(self):
        return [message["state"] for message in self.inbox()]

    def events(self, type):
        found = ok(self.as_user("GET", f"/api/threads/{self.id}/events"))["events"]
        return [event["data"] for event in found if event["type"] == type]

    def thread(self):
        return ok(self.as_user("GET", f"/threads/{self.id}"))

    def messages(self):
        return ok(self.as_user("GET", f"/threads/{self.id}/state"))["values"].get("messages", [])

    def mail(self):
        """The bodies of the mail in the thread's state."""
        marked = [(m["content"], m["additional_kwargs"].get("deerflow")) for m in self.messages()]
        return [text[slice(*mark["body"])] for text, mark in marked if mark and "sender" in mark]

    def wakes(self):
        runs = ok(self.as_user("GET", f"/threads/{self.id}/runs", limit=1000))
        return [run for run in runs if run["metadata"].get("purpose") == "mailbox_wake"][::-1]

    def start(self, text=None, **options):
        body = {"assistant_id": self.graph, "input": text and {"messages": [text]}, **options}
        return ok(self.as_user("POST", f"/threads/{self.id}/runs", body))["run_id"]

    def run(self, text=None, **options):
        run_id = self.start(text, **options)
        return ok(self.as_user("GET", f"/threads/{self.id}/runs/{run_id}/join"))

    def settled(self):
        """Wait until no mail waits and no run goes on. Returns the mail in the state."""
        eventually(lambda: not self.inbox(state="pending") and self.thread()["status"] != "busy")
        return self.mail()

    @contextmanager
    def switch(self, name):
        file = Path(self.server.env["SWITCHES"], f"{self.id}.{name}")
        file.touch()
        try:
            yield
        finally:
            file.unlink()

    @contextmanager
    def busy(self):
        with self.switch("working"):
            run_id = self.start("work")
            eventually(self.messages)
            yield run_id


def paired(server, first="clerk", second="clerk", **more):
    one, other = Box(server, first), Box(server, second)
    one.pair(other, **more)
    return one, other


def let_waker_pass(server):
    """Threads are woken in the order of their mail, so what was due before has been looked at."""
    one, other = paired(server)
    one.send("after")
    assert other.settled() == ["after"]
