"""Aegra and `langgraph dev` with the project `moving`, as they were recorded after `fill`.

With RECORD_PEERS=1 the real ones are started and filled, and the recordings are made anew.
"""

import asyncio
import gzip
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
from langgraph_sdk import get_sync_client

from benchmarks.servers import Aegra, LanggraphDev
from support.clusters import sql
from support.databases import new_postgres_database
from support.proxies import Proxy, forwarding
from support.servers import PROJECTS, ROOT

PROJECT = PROJECTS / "moving"
RECORDINGS = ROOT / "tests/moving/recordings"
IS_REAL = bool(os.environ.get("RECORD_PEERS"))


@dataclass
class Peer:
    name: str
    #: What `--from` takes.
    url: str
    #: What `shown_to` gave for Alice.
    shown: dict
    #: The requests that it has got, if it is a server.
    requests: list | None = None
    #: The function that answers them.
    answer: Callable | None = None
    #: Its dump, if it is a database.
    sql: str | None = None

    @contextmanager
    def copied(self):
        """Yield the URL of a copy of the database, for a test to change."""
        with new_postgres_database() as database:
            sql(database, self.sql)
            yield database


@contextmanager
def aegra(folder):
    with new_postgres_database() as database:
        if IS_REAL:
            with running(folder, database) as url:
                fill(url)
                shown = shown_to(url, "alice")
            recorded = {"shown": shown, "sql": _dump(database)}
            _save("aegra", recorded)
        else:
            recorded = _load("aegra")
            sql(database, recorded["sql"])
        yield Peer("aegra", database, recorded["shown"], sql=recorded["sql"])


@contextmanager
def langgraph_dev(folder):
    with _served("langgraph-dev", folder, "langgraph.json", fill, _shown_to_alice) as peer:
        yield peer


@contextmanager
def hiding(folder):
    """`langgraph dev` with a thread for each graph of `hidden.json`. `shown` has their ids."""
    with _served("langgraph-dev-hidden", folder, "hidden.json", _fill_hidden, _by_graph) as peer:
        yield peer


@contextmanager
def _served(name, folder, manifest, fill_it, show):
    if not IS_REAL:
        recorded = _load(name)
        unknown = 400, {"detail": "This request was not recorded. Run `make moving`."}
        with Proxy(lambda request: recorded["answers"].get(request.key, unknown)) as proxy:
            yield Peer(name, proxy.url, recorded["shown"], proxy.requests, proxy.answer)
        return
    answers = {}
    with running(folder, manifest=manifest) as url, forwarding(url) as forward:

        def record(request):
            answers[request.key] = forward(request)
            return answers[request.key]

        fill_it(url)
        shown = show(url)
        with Proxy(record) as proxy:
            yield Peer(name, proxy.url, shown, proxy.requests, proxy.answer)
        assert show(url) == shown, "an import has changed the source"
    _save(name, {"shown": shown, "answers": answers})


def _shown_to_alice(url):
    return shown_to(url, "alice")


def _by_graph(url):
    with signed_in(url, "alice") as alice:
        return {t["metadata"]["graph_id"]: t["thread_id"] for t in alice.threads.search(limit=100)}


def _fill_hidden(url):
    with signed_in(url, "alice") as alice:
        for graph in json.loads((PROJECT / "hidden.json").read_text())["graphs"]:
            thread_id = alice.threads.create()["thread_id"]
            durability = "exit" if graph == "at_exit" else "async"
            alice.runs.wait(thread_id, graph, input={"log": []}, durability=durability)
            if graph == "undone":  # its checkpoints go with it, and their values stay
                alice.runs.delete(thread_id, alice.runs.list(thread_id)[0]["run_id"])


def shown_to(url, name):
    """Return all that a user can read through the API, with the threads by their `case`."""
    headers = headers_of(name) | {"connection": "close"}  # a 500 drops its connection
    with httpx.Client(base_url=url, headers=headers, trust_env=False) as http:

        def found(path, **fields):
            return http.post(path, json={"limit": 100, **fields}).raise_for_status().json()

        threads = {}
        for thread in found("/threads/search"):
            at = f"/threads/{thread['thread_id']}"
            state = http.get(f"{at}/state", params={"subgraphs": True})
            threads[thread["metadata"].get("case")] = {
                "thread": thread,
                # `langgraph dev` answers 500 for the state of the case `parallel`.
                "state": state.json() if state.is_success else None,
                "history": found(f"{at}/history"),
                "runs": http.get(f"{at}/runs").json(),
            }
        (assistant,) = found("/assistants/search", metadata={"stage": "draft"})
        return {
            "threads": threads,
            "assistant": assistant,
            "versions": found(f"/assistants/{assistant['assistant_id']}/versions"),
            "items": found("/store/items/search", namespace_prefix=["notes"])["items"],
            "crons": {cron["metadata"]["case"]: cron for cron in found("/runs/crons/search")},
        }


def headers_of(name):
    return {"authorization": f"Bearer pass-for-{name}"}


def signed_in(url, name):
    return get_sync_client(url=url, api_key=None, headers=headers_of(name), timeout=60)


def prompt(text):
    return {"messages": [{"role": "user", "content": text}]}


@contextmanager
def running(folder, database_url=None, manifest="langgraph.json"):
    """Yield the URL of Aegra on that database, or without one of `langgraph dev`."""
    if database_url:
        server = Aegra(folder, SimpleNamespace(url=database_url, size=lambda: 0))
        server.variables["AUTH_TYPE"] = "custom"
    else:
        server = LanggraphDev(folder, None)
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True)
    shutil.copy(PROJECT / manifest, folder / "langgraph.json")
    try:
        asyncio.run(server.start())
        yield server.url
    finally:
        server.kill()


def fill(url):
    """Each thread has its name under `case` in its metadata."""
    with signed_in(url, "alice") as alice, signed_in(url, "bob") as bob:

        def thread(case, assistant, *turns, user=alice, **options):
            thread_id = user.threads.create(metadata={"case": case}, **options)["thread_id"]
            for turn in turns:
                given = {"input": prompt(turn)} if isinstance(turn, str) else turn
                run = user.runs.create(thread_id, assistant, **given)
                user.runs.join(thread_id, run["run_id"])
            return thread_id

        made = alice.assistants.create("chat", context={"tone": "warm"}, name="Warm")
        warm = made["assistant_id"]
        alice.assistants.update(warm, context={"tone": "warmer"}, metadata={"stage": "draft"})
        alice.assistants.update(warm, name="Warmest")
        alice.assistants.set_latest(warm, 2)

        talk = thread("talk", warm, "one", {"input": prompt("two"), "metadata": {"turn": 2}})
        thread("empty", "chat", ttl=10**7)
        thread("bob's", "chat", "one", user=bob)
        thread("paused", "chat", "one", "ready?")
        thread("asked twice", "chat", "name? age?", {"command": {"resume": "Alice"}})
        thread("breakpoint", "chat", {"input": prompt("one"), "interrupt_before": ["reply"]})
        thread("failed", "chat", "one", "fail")
        thread("delta", "delta", "one", "two", "ready?")
        thread("nested", "nested", "one")
        # Otherwise LangGraph may add to a join's set before the checkpoint that has it is stored.
        thread("parallel", "parallel", {"input": {"jobs": ["a", "b?"]}, "durability": "sync"})
        thread("direct", "parallel", {"input": {"jobs": ["direct?"]}})
        thread("exit", "parallel", {"input": {"jobs": ["a", "b"]}, "durability": "exit"})
        thread("typed", "typed", {"input": {"notes": {"text": "é\n"}}})
        forked = thread("forked", "chat", "one", "two")
        first_reply = alice.threads.get_history(forked)[3]["checkpoint"]
        alice.runs.wait(forked, "chat", input=prompt("other"), checkpoint=first_reply)
        alice.threads.update_state(forked, prompt("edited"), as_node="reply")

        alice.store.put_item(["notes"], "first", {"text": "Alice's"})
        alice.store.put_item(["notes", "old"], "second", {"text": "é", "n": [1, 2.5]})
        bob.store.put_item(["notes"], "first", {"text": "Bob's"})

        yearly = {"schedule": "0 0 1 6 *", "input": prompt("tick"), "enabled": False}
        cron = alice.crons.create(warm, metadata={"case": "on"}, timezone="Asia/Tokyo", **yearly)
        alice.crons.update(cron["cron_id"], enabled=True)
        alice.crons.create_for_thread(talk, "chat", metadata={"case": "off"}, **yearly)


def _dump(database):
    options = ["--no-owner", "--no-privileges", "--no-comments", "--inserts"]
    lines = subprocess.check_output(["pg_dump", *options, database], text=True).splitlines()
    return "\n".join(line for line in lines if line and not line.startswith(("--", "\\")))


def _save(name, recording):
    RECORDINGS.mkdir(exist_ok=True)
    data = json.dumps(recording, indent=1).encode()
    (RECORDINGS / f"{name}.json.gz").write_bytes(gzip.compress(data, mtime=0))


def _load(name):
    return json.loads(gzip.decompress((RECORDINGS / f"{name}.json.gz").read_bytes()))
