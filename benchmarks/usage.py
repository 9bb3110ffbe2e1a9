"""What counting tokens costs, and how long the sums of many model calls take."""

import argparse
import asyncio
import random
import statistics
import tempfile
from contextlib import aclosing, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from benchmarks.client import Http
from benchmarks.errors import expect
from benchmarks.postgres import Postgres
from benchmarks.servers import Deerflow
from benchmarks.timing import interleaved
from deerflow.persistence import tables, usage
from deerflow.persistence.database import Database
from deerflow.persistence.statements import Prepared
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assistants import default_assistant_id

_START, _DAYS, _USERS = datetime(2020, 1, 1, tzinfo=UTC), 100, 100
_CALLS_AT_ONCE = 10_000
_INSERT = Prepared(sa.insert(tables.usage_calls))
_QUERIES = {
    "A day, by model": "group_by=model&since=2020-02-01&until=2020-02-02&timezone=Asia/Kolkata",
    "A month, by user": "group_by=user&since=2020-01-01&until=2020-02-01",
    "All of one user's": "user=7",
    "All, by model": "group_by=model",
}


async def cpu_of(http: Http, graph: str, tokens: int) -> float:
    talk = await http.open(graph, "usage")
    before = http.server.exact_cpu_ms()
    await http.tokens(talk, tokens)
    spent = http.server.exact_cpu_ms() - before
    found, _ = await http.call("GET", f"/threads/{talk.thread_id}?include=usage")
    expect(found["usage"]["calls"] == (graph == "counted"), f"{graph} has {found['usage']}")
    return spent


async def print_costs(http: Http) -> None:
    for tokens, pairs in (2000, 100), (20, 500):
        rounds = [
            {graph: await cpu_of(http, graph, tokens) for graph in order}
            for order in [("counted", "uncounted"), ("uncounted", "counted")] * (pairs // 2)
        ]
        ratio = statistics.median(each["counted"] / each["uncounted"] for each in rounds)
        base = statistics.median(each["uncounted"] for each in rounds)
        print(f"| A turn of {tokens:,} tokens | {ratio:.3f}x of {base:.1f} ms of CPU |", flush=True)


def add_calls(first: int, count: int, transaction: Transaction) -> None:
    """Every user calls two models in nearly every hour, which leaves the most rows by the hour."""
    same = usage.Counts(1, 0, 0, 5000, 4000, 0, 300, 100)._asdict() | {"is_summed": False}
    names = {"assistant_id": default_assistant_id("agent"), "graph_id": "agent"}
    names["price"] = "2.5 0.25 2.5 10 USD"
    rows = (
        {
            "called_at": _START + timedelta(days=_DAYS) * number / count,
            "call_id": random.getrandbits(63),
            "user_key": usage.user_key_of(str(random.randrange(_USERS))),
            "model": random.choice(["large-model", "small-model"]),
            **same,
            **names,
        }
        for number in range(first, min(first + _CALLS_AT_ONCE, count))
    )
    transaction.run(_INSERT, *rows)


def fill(url: str, calls: int) -> None:
    with Database(url) as database:
        for first in range(0, calls, _CALLS_AT_ONCE):
            database.write(partial(add_calls, first, calls))
            while database.write(usage.sum_up):
                pass
        if not database.is_sqlite:  # as autovacuum would have done
            database.write(lambda transaction: transaction.execute(sa.text("ANALYZE")))


async def measure(server: Deerflow, calls: int) -> None:
    async def ask(query: str) -> float:
        found, elapsed = await http.call("GET", f"/api/usage?{query}")
        expect(found["total"]["calls"] > 0, f"{query} finds no calls")
        return elapsed

    server.variables = {"DEERFLOW_PROJECT": "usage.json"}
    await server.start()
    async with aclosing(Http(server)) as http:
        await print_costs(http)
        await server.stop()
        before = server.stored_bytes()
        await asyncio.to_thread(fill, server.database_url, calls)
        print(f"| A call on disk | {(server.stored_bytes() - before) / calls:.0f} bytes |")
        await server.start()
        times = await interleaved(5, **{name: partial(ask, q) for name, q in _QUERIES.items()})
    for name, elapsed in times.items():
        print(f"| {name} | {elapsed:.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.usage", description=__doc__)
    parser.add_argument("--calls", type=int, default=2_000_000)
    parser.add_argument("--postgres", metavar="URL", help="Default: SQLite.")
    options = parser.parse_args()
    opened = Postgres(options.postgres).new_database() if options.postgres else nullcontext()
    with tempfile.TemporaryDirectory() as folder, opened as postgres:
        server = Deerflow(Path(folder), postgres)
        try:
            asyncio.run(measure(server, options.calls))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
