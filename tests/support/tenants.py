"""The users of the project `tenants`."""

import uuid
from contextlib import contextmanager

from websockets.sync.client import connect

from support.streams import Socket, sse


class Tenant:
    """A client with one user's token. Without `name` it is a user whom nobody else has seen."""

    def __init__(self, server, name=None):
        self.server = server
        self.name = name or f"user-{uuid.uuid4().hex[:8]}"
        self.headers = {"authorization": f"Bearer pass-for-{self.name}"}

    def send(self, method, path, body=None, headers=None, **query):
        headers = self.headers | (headers or {})
        return self.server.http.request(method, path, json=body, params=query, headers=headers)

    def __call__(self, method, path, body=None, headers=None, **query):
        response = self.send(method, path, body, headers, **query)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def status(self, method, path, body=None, **query):
        return self.send(method, path, body, **query).status_code

    def thread(self, **metadata):
        return self("POST", "/threads", {"metadata": metadata})["thread_id"]

    def run(self, thread_id, graph, given, **more):
        body = {"assistant_id": graph, "input": given, **more}
        return self("POST", f"/threads/{thread_id}/runs/wait" if thread_id else "/runs/wait", body)

    def stream(self, method, path, body=None):
        return sse(self.server, method, path, json=body, headers=self.headers)

    @contextmanager
    def socket(self, path):
        url = self.server.url.replace("http", "ws", 1) + path
        with connect(url, additional_headers=self.headers, proxy=None) as connection:
            yield Socket(connection)
