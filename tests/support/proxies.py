"""An HTTP server on the loopback interface, whose answers a function gives."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@dataclass
class Request:
    method: str
    #: With its query.
    path: str
    headers: dict
    body: dict | None

    @property
    def key(self):
        return f"{self.method} {self.path} {json.dumps(self.body, sort_keys=True)}"


class Proxy(ThreadingHTTPServer):
    """`answer` takes a `Request`, and gives a status, JSON and perhaps headers. None hangs up."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.requests = answer, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@contextmanager
def forwarding(url):
    """Yield a function that has the server at `url` answer a `Request`."""
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:

        def forward(request):
            headers = {k: v for k, v in request.headers.items() if k == "authorization"}
            headers["connection"] = "close"  # a server drops the connection of a 500
            answer = http.request(request.method, request.path, json=request.body, headers=headers)
            is_json = answer.headers.get("content-type") == "application/json"
            return answer.status_code, answer.json() if is_json else answer.text

        yield forward


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, json.loads(data) if data else None)
        self.server.requests.append(request)
        if answer := self.server.answer(request):
            status, body, *more = answer
            self.send_response(status)
            for name, value in dict(*more).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass
