"""Small graphs on a `SqlSaver`, and what it has stored."""

import random

import sqlalchemy as sa
from langgraph.graph import START, StateGraph

from deerflow.persistence import tables
from deerflow.persistence.values.compression import decompress

THREAD = {"configurable": {"thread_id": "t"}}


def noise(seed, size=1000):
    """Text that compression cannot shrink by more than half."""
    return random.Random(seed).randbytes(size // 2).hex()


def one_node(state, node, saver=None):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(saver)


def stored_bytes(saver):
    columns = [tables.objects.c.data, tables.checkpoints.c.record, tables.writes.c.record]
    sums = [sa.select(sa.func.coalesce(sa.func.sum(sa.func.length(c)), 0)) for c in columns]
    return sum(saver.database.read(lambda t: [t.execute(query).scalar_one() for query in sums]))


def copies_of(saver, text):
    """Count the objects that hold `text`, among those that are stored by themselves."""
    query = sa.select(tables.objects.c.data).where(tables.objects.c.base.is_(None))
    found = saver.database.read(lambda t: t.execute(query).scalars().all())
    return sum(text.encode() in decompress(data) for data in found)
