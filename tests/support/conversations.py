"""A client of the routes for turns."""

import json
import queue
import threading
from contextlib import contextmanager, suppress

import httpx

from support.servers import eventually

SSE = {"Accept": "text/event-stream"}


class Chat:
    def __init__(self, server, graph=None, *, thread_id=None, headers=None):
        self.server, self.headers = server, headers or {}
        if thread_id is None:
            made = server.http.post("/api/threads", json={"assistant_id": graph}, headers=headers)
            thread_id = made.json()["thread_id"]
        self.id = thread_id
        self.path = f"/api/threads/{thread_id}"

    def post(self, route, body=None, status=200):
        response = self.server.http.post(f"{self.path}/{route}", json=body, headers=self.headers)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def get(self, route, **query):
        response = self.server.http.get(f"{self.path}/{route}", params=query, headers=self.headers)
        assert response.status_code == 200, response.text
        return response.json() if "json" in response.headers["content-type"] else response.text

    def start(self, text):
        return self.post("turns", {"text": text}, 202)["run_id"]

    def say(self, text):
        return self.ending(self.start(text))

    def retry(self, **body):
        started = self.post("retry", body, 202)
        return started["text"], self.ending(started["run_id"])["outcome"]

    def stop(self, run_id, action="interrupt"):
        self.post(f"runs/{run_id}/cancel?wait=true&action={action}", status=204)
        return self.ending(run_id)

    def events(self, kind="", run_id=None):
        events = self.get("events")["events"]
        return [e for e in events if e["type"].startswith(kind) and run_id in (None, e["run_id"])]

    def ending(self, run_id):
        (ended,) = eventually(lambda: self.events("turn.ended", run_id))
        return ended["data"]

    def rows(self, **query):
        return self.get("transcript", **query)["messages"]

    def texts(self):
        """The transcript's texts, without what makes each of an echo's answers different."""
        return [row["text"].partition(" #")[0] for row in self.rows(limit=1000)]

    def status(self):
        return self.server.http.get(f"/threads/{self.id}", headers=self.headers).json()["status"]

    def values(self):
        return self.get("state")["values"]

    def prune(self):
        body = {"thread_ids": [self.id], "strategy": "keep_latest"}
        assert self.server.http.post("/threads/prune", json=body).json() == {"pruned_count": 1}

    def compact(self, keep):
        assert self.post("compact", {"keep": {"type": "messages", "value": keep}})["compacted"]


@contextmanager
def listening(server, path, headers=None):
    """Yield a function that returns the next event of a stream, or None once that has ended."""
    events = queue.Queue()

    def read(response):
        with suppress(httpx.HTTPError, httpx.StreamError, OSError):
            for line in response.iter_lines():
                if line.startswith("data: "):
                    events.put(json.loads(line[6:]))
        events.put(None)

    with (
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
        client.stream("GET", path, headers=SSE | (headers or {})) as response,
    ):
        assert response.status_code == 200, response.read()
        threading.Thread(target=read, args=(response,), daemon=True).start()
        try:
            yield lambda: events.get(timeout=30)
        finally:
            with suppress(OSError):  # closing alone would not wake the reader
                response.extensions["network_stream"].get_extra_info("socket").shutdown(2)
