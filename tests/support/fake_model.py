"""A scripted OpenAI-compatible API on loopback.

    with FakeModel() as model:
        server = Server("agent", folder, env=model.environment())
        script = model.script(Fail(429), Say("", calls=[("list_files", {})]), "Grüß Gott")
        ...run a turn...
        assert len(script.requests) == 3

A step is a text, a `Say`, a `Fail`, a `Stream`, or a function from the request to one of those.
With `Stream` and `Fail` it also stands in for the APIs of Anthropic and Gemini, at `root`.
"""

import json
import select
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "sk-scripted-4f9c2a71d3"


@dataclass
class Say:
    """A reply. It is streamed word by word, if the request asks for a stream."""

    text: str = ""
    #: Each is `(name, arguments)`, perhaps with an id. Arguments that are a string are sent as is.
    calls: list = field(default_factory=list)
    #: What follows the text: `finish`, `stall` (silence), `cut` (the connection breaks),
    #: `close` (a tidy end of the body, with no finish reason), `garble` (half an event),
    #: or the body of an error event.
    then: str | dict = "finish"
    #: The reply stops after its first word until this is set.
    gate: threading.Event | None = None
    prompt_tokens: int | None = None
    finish_reason: str | None = None
    #: Laid over the reply's `usage`.
    usage: dict = field(default_factory=dict)
    #: The name under which the model answers.
    model: str = "scripted"


@dataclass
class Fail:
    """An error response. With no status, the request gets `stall` or `cut` instead of headers."""

    status: int | None = None
    message: str = "scripted failure"
    code: str | None = None
    retry_after: str | float | None = None
    then: str = "stall"
    #: In place of OpenAI's form of an error.
    body: object = None


@dataclass
class Stream:
    """Events, sent as they are. A text is a comment, a number is a pause, and `...` is silence."""

    events: Iterable


OVERFLOW = Fail(400, "Your input is over the limit.", code="context_length_exceeded")
QUOTA = Fail(429, "You exceeded your current quota.", code="insufficient_quota")


@dataclass
class Request:
    body: dict
    headers: dict
    #: The client's port, which tells connections apart.
    port: int

    @property
    def messages(self):
        return self.body.get("messages") or self.body["contents"]

    @property
    def text(self):
        """Everything that the model was shown."""
        system = [self.body[key] for key in ("system", "systemInstruction") if key in self.body]
        return json.dumps([*system, *self.messages], ensure_ascii=False)


@dataclass
class Script:
    steps: list
    #: Answers when the steps are used up.
    otherwise: object
    when: str
    requests: list = field(default_factory=list)


class FakeModel:
    def __init__(self):
        self._scripts = []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.closed = threading.Event()
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        self.script()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def environment(self, **settings):
        """Point a server here: `environment(tool_protocol="text", retry_max_retries=1)`."""
        quick = {"retry_initial_delay_ms": 10}
        settings = {"name": "scripted", "base_url": self.url, "api_key": API_KEY} | quick | settings
        return {f"DEERFLOW_MODEL_{key.upper()}": str(value) for key, value in settings.items()}

    def script(self, *steps, otherwise=None, when=""):
        """Answer the requests whose messages hold `when` with `steps`. The newest script wins."""
        script = Script(list(steps), otherwise or Fail(418, "The script has ended."), when)
        with self._lock:
            self._scripts.append(script)
        return script

    def step_for(self, request):
        with self._lock:
            script = next(s for s in reversed(self._scripts) if s.when in request.text)
            script.requests.append(request)
            if problem := unpaired(request.messages):
                return Fail(400, problem)
            step = script.steps.pop(0) if script.steps else script.otherwise
        step = step(request) if callable(step) else step
        return Say(step) if isinstance(step, str) else step


def unpaired(messages):
    """Return what OpenAI would object to: a call without its result, or the reverse."""
    waiting = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "A message with role 'tool' answers no preceding call."
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    return waiting and f"These calls have no result: {', '.join(sorted(waiting))}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.startswith(("/v1/chat/completions", "/v1/messages", "/v1beta/models/")):
            return self._fail(Fail(404, f"No route {self.path}"))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(body, headers, self.client_address[1])
        step = self.server.model.step_for(request)
        if isinstance(step, Fail):
            return self._fail(step)
        if isinstance(step, Stream):
            return self._replay(step)
        return (self._stream if body.get("stream") else self._answer)(step, request)

    def _fail(self, step):
        if step.status is None:
            return self._break_off(step.then)
        error = {"message": step.message, "type": step.code or "error", "code": step.code}
        headers = {} if step.retry_after is None else {"Retry-After": str(step.retry_after)}
        return self._json(step.status, step.body or {"error": error}, headers)

    def _replay(self, step):
        self._begin_stream(Connection="close")
        for event in step.events:
            if event is ...:
                return self._break_off("stall")
            if isinstance(event, float):
                self.server.model.closed.wait(event)
            elif isinstance(event, str):
                self._chunk(f": {event}\n\n".encode())
            else:
                if "type" in event:  # Anthropic names its events
                    self._chunk(f"event: {event['type']}\n".encode())
                self._event(event)
        return self._chunk(b"")

    def _answer(self, step, request):
        self._wait(step.gate)
        if step.then != "finish":
            return self._break_off(step.then)
        message = {"role": "assistant", "content": step.text, "tool_calls": _calls(step) or None}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(step)}
        body = _envelope("chat.completion") | {"choices": [choice], "usage": _usage(step, request)}
        return self._json(200, body | {"model": step.model})

    def _begin_stream(self, **headers):
        self.send_response(200)
        standard = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        for name, value in (standard | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, step, request):
        self._begin_stream()
        envelope = _envelope("chat.completion.chunk") | {"model": step.model}

        def send(delta, reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            self._event(envelope | {"choices": [choice]})

        send({"role": "assistant", "content": ""})
        for number, word in enumerate(step.text.split(" ")):
            send({"content": f" {word}" if number else word})
            self._wait(step.gate)
        for index, call in enumerate(_calls(step)):
            arguments, call["function"]["arguments"] = call["function"]["arguments"], ""
            send({"tool_calls": [{"index": index, **call}]})
            for piece in arguments[:5], arguments[5:]:
                send({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if step.then in ("stall", "cut"):
            return self._break_off(step.then)
        if isinstance(step.then, dict):
            self._event({"error": step.then})
        elif step.then == "garble":
            self._chunk(b'data: {"choi\n\n')
        elif step.then == "finish":
            send({}, _finish_reason(step))
            if request.body.get("stream_options", {}).get("include_usage"):
                self._event(envelope | {"choices": [], "usage": _usage(step, request)})
            return self._chunk(b"data: [DONE]\n\n", b"")
        return self._chunk(b"")

    def _break_off(self, how):
        """Hang up, at once or when the client does."""
        while how == "stall" and not self.server.model.closed.is_set():
            if select.select([self.connection], [], [], 0.05)[0]:
                break
        self.close_connection = True

    def _wait(self, gate):
        while gate and not gate.wait(0.05) and not self.server.model.closed.is_set():
            pass

    def _event(self, data):
        self._chunk(f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode())

    def _chunk(self, *pieces):
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces))

    def _json(self, status, body, headers=None):
        data = json.dumps(body, ensure_ascii=False).encode()
        self.send_response(status)
        standard = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (standard | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


def _envelope(kind):
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": 1, "model": "scripted"}


def _calls(step):
    return [
        {
            "id": call_id[0] if call_id else f"call_{uuid.uuid4().hex[:12]}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": args if isinstance(args, str) else json.dumps(args),
            },
        }
        for name, args, *call_id in step.calls
    ]


def _finish_reason(step):
    return step.finish_reason or ("tool_calls" if step.calls else "stop")


def _usage(step, request):
    asked = len(request.text) // 4 if step.prompt_tokens is None else step.prompt_tokens
    said = len(step.text.split()) + len(step.calls)
    return {
        "prompt_tokens": asked,
        "completion_tokens": said,
        "total_tokens": asked + said,
    } | step.usage
