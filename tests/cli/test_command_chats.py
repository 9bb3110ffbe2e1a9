"""`deerflow chats`, as a process of its own."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import closing

import pytest
from support.forked import clean_environment
from support.mailing import Box, mail_server, paired

COMMAND = [sys.executable, "-P", "-m", "deerflow_cli", "chats"]
ODD = "\n<a href=\"x\">'q' $HOME\\n\r\n世界 🙂\x9b\n\n"


@pytest.fixture(scope="module", params=["full", "delta"])
def server(request, tmp_path_factory):
    env = {"DEERFLOW_MAILBOX_MAX_HOPS": "2"}
    with mail_server(tmp_path_factory.mktemp("chats"), env, mode=request.param) as server:
        yield server


@pytest.fixture
def listener():
    """A port of ours that answers nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener


def environment(url, token):
    return clean_environment({"DEERFLOW_URL": url, "DEERFLOW_MAILBOX_CAPABILITY": token})


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def request_of(client):
    request = b""
    while not request.endswith(b"}"):
        request += client.recv(65536)
    return request


def run(env, *arguments, stdin=b""):
    """Its stdin is a file, since a pipe that is written to late would count as empty."""
    with tempfile.TemporaryFile() as file:
        file.write(stdin)
        file.seek(0)
        return subprocess.run([*COMMAND, *arguments], stdin=file, env=env, capture_output=True)


def chats(box, *arguments, stdin=b"", fails=False):
    done = run(environment(box.server.url, box.token), *arguments, stdin=stdin)
    assert (done.returncode, b"Traceback" in done.stderr) == (int(fails), False), done.stderr
    return done.stderr.decode() if fails else json.loads(done.stdout)


def test_a_question_and_its_answer(server):
    a, b = paired(server)
    assert "no message to answer" in chats(b, "respond-current", "--message", "?", fails=True)
    asked = chats(a, "ask", stdin=ODD.encode())
    assert (asked["accepted"], asked["route_id"], asked["state"]) == (True, a.route, "pending")
    assert b.settled() == [ODD]
    (got,) = chats(b, "inbox")["messages"]
    assert (got["body"], got["expects_reply"]) == (ODD, True)

    respond = "respond-current", "--message", "ja ü", "--idempotency-key", "answer"
    answer = chats(b, *respond)
    assert a.settled() == ["ja ü"]
    assert a.inbox()[0]["reply_to_message_id"] == asked["message_id"]
    assert "max_hops" in chats(a, "respond-current", "--message", "and?", fails=True)

    Box(server).pair(b)
    a.pair(b)
    a.send("another matter")
    b.settled()
    assert chats(b, *respond) == answer | {"duplicate": True, "state": "delivered"}
    assert len(chats(b, "routes")["routes"]) == 2
    assert "--route" in chats(b, "send", "--message", "to whom?", fails=True)
    with a.busy():
        options = "--route", b.route, "--reply-to", asked["message_id"]
        sent = chats(b, "send", *options, stdin=b"\xef\xbb\xbfsaved with a BOM")
        assert a.inbox()[-1]["body"] == "saved with a BOM"
        assert chats(b, "cancel", sent["message_id"])["state"] == "cancelled"
    assert a.settled() == ["ja ü"]


def test_a_killed_command_stores_nothing_or_is_retried_safely(server, listener):
    a, b = paired(server)
    arguments = ["send", "--route", a.route, "--idempotency-key", "key"]

    def start(url):
        env = environment(url, a.token)
        return subprocess.Popen([*COMMAND, *arguments], stdin=subprocess.PIPE, env=env)

    with start(server.url) as early:
        early.stdin.write(b"x" * 200_000)  # more than a pipe holds, so it is being read
        early.stdin.flush()
        early.kill()
    assert b.inbox() == a.events("mailbox.registered") == []

    with start(url_of(listener)) as late:
        late.stdin.write(b"once")
        late.stdin.close()
        address = server.http.base_url.host, server.http.base_url.port
        with closing(listener.accept()[0]) as client, socket.create_connection(address) as upstream:
            upstream.sendall(request_of(client))
            assert upstream.recv(12) == b"HTTP/1.1 200"  # which the command never hears
            late.kill()
    assert chats(a, *arguments, stdin=b"once")["duplicate"]
    assert b.settled() == ["once"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["send", "--message", "one"], b"two", "not both"),
        (["ask"], b"", "no body"),
        (["send", "--message", " "], b"", "blank"),
        (["respond-current"], b"\n", "blank"),
        (["send"], b"a\0b", "NUL"),
        (["send"], b"caf\xe9", "not valid UTF-8"),
        (["send", "--message", b"caf\xe9"], b"", "not valid UTF-8"),
        (["send"], "a".encode("utf-16"), "UTF-16"),
        (["send"], "🙂".encode() * 100_001, "100,000"),
        (["inbox"], b"text", "takes no body"),
        (["inbox", "--message", "text"], b"", "takes no body"),
        (["cancel", ".."], b"", "no id"),
        (["routes"], b"", "DEERFLOW_MAILBOX_CAPABILITY is not set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_any_request(listener, arguments, stdin, cause):
    token = "" if "CAPABILITY" in cause else "token"
    done = run(environment(url_of(listener), token), *arguments, stdin=stdin)
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.startswith(b"error: ")
    assert cause in done.stderr.decode()
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_it_imports_nothing_heavy_and_names_the_key_when_no_answer_comes(listener):
    env = environment(url_of(listener), "token") | {"PYTHONPROFILEIMPORTTIME": "1"}
    arguments = [*COMMAND, "respond-current", "--message", "text"]
    # Its stdin is a pipe that stays open, as many programs leave it.
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=env
    ) as sent:
        with closing(listener.accept()[0]) as client:
            request_of(client)
        *imports, error = sent.stderr.read().decode().splitlines()
    assert "--idempotency-key" in error
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "typer" in packages
    heavy = {"langgraph", "langchain_core", "app", "fastapi", "sqlalchemy", "httpx"}
    assert packages & heavy == set()
