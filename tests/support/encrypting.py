"""Planting a marker in every kind of content of the project `encrypted`, and looking for them."""

import base64
import re
import shutil
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from deerflow.errors import DamagedDataError
from deerflow.persistence import tables
from deerflow.persistence.values.compression import decompress
from support.a2a_calls import Agent
from support.command_helpers import connected
from support.forked import Forked
from support.mailing import Box
from support.servers import PROJECTS, eventually
from support.tenants import Tenant

PROJECT = PROJECTS / "encrypted"
KEY, OTHER_KEY = "0123456789abcdef0123456789abcdef", "another key of 24 bytes."
WITH_KEY = {"LANGGRAPH_AES_KEY": KEY, "LANGGRAPH_AES_JSON_KEYS": "secret"}

_EMBEDDING = struct.pack("<16f", *(0.25 if (0xB38D >> i) & 1 else -0.25 for i in range(16)))
_KINDS = """
    prompt reply value event title thread-secret config context run-metadata user-name user-token
    error question answer queued mail label item graph-item embedding assistant-config
    assistant-name assistant-secret cron-input cron-secret webhook-url webhook-payload push-token
"""
MARKERS = {f"MARK-{kind}" for kind in _KINDS.split()}


def prompt(text):
    return {"messages": [{"role": "user", "content": text}]}


def last_text(values):
    return values["messages"][-1]["content"]


def run_command(folder, url, *arguments, env, project=PROJECT, status=0):
    with Forked(*arguments, "--database", url, "--project", project, cwd=folder, env=env) as it:
        assert it.wait() == status, it.output
        assert "Traceback" not in it.output, it.output
        return it.output


def plant(server, receiver, name="acme.ann"):
    """Return the ids of the threads. The webhooks stay undelivered, and one run stays queued."""
    user, receiver.statuses = Tenant(server, name), [503, 503]
    main = user.thread(title="MARK-title", secret="MARK-thread-secret", topic="open")
    options = {"context": {"a": "MARK-context"}, "metadata": {"b": "MARK-run-metadata"}}
    user.run(main, "chat", prompt("mark MARK-prompt"), stream_mode="custom", **options)
    kept = {"stream_mode": ["custom"], "stream_resumable": True, "input": prompt("mark")}
    kept |= {"assistant_id": "chat", "config": {"configurable": {"c": "MARK-config"}}}
    run_id = user("POST", f"/threads/{main}/runs", kept)["run_id"]
    user("GET", f"/threads/{main}/runs/{run_id}/join")
    user.run(main, "chat", prompt("remember this"))
    user.run(main, "chat", prompt("ask"))
    user.run(main, "chat", None, command={"resume": "MARK-answer"})
    failed, queued = user.thread(), user.thread()
    user.send(
        "POST", f"/threads/{failed}/runs/wait", {"assistant_id": "chat", "input": prompt("fail")}
    )
    later = {"assistant_id": "chat", "input": prompt("say MARK-queued"), "after_seconds": 3600}
    user("POST", f"/threads/{queued}/runs", later)
    hook = f"{receiver.url}?token=MARK-webhook-url"
    user.run(None, "chat", prompt("say MARK-webhook-payload"), webhook=hook)
    push = {"taskPushNotificationConfig": {"url": receiver.url, "token": "MARK-push-token"}}
    task = Agent(server, "chat", name).send("say hello", configuration=push)
    receiver.next_call(), receiver.next_call()

    one, other = (Box(server, "chat", headers=user.headers) for _ in range(2))
    other.run("ask")  # so that the mail waits
    one.pair(other, labels=["MARK-label", None])
    one.send("MARK-mail")
    user("PUT", "/store/items", {"namespace": ["n"], "key": "k", "value": {"text": "MARK-item"}})
    assistant = {"graph_id": "chat", "name": "MARK-assistant-name"}
    assistant |= {"context": {"d": "MARK-assistant-config"}}
    user("POST", "/assistants", assistant | {"metadata": {"secret": "MARK-assistant-secret"}})
    cron = {"assistant_id": "chat", "schedule": "0 0 29 2 *", "input": prompt("MARK-cron-input")}
    user("POST", "/runs/crons", cron | {"metadata": {"secret": "MARK-cron-secret"}})
    eventually(lambda: user("GET", f"/threads/{task['contextId']}")["status"] == "idle")
    return [main, failed, queued, task["contextId"], one.id, other.id]


def seen_by(user, thread_ids):
    """Return all that `plant` has made, as its user reads it."""
    seen = {
        (thread_id, part): user("GET", f"/threads/{thread_id}{part}")
        for thread_id in thread_ids
        for part in ("", "/state", "/history", "/runs")
    }
    seen["failure"] = user("GET", f"/api/threads/{thread_ids[1]}/transcript")
    for path in ("/threads/search", "/assistants/search", "/runs/crons/search"):
        seen[path] = user("POST", path, {"metadata": {"owner": user.name}, "limit": 100})
    seen["by secret"] = user(
        "POST", "/threads/search", {"metadata": {"secret": "MARK-thread-secret"}}
    )
    query = {"namespace_prefix": [], "query": "any", "refresh_ttl": False}
    seen["store"] = user("POST", "/store/items/search", query)
    assert len(seen["by secret"]) == len(seen["/runs/crons/search"]) == 1
    assert [item["score"] for item in seen["store"]["items"]] == [1, 1]
    return seen


def markers_in(*haystacks):
    found = {m for m in MARKERS for each in haystacks if m.encode() in each}
    return found | {"MARK-embedding" for each in haystacks if _EMBEDDING in each}


def stored_markers(url):
    """Look into the files or a dump, and into each value after decoding and decompressing it."""
    with connected(url) as connection:
        values = [
            value
            for table in tables.metadata.tables.values()
            for row in connection.execute(sa.text(f"SELECT * FROM {table.name}"))
            for value in row
        ]
        objects = connection.execute(sa.select(tables.objects)).all()
    haystacks = [bytes(v) if isinstance(v, bytes) else str(v).encode() for v in values]
    for text in re.findall(rb"[A-Za-z0-9+/]{24,}=*", b" ".join(haystacks)):
        with suppress(ValueError):
            haystacks.append(base64.b64decode(text))
    for data in [*haystacks]:
        with suppress(DamagedDataError):
            haystacks.append(decompress(data))
    by_digest = {(row.thread_key, row.digest): row for row in objects}

    def body_of(row):
        return decompress(row.data, row.base and body_of(by_digest[row.thread_key, row.base]))

    for row in objects:
        with suppress(DamagedDataError):
            haystacks.append(body_of(row))
    return markers_in(*haystacks, *_files_of(url))


def _files_of(url):
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        return [file.read_bytes() for file in path.parent.glob(f"{path.name}*")]
    program = shutil.which("pg_dump") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_dump"))
    dump = subprocess.run([program, url], capture_output=True, check=True).stdout
    return [dump, *(bytes.fromhex(each.decode()) for each in re.findall(rb"\\x([0-9a-f]+)", dump))]
