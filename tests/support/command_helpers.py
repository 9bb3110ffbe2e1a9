"""What the tests of the commands share."""

import json
import sys
import uuid
from contextlib import contextmanager
from importlib import import_module

import sqlalchemy as sa
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from deerflow import jsonio
from deerflow.persistence import tables
from deerflow.persistence.database import parse_url
from support.forked import Forked
from support.servers import PROJECTS

PROJECT = PROJECTS / "commands"
sys.path.append(str(PROJECT))


def command(folder, database, *arguments, project=PROJECT, fails=False):
    """Run a command that must end as `fails` says. Return its output, with any errors if so."""
    where = ["--database", database, *(["--project", project] if project else [])]
    with Forked(*arguments, *where, cwd=folder) as started:
        assert (started.wait() != 0) == fails, started.output
        assert "Traceback" not in started.output or fails, started.output
        return started.output if fails else started.stdout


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


def bound(name, saver):
    return getattr(import_module("command_graphs"), name).copy({"checkpointer": saver})


@contextmanager
def stock(url, name):
    """Yield a graph on the stock saver of `url`."""
    is_sqlite = url.startswith("sqlite")
    kind, address = (SqliteSaver, url[len("sqlite:///") :]) if is_sqlite else (PostgresSaver, url)
    with kind.from_conn_string(address) as saver:
        saver.setup()
        yield bound(name, saver)


def at(thread_id, graph_id=None):
    return {"configurable": {"thread_id": thread_id}, "metadata": {"graph_id": graph_id}}


def play(graph, config, **options):
    for text in ("one", "forget", "three"):
        graph.invoke(message(text), config, **options)
    fork = list(graph.get_state_history(config))[1].config
    graph.invoke(message("fork"), config | fork, **options)
    graph.invoke(message("ask"), config, **options)


def states(graph, thread_id):
    """Return each checkpoint's id, values, next nodes and interrupts, as JSON."""
    return [
        json.loads(
            jsonio.dumps(
                [s.config["configurable"]["checkpoint_id"], s.values, s.next, s.interrupts]
            )
        )
        for s in graph.get_state_history(at(thread_id))
        if s.metadata["step"] != -2
    ]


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
