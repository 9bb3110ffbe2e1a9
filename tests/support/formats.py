"""Databases that a release has written, with what it read from them.

To add those of a release, run this in the folder `tests`, with POSTGRES_URL set:

    python -m support.formats VERSION FOLDER_WITH_THAT_RELEASE
"""

import gzip
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg

from support.databases import new_postgres_database
from support.servers import ROOT, Server

FORMATS = ROOT / "tests/persistence/formats"
#: What each thread is told, by its graph.
TURNS = {
    "chat": [*map(str, range(5)), "ask"],
    "deltas": ["a", "b", "c"],
    "objects": ["a", "b", "c"],
}


def thread_of(graph):
    return f"00000000-0000-0000-0000-{[*TURNS].index(graph):012}"


def say(server, graph, text, thread=None):
    given = {"messages": [{"role": "user", "content": text}]}
    thread = thread or thread_of(graph)
    return server.sdk.runs.wait(thread, graph, input=given, if_not_exists="create")


def everything(server):
    """Return all that clients can read of the threads and the store."""
    seen = {"item": server.sdk.store.get_item(["notes"], "one")}
    for graph in TURNS:
        thread = thread_of(graph)
        seen[graph] = {
            "thread": server.sdk.threads.get(thread),
            "state": server.sdk.threads.get_state(thread, subgraphs=True),
            "history": server.sdk.threads.get_history(thread, limit=1000),
            "runs": server.sdk.runs.list(thread),
        }
    return _shortened(seen)


def _shortened(value):
    """A long string is known by its hash."""
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_shortened, value)]
    is_long = isinstance(value, str) and len(value) > 80
    return hashlib.sha256(value.encode()).hexdigest()[:12] if is_long else value


def restore(version, url):
    """Fill the empty database at `url`, and return what its release read from it."""
    kind = "sqlite" if url.startswith("sqlite") else "postgres"
    data = gzip.decompress((FORMATS / version / f"{kind}.gz").read_bytes())
    if kind == "sqlite":
        Path(url.removeprefix("sqlite:///")).write_bytes(data)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(data)
    return json.loads(gzip.decompress((FORMATS / version / f"{kind}.json.gz").read_bytes()))


def _write(version, release, kind, url, folder):
    with Server("formats", folder, mode="delta", database=url, env={"PYTHONPATH": release}) as old:
        for graph, texts in TURNS.items():
            for text in texts:
                say(old, graph, text)
        old.sdk.store.put_item(["notes"], "one", {"text": "kept"})
        seen = everything(old)
    if kind == "sqlite":
        data = Path(url.removeprefix("sqlite:///")).read_bytes()
    else:
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url])
        data = re.sub(rb"(?m)^(\\|--).*\n", b"", dump)  # psql's own commands, and comments
    for name, content in (f"{kind}.gz", data), (f"{kind}.json.gz", json.dumps(seen).encode()):
        (FORMATS / version / name).write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    (FORMATS / sys.argv[1]).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, new_postgres_database() as postgres:
        _write(*sys.argv[1:], "sqlite", f"sqlite:///{scratch}/threads.db", scratch)
        _write(*sys.argv[1:], "postgres", postgres, scratch)
