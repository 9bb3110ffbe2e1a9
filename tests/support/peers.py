"""The real Aegra and `langgraph dev`, serving the project `moving`, and what users do on them."""

import asyncio
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

from langgraph_sdk import get_sync_client

from benchmarks.servers import Aegra, LanggraphDev
from support.servers import PROJECTS

PROJECT = PROJECTS / "moving"


def headers_of(name):
    return {"authorization": f"Bearer pass-for-{name}"}


def signed_in(url, name):
    return get_sync_client(url=url, api_key=None, headers=headers_of(name), timeout=60)


def prompt(text):
    return {"messages": [{"role": "user", "content": text}]}


@contextmanager
def running(folder, database_url=None):
    """Yield the URL of Aegra on that database, or without one of `langgraph dev`."""
    if database_url:
        server = Aegra(folder, SimpleNamespace(url=database_url, size=lambda: 0))
        server.variables["AUTH_TYPE"] = "custom"
    else:
        server = LanggraphDev(folder, None)
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True)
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
        thread("parallel", "parallel", {"input": {"jobs": ["a", "b?"]}})
        thread("direct", "parallel", {"input": {"jobs": ["direct?"]}})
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
