"""Raw clients for the tests of streams."""

import json
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from websockets.sync.client import connect

from support.talking import user

ALL_CHANNELS = [
    *("lifecycle", "input", "messages", "tools", "values"),
    *("updates", "custom", "checkpoints", "tasks"),
]


@dataclass
class Frame:
    event: str
    data: Any
    id: str | None


def frames_of(response):
    """Yield the frames of an SSE response. A heartbeat is one named `:`."""
    fields = {}
    for line in response.iter_lines():
        if line.startswith(":"):
            yield Frame(":", None, None)
        elif line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif fields:
            yield Frame(fields["event"], json.loads(fields["data"]), fields.get("id"))
            fields = {}


@contextmanager
def sse(server, method, path, **options):
    with server.http.stream(method, path, **options) as response:
        assert response.status_code == 200, response.read()
        yield frames_of(response)


def through(items, is_last):
    """Return the items up to and with the first that `is_last`."""
    taken = []
    for item in items:
        taken.append(item)
        if is_last(item):
            return taken
    raise AssertionError(f"The stream ended after {taken}")


def is_ending(event):
    params = event["params"]
    is_root = event["method"] == "lifecycle" and not params["namespace"]
    return is_root and params["data"]["event"] != "running"


def data_of(events, method):
    return [event["params"]["data"] for event in events if event["method"] == method]


class Thread:
    """A thread, through the thread protocol."""

    def __init__(self, server):
        self.server = server
        self.id = str(uuid.uuid4())
        self.path = f"/threads/{self.id}"

    def command(self, method, **params):
        body = {"id": 1, "method": method, "params": params}
        response = self.server.http.post(f"{self.path}/commands", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def start(self, graph, text, **params):
        return self.command("run.start", assistant_id=graph, input=user(text), **params)

    @contextmanager
    def events(self, channels=ALL_CHANNELS, headers=None, **selection):
        body = {"channels": channels, **selection}
        path = f"{self.path}/stream/events"
        with sse(self.server, "POST", path, json=body, headers=headers) as frames:
            yield (frame.data for frame in frames if frame.event != ":")

    def outcome(self, answer, **selection):
        """Return the events of the run that a command has started."""
        with self.events(since=answer["meta"]["applied_through_seq"], **selection) as events:
            return through(events, is_ending)

    def turn(self, graph, text, **params):
        return self.outcome(self.start(graph, text, **params))

    def texts(self):
        state = self.server.sdk.threads.get_state(self.id)
        return [message["content"] for message in state["values"]["messages"]]

    @contextmanager
    def socket(self):
        url = f"{self.server.url.replace('http', 'ws', 1)}{self.path}/stream/events"
        with connect(url, proxy=None) as connection:
            yield Socket(connection)


class Socket:
    def __init__(self, connection):
        self.connection = connection

    def __iter__(self):
        return self

    def __next__(self):
        return json.loads(self.connection.recv(timeout=60))

    def command(self, method, **params):
        """Return the next message, which is the answer unless an event comes first."""
        self.connection.send(json.dumps({"id": 7, "method": method, "params": params}))
        return next(self)
