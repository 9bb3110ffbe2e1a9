"""The time and the peak memory of `deerflow import`, as the number of threads grows.

Aegra takes three turns on one thread, whose rows are then copied. The database that this is
imported into is then served, and is the source of the import over HTTP.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psycopg
from psycopg import sql

from benchmarks.client import Client
from benchmarks.errors import expect
from benchmarks.postgres import Postgres, throwaway_cluster
from benchmarks.project import corpus
from benchmarks.servers import PROJECT, Aegra, Deerflow

_TURNS = 3
_TABLES = ("thread", "runs", "checkpoints", "checkpoint_blobs", "checkpoint_writes")


async def fill(folder: Path, database: Postgres, threads: int) -> None:
    aegra = Aegra(folder, database)
    client = Client(lambda: aegra.url)
    try:
        await aegra.start()
        thread, _ = await client.call("POST", "/threads", {})
        for turn in range(_TURNS):
            prompt = {"role": "user", "content": corpus.prose(f"prompt {turn}", 200)}
            body = {"assistant_id": "chat", "input": {"messages": [prompt]}}
            await client.call("POST", f"/threads/{thread['thread_id']}/runs/wait", body)
    finally:
        await client.aclose()
        aegra.kill()
    copy = sql.SQL("""
        INSERT INTO {0} SELECT (jsonb_populate_record(original, jsonb_build_object(
            'thread_id', md5(n::text)::uuid, 'run_id', gen_random_uuid()))).*
        FROM {0} original, generate_series(2, {1}) n""")
    async with await psycopg.AsyncConnection.connect(database.url) as connection:
        for table in _TABLES:
            await connection.execute(copy.format(sql.Identifier(table), threads))
        await connection.execute("ANALYZE")


def measure(source: str, file: Path, expected: str) -> str:
    """Import, and return the time, the CPU time and the peak memory as cells of a table."""
    command = [sys.executable, "-P", "-m", "deerflow_cli", "import", "--from", source]
    command += ["--project", str(PROJECT), "--database", f"sqlite:///{file}"]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        printed = log.read()
    expect(expected in printed and " 0 failed" in printed, printed[-1000:])
    cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    return f"{seconds:,.0f} s | {cpu:,.0f} s | {peak:,.0f} MB"


def print_row(name: str, source: str, file: Path, threads: int) -> None:
    first = measure(source, file, f"{threads:,} threads imported")
    second = measure(source, file, f"0 threads imported, {threads:,} unchanged")
    print(f"| {name} | {threads:,} | {first} | {second} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.moving", description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--postgres", metavar="URL", help="Default: a temporary cluster.")
    options = parser.parse_args()
    print("| Source | Threads | First import | CPU | Memory | Second import | CPU | Memory |")
    print("|---" * 8 + "|")
    given = nullcontext(Postgres(options.postgres)) if options.postgres else None
    with given or throwaway_cluster(Path(tempfile.gettempdir())) as postgres:
        for threads in options.threads:
            with tempfile.TemporaryDirectory() as name, postgres.new_database() as database:
                folder = Path(name)
                asyncio.run(fill(folder / "aegra", database, threads))
                server = Deerflow(folder / "server", None)
                print_row("Aegra's database", database.url, server.folder / "threads.db", threads)
                try:
                    asyncio.run(server.start())
                    print_row("A server's API", server.url, folder / "copy.db", threads)
                finally:
                    server.kill()


if __name__ == "__main__":
    main()
