"""Small words for tests that talk to the project `agent`."""

import pytest

#: Each mode and each tool protocol once. The second is on Postgres, if there is one.
SETUPS = [("full", "native"), ("delta", "text")]


def server_fixture():
    @pytest.fixture(params=SETUPS, ids="-".join)
    def server(request, agent_server):
        return agent_server(*request.param)

    return server


class Chat:
    """A new thread, through the SDK."""

    def __init__(self, server, graph="lead_agent", thread_id=None):
        self.server, self.graph = server, graph
        self.id = thread_id or server.sdk.threads.create()["thread_id"]
        self.path = f"/api/threads/{self.id}"

    def say(self, text, modes=("messages-tuple", "custom"), **options):
        """Run a turn, and return its stream. `text` may be a whole input."""
        given = {"messages": [("user", text)]} if isinstance(text, str) else text
        runs = self.server.sdk.runs
        return list(runs.stream(self.id, self.graph, input=given, stream_mode=modes, **options))

    def values(self, checkpoint_id=None):
        return self.server.sdk.threads.get_state(self.id, checkpoint_id=checkpoint_id)["values"]

    def texts(self, checkpoint_id=None):
        return [message["content"] for message in self.values(checkpoint_id)["messages"]]

    def status(self):
        return self.server.sdk.threads.get(self.id)["status"]

    def events(self, *prefixes):
        events = self.server.http.get(f"{self.path}/events").json()["events"]
        return [event for event in events if event["type"].startswith(prefixes)]

    def compact(self, **body):
        return self.server.http.post(f"{self.path}/compact", json=body)


def shown(parts):
    """Return the texts that a client of `messages-tuple` is left with."""
    page = {}
    for message in (part.data[0] for part in parts if part.event == "messages"):
        if message["type"] == "remove":
            del page[message["id"]]
        else:
            page[message["id"]] = page.get(message["id"], "") + message["content"]
    return list(page.values())


def notices(parts, kind):
    return [part.data for part in parts if part.event == "custom" and part.data["type"] == kind]


def error_of(parts):
    return next((part.data for part in parts if part.event == "error"), None)
