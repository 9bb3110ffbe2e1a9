"""A page of search among many threads, against the same among few."""

import uuid
from functools import partial
from itertools import islice
from typing import Any

from benchmarks.client import Http
from benchmarks.errors import expect
from benchmarks.lab import Lab
from benchmarks.servers import Deerflow
from benchmarks.timing import Figures, interleaved
from deerflow.persistence.database import Database
from deerflow.persistence.thread_keys import lock_thread
from deerflow.persistence.thread_meta import rows
from deerflow.persistence.thread_meta.base import NewThread
from deerflow.persistence.transaction import Transaction

QUERIES: dict[str, dict[str, Any]] = {
    "user": {"metadata": {"user": "user7"}},
    "team": {"metadata": {"team": "team3"}},
    "idle": {"status": "idle"},
    "interrupted": {"status": "interrupted"},
    "select": {"metadata": {"team": "team3"}, "select": ["thread_id", "status", "metadata"]},
}
_PAGE = 10
_BATCH = 2000


async def on_server(lab: Lab, name: str) -> Figures:
    settings, figures = lab.settings, Figures()
    async with lab.serve(name) as few, lab.serve(name) as many:
        await _seed_server(lab, few, settings.few_threads)
        await _seed_server(lab, many, settings.many_threads)
        async with lab.alone(few, many):
            for kind, query in QUERIES.items():
                actions = {
                    f"{kind}_{size}_ms": partial(_page, http, query, _expected(query, total))
                    for size, http, total in [
                        ("few", few, settings.few_threads),
                        ("many", many, settings.many_threads),
                    ]
                }
                figures |= await interleaved(settings.searches, **actions)
    return figures


def _thread(index: int, total: int) -> dict[str, Any]:
    """A user has 20 threads, spread over the whole time. A team has a tenth of all."""
    return {
        "thread_id": str(uuid.uuid5(uuid.NAMESPACE_OID, str(index))),
        "status": "idle" if index % 50 else "interrupted",
        "metadata": {"user": f"user{index % (total // 20)}", "team": f"team{index % 10}"},
    }


def _expected(query: dict[str, Any], total: int) -> list[dict[str, Any]]:
    newest_first = (_thread(index, total) for index in reversed(range(total)))
    matches = (
        thread
        for thread in newest_first
        if query.get("metadata", {}).items() <= thread["metadata"].items()
        and query.get("status") in (None, thread["status"])
    )
    return list(islice(matches, _PAGE))


async def _page(http: Http, query: dict[str, Any], expected: list[dict[str, Any]]) -> float:
    found, elapsed = await http.call("POST", "/threads/search", query | {"limit": _PAGE})
    got = [{key: thread[key] for key in expected[0]} for thread in found]
    expect(got == expected, f"wrong threads for {query}")
    return elapsed


async def _seed_server(lab: Lab, http: Http, total: int) -> None:
    server = http.server
    assert isinstance(server, Deerflow)
    async with lab.shared():
        await server.stop()
    for start in range(0, total, _BATCH):
        async with lab.shared():
            batch = range(start, min(start + _BATCH, total))
            await lab.elsewhere(partial(_seed, server.database_url, batch, total))
    async with lab.shared():
        await server.start()


def _seed(url: str, batch: range, total: int) -> None:
    def insert(transaction: Transaction) -> None:
        for index in batch:
            thread = _thread(index, total)
            new = NewThread(thread["thread_id"], thread["metadata"])
            row = rows.insert(transaction, lock_thread(transaction, new.thread_id), new)
            if (status := thread["status"]) != row["status"]:
                rows.update(transaction, row, {"status": status, "rest_status": status})

    with Database(url) as database:
        database.write(insert)
