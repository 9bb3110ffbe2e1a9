"""A receiver of webhooks on the loopback interface."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 200. None is no answer at all."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.statuses, self.calls, self.closing = [], queue.Queue(), threading.Event()

    def next_call(self):
        return self.calls.get(timeout=30)

    def next_payload(self):
        return json.loads(self.next_call().body)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["content-length"]))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.calls.put(self)
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01]).start()
        yield receiver
        receiver.closing.set()
        receiver.shutdown()
