"""What the tests of the commands share."""

import sys
import uuid
from contextlib import contextmanager

import sqlalchemy as sa
from forked import Forked
from servers import PROJECTS

from deerflow.persistence import tables
from deerflow.persistence.database import parse_url

PROJECT = PROJECTS / "commands"
sys.path.append(str(PROJECT))


def command(folder, database, *arguments, project=PROJECT, fails=False):
    """Run a command that must end as `fails` says, and return all that it printed."""
    where = ["--database", database, *(["--project", project] if project else [])]
    with Forked(*arguments, *where, cwd=folder) as started:
        assert (started.wait() != 0) == fails, started.output
        assert "Traceback" not in started.output, started.output
        return started.output


def message(text):
    return {"messages": [{"role": "user", "content": text, "id": str(uuid.uuid4())}]}


def converse(server, graph, *texts, **options):
    thread_id = server.sdk.threads.create(metadata={"topic": graph})["thread_id"]
    for text in texts:
        server.sdk.runs.wait(thread_id, graph, input=message(text), **options)
    return thread_id


def eventful(server, graph):
    """Return a thread with parallel writes, an overwrite, a fork, and a subgraph's interrupt."""
    thread_id = converse(server, graph, "one", "forget", "three")
    fork = server.sdk.threads.get_history(thread_id, limit=100)[4]["checkpoint"]
    server.sdk.runs.wait(thread_id, graph, input=message("fork"), checkpoint=fork)
    server.sdk.runs.wait(thread_id, graph, input=message("ask"))
    return thread_id


def seen(server, thread_id):
    """Return all that a client can see of a thread's states."""
    threads = server.sdk.threads
    return threads.get_history(thread_id, limit=1000), threads.get_state(thread_id, subgraphs=True)


@contextmanager
def connected(url):
    with sa.create_engine(parse_url(url), poolclass=sa.NullPool).begin() as connection:
        yield connection


def contents(url):
    """Return every row of one of our databases."""
    with connected(url) as connection:
        return {
            name: sorted(map(repr, connection.execute(sa.select(table))))
            for name, table in tables.metadata.tables.items()
        }


def lose_largest_object(url, thread_id):
    objects, keys = tables.objects, tables.thread_keys
    with connected(url) as connection:
        key = connection.scalar(sa.select(keys.c.key).filter_by(thread_id=thread_id))
        query = sa.select(objects.c.digest).filter_by(thread_key=key)
        digest = connection.scalar(query.order_by(sa.func.length(objects.c.data).desc()))
        connection.execute(sa.delete(objects).filter_by(thread_key=key, digest=digest))
